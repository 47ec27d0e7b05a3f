"""The count, mean and deviation of each feature, at any magnitude and ignoring NaN."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torchnorm._core import kernels

# Values this near each other, relative to their size, differ only by float64's rounding.
ROUNDING = 10 * torch.finfo(torch.float64).eps


class Moments(NamedTuple):
    """float64 vectors. A feature with no values has a NaN mean and deviation.

    The deviation is the population's. Unlike the variance, it is in range whenever the data is.
    """

    samples: Tensor
    mean: Tensor
    std: Tensor

    def merge(self, other: "Moments") -> "Moments":
        return merge(self, other)[0]


def measure(x: Tensor, axis: int) -> Moments:
    """`x` is contiguous, and of a dtype that the kernels take."""
    if not kernels.can_read(x):
        return _measure_carefully(x, axis, range(x.size(axis)))
    samples, mean, variance = kernels.measure(x, axis).t().contiguous().unbind()
    moments = Moments(samples, mean, variance.sqrt())

    # Below `tiny` the kernel's squares may have underflowed. NaN fails both comparisons.
    tiny = 1e-140 if x.dtype == torch.float64 else 1e-15
    least, most = moments.std.aminmax()
    if least.item() > tiny and most.item() < torch.inf:
        return moments
    # Beside a mean that is not small, a difference is too large to underflow.
    sound = (moments.std > tiny) | (mean.abs() * torch.finfo(x.dtype).eps > tiny)
    doubtful = (~(sound & moments.std.isfinite())).nonzero().flatten()
    values = x if len(doubtful) == x.size(axis) else x.index_select(axis, doubtful)
    if values.count_nonzero():
        again = _measure_carefully(values, axis, doubtful.tolist())
        for vector, better in zip(moments, again, strict=True):
            vector[doubtful] = better
    return moments


def _measure_carefully(x: Tensor, axis: int, features: Sequence[int]) -> Moments:
    """`features` says which of the data's features `x` holds."""
    values = x.movedim(axis, 0).to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    values = values.flatten(1)
    samples = (values == values).sum(1, keepdim=True).double()
    size = values.abs().nan_to_num_(0.0, torch.inf).amax(1, keepdim=True)
    if size.isinf().any():
        refuse_infinity(features[int(size.argmax())])
    # Dividing by a power of two is exact, and keeps sums and squares in range.
    unit = size.clamp(min=2.0**-1000)
    unit = unit / (2 * unit.frexp().mantissa)
    values /= unit
    # Centring twice removes what rounding left of a large mean.
    rough = values.nansum(1, keepdim=True) / samples
    miss = values.sub_(rough).nansum(1, keepdim=True) / samples
    variance = values.sub_(miss).square_().nansum(1, keepdim=True) / samples
    return Moments(
        samples.flatten(), ((rough + miss) * unit).flatten(), (variance.sqrt() * unit).flatten()
    )


def refuse_infinity(feature: int) -> NoReturn:
    raise ValueError(f"data must not hold an infinity, got one in feature {feature}")


def merge(a: Moments, b: Moments) -> tuple[Moments, tuple[Tensor, Tensor, Tensor]]:
    """Also the parts of the merged deviation, whose squares add up: within `a`, within `b`, and
    between them."""
    samples = a.samples + b.samples
    share = b.samples / samples
    root_a, root_b = (a.samples / samples).sqrt_(), share.sqrt()
    start = a.mean.nan_to_num()
    gap = b.mean.nan_to_num() - start
    std_a, std_b = (side.std.nan_to_num(posinf=torch.inf) for side in (a, b))
    parts = (std_a.mul_(root_a), std_b.mul_(root_b), gap * root_a * root_b)
    std = parts[0].hypot(parts[1]).hypot_(parts[2])
    return Moments(samples, start.addcmul_(gap, share), std), parts
