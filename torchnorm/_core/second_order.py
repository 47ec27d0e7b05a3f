"""A backward pass that can itself be differentiated, batched or transformed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnorm._core import activations, compat, kernels, reference
from torchnorm._core.call import Gradients, Operands, Saved, Settings, Wanted
from torchnorm._core.tracking import Moments


def backward(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    grad: Tensor,
    passes: Any = None,
    renormalise: Callable[[Operands, Settings], Tensor] | None = None,
) -> Gradients:
    """The gradients, as the results of operations that autograd records.

    Args:
        passes: kernels.py or operators.py, if the forward pass ran on the kernels.
        renormalise: that forward pass, if the kernels can serve this call too.
    """
    settings = settings._replace(channel_dim=settings.channel_dim % grad.dim())
    saved = saved._replace(statistics=saved.statistics.view(torch.float64))
    if passes is not None and settings.activation in activations.PIECEWISE and not wanted.slopes:
        grad = _through_gates(saved, settings, grad, passes)
        saved, settings = saved._replace(residual=None, slopes=None), settings.without_activation()

    plain = saved.mask is None and settings.ranks is None and settings.batch_statistics
    if renormalise is None or not plain or (saved.weight is not None and saved.weight.dim() == 2):
        return _differentiate(saved, settings, wanted, grad, _by_reference(saved.statistics))
    if settings.activation == "identity":
        own = _NormGradients.apply(saved.input, saved.weight, grad, saved.statistics, settings)
        found = Gradients(*own, residual=grad)  # type: ignore[misc]
        return Gradients(*(g if needed else None for g, needed in zip(found, wanted, strict=True)))

    def unfused(operands: Operands, settings: Settings) -> Tensor:
        norm = Operands(operands.input, operands.weight, operands.bias)
        z = renormalise(norm, settings.without_activation())
        return reference.epilogue(z, operands, settings)

    return _differentiate(saved, settings, wanted, grad, unfused)


def _through_gates(saved: Saved, settings: Settings, grad: Tensor, passes: Any) -> Tensor:
    """The gradient before a piecewise-linear activation, whose derivative is a constant."""
    with torch.no_grad(), compat.outside_torch_func():
        # That is the residual's gradient for a gradient of ones.
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        slopes = Gradients(*passes.backward(saved, settings, Wanted(residual=True), ones)).residual
    return torch.where(slopes == 0, 0.0, grad * slopes)  # type: ignore[arg-type, operator]


def _by_reference(statistics: Tensor) -> Callable[[Operands, Settings], Tensor]:
    return lambda operands, settings: reference.normalise(operands, settings, statistics=statistics)


def _differentiate(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    grad: Tensor,
    forward: Callable[[Operands, Settings], Tensor],
) -> Gradients:
    """By running `forward`, and asking autograd."""

    def operand(tensor: Tensor | None, needed: bool, *shape: int) -> Any:
        if tensor is None and needed:  # it was not kept, so only its gradient matters
            dtype = reference.wide(grad.dtype) if len(shape) == 1 else grad.dtype
            return torch.zeros(shape, dtype=dtype, device=grad.device, requires_grad=True)
        # A view, so that each gradient is a partial one even if the operands depend on each other.
        return None if tensor is None else tensor.view_as(tensor)

    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        with compat.outside_torch_func():
            operands = Operands(
                operand(saved.input, True, *grad.shape),
                operand(saved.weight, False),
                operand(saved.bias, wanted.bias, grad.size(settings.channel_dim)),
                operand(saved.residual, wanted.residual, *grad.shape),
                operand(saved.slopes, False),
                mask=saved.mask,
            )
            output = forward(operands, settings)
        asked: Any = [t for t, needed in zip(operands, wanted, strict=True) if needed]
        found = iter(
            torch.autograd.grad(output, asked, grad, create_graph=recording) if asked else ()
        )
    return Gradients(*(next(found) if needed else None for needed in wanted))


class _NormGradients(torch.autograd.Function):
    """The gradients of a plain norm's input, weight and bias, with the kernels in both passes.

    With u the standardised input and r the reciprocal deviation, let
    P(v) = r (v - mean(v) - u mean(v u)). The input's gradient is P(weight grad). P is symmetric.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        grad: Tensor,
        statistics: Tensor,
        settings: Settings,
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(input, weight, grad)
        ctx.statistics, ctx.settings = statistics, settings
        ctx.set_materialize_grads(False)
        wanted = Wanted(input=True, weight=weight is not None, bias=True)
        own = Gradients(
            *kernels.backward(_plain(input, weight, statistics), settings, wanted, grad)
        )
        return own.input, own.weight, own.bias

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [g for g in grads if g is not None]
        if torch.is_grad_enabled() or not all(map(_is_ordinary, given)):
            return *_third_order(ctx, grads), None, None
        input, weight, grad = ctx.saved_tensors
        return *_second_order(input, weight, grad, ctx.statistics, ctx.settings, *grads), None, None


