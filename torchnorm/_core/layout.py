"""The two memory orders that the kernels walk: contiguous, and channels_last."""

import contextlib

import torch
from torch import Tensor, nn

from torchnorm import _C
from torchnorm._core import compat
from torchnorm._core.call import Operands

PLAIN = (Tensor, nn.Parameter)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def order_of(x: Tensor, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[x.dim()] if channels_last else torch.contiguous_format


def memory_format(x: Tensor, grouped: bool = False) -> torch.memory_format:
    """The output's, as torch chooses it: channels_last if `x` is, or is a slice of what is.

    torch's GroupNorm also minds the strides of axes of size one, and its BatchNorm does not.
    """
    if x.is_contiguous() or x.dim() not in _CHANNELS_LAST:
        return torch.contiguous_format
    reach = 1
    for axis in [1, *range(x.dim() - 1, 1, -1), 0]:  # from the innermost out
        if grouped or x.size(axis) != 1:
            if x.stride(axis) < reach:
                return torch.contiguous_format
            reach = x.stride(axis) * x.size(axis)
    return torch.contiguous_format if x.size(1) == 1 else _CHANNELS_LAST[x.dim()]


def dense(operands: Operands, order: torch.memory_format) -> Operands:
    """With the input, residual and mask as the kernels walk them."""
    residual, mask = operands.residual, operands.mask
    return operands._replace(
        input=operands.input.contiguous(memory_format=order),
        residual=None if residual is None else residual.contiguous(memory_format=order),
        mask=None if mask is None else mask.contiguous(memory_format=order),
    )


def ordinary(tensor: Tensor) -> Tensor:
    """The same values in a plain tensor whose memory holds them. It is differentiable."""
    tensor = compat.unwrap_if_escaped(tensor)
    if type(tensor) not in PLAIN and compat.only_carries_metadata(tensor):
        tensor = tensor.as_subclass(Tensor)
    return tensor.clone() if tensor.is_neg() or compat.is_lazy_zero(tensor) else tensor


def conform(
    tensor: Tensor, order: torch.memory_format, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A plain, dense tensor, copied only if need be. It is not differentiable."""
    if type(tensor) in PLAIN and (tensor.dtype, tensor.device) == (dtype, device):
        tensor = ordinary(tensor)
        if tensor.is_contiguous(memory_format=order):
            return tensor
    copy = torch.empty(tensor.shape, dtype=dtype, device=device, memory_format=order)
    with contextlib.suppress(_C.Refusal):  # ours is the faster from one order to the other
        if _C.transpose_into(tensor, copy):
            return copy
    copy.copy_(tensor)
    return copy


def arrange(y: Tensor, order: torch.memory_format) -> Tensor:
    """y.contiguous(memory_format=order), which also works under vmap and for a batch of one."""
    if order == torch.contiguous_format:
        return y.contiguous()
    moved = y.movedim(1, -1)
    return moved.contiguous().flatten().view(moved.shape).movedim(-1, 1)
