"""The two memory orders that the kernels walk: contiguous, and channels_last."""

import itertools

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm._call import Operands

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(x: Tensor) -> torch.memory_format:
    """The output's: channels_last if `x` is, or is a slice of a tensor that is."""
    if x.is_contiguous() or x.dim() not in _CHANNELS_LAST:
        return torch.contiguous_format
    channels_last = _CHANNELS_LAST[x.dim()]
    # vmap does not take this question; the slower test below gives the same answer.
    if not torch._C._are_functorch_transforms_active() and x.is_contiguous(
        memory_format=channels_last
    ):
        return channels_last
    inside_out = [1, *range(x.dim() - 1, 1, -1), 0]
    strides = [x.stride(axis) for axis in inside_out if x.size(axis) != 1]
    rising = all(a < b for a, b in itertools.pairwise([0, *strides]))
    return channels_last if rising and x.size(1) != 1 else torch.contiguous_format


def contiguous(x: Tensor, order: torch.memory_format) -> Tensor:
    """x.contiguous(memory_format=order), faster from one order to the other. Not differentiable."""
    if x.is_contiguous(memory_format=order):
        return x
    copy = torch.empty_like(x, memory_format=order)
    return copy if _C.transpose_into(x, copy) else copy.copy_(x)


def dense(operands: Operands, order: torch.memory_format) -> Operands:
    """With the input, residual and mask as the kernels walk them."""
    x, weight, bias, residual, mask = operands
    if residual is not None:
        residual = residual.contiguous(memory_format=order)
    if mask is not None:
        mask = mask.contiguous(memory_format=order)
    return x.contiguous(memory_format=order), weight, bias, residual, mask


def arrange(y: Tensor, order: torch.memory_format) -> Tensor:
    """y.contiguous(memory_format=order), which also works under vmap and for a batch of one."""
    if order == torch.contiguous_format:
        return y.contiguous()
    moved = y.movedim(1, -1)
    return moved.contiguous().flatten().view(moved.shape).movedim(-1, 1)
