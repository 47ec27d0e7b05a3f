"""Calls the native code, which checks a request, allocates its results and runs the kernels.

Nothing here is differentiable. operators.py has the same two passes for whoever must see them.
"""

from typing import Any

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm._core import backends, compat, layout
from torchnorm._core.call import (
    UNTRACKED,
    Operands,
    ResidualNorm,
    Running,
    Saved,
    Settings,
    Wanted,
)

MEASURING = Settings(eps=0.0)


def _profiled_forward(*arguments: Any) -> Any:
    with torch.profiler.record_function("torchnorm::forward"):
        return _C.forward(*arguments)


def _profiled_backward(*arguments: Any) -> Any:
    with torch.profiler.record_function("torchnorm::backward"):
        return _C.backward(*arguments)


def forward(
    operands: Operands,
    settings: Settings,
    running: Running = UNTRACKED,
    *,
    output: bool = True,
    statistics: bool = False,
    gates: bool = False,
    overwrites: bool = False,
    checked: bool = True,
    gathered: Tensor | None = None,
    rebuilt_from: Tensor | None = None,
    residual_norm: ResidualNorm | None = None,
) -> tuple[Any, Any, Tensor | None]:
    """The output, the statistics and the gates, as far as they are asked for. Updates `running`.

    The input, residual and mask are dense and in one memory order, or this raises _C.Refusal.

    Args:
        overwrites: whether the output takes the place of the input. Only with running statistics.
        checked: whether checks.py has seen the call. If not, all that it might reject is refused.
        gathered: the statistics of all ranks, which take the place of the input's own.
        rebuilt_from: the statistics of an earlier call, whose output this gives again to the bit.
    """
    if compat.process_groups:
        backends.look_for_collectives()
    run = _profiled_forward if compat.is_profiling() else _C.forward
    results = run(
        operands,
        settings,
        running,
        output,
        statistics,
        gates,
        overwrites,
        checked,
        gathered,
        rebuilt_from,
        residual_norm,
    )
    if running is not UNTRACKED and settings.batch_statistics:
        announce_update(running)
    return results


def announce_update(running: Running) -> None:
    """Autograd must hear of the kernels' writes, for a graph that has saved one of the buffers."""
    mean, var, batches, _ = running
    written: Any = () if mean is None else (mean, var)
    compat.increment_versions(written if batches is None else (*written, batches))


def backward(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    grad: Tensor,
    other_grad: Tensor | None = None,
    totals: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The fields of a Gradients. `other_grad` is added to `grad`, and `totals` spare the sums."""
    run = _profiled_backward if compat.is_profiling() else _C.backward
    try:
        return run(saved, settings, wanted, grad, other_grad, totals)
    except _C.Refusal:
        pass
    # A saved-tensor hook may return any form of a tensor, and so may whatever makes the gradient.
    order, dtype, device = order_of(saved, grad), grad.dtype, saved.statistics.device

    def large(tensor: Tensor | None, dtype: torch.dtype = dtype) -> Any:
        return None if tensor is None else layout.conform(tensor, order, dtype, device)

    def small(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        wide = torch.promote_types(dtype, torch.float32)
        return layout.conform(tensor, torch.contiguous_format, wide, device)

    conformed = saved._replace(
        input=large(saved.input),
        weight=small(saved.weight),
        bias=small(saved.bias),
        residual=large(saved.residual),
        slopes=small(saved.slopes),
        mask=large(saved.mask, torch.bool),
        rectified=large(saved.rectified),
    )
    return run(conformed, settings, wanted, large(grad), large(other_grad), totals)


def order_of(saved: Saved, grad: Tensor) -> torch.memory_format:
    """The memory order in which the backward pass walks."""
    if saved.gates is not None:
        return layout.order_of(grad, saved.channels_last)
    return layout.memory_format(
        next(t for t in (saved.input, saved.rectified, grad) if t is not None)
    )


def measure(input: Tensor, channel_dim: int) -> Tensor:
    """BatchNorm's statistics alone."""
    settings = MEASURING._replace(channel_dim=channel_dim)
    return forward(Operands(input), settings, output=False, statistics=True)[1]


def track(statistics: Tensor, offset: Tensor | None, running: Running) -> None:
    """Only the update: a pass with no data of its own, and `statistics` from a single rank."""
    nothing = statistics.new_empty((0, statistics.size(0)), dtype=torch.float64)
    operands = Operands(nothing, offset=offset)
    forward(operands, MEASURING, running, output=False, gathered=statistics)


def can_read(tensor: Tensor) -> bool:
    """Whether the kernels may be called on this tensor here and now, with nobody to see it."""
    plain = type(tensor) in layout.PLAIN and not (tensor.is_neg() or compat.is_lazy_zero(tensor))
    return plain and not compat.is_watched() and backends.has_kernels(tensor.device)
