"""Each feature mapped linearly onto a range."""

import math
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm.scalers import _blocks, _moments
from torchnorm.scalers._affine import affine, arithmetic_dtype, is_moderate
from torchnorm.scalers._fitted import Fit
from torchnorm.scalers._inputs import Table
from torchnorm.scalers._sklearn import setting
from torchnorm.scalers.base import Scaler, require_flag


class Extremes(NamedTuple):
    """float64 vectors. A feature with no values has NaN for both ends."""

    samples: Tensor  # NaN included, as in scikit-learn
    low: Tensor
    high: Tensor

    def merge(self, other: "Extremes") -> "Extremes":
        samples = self.samples + other.samples
        return Extremes(samples, self.low.fmin(other.low), self.high.fmax(other.high))


class MinMaxScaler(Scaler):
    """Maps each feature's least and greatest value to the ends of `feature_range`.

    The data that was fitted never lands outside the range, whatever the rounding. A constant
    feature is not divided. NaN is ignored in fitting, and passes through.

    Args:
        feature_range: the two ends, the lower first.
        clip: whether to hold new data inside the range too.
        channel_dim: the axis of the features. Statistics are taken over all the others.
    """

    _KIND = "MinMaxScaler"
    _SUMMARY = Extremes
    _SHAPES: ClassVar = dict.fromkeys((*Extremes._fields, "divisor"), "f")
    feature_range = setting("feature_range")
    clip = setting("clip")

    def __init__(
        self,
        feature_range: tuple[float, float] = (0, 1),
        *,
        clip: bool = False,
        channel_dim: int = 1,
    ) -> None:
        super().__init__(feature_range=feature_range, clip=clip, channel_dim=channel_dim)

    def _check(self, feature_range: Any, clip: Any) -> dict[str, Any]:
        ends: Any = list(feature_range) if isinstance(feature_range, (tuple, list)) else []
        if len(ends) != 2 or not all(isinstance(end, Real) for end in ends):
            raise TypeError(f"feature_range must be a pair of numbers, got {feature_range!r}")
        ends = tuple(map(float, ends))
        if not 0 < ends[1] - ends[0] < math.inf:
            raise ValueError(
                f"feature_range must be finite, with the lower end first, got {feature_range!r}"
            )
        return {"feature_range": ends, "clip": require_flag("clip", clip)}

    @property
    def data_min_(self) -> Tensor:
        return self._fitted("low")

    @property
    def data_max_(self) -> Tensor:
        return self._fitted("high")

    @property
    def data_range_(self) -> Tensor:
        return self.data_max_ - self.data_min_

    @property
    def scale_(self) -> Tensor:
        """The output is x * scale_ + min_."""
        bottom, top = self.feature_range
        return (top - bottom) / self._fitted("divisor")

    @property
    def min_(self) -> Tensor:
        return self.feature_range[0] - self.data_min_ * self.scale_

    def _measure(self, block: Table) -> Extremes:
        x, axis = _blocks.for_kernels(block.values), block.axis
        low, high = _extremes(x, axis)
        if not math.isfinite((high - low).sum().item()):
            infinite = (low == -math.inf) | (high == math.inf)
            if infinite.any():
                _moments.refuse_infinity(int(infinite.nonzero()[0]))
            low, high = (end.nan_to_num(posinf=math.nan, neginf=math.nan) for end in (low, high))
        return Extremes(torch.full_like(low, x.numel() // x.size(axis)), low, high)

    def _solve(self, summary: Extremes) -> Fit:
        spread = summary.high - summary.low
        constant = spread <= summary.high.abs().mul_(_moments.ROUNDING)
        # The rounding noise of a huge constant must stay inside the range too.
        return {"divisor": spread.clamp_(min=constant)}

    def _assess(self, fit: Fit) -> float:
        bottom, top = self.feature_range
        moderate_range = top - bottom > 2.0**-60 and max(-bottom, top) < 2.0**60
        return is_moderate(fit["divisor"]) and moderate_range

    def _map(self, x: Tensor, axis: int) -> Tensor:
        bottom, top = self.feature_range
        # The greatest value becomes r * (1 / r) for the rounded r, which never rounds above 1.
        gain = self._fitted("divisor").to(arithmetic_dtype(x)).reciprocal()
        shift = None
        if (bottom, top) != (0, 1):
            # Another range takes four more roundings, and a margin for them.
            shift = torch.full_like(gain, bottom)
            width = torch.full_like(gain, top) - shift
            gain = gain * width * (1 - 3 * torch.finfo(gain.dtype).eps)
        y = affine(x, axis, self.data_min_, gain, shift)
        return y.clamp(bottom, top) if self.clip else y

    def _unmap(self, y: Tensor, axis: int) -> Tensor:
        bottom, top = self.feature_range
        low, gain = self.data_min_, self._fitted("divisor") / (top - bottom)
        return affine(y, axis, torch.full_like(low, bottom), gain, low)


def _extremes(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Over all axes but `axis`, skipping NaN. A feature with no values gets (inf, -inf)."""
    if _blocks.has_own_kernels(x):
        ranges = _C.extremes(x, axis)
        return ranges[:, 0], ranges[:, 1]
    axes, inf = [other for other in range(x.dim()) if other != axis], math.inf
    low, high = x.amin(axes), x.amax(axes)
    if low.isnan().any():
        low = x.nan_to_num(inf, inf, -inf).amin(axes)
        high = x.nan_to_num(-inf, inf, -inf).amax(axes)
    return low.double(), high.double()
