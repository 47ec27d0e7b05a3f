"""InstanceNorm, under torch's three names."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnorm import functional
from torchnorm._core import compat
from torchnorm.layers import families
from torchnorm.layers.base import (
    ActivationArgument,
    TrackingLayer,
    like_statistics,
    refuse_under_opacus,
    require_plain_call,
)


class InstanceNormLayer(TrackingLayer, compat.InstanceNormBase):
    """Normalises each channel of each sample. The arguments and state dict are torch's."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._set_up(bias)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(
        self,
        input: Tensor,
        activation: ActivationArgument = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        channel_dim: int = 1,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(input) * scale + shift + residual); see functional.instance_norm.

        An unbatched input is a batch of one, which `channel_dim` counts in. Its residual, mask,
        scale and shift have no batch axis either.
        """
        if torch.jit.is_scripting():
            require_plain_call(activation, [residual, mask, scale, shift], channel_dim)
            return self._scripted(input)
        else:
            weight, bias, mean, var, _ = compat.batch_norm_tensors(self)
            if not (activation is residual is mask is scale is shift is None and channel_dim == 1):
                refuse_under_opacus(weight)
            unbatched = False
            if isinstance(input, Tensor):
                self._check_input_dim(input)
                unbatched = input.dim() == self._get_no_batch_dim()
                if unbatched:
                    given = (input, residual, mask, scale, shift)
                    input, residual, mask, scale, shift = (_batched(value) for value in given)
                self._check_channels(input, channel_dim)
            if mean is not None and not torch.compiler.is_compiling():
                self._widen_statistics()  # FSDP, for one, casts buffers behind our back
            output = functional.instance_norm(
                *(input, mean, var, weight, bias, self.training or not self.track_running_stats),
                *(self.momentum or 0.0, self.eps),
                activation=activation,
                residual=residual,
                mask=mask,
                channel_dim=channel_dim,
                scale=scale,
                shift=shift,
            )
            return output.squeeze(0) if unbatched else output

    def _check_channels(self, input: Tensor, channel_dim: int) -> None:
        """As in torch, a layer with no weight takes any number of channels, with a warning."""
        if torch.jit.is_tracing() or input.size(channel_dim) == self.num_features:
            return
        message = (
            f"the input has {input.size(channel_dim)} channels, which does not match "
            f"num_features ({self.num_features})"
        )
        if self.affine:
            raise ValueError(message)
        warnings.warn(f"{message}; with affine=False that number is not used", stacklevel=3)

    def _scripted(self, input: Tensor) -> Tensor:
        """forward() on torch's own operator, in the subset of Python that TorchScript takes."""
        self._check_input_dim(input)
        unbatched, mean = input.dim() == self._get_no_batch_dim(), self.running_mean
        output = F.instance_norm(
            input.unsqueeze(0) if unbatched else input,
            mean,
            self.running_var,
            like_statistics(self.weight, mean),
            like_statistics(self.bias, mean),
            self.training or not self.track_running_stats,
            0.0 if self.momentum is None else self.momentum,
            self.eps,
        )
        return output.squeeze(0) if unbatched else output


def _batched(value: Any) -> Any:
    return value.unsqueeze(0) if isinstance(value, Tensor) else value


class InstanceNorm1d(InstanceNormLayer, nn.InstanceNorm1d):
    """InstanceNorm for (N, C, L) or (C, L)."""


class InstanceNorm2d(InstanceNormLayer, nn.InstanceNorm2d):
    """InstanceNorm for (N, C, H, W) or (C, H, W)."""


class InstanceNorm3d(InstanceNormLayer, nn.InstanceNorm3d):
    """InstanceNorm for (N, C, D, H, W) or (C, D, H, W)."""


families.add(nn.InstanceNorm1d, InstanceNorm1d)
families.add(nn.InstanceNorm2d, InstanceNorm2d)
families.add(nn.InstanceNorm3d, InstanceNorm3d)
