"""The layers on torch's own normalisation kernels, which then have torch's accuracy.

They serve devices where ours cannot run, and graphs that other runtimes will fold.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnorm._core import collectives, reference, saving, second_order, tracking
from torchnorm._core.call import UNTRACKED, Gradients, Operands, Running, Saved, Settings, Wanted
from torchnorm._core.tracking import Moments


def norm(operands: Operands, settings: Settings, running: Running) -> Tensor:
    """Without the epilogue, a mask or ranks. `running` is updated as torch would, or is read."""
    x, weight, bias = operands.input, operands.weight, operands.bias
    groups, eps, moved = settings.groups, settings.eps, settings.channel_dim != 1
    if weight is not None and weight.dim() == 2:  # a row for each sample
        z = norm(Operands(x), settings, running)
        return reference.scale_and_shift(z, operands, settings.channel_dim).to(x.dtype)

    x = x.movedim(settings.channel_dim, 1) if moved else x
    if weight is None and bias is not None:  # which some of torch's kernels cannot differentiate
        weight = torch.ones_like(bias)
    mean, var, momentum = running.mean, running.var, running.momentum or 0.0
    # torch wants the vectors in one dtype, and a GPU's GroupNorm wants the input's.
    dtypes = {t.dtype for t in (weight, bias, mean, var) if t is not None}
    dtype = x.dtype if mean is None and groups is not None else reference.wide(x.dtype)
    if groups is not None or len(dtypes) > 1:
        weight, bias = (t if t is None or t.dtype == dtype else t.to(dtype) for t in (weight, bias))
    if groups is None:
        z = F.batch_norm(x, mean, var, weight, bias, settings.batch_statistics, momentum, eps)
    elif mean is None:
        z = F.group_norm(x, groups, weight, bias, eps)
    else:
        # torch's has a wrong gradient for one channels_last sample, and copies any more of them.
        z = F.instance_norm(x.contiguous(), mean, var, weight, bias, True, momentum, eps)
    z = z if z.dtype == x.dtype else z.to(x.dtype)  # autocast may widen it
    return z.movedim(1, settings.channel_dim).contiguous() if moved else z


def normalise(operands: Operands, settings: Settings, running: Running) -> Tensor:
    """With our rules for the running statistics. There is no mask, and there are no ranks."""
    x = operands.input
    wide = reference.wide(x.dtype)
    if not settings.batch_statistics:
        # Copies, since torch's backward pass reads them, and a later call may update them.
        mean, var = (t.to(wide, copy=True) for t in (running.mean, running.var))  # type: ignore[union-attr]
        z = norm(operands, settings, Running(mean, var))
    elif running.mean is None and running.batches is None:
        z = norm(operands, settings, UNTRACKED)
    else:
        z, moments = _measuring_norm(operands, settings)
        tracking.track(moments, running)
    return reference.epilogue(z, operands, settings)


def _measuring_norm(operands: Operands, settings: Settings) -> tuple[Tensor, Moments]:
    """With a momentum of 1, torch leaves the batch's mean and unbiased variance in its buffers."""
    x = operands.input
    channels = x.size(settings.channel_dim)
    mean, unbiased = (x.new_zeros(channels, dtype=reference.wide(x.dtype)) for _ in range(2))
    z = norm(operands, settings, Running(mean, unbiased, momentum=1.0))
    # Of two values, the biased variance is half the unbiased one.
    return z, Moments(torch.full_like(mean, 2), mean, unbiased / 2)


class NormaliseAcrossRanks(torch.autograd.Function):
    """SyncBatchNorm without our kernels, as one node like autograd.Normalise.

    A rank's peers may be running those, and only so do they all issue the same collectives in a
    double backward too. With `by_torch` it uses torch's kernels, and otherwise the reference.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        operands, settings, running, ctx.by_torch = inputs[-1]
        x = operands.input
        if ctx.by_torch:
            statistics = reference.merge(collectives.gather(_measure(x, settings), settings.ranks))
        else:
            statistics = reference.gather_statistics(x, operands.mask, settings, settings.ranks)
        saving.keep(ctx, operands, settings, statistics)
        if not ctx.by_torch:
            return reference.normalise(operands, settings, running, statistics)
        tracking.track(Moments(*statistics.unbind(1)), running)
        return reference.epilogue(_apply(operands, settings, statistics), operands, settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        saved, wanted = saving.restore(ctx), Wanted._make(ctx.needs_input_grad)
        saved = saved._replace(statistics=saved.statistics.view(torch.float64))
        if not ctx.by_torch or torch.is_grad_enabled():
            return second_order.backward(saved, ctx.settings, wanted, grad)
        return _backward_across_ranks(saved, ctx.settings, wanted, grad)


def _measure(x: Tensor, settings: Settings) -> Tensor:
    """A rank's statistics."""
    x = x.movedim(settings.channel_dim, 1)
    mean, var = (x.new_zeros(x.size(1), dtype=reference.wide(x.dtype)) for _ in range(2))
    mean, variance = torch.batch_norm_update_stats(x, mean, var, 0.0)
    samples = torch.full_like(mean, 1, dtype=torch.float64) * (x.numel() // x.size(1))
    return torch.stack([samples, mean.double(), variance.double()], 1)


def _apply(operands: Operands, settings: Settings, statistics: Tensor) -> Tensor:
    _, mean, variance = statistics.to(reference.wide(operands.input.dtype)).T.contiguous()
    return norm(operands, settings._replace(batch_statistics=False), Running(mean, variance))


def _backward_across_ranks(
    saved: Saved, settings: Settings, wanted: Wanted, grad: Tensor
) -> Gradients:
    x: Any = saved.input
    axis, wide, for_slopes = settings.channel_dim, reference.wide(grad.dtype), None
    if settings.activation != "identity":
        z = _apply(Operands(x, saved.weight, saved.bias), settings, saved.statistics)
        with torch.enable_grad():
            leaves = [t.detach().requires_grad_() for t in (z, saved.slopes) if t is not None]
            z, *slopes = leaves
            y = reference.epilogue(z, Operands(x, None, None, saved.residual, *slopes), settings)
            grad, for_slopes, *_ = *torch.autograd.grad(y, leaves, grad), None

    samples, mean, variance = saved.statistics.T.contiguous()
    weight = torch.ones_like(mean) if saved.weight is None else saved.weight.double()
    unit = (variance + settings.eps).rsqrt()
    _, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
        *(grad.movedim(axis, 1), x.movedim(axis, 1), weight.to(wide), None, None),
        *(mean.to(wide), unit.to(wide), True, settings.eps, [False, True, True]),
    )
    own = torch.stack([for_bias, for_weight], 1) * weight[:, None]
    level, slope = (collectives.add_up(own, settings.ranks) * (-unit / samples)[:, None]).T  # type: ignore[arg-type]
    through = Operands(x, slope.to(wide).contiguous(), level.to(wide).contiguous())
    for_input = _apply(through, settings, saved.statistics)
    for_input.addcmul_(grad, reference.along_channels((weight * unit).to(wide), x.dim(), axis))
    found = Gradients(for_input, for_weight, for_bias, grad, for_slopes)
    return Gradients(*(g if needed else None for g, needed in zip(found, wanted, strict=True)))
