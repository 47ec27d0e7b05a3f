"""Allocates results and calls the native operators. Nothing here is differentiable.

The input, residual and mask are dense and in one memory order. `statistics` has a float64 row of
(count, mean, biased variance) for each channel, or for each group of each sample.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnorm import _C, _activations, _backends, _layout  # noqa: F401  (_backends loads the kernels)
from torchnorm._call import UNTRACKED, Operands, Options, Running, is_recomputing

# Of the input, weight, bias and residual, and then the totals that ranks add up.
Gradients = Sequence[Tensor | None]

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_profiling = torch._C._autograd._profiler_enabled


def _operator(name: str) -> Callable[..., None]:
    """Goes through the dispatcher only if that has something to do: it is most of a small input's
    time."""
    direct, dispatched = getattr(_C, name), getattr(torch.ops.torchnorm, name).default

    def call(*arguments: Any) -> None:
        try:
            watched = _dispatch_modes() or _function_modes() or _profiling()
            if watched or direct(*arguments) is NotImplemented:
                dispatched(*arguments)
        except RuntimeError as error:
            if "torchnorm: out of memory" in str(error):  # the stable ABI cannot raise this type
                raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
            raise

    return call


_forward_into, _backward_into = _operator("forward_into"), _operator("backward_into")


def new_statistics(x: Tensor, options: Options) -> Tensor:
    sets = x.shape[0] * options.groups if options.groups else x.shape[options.channel_dim]
    return torch.empty(sets, 3, dtype=torch.float64, device=x.device)


def new_gates(x: Tensor) -> Tensor:
    """Gates are a bit for each element, which spares the backward pass the residual."""
    return torch.empty(x.nbytes // 16 + 8, dtype=torch.uint8, device=x.device)


def new_gradients(operands: Operands, statistics: Tensor, needs: Sequence[bool]) -> Gradients:
    x, weight, bias = operands[:3]
    return (
        torch.empty_like(x) if needs[0] else None,
        torch.empty_like(weight) if needs[1] and weight is not None else None,
        torch.empty_like(bias) if needs[2] and bias is not None else None,
        torch.empty_like(x) if needs[3] else None,
        statistics.new_empty((statistics.size(0), 2)) if needs[4] else None,
    )


def forward(
    operands: Operands,
    options: Options,
    output: Tensor | None,
    statistics: Tensor | None,
    gates: Tensor | None = None,
    running: Running = UNTRACKED,
    gathered: Tensor | None = None,
) -> None:
    """Fills those of `output`, `statistics` and `gates` that are given, and updates `running`."""
    if operands[0].numel() == 0 and (gathered is None or gathered.numel() == 0):
        if statistics is not None:
            statistics.zero_()
        return
    mean, _, batches, _ = running
    updates = options.batch_statistics and (mean is not None or batches is not None)
    if updates and is_recomputing():
        updates, running = False, UNTRACKED
    _forward_into(*operands, *options, output, statistics, gates, *running, gathered)
    if updates:  # an operator's writes do not count as changes for autograd
        written = running[:2] if batches is None else (batches,) if mean is None else running[:3]
        torch._C._increment_version(written)


def track(statistics: Tensor, running: Running) -> None:
    """Only the update: a pass with no data of its own, and `statistics` from a single rank."""
    nothing = statistics.new_empty((0, statistics.size(0)))
    options = Options(1, 0, _activations.IDENTITY, 0.0, 0.0, True)
    merged = torch.empty_like(statistics)
    forward((nothing, None, None, None, None), options, None, merged, None, running, statistics)


def backward(
    operands: Operands,
    options: Options,
    grad: Tensor,
    statistics: Tensor,
    gates: Tensor | None,
    needs: Sequence[bool],
    totals: Tensor | None = None,
) -> Gradients:
    """The gradients that `needs` asks for. Given `totals`, no reduction is made."""
    x = operands[0]
    results = new_gradients(operands, statistics, needs)
    if x.numel() == 0:
        return [None if result is None else result.zero_() for result in results]
    if grad.stride() != x.stride():
        grad = grad.contiguous(memory_format=_layout.memory_format(x))
    given = totals is not None
    outputs = (*results[:4], totals) if given else results
    _backward_into(*operands, *options, grad, statistics, gates, *outputs, given)
    return results
