"""kernels.py's two passes as operators, for compilers and for dispatch modes.

Whoever watches may skip, save or repeat an operator, so each returns its results. One that is not
wanted is an empty tensor. The statistics travel as int64, which saved-tensor hooks around a
compiled graph leave alone.

norm_forward_tracking also updates the running statistics, in the same launch. Where the pass may be
repeated, norm_track does that after norm_forward: no gradient depends on it, so it runs only once.

Inductor changes layouts after tracing, so the operators take any strides, and their results follow
the input's. A call with gates is held to the memory order that it was traced in.

torch's cache of compiled graphs outlives an upgrade of this package. So an operator may gain an
argument only at its end, with a default; any other change needs a new name for route.py's.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm._core import compat, kernels, layout, reference, tracking
from torchnorm._core.call import (
    UNTRACKED,
    Gradients,
    Operands,
    ResidualNorm,
    Running,
    Saved,
    Settings,
    Wanted,
)
from torchnorm._core.tracking import Moments

library = torch.library.Library("torchnorm", "DEF")


def forward(
    operands: Operands,
    settings: Settings,
    running: Running = UNTRACKED,
    *,
    output: bool = True,
    statistics: bool = False,
    gates: bool = False,
    checked: bool = True,
    gathered: Tensor | None = None,
    residual_norm: ResidualNorm | None = None,
) -> tuple[Any, Any, Tensor | None]:
    """As kernels.forward."""
    input, weight, bias, residual, slopes, offset, mask = operands
    buffers = [t for t in (running.mean, running.var, running.batches) if t is not None]
    updates = settings.batch_statistics and bool(buffers)
    in_one = updates and settings.groups is None and compat.is_traced_to_run_once(input)
    taken = UNTRACKED if updates and not in_one else running
    ops = torch.ops.torchnorm
    y, moments, bits = (ops.norm_forward_tracking if in_one else ops.norm_forward).default(
        *(input, weight, bias, *_flat(settings), *taken, offset if in_one else None),
        *(residual, slopes, mask, not input.is_contiguous() if gates else None, output, gathered),
        *(residual_norm or ()),
    )
    if updates and not in_one:
        ops.norm_track.default(moments, buffers, running.momentum, offset, settings.groups)
    return y, moments, bits if gates else None


def backward(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    grad: Tensor,
    other_grad: Tensor | None = None,
    totals: Tensor | None = None,
) -> Gradients:
    """As kernels.backward."""
    # In the graph, where the compiler can fold a change of layout into the gradient's producer.
    order = kernels.order_of(saved, grad)
    grad = grad.contiguous(memory_format=order)
    if other_grad is not None:
        other_grad = other_grad.contiguous(memory_format=order)
    results = iter(
        torch.ops.torchnorm.norm_backward.default(
            grad, wanted, *_flat(settings), *saved, other_grad, totals
        )
    )
    return Gradients(*(next(results) if needed else None for needed in wanted))


def rectifies(operands: Operands, settings: Settings) -> bool:
    """Whether to keep a ReLU's output, as the next layer does anyway, in place of gates.

    Inductor may run a contiguous image's convolutions in channels_last, and gates would forbid this
    call to follow.
    """
    input = operands.input
    may_change = input.dim() == 4 and input.is_contiguous() and compat.is_traced(input)
    return may_change and settings.activation == "relu"


def _flat(settings: Settings) -> tuple[Any, ...]:
    """Without the ranks, whose collectives are operators of their own."""
    eps, batch_statistics, groups, channel_dim, activation, parameter, _ = settings
    return eps, batch_statistics, groups, channel_dim, activation, parameter


def _forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    batch_statistics: bool,
    groups: int | None,
    channel_dim: int,
    activation: str,
    parameter: float,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
    offset: Tensor | None = None,
    residual: Tensor | None = None,
    slopes: Tensor | None = None,
    mask: Tensor | None = None,
    gates_channels_last: bool | None = None,  # None for no gates
    output: bool = True,
    gathered: Tensor | None = None,
    residual_statistics: Tensor | None = None,
    residual_weight: Tensor | None = None,
    residual_bias: Tensor | None = None,
    residual_eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    running = UNTRACKED
    if mean is not None or batches is not None:
        running = Running(mean, var, batches, momentum)
        if batch_statistics:
            running = tracking.unless_repeated(running, may_be_copies=True)
    operands = Operands(input, weight, bias, residual, slopes, offset, mask)
    if residual is not None or mask is not None or gates_channels_last or not input.is_contiguous():
        operands = layout.dense(operands, _forward_order(input, gates_channels_last))
    if weight is not None and bias is not None and weight.dim() == 2:
        operands = operands._replace(weight=weight.contiguous(), bias=bias.contiguous())
    residual_norm = None
    if residual_statistics is not None:
        residual_norm = ResidualNorm(
            residual_statistics, residual_weight, residual_bias, residual_eps
        )
    y, statistics, gates = kernels.forward(
        operands,
        Settings(eps, batch_statistics, groups, channel_dim, activation, parameter),
        running,
        output=output,
        statistics=True,
        gates=gates_channels_last is not None,
        gathered=gathered,
        residual_norm=residual_norm,
    )
    return (
        y if output else input.new_empty(0),
        statistics.view(torch.int64),
        input.new_empty(0) if gates is None else gates,
    )


def _forward_order(input: Tensor, gates_channels_last: bool | None) -> torch.memory_format:
    if gates_channels_last is None:
        return layout.memory_format(input)
    return layout.order_of(input, gates_channels_last)


def _describe_forward(
    input: Tensor,
    groups: int | None,
    channel_dim: int,
    gates_channels_last: bool | None,
    output: bool,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    y, gates = input.new_empty(0), input.new_empty(0)
    if output:
        y = torch.empty_like(input, memory_format=_forward_order(input, gates_channels_last))
    if gates_channels_last is not None:
        size = input.numel() // _C.gates_per_byte(input.is_cuda, input.element_size())
        gates = input.new_empty(size + _C.spare_gate_bytes, dtype=torch.uint8)
    sets = input.size(channel_dim) if groups is None else input.size(0) * groups
    return y, input.new_empty((sets, len(Moments._fields)), dtype=torch.int64), gates


def _backward(
    grad: Tensor,
    wanted: Sequence[bool],
    eps: float,
    batch_statistics: bool,
    groups: int | None,
    channel_dim: int,
    activation: str,
    parameter: float,
    input: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    slopes: Tensor | None,
    mask: Tensor | None,
    rectified: Tensor | None,
    statistics: Tensor,
    gates: Tensor | None,
    channels_last: bool,
    bias_like_weight: bool,
    other_grad: Tensor | None = None,
    totals: Tensor | None = None,
) -> list[Tensor]:
    """Only the gradients that are wanted."""
    saved = Saved(
        *(input, weight, bias, residual, slopes, mask, rectified, statistics, gates),
        *(channels_last, bias_like_weight),
    )
    settings = Settings(eps, batch_statistics, groups, channel_dim, activation, parameter)
    results = kernels.backward(saved, settings, Wanted._make(wanted), grad, other_grad, totals)
    if weight is not None and weight.element_size() == 2:  # kernels.backward may have widened it
        gradients = Gradients(*results)
        narrowed = {
            "weight": gradients.weight,
            "bias": gradients.bias if bias_like_weight else None,
        }
        results = gradients._replace(
            **{name: t.to(weight.dtype) for name, t in narrowed.items() if t is not None}
        )
    return [result for result in results if result is not None]


def _describe_backward(
    grad: Tensor, wanted: Sequence[bool], channel_dim: int, **others: Any
) -> list[Tensor]:
    saved = Saved(*(others[name] for name in Saved._fields))
    large = torch.empty_like(grad, memory_format=kernels.order_of(saved, grad))
    by_channel = grad.new_empty(grad.size(channel_dim), dtype=reference.wide(grad.dtype))
    affine = by_channel
    if saved.weight is not None:
        affine = grad.new_empty(saved.weight.shape, dtype=saved.weight.dtype)
    like = Gradients(
        input=large,
        weight=affine,
        bias=affine if saved.bias_like_weight else by_channel,
        residual=large,
        slopes=by_channel,
        totals=grad.new_empty((saved.statistics.size(0), 2), dtype=torch.float64),
    )
    return [torch.empty_like(t) for t, needed in zip(like, wanted, strict=True) if needed]  # type: ignore[arg-type]


def _track(
    statistics: Tensor,
    buffers: list[Tensor],
    momentum: float | None,
    offset: Tensor | None = None,
    groups: int | None = None,
) -> None:
    """`buffers` are the mean and the variance, the counter, or all three."""
    mean, var, *_ = buffers if len(buffers) > 1 else (None, None)
    batches = None if len(buffers) == 2 else buffers[-1]
    running = tracking.unless_repeated(Running(mean, var, batches, momentum), may_be_copies=True)
    if running is UNTRACKED:
        return
    if groups is not None:
        moments = Moments(*statistics.view(torch.float64).unbind(1))
        statistics = torch.stack(tracking.pool(moments, groups), 1)
    kernels.track(statistics, offset, running)


def _define(
    name: str,
    implementation: Callable[..., Any],
    describe: Callable[..., Any],
    mutates: Sequence[str] = (),
    strides: torch.Tag = torch.Tag.flexible_layout,
) -> None:
    """`describe` takes the arguments by name, and only allocates: all that tracing needs."""
    schema = torch.library.infer_schema(implementation, mutates_args=mutates)
    library.define(name + schema, tags=(strides,))
    signature = inspect.signature(implementation)

    def fake(*arguments: Any) -> Any:
        # A single meta tensor sends a call here, which must not pass for having run.
        devices = {str(value.device) for value in arguments if isinstance(value, Tensor)}
        if len(devices) > 1:
            raise RuntimeError(f"torchnorm: tensors must be on one device, got {sorted(devices)}")
        named = signature.bind(*arguments)
        named.apply_defaults()
        return describe(**named.arguments)

    for device in ("CPU", "CUDA"):
        library.impl(name, implementation, device)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"torchnorm::{name}", fake, lib=library)


_define("norm_forward", _forward, _describe_forward)
_define("norm_forward_tracking", _forward, _describe_forward, ["mean", "var", "batches"])
_define("norm_backward", _backward, _describe_backward)
_define("norm_track", _track, lambda **_: None, ["buffers"], torch.Tag.needs_exact_strides)
