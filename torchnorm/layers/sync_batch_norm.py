"""SyncBatchNorm."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torchnorm._core.call import Ranks
from torchnorm.layers import families
from torchnorm.layers.batch_norm import (
    BatchNorm,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    BatchNormLayer,
)


class SyncBatchNormLayer(BatchNormLayer):
    """All of SyncBatchNorm but its place among torch's public classes."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """torchnorm.convert(module, sync=True), for the BatchNorm layers alone."""
        return families.synchronise(module, process_group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, such as a moving average's, shares the process group, which cannot be copied."""
        memo.setdefault(id(self.process_group), self.process_group)
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin

    def _ranks(self) -> Ranks | None:
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        group = dist.group.WORLD if self.process_group is None else self.process_group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"process_group must be a group that this rank is a member of, got {group!r}"
            )
        size = dist.get_world_size(group)
        return Ranks(group.group_name, size) if size > 1 else None


class SyncBatchNorm(SyncBatchNormLayer, BatchNorm):
    """BatchNorm whose training statistics are those of the whole batch, over all ranks.

    The arguments and state dict are those of torch.nn.SyncBatchNorm. It is not a subclass of that,
    because DistributedDataParallel refuses those on the CPU. In eval mode, or with
    torch.distributed not initialised, it is BatchNorm.
    """


# What convert(sync=True) makes. Code that finds or freezes layers by torch's types still sees them.
@SyncBatchNorm.register
class SyncBatchNorm1d(SyncBatchNormLayer, BatchNorm1d):
    """A SyncBatchNorm that is also an nn.BatchNorm1d."""


class SyncBatchNorm2d(SyncBatchNorm, BatchNorm2d):
    """A SyncBatchNorm for (N, C, H, W)."""


@SyncBatchNorm.register
class SyncBatchNorm3d(SyncBatchNormLayer, BatchNorm3d):
    """A SyncBatchNorm that is also an nn.BatchNorm3d."""


families.add(nn.BatchNorm1d, BatchNorm1d, SyncBatchNorm1d)
families.add(nn.BatchNorm2d, BatchNorm2d, SyncBatchNorm2d)
families.add(nn.BatchNorm3d, BatchNorm3d, SyncBatchNorm3d)
families.add(nn.SyncBatchNorm, None, SyncBatchNorm)
families.add(None, BatchNorm, SyncBatchNorm)
