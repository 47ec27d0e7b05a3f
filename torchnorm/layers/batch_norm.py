"""BatchNorm for any rank, and under torch's three names."""

from abc import ABCMeta

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnorm._core import activations, compat, route
from torchnorm._core.call import UNTRACKED, Operands, Ranks, Running, Settings, make
from torchnorm.layers.base import (
    HALF,
    ActivationArgument,
    TrackingLayer,
    like_statistics,
    require_plain_call,
)


class BatchNormLayer(TrackingLayer, compat.BatchNormBase):
    """All of BatchNorm but its place among torch's public classes."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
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

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _ranks(self) -> Ranks | None:
        return None

    # The extra arguments are not keyword-only because TorchScript would refuse that.
    def forward(
        self,
        input: Tensor,
        activation: ActivationArgument = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        channel_dim: int = 1,
    ) -> Tensor:
        """activation(norm(input) + residual); see torchnorm.functional.batch_norm."""
        if torch.jit.is_scripting():
            require_plain_call(activation, [residual, mask], channel_dim)
            return self._scripted(input)
        else:
            if isinstance(input, Tensor):
                self._check_input_dim(input)
            weight, bias, mean, var, batches = compat.batch_norm_tensors(self)
            running, batch_statistics = UNTRACKED, True
            if not self.training:
                running = make(Running, (mean, var, None, 0.0))
                batch_statistics = mean is None and var is None
            elif self.track_running_stats:
                if mean is not None and mean.dtype in HALF and not torch.compiler.is_compiling():
                    self._widen_statistics()  # FSDP, for one, casts buffers behind our back
                momentum = 0.0 if self.momentum is None and batches is None else self.momentum
                running = make(Running, (mean, var, batches, momentum))
            name, parameter, slopes = activations.parse(activation)
            ranks = self._ranks()
            return route.normalise(
                make(Operands, (input, weight, bias, residual, slopes, None, mask)),
                make(
                    Settings,
                    (self.eps, batch_statistics, None, channel_dim, name, parameter, ranks),
                ),
                running,
            )

    def _scripted(self, input: Tensor) -> Tensor:
        """forward() on torch's own operator, in the subset of Python that TorchScript takes."""
        self._check_input_dim(input)
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        weight, bias = like_statistics(self.weight, mean), like_statistics(self.bias, mean)
        if not self.training:
            return F.batch_norm(input, mean, var, weight, bias, mean is None, 0.0, self.eps)
        if not self.track_running_stats:
            return F.batch_norm(input, None, None, weight, bias, True, 0.0, self.eps)
        factor = 0.0 if self.momentum is None else float(self.momentum)
        if batches is not None:
            batches.add_(1)
            if self.momentum is None:
                factor = 1.0 / float(batches)
        return F.batch_norm(input, mean, var, weight, bias, True, factor, self.eps)


class BatchNorm(BatchNormLayer, nn.BatchNorm2d, metaclass=ABCMeta):
    """Batch normalisation of an input with 2 or more dimensions.

    The arguments, attributes and state dict are those of torch.nn.BatchNorm2d. It is a subclass of
    that, so that code which looks for torch's norms, to freeze them or to spare them weight decay,
    finds it.
    """


@BatchNorm.register
class BatchNorm1d(BatchNormLayer, nn.BatchNorm1d):
    """BatchNorm for (N, C) or (N, C, L)."""

    _check_input_dim = nn.BatchNorm1d._check_input_dim


class BatchNorm2d(BatchNorm):
    """BatchNorm for (N, C, H, W)."""

    _check_input_dim = nn.BatchNorm2d._check_input_dim


@BatchNorm.register
class BatchNorm3d(BatchNormLayer, nn.BatchNorm3d):
    """BatchNorm for (N, C, D, H, W)."""

    _check_input_dim = nn.BatchNorm3d._check_input_dim
