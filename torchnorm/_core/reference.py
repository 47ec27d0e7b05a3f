"""The layers in plain torch operations, for all that no kernel serves.

That is: tensor subclasses, torch.func, forward-mode AD, the meta device, a mask on a device without
our kernels, and some derivatives beyond the first. The accuracy rules are the kernels'.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchnorm._core import activations, collectives, tracking
from torchnorm._core.call import UNTRACKED, Operands, Ranks, Running, Settings
from torchnorm._core.tracking import Moments


def hide(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask, x, 0.0)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def along_channels(vector: Tensor, rank: int, channel_dim: int) -> Tensor:
    """To broadcast with the input. A matrix has a row for each sample."""
    shape = [1] * rank
    if vector.dim() == 2:
        shape[0] = vector.size(0)
    shape[channel_dim] = vector.size(-1) if vector.dim() else 1
    return vector.reshape(shape)


def other_axes(rank: int, *kept: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in kept]


def _standardise(
    x: Tensor, mask: Tensor | None, axes: list[int], eps: float, exact: torch.dtype
) -> tuple[Tensor, Moments]:
    """By the batch's own moments, which are also returned, in the dtype `exact`."""
    if mask is None:
        count = x.new_ones((), dtype=torch.int64) * math.prod([x.size(axis) for axis in axes])
    else:
        count = mask.expand_as(x).sum(axes, keepdim=True)
    divisor = count.clamp(min=1).to(x.dtype)

    def mean(values: Tensor) -> Tensor:
        return hide(values, mask).sum(axes, keepdim=True) / divisor

    # Centring twice removes what rounding left of a large mean.
    rough = mean(x.detach())
    centred = x - rough
    miss = mean(centred)
    centred = hide(centred - miss, mask)
    # Dividing by a typical deviation keeps the squares from overflowing.
    size = 1 + mean(centred.detach().abs())
    scaled = centred / size
    spread = mean(scaled * scaled)
    standardised = scaled * torch.rsqrt(spread + eps / size / size)

    centre = rough.to(exact) + miss.detach().to(exact)
    variance = spread.detach().to(exact) * size * size
    return standardised, Moments(
        count.to(exact).expand_as(centre).flatten(),
        centre.flatten(),
        variance.flatten(),
    )


