"""The rules for the running statistics: when a pass updates them, and how, in torch operations.

csrc/common/passes.h has the same update for the kernels.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnorm._core import compat
from torchnorm._core.call import UNTRACKED, Running


class Moments(NamedTuple):
    """The columns of the kernels' statistics."""

    samples: Tensor  # how many values there were
    mean: Tensor
    variance: Tensor  # biased


class _Update(NamedTuple):
    sequence_number: int  # autograd's, when it was made
    moved: bool  # with a momentum of 0 it only counted


# By a buffer's storage: its last update in a pass that a checkpoint may repeat.
_updates: weakref.WeakKeyDictionary[Any, _Update] = weakref.WeakKeyDictionary()
# The same by a buffer's size, for compiled graphs, which may update a new copy of it in each pass.
_updates_of_copies: dict[int, _Update] = {}


def unless_repeated(running: Running, may_be_copies: bool = False) -> Running:
    """What a training pass is to update: nothing if it is known to repeat a pass that did.

    Only torch.utils.checkpoint is known to repeat. Other wrappers may leave the update to their
    second pass, and a forward pass in a backward hook may be a first one.
    """
    buffer = running.batches if running.mean is None else running.mean
    if not isinstance(buffer, Tensor) or compat.is_in_torch_func():
        return running
    storage, start = buffer.untyped_storage(), compat.start_of_repeated_pass()
    update = _Update(compat.next_sequence_number(), running.momentum != 0)
    if start is not None:
        last = _updates.get(storage) or (may_be_copies and _updates_of_copies.get(buffer.numel()))
        if not last or last.sequence_number <= start or last.moved < update.moved:
            return running
        # A checkpoint inside this one will repeat the pass again.
        update = _Update(max(last.sequence_number, update.sequence_number), last.moved)
    _updates[storage] = update
    if may_be_copies:
        _updates_of_copies[buffer.numel()] = update
    return running if start is None else UNTRACKED


def pool(moments: Moments, channels: int) -> Moments:
    """From each sample's own to what InstanceNorm tracks: the mean of the means, and of the
    unbiased variances. A sample that a mask leaves fewer than two values has no say."""
    samples, mean, variance = (column.reshape(-1, channels) for column in moments)
    counted = samples >= 2
    voters = counted.sum(0)

    def average(values: Tensor) -> Tensor:
        return torch.where(counted, values, 0.0).sum(0) / voters.clamp(min=1)

    # Of two values, the biased variance is half the unbiased one.
    unbiased = average(variance * (samples / (samples - 1)))
    return Moments(2 * voters.clamp(max=1).to(mean.dtype), average(mean), unbiased / 2)


def track(moments: Moments, running: Running) -> None:
    """Updates the running statistics if this pass is to, with no host synchronisation."""
    if not (torch.compiler.is_compiling() or compat.is_outside_checkpoints()):
        running = unless_repeated(running)
    if running.mean is None and running.batches is None:
        return
    if compat.is_in_torch_func() and not torch.compiler.is_compiling():
        mean, var, batches, momentum = running
        buffers = (None if t is None else t.detach() for t in (mean, var, batches))
        _UpdateInTorchFunc.apply(*moments, *buffers, momentum)
    else:
        _update(moments, running)


def _update(moments: Moments, running: Running) -> None:
    """Operation for operation the kernels', so that ranks on either route agree."""
    samples, mean, variance = moments
    counts = samples[:1] >= 2
    if running.mean is not None and running.var is not None:
        factor: Any = running.momentum
        if factor is None and running.batches is not None:
            factor = 1 / (running.batches + 1).to(mean.dtype)
        buffers = (running.mean.detach(), running.var.detach())
        new_mean, new_variance = (
            (old.to(mean.dtype) * (1 - factor) + new * factor).to(old.dtype)
            for old, new in zip(buffers, (mean, variance * (samples / (samples - 1))), strict=True)
        )
        sound = (samples >= 2) & new_mean.isfinite() & new_variance.isfinite()
        if running.momentum is None:  # one count serves all the channels of an average
            sound = counts = counts & sound.all()
        for old, new in zip(buffers, (new_mean, new_variance), strict=True):
            old.copy_(torch.where(sound, new, old))
    if running.batches is not None:
        running.batches.add_(counts.sum().to(running.batches.dtype))


class _UpdateInTorchFunc(torch.autograd.Function):
    """torch.func.grad forbids writing to a captured tensor, except in a Function's forward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(samples: Tensor, mean: Tensor, variance: Tensor, *running: Any) -> Tensor:
        _update(Moments(samples, mean, variance), Running(*running))
        return samples.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)
