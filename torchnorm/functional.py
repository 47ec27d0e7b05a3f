"""torch.nn.functional's normalisations, with torchnorm's call arguments."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torchnorm._core import activations, checks, reference, route, saving
from torchnorm._core.activations import Activation
from torchnorm._core.call import UNTRACKED, Call, Operands, Running, Settings

__all__ = ["batch_norm", "group_norm", "instance_norm"]

_HALF = (torch.float16, torch.bfloat16)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    channel_dim: int = 1,
) -> Tensor:
    """activation(batch_norm(input) + residual), in one kernel.

    Args:
        activation: "relu", "leaky_relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish",
            "sigmoid", "mish", "elu", or the matching torch.nn module, whose settings count; or an
            nn.PReLU, whose slopes get their gradient.
        residual: added before the activation.
        mask: boolean, the input's shape without its channel axis, True where a value counts.
            Elsewhere the input may hold anything, and the output and its gradients are 0.
        channel_dim: the axis of the channels.
    """
    if isinstance(input, Proxy):  # one node for torch.fx
        return handle_torch_function(batch_norm, (input,), **locals())
    if momentum is None:
        raise TypeError("momentum must be a number, got None; only a layer can count its batches")
    if isinstance(input, Tensor) and input.dim() == 1 and input.size(0) == 0:  # as torch allows
        return input * 1
    name, parameter, slopes = activations.parse(activation)
    return route.normalise(
        Operands(input, weight, bias, residual, slopes, None, mask),
        Settings(eps, bool(training), None, channel_dim, name, parameter),
        Running(running_mean, running_var, None, momentum),
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    channel_dim: int = 1,
    keep_dtype: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """activation(group_norm(input) * scale + shift + residual), in one kernel.

    See batch_norm for the other keywords.

    Args:
        keep_dtype: under a GPU's autocast the output is float32, as torch's is, unless this asks
            for the input's dtype. The statistics are equally accurate either way.
        scale, shift: each of shape (N, C), a value for each sample and channel.
    """
    if isinstance(input, Proxy):  # one node for torch.fx
        return handle_torch_function(group_norm, (input,), **locals())
    if not num_groups > 0:
        raise RuntimeError(f"num_groups must be positive, got {num_groups}")
    if isinstance(input, Tensor) and not input.is_cpu:
        input, weight, bias = autocast_for_group_norm(input, weight, bias, keep_dtype)
    name, parameter, slopes = activations.parse(activation)
    operands = Operands(input, weight, bias, residual, slopes, None, mask)
    settings = Settings(eps, True, num_groups, channel_dim, name, parameter)
    if scale is None and shift is None:
        return route.normalise(operands, settings)
    return modulated(Call(operands, settings), scale, shift)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    channel_dim: int = 1,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """activation(instance_norm(input) * scale + shift + residual), in one kernel.

    See batch_norm and group_norm for the keywords.
    """
    if isinstance(input, Proxy):  # one node for torch.fx
        return handle_torch_function(instance_norm, (input,), **locals())
    if momentum is None:
        raise TypeError("momentum must be a number, got None")
    axis, groups = checks.channel_axis(input, channel_dim, grouped=True), None
    if use_input_stats:
        shape = input.shape
        groups = max(int(shape[axis]), 1)
        if not torch.jit.is_tracing() and math.prod([*shape[1:axis], *shape[axis + 1 :]]) == 1:
            raise ValueError(
                f"Expected more than 1 spatial element when training, got input size {shape}"
            )
    name, parameter, slopes = activations.parse(activation)
    tracked = running_mean is not None or running_var is not None
    call = Call(
        Operands(input, weight, bias, residual, slopes, None, mask),
        Settings(eps, bool(use_input_stats), groups, axis, name, parameter),
        Running(running_mean, running_var, None, momentum) if tracked else UNTRACKED,
    )
    if scale is None and shift is None:
        return route.normalise(*call)
    return modulated(call, scale, shift)


def modulated(call: Call, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """The scale and the shift are folded into a weight and a bias for each sample."""
    (operands, settings, running), input = checks.check(call), call.operands.input
    axis, wide = settings.channel_dim, reference.wide(input.dtype)
    if not torch.jit.is_tracing():
        checks.matrix("scale", scale, input, axis)
        checks.matrix("shift", shift, input, axis)

    # The kernel for running statistics serves all samples alike. For hooks, see saving.must_unfuse.
    if settings.groups is None or (not is_dynamo_compiling() and saving.has_lossy_hooks()):
        alone = operands._replace(residual=None, slopes=None)
        z = route.run_checked(Call(alone, settings.without_activation(), running))
        z = reference.scale_and_shift(z, Operands(z, scale, shift), axis).to(input.dtype)
        return reference.epilogue(z, operands, settings)

    shape = (input.size(0), input.size(axis))
    weight = input.new_ones(shape, dtype=wide) if scale is None else scale.to(wide)
    bias = input.new_zeros(shape, dtype=wide) if shift is None else shift.to(wide)
    if operands.bias is not None:
        bias = torch.addcmul(bias, operands.bias, weight)
    if operands.weight is not None:
        weight = weight * operands.weight
    operands = operands._replace(weight=weight.contiguous(), bias=bias.contiguous())
    return route.run_checked(Call(operands, settings, running))


def autocast_for_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, keep_dtype: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """What a GPU's autocast does before torch's group_norm."""
    if input.is_cpu or input.is_meta or not torch.is_autocast_enabled(input.device.type):
        return input, weight, bias
    weight, bias = (None if t is None else _widened(t) for t in (weight, bias))
    return input if keep_dtype else _widened(input), weight, bias


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor
