"""Words the error for a bad call, before any state changes, in torch's type where it has one.

An ordinary call never comes here: the native code has taken it.
"""

from typing import Any

import torch
from torch import Tensor

from torchnorm._core.call import Call, Operands, Running, Settings

# For each dtype of the input, those that its parameters and running statistics may have.
VECTOR_DTYPES = {
    torch.float32: (torch.float32,),
    torch.float64: (torch.float64,),
    torch.float16: (torch.float16, torch.float32),
    torch.bfloat16: (torch.bfloat16, torch.float32),
}


def check(call: Call) -> Call:
    """Returns it with `channel_dim` counted from the front, and a channel axis in its mask."""
    operands, settings, running = call
    input, mask = operands.input, operands.mask
    axis = channel_axis(input, settings.channel_dim, settings.groups is not None)
    settings = settings._replace(channel_dim=axis)
    _numbers(settings, running)
    if not torch.jit.is_tracing():  # where sizes are tensors, and comparing them warns
        _channels(operands, settings, running)
        if operands.residual is not None:
            _residual(operands.residual, input)
        if mask is not None:
            _mask(mask, input, axis)
    if mask is not None:
        operands = operands._replace(mask=mask.unsqueeze(axis))
    return Call(operands, settings, running)


def channel_axis(input: Any, channel_dim: Any, grouped: bool) -> int:
    """Checks the input, and returns `channel_dim` counted from the front."""
    _tensor("input", input)
    rank = input.dim()
    if rank < 2:
        raise RuntimeError(f"input must have at least 2 dimensions, got shape {tuple(input.shape)}")
    if input.dtype not in VECTOR_DTYPES:
        raise NotImplementedError(
            f"input must be float32, float64, float16 or bfloat16, got {input.dtype}"
        )
    if not isinstance(channel_dim, int):
        raise TypeError(f"channel_dim must be an int, got {channel_dim!r}")
    if not -rank <= channel_dim < rank:
        raise IndexError(f"channel_dim must be in [{-rank}, {rank - 1}], got {channel_dim}")
    if grouped and channel_dim % rank == 0:
        raise ValueError(
            f"channel_dim must not be the batch axis of a GroupNorm or an InstanceNorm, "
            f"got {channel_dim}"
        )
    return channel_dim % rank


def _numbers(settings: Settings, running: Running) -> None:
    # Written so that NaN fails each test.
    eps, momentum = settings.eps, running.momentum
    if settings.batch_statistics:
        if not eps > 0:
            raise ValueError(f"eps must be positive during training, got {eps}")
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be in [0, 1], got {momentum}")
    elif not eps >= 0:
        raise ValueError(f"eps must be non-negative, got {eps}")
    if (running.mean is None) != (running.var is None):
        given = "running_mean" if running.var is None else "running_var"
        raise ValueError(
            f"running_mean and running_var must both be given, or neither; got {given}"
        )
    if running.mean is None and not settings.batch_statistics:
        raise RuntimeError(
            "running_mean and running_var must be given in evaluation mode, got None"
        )


def _channels(operands: Operands, settings: Settings, running: Running) -> None:
    input, axis, groups = operands.input, settings.channel_dim, settings.groups
    count = input.size(axis)
    if groups is not None and count % groups != 0:
        raise RuntimeError(f"num_groups must divide the input's {count} channels, got {groups}")
    alone = settings.batch_statistics and settings.ranks is None
    if alone and count != 0 and input.numel() == (groups or count):
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )
    for name, statistic in (("running_mean", running.mean), ("running_var", running.var)):
        _vector(name, statistic, input, axis)
        if statistic is not None and statistic.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} must not require a gradient: the layer does not give it one"
            )
    _vector("weight", operands.weight, input, axis)
    _vector("bias", operands.bias, input, axis)
    slopes = operands.slopes
    if slopes is not None and slopes.numel() == 1:
        slopes = slopes.flatten().expand(count)
    _vector("the weight of the PReLU", slopes, input, axis)


def _vector(name: str, value: Any, input: Tensor, channel_dim: int) -> None:
    """None, or a value for each channel."""
    if value is None:
        return
    _tensor(name, value)
    count = input.size(channel_dim)
    if value.shape != (count,):
        raise RuntimeError(
            f"{name} must have shape ({count},) for the {count} channels on axis "
            f"{channel_dim} of the input {tuple(input.shape)}, got {tuple(value.shape)}"
        )
    if value.dtype not in VECTOR_DTYPES[input.dtype]:
        expected = " or ".join(map(str, VECTOR_DTYPES[input.dtype]))
        raise RuntimeError(
            f"{name} must be {expected} for a {input.dtype} input, got {value.dtype}"
        )
    _device(name, value, input)


def matrix(name: str, value: Any, input: Tensor, channel_dim: int) -> None:
    """None, or a value for each sample and channel."""
    if value is None:
        return
    _tensor(name, value)
    expected = (input.size(0), input.size(channel_dim))
    if value.shape != expected:
        raise RuntimeError(
            f"{name} must have shape {expected}, a value for each sample and channel of the input "
            f"{tuple(input.shape)}, got {tuple(value.shape)}"
        )
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")
    _device(name, value, input)


def _mask(mask: Any, input: Tensor, channel_dim: int) -> None:
    _tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, got {mask.dtype}")
    expected = (*input.shape[:channel_dim], *input.shape[channel_dim + 1 :])
    if mask.shape != expected:
        raise ValueError(
            f"mask must have the input's shape without its channel axis, {expected}, "
            f"got {tuple(mask.shape)}"
        )
    _device("mask", mask, input)


def _residual(residual: Any, input: Tensor) -> None:
    _tensor("residual", residual)
    if not (residual.dim() == 0 and residual.is_cpu):
        _device("residual", residual, input)
    if residual.is_complex():
        raise TypeError(f"residual must have a real dtype, got {residual.dtype}")
    pairs = zip(reversed(residual.shape), reversed(input.shape), strict=False)
    if residual.shape != input.shape and any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise RuntimeError(
            f"residual must broadcast with the input's shape {tuple(input.shape)}, "
            f"got {tuple(residual.shape)}"
        )


def _tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def _device(name: str, value: Tensor, input: Tensor) -> None:
    if value.device != input.device:
        raise RuntimeError(
            f"{name} must be on the input's device {input.device}, got {value.device}"
        )
