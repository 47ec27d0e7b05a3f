"""The covariance of a stream of blocks, kept as deviations and correlations: these have no units,
so nothing overflows, and a small feature is as accurate as a large one."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm._core import kernels
from torchnorm.scalers import _blocks, _moments
from torchnorm.scalers._affine import affine

# How many float64 matrices of features x features a fit may hold at once, an earlier fit aside.
_MATRICES = 12
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Covariance(NamedTuple):
    samples: Tensor
    mean: Tensor
    std: Tensor
    correlation: Tensor  # 0 in the row and the column of a constant feature
    resolution: Tensor  # a scalar: the relative error of the data's own rounding


def measure(x: Tensor, axis: int) -> Covariance:
    features = x.size(axis)
    _require_memory(features, x.device)
    dtype = torch.promote_types(_blocks.exact_dtype(x.dtype), torch.float32)
    rows = x.movedim(axis, -1).to(dtype, memory_format=torch.contiguous_format)
    rows = rows.contiguous().view(-1, features)
    # These are as accurate as `dtype`. The float64 pass starts from them, and corrects them.
    samples, mean, std = _moments.measure(rows, 1)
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
    rounded = x.is_floating_point() and x.dtype != torch.float64
    resolution = torch.finfo(torch.float32 if rounded else torch.float64).eps / 2
    return Covariance(samples, mean, std, correlation, std.new_full((), resolution))


def merge(a: Covariance, b: Covariance) -> Covariance:
    moments, parts = _moments.merge(_moments.Moments(*a[:3]), _moments.Moments(*b[:3]))
    of_a, of_b, between = torch.stack(parts) * _reciprocal(moments.std)
    correlation = of_a.outer(of_a).mul_(a.correlation)
    correlation.addcmul_(of_b.outer(of_b), b.correlation).addr_(between, between)
    return Covariance(*moments, correlation, a.resolution.maximum(b.resolution))


def _reciprocal(std: Tensor) -> Tensor:
    return std.reciprocal().nan_to_num_(posinf=0.0)


def _standardised(rows: Tensor, centre: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased covariance of (rows - centre) * gain, in float64."""
    if rows.is_cpu and kernels.can_read(rows) and _C.serves_scalers():
        return _C.covariance(rows, centre, gain)
    values = affine(rows.double(), 1, centre, gain)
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