def _standardise_by(
    x: Tensor, mean: Tensor, variance: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Also returns the reciprocal deviation."""
    mean, variance = (
        along_channels(
            v.detach().to(torch.promote_types(v.dtype, x.dtype)), x.dim(), settings.channel_dim
        )
        for v in (mean, variance)
    )
    unit = torch.rsqrt(variance + settings.eps).to(x.dtype)
    high = mean.to(x.dtype)
    return (x - high - (mean - high).to(x.dtype)) * unit, unit


def merge(gathered: Tensor) -> Tensor:
    """The kernels' merge, operation for operation, so that ranks on either path agree."""
    merged = gathered[0]
    for other in gathered[1:].unbind(0):
        (count, mean, variance), (added, other_mean, other_variance) = (
            merged.unbind(1),
            other.unbind(1),
        )
        share, gap = added / (count + added), other_mean - mean
        variance = (variance + gap * share * gap) * (1 - share) + other_variance * share
        both = torch.stack([count + added, mean + gap * share, variance], 1)
        merged = torch.where(
            merged[:, :1] == 0, other, torch.where(other[:, :1] == 0, merged, both)
        )
    return merged


def gather_statistics(x: Tensor, mask: Tensor | None, settings: Settings, ranks: Ranks) -> Tensor:
    """The kernels' `statistics`, over all ranks."""
    axes = other_axes(x.dim(), settings.channel_dim)
    _, own = _standardise(x.detach().to(wide(x.dtype)), mask, axes, settings.eps, torch.float64)
    return merge(collectives.gather(torch.stack(own, 1), ranks))


class _StandardiseAcrossRanks(torch.autograd.Function):
    """Standardises by the moments of all ranks. Backward makes the kernels' one collective.

    Backward uses only this function's two outputs, so it can be differentiated again. The `anchors`
    make it run whenever any gradient is wanted, as the kernels' does.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        moments: Moments,
        settings: Settings,
        ranks: Ranks,
        *anchors: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        standardised, unit = _standardise_by(x, moments.mean, moments.variance, settings)
        standardised = hide(standardised, mask)
        ctx.save_for_backward(standardised, unit, moments.samples, mask)
        ctx.channel_dim, ctx.ranks, ctx.others = settings.channel_dim, ranks, 4 + len(anchors)
        return standardised, unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_unit: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        standardised, unit, count, mask = ctx.saved_tensors
        grad = hide(grad, mask)
        axes = other_axes(grad.dim(), ctx.channel_dim)
        along = (grad * standardised).sum(axes) + (grad_unit * unit).flatten()
        totals = collectives.AddUp.apply(
            torch.stack([grad.sum(axes), along], 1).double(), ctx.ranks
        )
        means = (totals / count.clamp(min=1).unsqueeze(1)).to(grad.dtype)
        level, slope = (along_channels(m, grad.dim(), ctx.channel_dim) for m in means.unbind(1))
        return hide(unit * (grad - level - standardised * slope), mask), *[None] * ctx.others


def epilogue(z: Tensor, operands: Operands, settings: Settings) -> Tensor:
    """What follows the norm: the residual, the activation and the mask."""
    slopes, mask = operands.slopes, operands.mask
    # A residual that broadcasts may add axes in front.
    channel_dim = settings.channel_dim - z.dim()
    if operands.residual is not None:
        z = z + operands.residual
    if slopes is not None:
        slopes = along_channels(slopes, z.dim(), channel_dim)
    if settings.activation != "identity":
        z = activations.apply(hide(z, mask), settings.activation, settings.parameter, slopes)
    return hide(z, mask)


def scale_and_shift(z: Tensor, operands: Operands, channel_dim: int) -> Tensor:
    if operands.weight is not None:
        z = z * along_channels(operands.weight, z.dim(), channel_dim)
    if operands.bias is not None:
        z = z + along_channels(operands.bias, z.dim(), channel_dim)
    return z


def normalise(
    operands: Operands,
    settings: Settings,
    running: Running = UNTRACKED,
    statistics: Tensor | None = None,
) -> Tensor:
    """The whole layer. `statistics` from an earlier call stand in for running or gathered ones."""
    input, mask, ranks = operands.input, operands.mask, settings.ranks
    x = hide(input.to(wide(input.dtype)), mask)
    axis, rank, groups = settings.channel_dim, input.dim(), settings.groups
    known = None if statistics is None else Moments(*statistics.unbind(1))

    if groups is not None:
        grouped = x.unflatten(axis, (groups, x.size(axis) // groups))
        group_mask = None if mask is None else mask.unsqueeze(axis)
        axes = other_axes(rank + 1, 0, axis)
        z, moments = _standardise(grouped, group_mask, axes, settings.eps, x.dtype)
        z = z.flatten(axis, axis + 1)
        if running.mean is not None:
            tracking.track(tracking.pool(moments, groups), running)
    elif not settings.batch_statistics:
        stored: Any = (running.mean, running.var) if known is None else (known.mean, known.variance)
        z, _ = _standardise_by(x, *stored, settings=settings)  # type: ignore[misc]
    elif ranks is None:
        z, moments = _standardise(x, mask, other_axes(rank, axis), settings.eps, x.dtype)
        tracking.track(moments, running)
    else:
        moments = known or Moments(*gather_statistics(input, mask, settings, ranks).unbind(1))
        anchors = (operands.weight, operands.bias, operands.residual, operands.slopes)
        z, _ = _StandardiseAcrossRanks.apply(x, mask, moments, settings, ranks, *anchors)
        tracking.track(moments, running)
    return epilogue(scale_and_shift(z, operands, axis), operands, settings).to(input.dtype)
