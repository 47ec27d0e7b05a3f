"""The kernels as a differentiable function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from torchnorm import _activations, _collectives, _kernels, _reference
from torchnorm._call import UNTRACKED, Operands, Options, Running
from torchnorm._collectives import Ranks
from torchnorm._kernels import Gradients


def is_transforming() -> bool:
    """Inside torch.func or forward-mode AD, which cannot see into a kernel."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _gather(operands: Operands, options: Options, ranks: Ranks) -> Tensor:
    own = _kernels.measure(operands[0], operands[4], options.channel_dim)
    return _collectives.gather(own, ranks)


def save(
    ctx: Any,
    operands: Operands,
    options: Options,
    ranks: Ranks | None,
    statistics: Tensor | None,
    gates: Tensor | None,
    rectified: bool = False,
) -> None:
    """Keeps only what the backward pass reads: never the output, and the residual only for a smooth
    activation. A compiled graph has no gates, and keeps a ReLU's output in the residual's place."""
    x, weight, bias, residual, mask = operands
    if gates is not None or options.activation == _activations.IDENTITY:
        residual = None
    ctx.save_for_backward(x, weight, bias, residual, mask, statistics, gates)
    ctx.call = options, ranks, rectified


def backward_by_kernel(ctx: Any, grad: Tensor, kernel: Callable[..., Gradients]) -> Gradients:
    """The gradients of the input, weight, bias and residual. `kernel` is like _kernels.backward,
    and is passed over if they are to be differentiated or batched."""
    if torch.is_grad_enabled() or is_transforming() or is_legacy_batchedtensor(grad):
        return _backward_by_reference(ctx, grad)

    *operands, statistics, gates = ctx.saved_tensors
    options, ranks, rectified = ctx.call
    arguments = (operands, options, grad, statistics, gates, rectified)
    x, weight, bias, residual = ctx.needs_input_grad[:4]
    # With nothing between the sum and the output, the residual's gradient is the output's.
    passes_through = (
        residual and options.activation == _activations.IDENTITY and operands[4] is None
    )
    residual = residual and not passes_through

    if ranks is None:
        results = kernel(*arguments, (x, weight, bias, residual, False))
    else:
        local = kernel(*arguments, (False, weight, bias, False, True))
        totals = _collectives.add_up(local[4], ranks)  # type: ignore[arg-type]
        shared = (
            kernel(*arguments, (x, False, False, residual, False), totals)
            if x or residual
            else local
        )
        results = (shared[0], local[1], local[2], shared[3])
    return results[0], results[1], results[2], grad if passes_through else results[3]


def _backward_by_reference(ctx: Any, grad: Tensor) -> Gradients:
    """By running the reference again and differentiating it."""
    x, weight, bias, residual, mask, statistics, gates = ctx.saved_tensors
    options, ranks, rectified = ctx.call
    needs = ctx.needs_input_grad[:4]
    if rectified:
        grad, residual = torch.ops.aten.threshold_backward(grad, residual, 0), None
        options = options._replace(activation=_activations.IDENTITY)
    elif gates is not None:
        # The activation's derivative is the residual's gradient for a gradient of ones.
        only_residual = (False, False, False, True, False)
        operands = (x, weight, bias, None, mask)
        slopes: Any = _kernels.backward(
            operands, options, torch.ones_like(x), statistics, gates, False, only_residual
        )[3]
        grad = torch.where(slopes == 0, 0.0, grad * slopes)
        options = options._replace(activation=_activations.IDENTITY)

    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        if needs[3] and residual is None:  # only its gradient matters, not its value
            residual = torch.zeros_like(x, requires_grad=True)
        # Views, so that each gradient is a partial one even if these depend on each other.
        views: Any = [None if t is None else t.view_as(t) for t in (x, weight, bias, residual)]
        output = _reference.normalise((*views, mask), options, UNTRACKED, ranks, statistics)
        wanted = [view for view, needed in zip(views, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(output, wanted, grad, create_graph=recording))
    return [next(found) if needed else None for needed in needs]


class Normalise(torch.autograd.Function):
    """In the forward(ctx, ...) style: setup_context costs more than a small input's kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        others: tuple[Tensor | None, Options, Running, Ranks | None],
    ) -> Tensor:
        mask, options, running, ranks = others
        operands = (x, weight, bias, residual, mask)
        gathered = None if ranks is None else _gather(operands, options, ranks)
        output, statistics, gates = _kernels.forward(
            operands, options, (True, True, True), running, gathered
        )
        save(ctx, operands, options, ranks, statistics, gates)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        if type(grad) is not Tensor:
            return *_backward_by_reference(ctx, grad), None
        return *backward_by_kernel(ctx, grad, _kernels.backward), None


class NormaliseWithoutKernels(torch.autograd.Function):
    """The reference as one node like Normalise, for a rank whose peers may be running the kernels.
    Only then do they all issue the same collectives in a double backward too."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (options, running, ranks) = arguments[:5], arguments[5:]
        statistics = _reference.gather_statistics(operands[0], operands[4], options, ranks)
        save(ctx, operands, options, ranks, statistics, None)
        return _reference.normalise(operands, options, running, ranks, statistics)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        return *_backward_by_reference(ctx, grad), None, None, None, None


# Function.apply only adds the handling of torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, Normalise).apply  # type: ignore[misc]
# Nor does the node need to find out, on every call, which method to run.
Normalise._backward_cls.apply = Normalise.backward  # type: ignore[attr-defined]


def normalise(
    operands: Operands, options: Options, running: Running, ranks: Ranks | None
) -> Tensor:
    x, weight, bias, residual, mask = operands
    if torch.is_grad_enabled() and torch._C._any_requires_grad(x, weight, bias, residual):
        return _apply(x, weight, bias, residual, (mask, options, running, ranks))
    gathered = None if ranks is None else _gather(operands, options, ranks)
    return _kernels.forward(operands, options, (True, False, False), running, gathered)[0]
