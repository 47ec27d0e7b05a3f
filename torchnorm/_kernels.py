"""Allocates results and calls the native operators. Nothing here is differentiable.

The input, residual and mask are dense and in one memory order. `statistics` has a float64 row of
(count, mean, biased variance) for each channel, or for each group of each sample.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnorm import _C, _activations, _backends, _layout
from torchnorm._call import UNTRACKED, Operands, Options, Running, is_recomputing

# Of the input, weight, bias and residual, and then the totals that ranks add up.
Gradients = Sequence[Tensor | None]


def _dispatch(name: str, arguments: Sequence[Any]) -> None:
    """For a call that _C's shortcut declines."""
    try:
        getattr(torch.ops.torchnorm, name).default(*arguments)
    except RuntimeError as error:
        if "torchnorm: out of memory" in str(error):  # the stable ABI cannot raise this type
            raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
        raise


def forward(
    operands: Operands,
    options: Options,
    needs: tuple[bool, bool, bool],
    running: Running = UNTRACKED,
    gathered: Tensor | None = None,
    fill: bool = True,
) -> tuple[Any, Any, Tensor | None]:
    """Those of the output, the statistics and the gates that `needs` asks for. Updates `running`.

    Gates are a bit for each element, and are made only where they spare the backward pass the
    residual. Without `fill` this only allocates.
    """
    x = operands[0]
    output = torch.empty_like(x) if needs[0] else None
    statistics = gates = None
    channel_dim, groups, activation, _, _, batch_statistics = options
    if needs[1] or batch_statistics:
        sets = x.shape[0] * groups if groups else x.shape[channel_dim]
        statistics = torch.empty(sets, 3, dtype=torch.float64, device=x.device)
    if needs[2] and operands[3] is not None and activation in _activations.PIECEWISE:
        gates = torch.empty(x.nbytes // 16 + 8, dtype=torch.uint8, device=x.device)
    if not fill:
        return output, statistics, gates
    if x.numel() == 0 and (gathered is None or gathered.numel() == 0):
        return output, None if statistics is None else statistics.zero_(), gates

    if x.is_cuda:
        _backends.look_for_collectives()
    mean, _, batches, _ = running
    updates = batch_statistics and (mean is not None or batches is not None)
    if updates and is_recomputing():
        updates, running = False, UNTRACKED
    arguments = (*operands, *options, output, statistics, gates, *running, gathered)
    if not _C.forward_into(*arguments):
        _dispatch("forward_into", arguments)
    if updates:  # an operator's writes do not count as changes for autograd
        written: Any = (
            running[:2] if batches is None else (batches,) if mean is None else running[:3]
        )
        torch._C._increment_version(written)
    return output, statistics, gates


def measure(x: Tensor, mask: Tensor | None, channel_dim: int, fill: bool = True) -> Tensor:
    """BatchNorm's statistics alone."""
    options = Options(channel_dim, 0, *_activations.NONE, 0.0, True)
    return forward((x, None, None, None, mask), options, (False, True, False), fill=fill)[1]


def track(statistics: Tensor, running: Running) -> None:
    """Only the update: a pass with no data of its own, and `statistics` from a single rank."""
    nothing = statistics.new_empty((0, statistics.size(0)))
    options = Options(1, 0, *_activations.NONE, 0.0, True)
    forward((nothing, None, None, None, None), options, (False, True, False), running, statistics)


def backward(
    operands: Operands,
    options: Options,
    grad: Tensor,
    statistics: Tensor,
    gates: Tensor | None,
    rectified: bool,
    needs: Sequence[bool],
    totals: Tensor | None = None,
    fill: bool = True,
) -> Gradients:
    """The gradients that `needs` asks for. Given `totals`, no reduction is made.

    With `rectified`, a ReLU's output stands in the residual's place.
    """
    x, weight, bias, _, _ = operands
    results = (
        torch.empty_like(x) if needs[0] else None,
        torch.empty_like(weight) if needs[1] and weight is not None else None,
        torch.empty_like(bias) if needs[2] and bias is not None else None,
        torch.empty_like(x) if needs[3] else None,
        statistics.new_empty((statistics.size(0), 2)) if needs[4] else None,
    )
    if not fill:
        return results
    if x.numel() == 0:
        return [None if result is None else result.zero_() for result in results]
    if grad.stride() != x.stride():
        grad = _layout.contiguous(grad, _layout.memory_format(x))
    given = totals is not None
    outputs = (*results[:4], totals) if given else results
    arguments = (*operands, *options, grad, statistics, gates, rectified, *outputs, given)
    if not _C.backward_into(*arguments):
        _dispatch("backward_into", arguments)
    return results
