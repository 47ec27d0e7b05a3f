"""The covariance of a stream of blocks, kept as deviations and correlations: these have no units,
so nothing overflows, and a small feature is as accurate as a large one."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm.scalers import _blocks, _moments
from torchnorm.scalers._affine import affine
from torchnorm.scalers._inputs import Table

# How many float64 matrices of features x features a fit may hold at once, an earlier fit aside.
_MATRICES = 12
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Covariance(NamedTuple):
    samples: Tensor
    mean: Tensor
    std: Tensor
    correlation: Tensor  # 0 in the row and the column of a constant feature
    resolution: Tensor  # the relative error of each feature's own rounding

    def merge(self, other: "Covariance") -> "Covariance":
        moments, parts = _moments.merge(_moments.Moments(*self[:3]), _moments.Moments(*other[:3]))
        own, others, between = torch.stack(parts) * _reciprocal(moments.std)
        correlation = own.outer(own).mul_(self.correlation)
        correlation.addcmul_(others.outer(others), other.correlation).addr_(between, between)
        return Covariance(*moments, correlation, self.resolution.maximum(other.resolution))


def measure(block: Table) -> Covariance:
    x, axis = block.values, block.axis
    features = x.size(axis)
    _require_memory(features, x.device)
    dtype = torch.promote_types(_blocks.exact_dtype(x.dtype), torch.float32)
    x = x.to(dtype).contiguous()
    rows = x.movedim(axis, -1).reshape(-1, features)
    # These are as accurate as `dtype`. The float64 pass starts from them, and corrects them.
    samples, mean, std = _moments.measure(x, axis)
    if samples.min().item() < len(rows):
        raise ValueError(
            f"data must not hold NaN, got it in feature {int(samples.argmin())}: whitening mixes "
            "the features, so fill in or drop the rows with missing values first"
        )
    miss, covariance = _standardised(rows, mean, _reciprocal(std))
    growth = covariance.diagonal().sqrt()
    growth += growth == 0
    correlation = covariance.div_(growth.outer(growth))
    mean, std = mean.addcmul(miss, std), std * growth
    # A half type's rounding is too coarse to tell from real variance, and counts as float32's.
    resolution = std.new_tensor([2.0**-24 if rounded else 2.0**-53 for rounded in block.rounded])
    return Covariance(samples, mean, std, correlation, resolution.expand(features))


def _reciprocal(std: Tensor) -> Tensor:
    return std.reciprocal().nan_to_num_(posinf=0.0)


def _standardised(rows: Tensor, centre: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased covariance of (rows - centre) * gain, in float64."""
    if _blocks.has_own_kernels(rows):
        return _C.covariance(rows, centre, gain)
    values = affine(rows.double().contiguous(), 1, centre, gain)
    mean = values.mean(0)
    return mean, torch.addmm(mean.outer(mean), values.T, values, beta=-1, alpha=1 / len(rows))


def _require_memory(features: int, device: torch.device) -> None:
    """Linux grants more memory than it has, and kills the process that then uses it."""
    needed = _MATRICES * 8 * features**2
    if needed > 1 << 26 and needed > (capacity := _capacity(device)):
        raise torch.OutOfMemoryError(
            f"whitening {features} features needs about {needed / 2**30:,.1f} GiB of memory for "
            f"their covariance and its decomposition, and {device} has {capacity / 2**30:,.1f} "
            "GiB; check channel_dim, or whiten fewer features, such as patches of an image"
        )


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
