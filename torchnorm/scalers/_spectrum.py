"""The principal axes of a covariance, and the maps that whiten along them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchnorm.scalers._covariance import Covariance
from torchnorm.scalers._moments import ROUNDING

_EPS = torch.finfo(torch.float64).eps
# eigh errs by about eps times the largest eigenvalue, so up to here each has 8 correct digits.
_MAX_DIRECT_CONDITION = 1e7
# How far a feature may be moved to settle a dependence: so many of its roundings, or this share of
# its deviation, and never more than so many times the amount by which the dependence is broken.
_MAX_ROUNDINGS = 4
_NEGLIGIBLE = 1e-14
_MAX_LEVERAGE = 1e4


class Spectrum(NamedTuple):
    """Row k of each matrix belongs to the k-th largest variance. Where that is 0, so are the rows
    of `whiten` and `colour`."""

    std: Tensor
    axes: Tensor
    whiten: Tensor  # axes / std
    colour: Tensor  # axes * std


def decompose(covariance: Covariance) -> Spectrum:
    """With n - 1 as the divisor, and each axis signed so that its largest entry is positive."""
    samples, mean, std, correlation, resolution = covariance
    count, features = int(samples[0]), std.size(0)
    # How far rounding may have moved a value of each feature.
    noise = resolution * mean.hypot(std)
    varies = std > noise.maximum(ROUNDING * mean.abs())
    std = std * varies * (count / max(count - 1, 1)) ** 0.5

    spectrum = None
    if count > features and varies.all():
        spectrum = _directly(std, correlation, noise)
    if spectrum is None:
        spectrum = _through_correlation(std, correlation, noise, count - 1)

    # Entries that tie must not leave the sign to rounding, so the first of them decides.
    sizes = spectrum.axes.abs()
    leading = sizes.minimum(sizes.amax(1, keepdim=True) * (1 - 1e-9)).argmax(1, keepdim=True)
    signs = spectrum.axes.gather(1, leading).sign()
    return Spectrum(spectrum.std, *(matrix.mul_(signs) for matrix in spectrum[1:]))


def _directly(std: Tensor, correlation: Tensor, noise: Tensor) -> Spectrum | None:
    """One eigh of the covariance, or None if that is not accurate enough."""
    least, unit = (end.item() for end in std.aminmax())
    if (least / unit) ** 2 * _MAX_DIRECT_CONDITION < 1:
        return None
    relative = std / unit
    values, vectors = torch.linalg.eigh(relative.outer(relative).mul_(correlation))
    floor = max(values[-1].item() / _MAX_DIRECT_CONDITION, (noise.max().item() / unit) ** 2)
    if not values[0].item() > floor:
        return None
    spread, axes = values.flip(0).sqrt_().mul_(unit), vectors.T.flip(0)
    return Spectrum(spread, axes, axes / spread[:, None], axes * spread[:, None])


def _through_correlation(
    std: Tensor, correlation: Tensor, noise: Tensor, max_rank: int
) -> Spectrum:
    """For features of very different scales, or with directions of no variance.

    The correlation matrix, in which scales play no part, decides the rank and gives one whitening.
    An SVD only rotates that onto the principal axes, so its errors leave the output white.
    """
    features, varying = len(std), int(std.count_nonzero())
    # An SVD is most accurate with the largest rows first.
    order = std.argsort(descending=True, stable=True)
    live = order[:varying]
    spread, axes = torch.zeros_like(std), torch.zeros_like(correlation)
    whiten, colour = torch.zeros_like(axes), torch.zeros_like(axes)
    axes[varying:].scatter_(1, order[varying:, None], 1.0)
    if varying == 0:
        return Spectrum(spread, axes, whiten, colour)

    # Until the SVD, each feature's unit is its deviation.
    scale = std[live]
    noise = noise[live] / scale
    values, vectors = torch.linalg.eigh(correlation[live][:, live])
    # What rounding alone could have put in each direction: the arithmetic's, and the data's.
    floor = max(features, 1000) * _EPS * values[-1] + noise**2 @ vectors**2
    real = values > floor
    real[: max(varying - max_rank, 0)] = False
    roots, kept = values[real].flip(0).sqrt(), vectors[:, real].flip(1)
    rank = len(roots)
    factor, inverse = kept * roots, (kept / roots).T  # factor @ factor.T is the correlation

    if rank < varying:
        # So few rows satisfy their dependences exactly, however they were rounded.
        exact = rank == max_rank
        null, slack = vectors[:, ~real], values[~real]
        slack *= slack > (torch.inf if exact else 4 * features * _EPS * values[-1])
        leak = inverse @ _corrections(null, slack, scale, None if exact else noise)
        # The corrections add a little variance to the outputs, which this takes out again.
        added = torch.linalg.cholesky((leak * slack) @ leak.T + torch.ones_like(roots).diag())
        inverse = torch.linalg.solve_triangular(added, inverse - leak @ null.T, upper=False)
        factor = factor @ added

    left, singular, rotation = torch.linalg.svd(factor * (scale / scale[0])[:, None])
    spread[:rank] = singular * scale[0]
    axes[:varying, live] = left.T
    whiten[:rank, live] = rotation @ inverse / scale
    colour[:rank, live] = rotation @ factor.T * scale
    return Spectrum(spread, axes, whiten, colour)


def _corrections(null: Tensor, slack: Tensor, scale: Tensor, noise: Tensor | None) -> Tensor:
    """Which features give way when a row breaks a dependence, as rounding makes every row do.

    Each column of `null` is a dependence: a combination of the features whose variance is only
    `slack`. A row z counts as z - result @ null.T @ z, which satisfies them all.

    PCA takes the nearest such row in the data's own units, and so does this if it can. But that
    may move a small feature by a large one's rounding, which would destroy it. Then each feature
    gives way in proportion to its own rounding, `noise`.
    """
    nearest = _least_change(null, scale[-1] / scale)
    harmless = nearest.abs().max() <= _MAX_LEVERAGE
    if noise is not None:
        moved = (nearest @ (null.T * noise)).square().sum(1) + nearest.square() @ slack
        harmless &= (moved.sqrt() <= (_MAX_ROUNDINGS * noise).clamp(min=_NEGLIGIBLE)).all()
    if harmless:
        return nearest
    if noise is None:
        return null
    # A coarse feature may have a part in a dependence only by chance, and so small a part that it
    # would have to move far. Evening out the features' roundings stops that.
    for least in (1e-8, 1e-6, 1e-4, 1e-2):
        fair = _least_change(null, (noise / noise.max()).clamp(min=least))
        if fair.abs().max() <= _MAX_LEVERAGE:
            return fair
    return null


def _least_change(null: Tensor, freedom: Tensor) -> Tensor:
    """The corrections that are shortest once each feature's is divided by its `freedom`."""
    q, r = torch.linalg.qr(null * freedom[:, None])
    return torch.linalg.solve_triangular(r.T, q * freedom[:, None], upper=False, left=False)
