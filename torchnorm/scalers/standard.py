"""Zero mean and unit variance for each feature."""

from typing import Any, ClassVar

from torch import Tensor

from torchnorm.scalers import _blocks, _moments
from torchnorm.scalers._affine import affine, is_moderate
from torchnorm.scalers._fitted import Fit
from torchnorm.scalers._inputs import Table
from torchnorm.scalers._moments import Moments
from torchnorm.scalers._sklearn import setting
from torchnorm.scalers.base import Scaler, require_flag


class StandardScaler(Scaler):
    """(x - mean) / std, with the population's deviation. A constant feature is not divided.

    NaN is ignored in fitting, and passes through.

    Args:
        with_mean: whether to subtract the mean.
        with_std: whether to divide by the deviation.
        channel_dim: the axis of the features. Statistics are taken over all the others.
    """

    _KIND = "StandardScaler"
    _SUMMARY = Moments
    _SHAPES: ClassVar = dict.fromkeys((*Moments._fields, "divisor"), "f")
    with_mean = setting("with_mean")
    with_std = setting("with_std")

    def __init__(
        self, with_mean: bool = True, with_std: bool = True, *, channel_dim: int = 1
    ) -> None:
        super().__init__(with_mean=with_mean, with_std=with_std, channel_dim=channel_dim)

    def _check(self, **flags: Any) -> dict[str, Any]:
        return {name: require_flag(name, value) for name, value in flags.items()}

    @property
    def mean_(self) -> Tensor:
        return self._fitted("mean")

    @property
    def var_(self) -> Tensor:
        return self._fitted("std").square()

    @property
    def scale_(self) -> Tensor:
        """The deviation, or 1 for a constant feature."""
        return self._fitted("divisor")

    def _measure(self, block: Table) -> Moments:
        return _moments.measure(_blocks.for_kernels(block.values), block.axis)

    def _solve(self, summary: Moments) -> Fit:
        constant = summary.std <= summary.mean.abs().mul_(_moments.ROUNDING)
        return {"divisor": summary.std.masked_fill(constant, 1.0)}

    def _assess(self, fit: Fit) -> float:
        return is_moderate(fit["divisor"])

    def _map(self, x: Tensor, axis: int) -> Tensor:
        gain = self.scale_.reciprocal() if self.with_std else None
        return affine(x, axis, self.mean_ if self.with_mean else None, gain)

    def _unmap(self, y: Tensor, axis: int) -> Tensor:
        gain = self.scale_ if self.with_std else None
        return affine(y, axis, None, gain, self.mean_ if self.with_mean else None)
