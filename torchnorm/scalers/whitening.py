"""Uncorrelated features of unit variance."""

import math
from numbers import Integral, Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchnorm.scalers import _covariance, _projection, _spectrum
from torchnorm.scalers._affine import is_moderate, require_scalable
from torchnorm.scalers._covariance import Covariance
from torchnorm.scalers._fitted import Fit
from torchnorm.scalers._inputs import Table
from torchnorm.scalers._sklearn import setting
from torchnorm.scalers.base import Scaler

# A float32 sum stays within 1e-5 of the exact output while its terms, times the root of their
# number, are at most this large. The roundings outside the sum count as so many more terms.
_MAX_FLOAT32_GROWTH = 48
_OTHER_ROUNDINGS = 8
_RUNS = (256, 128, 64, 32, 16, 8)  # shorter ones are slower
# Blocks that need no copy are this much longer, since merging their summaries is not free.
_LONGER_IN_PLACE = 8


class Whitening(Scaler):
    """Centres the features and maps their covariance to the identity.

    A direction with no variance gives 0. Fitting refuses NaN.

    Args:
        method: "pca" gives the principal components, the largest first. "zca" rotates them back
            onto the features, so that the output resembles the input.
        n_components: how many components to keep, or the share of the variance, between 0 and 1,
            that they must exceed. None keeps one for each feature.
        ridge: the regulariser. This multiple of the features' mean variance is added to each
            component's, so that weak components are amplified less.
        channel_dim: the axis of the features. Statistics are taken over all the others.
    """

    _KIND = "Whitening"
    _SUMMARY = Covariance
    # f counts the features, k the components and o the outputs.
    _SHAPES: ClassVar = {
        "samples": "f",
        "mean": "f",
        "std": "f",
        "correlation": "ff",
        "resolution": "f",
        "components": "kf",
        "explained_variance": "k",
        "explained_variance_ratio": "k",
        "matrix": "of",
        "inverse": "fo",
    }
    _MIN_BLOCK_ROWS = 2048
    _MIXES_FEATURES = True
    method = setting("method")
    n_components = setting("n_components")
    ridge = setting("ridge")

    def __init__(
        self,
        method: str = "pca",
        n_components: int | float | None = None,
        *,
        ridge: float = 0.0,
        channel_dim: int = 1,
    ) -> None:
        super().__init__(
            method=method, n_components=n_components, ridge=ridge, channel_dim=channel_dim
        )

    def _check(self, method: Any, n_components: Any, ridge: Any) -> dict[str, Any]:
        if method not in ("pca", "zca"):
            raise ValueError(f"method must be 'pca' or 'zca', got {method!r}")
        if n_components is not None:
            counts = isinstance(n_components, Integral)
            number = isinstance(n_components, Real) and not isinstance(n_components, bool)
            if not (number and 0 < n_components < (math.inf if counts else 1)):
                raise ValueError(
                    "n_components must be None, a positive int or a share between 0 and 1, "
                    f"got {n_components!r}"
                )
            n_components = int(n_components) if counts else float(n_components)
        if not (isinstance(ridge, Real) and 0 <= float(ridge) < math.inf):
            raise ValueError(f"ridge must be a finite number, 0 or more, got {ridge!r}")
        return {"method": str(method), "n_components": n_components, "ridge": float(ridge)}

    @property
    def mean_(self) -> Tensor:
        return self._fitted("mean")

    @property
    def components_(self) -> Tensor:
        """The principal axes, as rows of unit length."""
        return self._fitted("components")

    @property
    def n_components_(self) -> int:
        return self.components_.size(0)

    @property
    def explained_variance_(self) -> Tensor:
        """The variance along each component, with n - 1 as the divisor."""
        return self._fitted("explained_variance")

    @property
    def explained_variance_ratio_(self) -> Tensor:
        return self._fitted("explained_variance_ratio")

    def _outputs(self) -> int:
        return self._buffer("matrix").size(0)

    def _names_out(self, names: list[str]) -> list[str]:
        return names if self.method == "zca" else [f"whitening{i}" for i in range(self._outputs())]

    def _require_enough(self, features: int) -> None:
        if isinstance(self.n_components, int) and self.n_components > features:
            raise ValueError(
                f"n_components must be at most the data's {features} features, "
                f"got {self.n_components}"
            )

    def _rows_to_measure(self, x: Tensor, axis: int) -> int:
        longer = _LONGER_IN_PLACE if _projection.reads_in_place(x) else 1
        return longer * super()._rows_to_measure(x, axis)

    def _measure(self, block: Table) -> Covariance:
        self._require_enough(block.features)
        return _covariance.measure(block)

    def _solve(self, summary: Covariance) -> Fit:
        self._require_enough(len(summary.std))
        require_scalable(_divisors(summary.std))
        spectrum = _spectrum.decompose(summary)
        variances = (spectrum.std / spectrum.std[0]).square_()
        ratio = (variances / variances.sum()).nan_to_num_(0.0)
        kept = self.n_components
        if isinstance(kept, float):
            kept = int((ratio.cumsum(0) <= kept).sum()) + 1
        if kept is not None:
            spectrum = _spectrum.Spectrum(*(part[:kept].clone() for part in spectrum))
        std, axes, whiten, colour = spectrum
        if self.ridge:
            added = self.ridge * variances.mean()
            growth = (1 + added / variances[:kept, None]).sqrt_().nan_to_num_(1.0)
            whiten, colour = whiten / growth, colour * growth
        zca = self.method == "zca"
        return {
            "components": axes,
            "explained_variance": std.square(),
            "explained_variance_ratio": ratio[:kept],
            "matrix": axes.T @ whiten if zca else whiten,
            "inverse": colour.T @ axes if zca else colour.T,
        }

    def _assess(self, fit: Fit) -> float:
        std = fit["std"]
        if not is_moderate(_divisors(std)):
            return 0
        # Strongly correlated features make an output the small difference of large terms.
        size = torch.linalg.vector_norm(fit["matrix"] * std, dim=1).max().item()
        features, terms = len(std), (_MAX_FLOAT32_GROWTH / max(size, 1e-3)) ** 2 - _OTHER_ROUNDINGS
        if features <= terms:
            return math.inf
        # A term is rounded in its run, and then in the sum of the runs. Measured, each of these
        # roundings weighs up to twice as much as one in a single long sum.
        return next((run for run in _RUNS if 2 * (run + features / run) <= terms), 0)

    def _maps_at_once(self, x: Tensor, axis: int, working: torch.dtype) -> bool:
        return _projection.kernel_serves(x, axis)

    def _map(self, x: Tensor, axis: int) -> Tensor:
        matrix = self._fitted("matrix")
        return _projection.project(x, axis, self.mean_, matrix, None, self._float32_run)

    def _unmap(self, y: Tensor, axis: int) -> Tensor:
        matrix = self._fitted("inverse")
        return _projection.project(y, axis, None, matrix, self.mean_, self._float32_run)


def _divisors(std: Tensor) -> Tensor:
    """1 for a constant feature."""
    return std + std.logical_not()