compat.hide_from_dynamo(_NormGradients.backward)


def _is_ordinary(grad: Tensor) -> bool:
    return kernels.can_read(grad) and not compat.is_batched_gradient(grad)


def _plain(input: Tensor, weight: Tensor | None, statistics: Tensor) -> Saved:
    return Saved(input, weight, None, None, None, None, None, statistics)


def _second_order(
    input: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    statistics: Tensor,
    settings: Settings,
    of_input: Tensor | None,
    of_weight: Tensor | None,
    of_bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Of the input, weight and `grad`, given the gradients `of_` _NormGradients' three results."""
    wide, axis, rank = reference.wide(grad.dtype), settings.channel_dim, grad.dim()
    channels, groups = grad.size(axis), settings.groups
    order = kernels.order_of(_plain(input, weight, statistics), grad)
    input, grad = (t.to(wide).contiguous(memory_format=order) for t in (input, grad))
    moments = Moments(*statistics.unbind(1))

    def project(values: Tensor, by: Tensor | None) -> tuple[Tensor, Tensor]:
        """P(by values), and mean(by values u) for each set."""
        wanted, saved = Wanted(input=True, totals=True), _plain(input, by, statistics)
        own: Any = Gradients(*kernels.backward(saved, settings, wanted, values))
        return own.input, own.totals[:, 1] / moments.samples

    def spread(by_set: Tensor) -> Tensor:
        if groups is not None:
            by_set = by_set.view(-1, groups).repeat_interleave(channels // groups, 1)
        return reference.along_channels(by_set.to(wide), rank, axis)

    def mean_by_set(values: Tensor) -> Tensor:
        if groups is None:
            return values.sum(reference.other_axes(rank, axis)) / moments.samples
        by_group = values.unflatten(axis, (groups, -1))
        return by_group.sum(reference.other_axes(rank + 1, 0, axis)).flatten() / moments.samples

    standardised, _, _ = kernels.forward(Operands(input), settings, rebuilt_from=statistics)
    for_input = for_weight = None
    for_grad = []  # its terms
    if of_bias is not None:
        for_grad.append(reference.along_channels(of_bias, rank, axis).expand_as(grad))
    if of_weight is not None:
        for_grad.append(standardised * reference.along_channels(of_weight, rank, axis))
        for_input, _ = project(grad, of_weight)
    if of_input is not None:
        of_input = of_input.to(wide)
        first, along_first = project(grad, weight)
        second, along_second = project(of_input, None)
        for_grad.append(reference.scale_and_shift(second, Operands(input, weight), axis))
        if weight is not None:
            for_weight = (grad * second).sum(reference.other_axes(rank, axis))

        # -r (u mean(of_input first) + second mean(weight grad u) + first mean(of_input u))
        minus_r = -(moments.variance + settings.eps).rsqrt()
        change = standardised.mul_(spread(minus_r * mean_by_set(of_input * first)))
        change.addcmul_(second, spread(minus_r * along_first))
        change.addcmul_(first, spread(minus_r * along_second))
        for_input = change if for_input is None else change.add_(for_input)
    return for_input, for_weight, functools.reduce(torch.add, for_grad) if for_grad else None


def _third_order(ctx: Any, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """What _second_order gives, through the reference."""
    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        with compat.outside_torch_func():
            views = [None if t is None else t.view_as(t) for t in ctx.saved_tensors]
            input, weight, grad = views
            wanted = Wanted(
                input=input.requires_grad,  # type: ignore[union-attr]
                weight=weight is not None and weight.requires_grad,
                bias=True,
            )
            saved = _plain(input, weight, ctx.statistics)  # type: ignore[arg-type]
            own = _differentiate(saved, ctx.settings, wanted, grad, _by_reference(ctx.statistics))  # type: ignore[arg-type]
        pairs = [
            (result, given)
            for result, given in zip(own, grads, strict=False)
            if given is not None and result is not None and result.requires_grad
        ]
        asked: Any = [t for t, needed in zip(views, ctx.needs_input_grad, strict=False) if needed]
        results, given = zip(*pairs, strict=True) if pairs else ((), ())
        found = iter(
            torch.autograd.grad(results, asked, given, create_graph=recording, allow_unused=True)
        )
    return [next(found) if needed else None for needed in ctx.needs_input_grad[:3]]
