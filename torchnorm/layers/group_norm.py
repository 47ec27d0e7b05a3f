"""GroupNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnorm import functional
from torchnorm._core import compat
from torchnorm.layers import families
from torchnorm.layers.base import ActivationArgument, Layer, refuse_under_opacus, require_plain_call


class GroupNorm(Layer, nn.GroupNorm):
    """Group normalisation, with the arguments, attributes and state dict of torch.nn.GroupNorm."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups <= 0:
            raise ValueError(f"num_groups must be positive, got {num_groups}")
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self._set_up(bias)

    def forward(
        self,
        input: Tensor,
        activation: ActivationArgument = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        channel_dim: int = 1,
        keep_dtype: bool = False,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(input) * scale + shift + residual); see functional.group_norm."""
        if torch.jit.is_scripting():
            require_plain_call(activation, [residual, mask, scale, shift], channel_dim)
            output = F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
            return output.to(input.dtype) if keep_dtype else output
        else:
            weight, bias = compat.weight_and_bias(self)
            if not (activation is residual is mask is scale is shift is None and channel_dim == 1):
                refuse_under_opacus(weight)
            return functional.group_norm(
                input,
                self.num_groups,
                weight,
                bias,
                self.eps,
                activation=activation,
                residual=residual,
                mask=mask,
                channel_dim=channel_dim,
                keep_dtype=keep_dtype,
                scale=scale,
                shift=shift,
            )


families.add(nn.GroupNorm, GroupNorm)
