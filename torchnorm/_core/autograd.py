"""The kernels as a differentiable function, for any call that they serve. See also eager.py."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnorm._core import (
    collectives,
    compat,
    kernels,
    layout,
    operators,
    rebuilding,
    saving,
    second_order,
    tracking,
)
from torchnorm._core.activations import PIECEWISE
from torchnorm._core.call import (
    UNTRACKED,
    Gradients,
    Operands,
    ResidualNorm,
    Running,
    Saved,
    Settings,
    Wanted,
    make,
)


class Way(NamedTuple):
    """How a call is run."""

    passes: Any = kernels  # or operators
    checked: bool = True  # see kernels.forward
    # The output comes as two aliases, for two users. The kernel adds their gradients.
    twice: bool = False
    # Only the statistics are found, and are returned after an alias of the input. That stands for
    # the output, and goes to another call as its residual, with this norm as its `residual_norm`.
    deferred: bool = False
    residual_norm: ResidualNorm | None = None


def normalise(operands: Operands, settings: Settings, running: Running, way: Way) -> Any:
    """The output, or the pair that `way` asks for."""
    updates = settings.batch_statistics and running is not UNTRACKED
    if updates and way.passes is kernels and not compat.is_outside_checkpoints():
        running = tracking.unless_repeated(running)  # the operators ask when they run
    input, weight, bias, residual, slopes, offset, _ = operands
    if torch.is_grad_enabled() and compat.any_requires_grad(*operands):
        call = (operands, settings, running, way)
        return _apply(input, weight, bias, residual, slopes, offset, call)
    output, statistics, _ = _forward(operands, settings, running, way, way.deferred, False)
    return (input, statistics) if way.deferred else (output, output) if way.twice else output


def _forward(
    operands: Operands,
    settings: Settings,
    running: Running,
    way: Way,
    statistics: bool,
    gates: bool,
) -> tuple[Any, Any, Tensor | None]:
    passes, checked, _, deferred, residual_norm = way
    gathered = None
    if settings.ranks is not None:
        alone = Operands(operands.input, mask=operands.mask)
        _, own, _ = passes.forward(
            alone, settings.without_activation(), output=False, statistics=True
        )
        with compat.never_recomputed():
            gathered = collectives.gather(own.view(torch.float64), settings.ranks)
    return passes.forward(
        operands,
        settings,
        running,
        output=not deferred,
        statistics=statistics,
        gates=gates,
        checked=checked,
        gathered=gathered,
        residual_norm=residual_norm,
    )


class Normalise(torch.autograd.Function):
    """Its inputs are the Operands that have gradients, and then the whole call.

    It is in the forward(ctx, ...) style: setup_context costs more than a small input's kernels.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        operands, settings, running, way = inputs[-1]
        ctx.wanted = wanted = make(Wanted, ctx.needs_input_grad)
        ctx.passes = way.passes
        fixed = not (settings.batch_statistics or wanted.weight or wanted.slopes)
        # From an input that a hook has rounded, a few gates would come out wrong.
        gated = settings.activation in PIECEWISE and saving.needs_gates(
            operands, wanted, fixed or saving.has_lossy_hooks()
        )
        rectifies = gated and way.passes is operators and operators.rectifies(operands, settings)
        output, statistics, gates = _forward(
            operands, settings, running, way, True, gated and not rectifies
        )
        saving.keep(
            ctx, operands, settings, statistics, gates, output if rectifies else None, fixed
        )
        rebuilding.offer_norm(output, operands, settings, statistics, way.residual_norm)
        if way.deferred:
            ctx.mark_non_differentiable(statistics)
            ctx.set_materialize_grads(False)
            return operands.input.detach(), statistics
        if way.twice:
            ctx.set_materialize_grads(False)
            return output, output.detach()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any, other_grad: Any = None) -> Any:  # type: ignore[override]
        return backward(saving.restore(ctx), ctx.settings, ctx.wanted, ctx.passes, grad, other_grad)


_apply = compat.quick_apply(Normalise)
compat.hide_from_dynamo(Normalise.backward)


def _is_readable(grad: Tensor) -> bool:
    """Whether the kernels, or the operators, can take it."""
    if compat.is_transforming() or compat.is_batched_gradient(grad):
        return False
    return compat.only_carries_metadata(grad) or compat.is_traced(grad)


def backward(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    passes: Any,
    grad: Tensor | None,
    other_grad: Tensor | None,
) -> Gradients:
    """The backward pass, whatever is unusual about it. An output's two aliases may each have a
    gradient, or none."""
    if grad is None:
        if other_grad is None:
            return Gradients()
        grad, other_grad = other_grad, None
    if other_grad is not None and not (wanted.residual and _is_readable(other_grad)):
        grad, other_grad = grad + other_grad, None
    passes = operators if compat.dispatch_modes() else passes
    readable, own = _is_readable(grad), wanted._replace(offset=False) if wanted.offset else wanted
    if readable and type(grad) is not Tensor and compat.only_carries_metadata(grad):
        grad = layout.ordinary(grad)
    if torch.is_grad_enabled() or not readable:
        grad = grad if other_grad is None else grad + other_grad
        again = _renormalise if readable and passes is kernels else None
        gradients = second_order.backward(saved, settings, own, grad, passes, again)
    elif settings.ranks is None:
        gradients = Gradients(*_first_order(saved, settings, own, passes, grad, other_grad))
    else:
        grad = grad if other_grad is None else grad + other_grad
        gradients = across_ranks(saved, settings, own, passes, grad)
    if wanted.offset:  # the statistics cancel it
        channels = grad.size(settings.channel_dim)
        zeros = torch.zeros(channels, dtype=grad.dtype, device=grad.device)
        return gradients._replace(offset=zeros)
    return gradients


def _renormalise(operands: Operands, settings: Settings) -> Tensor:
    operands = layout.dense(operands, layout.memory_format(operands.input))
    return normalise(operands, settings, UNTRACKED, Way())


def _first_order(
    saved: Saved,
    settings: Settings,
    wanted: Wanted,
    passes: Any,
    grad: Tensor,
    other_grad: Tensor | None = None,
    totals: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The fields of a Gradients."""
    linear = wanted.residual and settings.activation == "identity" and saved.mask is None
    if linear and other_grad is None:
        # With nothing between the sum and the output, the residual's gradient is the output's.
        others = passes.backward(
            saved, settings, wanted._replace(residual=False), grad, None, totals
        )
        return Gradients(*others)._replace(residual=grad)
    return passes.backward(saved, settings, wanted, grad, other_grad, totals)


def across_ranks(
    saved: Saved, settings: Settings, wanted: Wanted, passes: Any, grad: Tensor
) -> Gradients:
    """Every rank makes the one collective, whatever gradients it wants."""
    sums = wanted._replace(input=False, residual=False, totals=True)
    own: Any = Gradients(*passes.backward(saved, settings, sums, grad))
    totals = collectives.add_up(own.totals, settings.ranks)  # type: ignore[arg-type]
    shared = Gradients()
    if wanted.input or wanted.residual:
        large = Wanted(input=wanted.input, residual=wanted.residual)
        shared = Gradients(*_first_order(saved, settings, large, passes, grad, totals=totals))
    return own._replace(input=shared.input, residual=shared.residual, totals=None)
