"""timm's layers that hold an activation. Imported only once timm is in use.

Pickled models name this module, so it stays here and not among the integrations.

Each is a subclass of timm's, which is what timm's freezing, pruning and SyncBatchNorm conversion
look for in order to carry `drop` and `act` over.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from timm.layers import activations, norm_act
from torch import Tensor, nn

from torchnorm import functional
from torchnorm._core import compat
from torchnorm._core.activations import MODULES
from torchnorm.layers import families
from torchnorm.layers.batch_norm import BatchNorm, BatchNorm2d
from torchnorm.layers.frozen_batch_norm import FrozenBatchNorm2d
from torchnorm.layers.group_norm import GroupNorm
from torchnorm.layers.sync_batch_norm import SyncBatchNorm, SyncBatchNorm2d

MODULES |= {
    activations.GELU: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.HardSwish: "hardswish",
    activations.Mish: "mish",
    activations.PReLU: "prelu",
    activations.Sigmoid: "sigmoid",
    activations.Swish: "silu",
}


def _is_watched(module: nn.Module) -> bool:
    """Whether anything would notice that the module was never called."""
    return compat.has_hooks(module) or "forward" in module.__dict__


class _NormAct(nn.Module):
    if TYPE_CHECKING:  # TorchScript would read these
        drop: nn.Module
        act: nn.Module

    def _unfused_because(self) -> str | None:
        """Asked on every call, since hooks come and go."""
        if type(self.drop) is not nn.Identity:
            return "`drop` comes before it"
        if type(self.act) not in MODULES:
            return "the kernels do not have it"
        if _is_watched(self.drop) or _is_watched(self.act):
            return "`act` or `drop` has a hook"
        if compat.is_exporting():
            return "the exported graph is to be timm's"
        return None

    def fusion_note(self) -> str:
        name, reason = type(self.act).__name__, self._unfused_because()
        return f"{name} is not fused: {reason}" if reason else f"{name} is fused"


class BatchNormAct2d(_NormAct, norm_act.BatchNormAct2d, BatchNorm2d):
    """timm's BatchNormAct2d in one kernel."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if torch.jit.is_scripting():
            return self.act(self.drop(self._scripted(x)))
        else:
            if self._unfused_because():
                return self.act(self.drop(BatchNorm.forward(self, x)))
            return BatchNorm.forward(self, x, self.act)


class SyncBatchNormAct2d(BatchNormAct2d, SyncBatchNorm2d):
    """What convert(sync=True) makes of timm's BatchNormAct2d."""


class SyncBatchNormAct(BatchNormAct2d, SyncBatchNorm):
    """What convert(sync=True) makes of timm's SyncBatchNormAct."""

    _check_input_dim = SyncBatchNorm._check_input_dim


class GroupNormAct(_NormAct, norm_act.GroupNormAct, GroupNorm):
    """timm's GroupNormAct in one kernel."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if torch.jit.is_scripting():
            z = F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
            return self.act(self.drop(z))
        else:
            # timm's set_fast_norm() asks for the autocast dtype in place of float32.
            narrow = bool(self._fast_norm) and torch.is_autocast_enabled(x.device.type)
            if narrow:
                x = x.to(torch.get_autocast_dtype(x.device.type))
            fused = not self._unfused_because()
            z = functional.group_norm(
                *(x, self.num_groups, self.weight, self.bias, self.eps),
                activation=self.act if fused else None,
                keep_dtype=narrow,
            )
            return z if fused else self.act(self.drop(z))


class FrozenBatchNormAct2d(_NormAct, norm_act.FrozenBatchNormAct2d, FrozenBatchNorm2d):
    """timm's FrozenBatchNormAct2d in one kernel."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if torch.jit.is_scripting():
            return self.act(self.drop(self._scripted(x)))
        else:
            if self._unfused_because():
                return self.act(self.drop(FrozenBatchNorm2d.forward(self, x)))
            return FrozenBatchNorm2d.forward(self, x, self.act)


families.add(norm_act.BatchNormAct2d, BatchNormAct2d, SyncBatchNormAct2d)
families.add(norm_act.SyncBatchNormAct, None, SyncBatchNormAct)
families.add(norm_act.GroupNormAct, GroupNormAct)
families.add(norm_act.FrozenBatchNormAct2d, FrozenBatchNormAct2d)
