"""A BatchNorm whose statistics, weight and bias are all fixed."""

from typing import Any

import torch
from torch import Tensor

from torchnorm._core import activations, compat, reference, route
from torchnorm._core.call import Operands, Running, Settings
from torchnorm.layers.base import ActivationArgument, TrackingLayer, require_plain_call


class FrozenBatchNorm2d(TrackingLayer):
    """A drop-in for torchvision.ops.FrozenBatchNorm2d, with its arguments and state dict.

    Its four vectors are buffers, and `train()` changes nothing. With no activation, or a
    piecewise-linear one, it keeps at most a bit of each element for the backward pass.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("weight", torch.ones(num_features))
        self.register_buffer("bias", torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self._set_up()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.running_mean.zero_()
        self.running_var.fill_(1)

    def forward(
        self,
        input: Tensor,
        activation: ActivationArgument = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        channel_dim: int = 1,
        keep_dtype: bool = False,
    ) -> Tensor:
        """activation(norm(input) + residual); see torchnorm.functional.batch_norm.

        As torchvision's does, it gives a half-precision input the dtype of its weight, unless
        `keep_dtype` asks for the input's.
        """
        if torch.jit.is_scripting():
            require_plain_call(activation, [residual, mask], channel_dim)
            output = self._scripted(input)
            return output.to(input.dtype) if keep_dtype else output
        else:
            weight, bias, mean, var = self._vectors()
            if isinstance(input, Tensor):
                if input.dim() != 4:
                    input = self._as_batch(input, channel_dim)
                if input.dtype != weight.dtype:
                    if not keep_dtype:
                        input = input.to(torch.promote_types(input.dtype, weight.dtype))
                    wide = reference.wide(input.dtype)
                    weight, bias, mean, var = (t.to(wide) for t in (weight, bias, mean, var))
            name, parameter, slopes = activations.parse(activation)
            return route.normalise(
                Operands(input, weight, bias, residual, slopes, None, mask),
                Settings(self.eps, False, None, channel_dim, name, parameter),
                Running(mean, var),
            )

    def _vectors(self) -> tuple[Any, ...]:
        """Module.__getattr__ would be a quarter of a small input's time."""
        buffers = compat.own_buffers(self)
        if "weight" in buffers and "bias" in buffers:
            return tuple(
                buffers[name] for name in ("weight", "bias", "running_mean", "running_var")
            )
        return self.weight, self.bias, self.running_mean, self.running_var

    def _as_batch(self, input: Tensor, channel_dim: int) -> Tensor:
        """By broadcasting, torchvision's layer takes one image, and returns a batch of one."""
        if input.dim() != 3 or channel_dim != 1:
            raise ValueError(f"expected 4D input (got {input.dim()}D input)")
        return input.unsqueeze(0)

    def _scripted(self, input: Tensor) -> Tensor:
        gain = self.weight / (self.running_var + self.eps).sqrt()
        output = (input - self.running_mean.view(1, -1, 1, 1)) * gain.view(-1, 1, 1)
        dtype = torch.promote_types(input.dtype, self.weight.dtype)
        return (output + self.bias.view(-1, 1, 1)).to(dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)  # a BatchNorm's state dict will do
        super()._load_from_state_dict(state_dict, prefix, *others)

    def extra_repr(self) -> str:
        return f"{len(self.running_mean)}, eps={self.eps}"
