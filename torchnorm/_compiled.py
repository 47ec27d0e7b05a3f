"""The kernels as functional operators, which is what torch.compile puts in its graphs.

Updating the running statistics is an operator of its own. No gradient depends on it, so a
checkpoint inside a graph does not run it again. An output that is not wanted is an empty tensor.

Inductor changes layouts after tracing: it runs convolutions in channels_last. So the operators take
any strides, and their results follow the input's. That rules out gates, whose bits are in the order
of one layout. A ReLU after a residual is undone from the output instead, which the next layer keeps
anyway. Other activations keep the residual.

torch's cache of compiled graphs outlives an upgrade of this package. So an operator may gain an
argument only at its end, with a default; any other change needs a new name for `normalise`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnorm import _activations, _autograd, _collectives, _kernels, _layout
from torchnorm._call import UNTRACKED, Operands, Options, Running
from torchnorm._collectives import Ranks
from torchnorm._kernels import Gradients

_library = torch.library.Library("torchnorm", "FRAGMENT")
_CALL = (
    "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, int channel_dim, "
    "int groups, int activation, float negative_slope, float eps, bool batch_statistics"
)
_FORWARD = (
    f"({_CALL}, Tensor? running_mean, Tensor? running_var, Tensor? gathered, "
    "str group_name, int group_size) -> (Tensor, Tensor)"
)
_OPERANDS, _OPTIONS = slice(0, 5), slice(5, 11)


def _define(
    schema: str, implementation: Callable[..., Any], strides: torch.Tag = torch.Tag.flexible_layout
) -> None:
    """With `fill=False`, `implementation` only allocates, which is all that tracing needs."""
    name = _library.define(schema, tags=(strides,))

    def fake(*arguments: Any) -> Any:
        _require_one_device(*arguments)
        return implementation(*arguments, fill=False)

    for device in ("CPU", "CUDA"):
        _library.impl(name, implementation, device)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"torchnorm::{name}", fake, lib=_library)


def _dense(operands: Any) -> Operands:
    return _layout.dense(operands, _layout.memory_format(operands[0]))


def _measure(x: Tensor, mask: Tensor | None, channel_dim: int, fill: bool = True) -> Tensor:
    x, *_, mask = _dense((x, None, None, None, mask))
    return _kernels.measure(x, mask, channel_dim, fill)


def _normalise_forward(*arguments: Any, fill: bool = True) -> tuple[Tensor, Tensor]:
    operands, options = _dense(arguments[_OPERANDS]), Options(*arguments[_OPTIONS])
    mean, variance, gathered = arguments[_OPTIONS.stop : -2]
    running = UNTRACKED if options.batch_statistics else Running(mean, variance, None, 0.0)
    return _kernels.forward(operands, options, (True, True, False), running, gathered, fill)[:2]


def _normalise_backward(*arguments: Any, fill: bool = True) -> tuple[Tensor, ...]:
    operands, options = _dense(arguments[_OPERANDS]), Options(*arguments[_OPTIONS])
    grad, statistics, needs, totals, *rest = arguments[_OPTIONS.stop :]
    rectified = any(rest)  # the dispatcher leaves out an argument that has its default
    results = _kernels.backward(
        operands, options, grad, statistics, None, rectified, needs, totals, fill
    )
    return tuple(grad.new_empty(0) if result is None else result for result in results)


def _track(statistics: Tensor, *running: Any, fill: bool = True) -> None:
    if fill:
        _kernels.track(statistics, Running(*running))


def _require_one_device(*arguments: Any) -> None:
    """A single meta tensor sends a call here, which must not pass for having run."""
    devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
    if len(devices) > 1:
        raise RuntimeError(
            f"torchnorm: bad argument: tensors must be on one device, got {sorted(devices)}"
        )


_define("measure(Tensor input, Tensor? mask, int channel_dim) -> Tensor", _measure)
_define(f"normalise_forward{_FORWARD}", _normalise_forward)
_define(
    f"normalise_backward({_CALL}, Tensor grad_output, Tensor statistics, "
    "bool[5] needs, Tensor? totals, bool rectified=False) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _normalise_backward,
)
_define(
    "track(Tensor statistics, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor(c!)? batches, float? momentum) -> ()",
    _track,
    torch.Tag.needs_exact_strides,
)
for _native in ("forward_into", "backward_into", "extremes_into", "covariance_into"):
    torch.library.register_fake(f"torchnorm::{_native}", _require_one_device, lib=_library)
    # They return nothing to differentiate, and torch's fallback would look at every argument.
    _library.impl(_native, torch.library.fallthrough_kernel, "Autograd")


def _backward_operator(
    operands: Operands,
    options: Options,
    grad: Tensor,
    statistics: Tensor,
    gates: None,
    rectified: bool,
    needs: Sequence[bool],
    totals: Tensor | None = None,
) -> Gradients:
    # In the graph, where the compiler can fold a change of layout into the gradient's producer.
    grad = grad.contiguous(memory_format=_layout.memory_format(operands[0]))
    results = torch.ops.torchnorm.normalise_backward(
        *operands, *options, grad, statistics, needs, totals, rectified
    )
    return [result if needed else None for result, needed in zip(results, needs, strict=True)]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        y, statistics = torch.ops.torchnorm.normalise_forward(*arguments)
        ctx.mark_non_differentiable(statistics)
        operands, options = arguments[_OPERANDS], Options(*arguments[_OPTIONS])
        rectified = operands[3] is not None and options.activation == _activations.CODES["relu"]
        if rectified:
            operands = (*operands[:3], y, operands[4])
        ranks = Ranks(*arguments[-2:]) if arguments[-1] > 1 else None
        _autograd.save(ctx, operands, options, ranks, statistics, None, rectified)
        return y, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:  # type: ignore[override]
        gradients = _autograd.backward_by_kernel(ctx, grad, _backward_operator)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


# Dynamo records this one, and autograd's tracing replaces it by normalise_forward and
# normalise_backward. With register_autograd it would stay in the graph, and every call would go
# through Python twice.
_library.impl(
    _library.define(f"normalise{_FORWARD}"), _Normalise.apply, "CompositeImplicitAutograd"
)


def normalise(
    operands: Operands, options: Options, running: Running, ranks: Ranks | None
) -> Tensor:
    operators = torch.ops.torchnorm
    gathered = None
    if ranks is not None:
        own = operators.measure(operands[0].detach(), operands[4], options.channel_dim)
        gathered = _collectives.gather(own, ranks)
    stored = (None, None) if options.batch_statistics else running[:2]
    output, statistics = operators.normalise(
        *operands, *options, *stored, gathered, *(ranks or ("", 1))
    )
    if options.batch_statistics and (running.mean is not None or running.batches is not None):
        operators.track(statistics, *running)
    return output
