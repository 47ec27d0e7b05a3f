"""The autograd Function of an ordinary training step: one native call each way.

A small layer's time goes by the Python on this path, so whatever else may happen in a call is left
to autograd.py. route.py comes here only if there are no hooks, checkpoints, ranks or watchers.
"""

from typing import Any

import torch

from torchnorm import _C
from torchnorm._core import autograd, backends, compat, kernels, saving
from torchnorm._core.activations import PIECEWISE
from torchnorm._core.call import UNTRACKED, Saved, Wanted, make


class Normalise(torch.autograd.Function):
    """Its inputs are the Operands that have gradients, and then the whole call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        operands, settings, running, twice, checked = inputs[-1]
        wanted = make(Wanted, ctx.needs_input_grad)
        fixed = not (settings.batch_statistics or wanted.weight or wanted.slopes)
        gated = settings.activation in PIECEWISE and saving.needs_gates(operands, wanted, fixed)
        if compat.process_groups:
            backends.look_for_collectives()
        # The arguments are those of kernels.forward, in order.
        output, statistics, gates = _C.forward(
            operands, settings, running, True, True, gated, False, checked, None, None, None
        )
        if settings.batch_statistics and running is not UNTRACKED:
            kernels.announce_update(running)

        tensors, layout = saving.select(operands, settings, gates, None, fixed)
        ctx.save_for_backward(*tensors)
        ctx.exact, ctx.call = (statistics, gates), (layout, settings, wanted)
        if twice:
            ctx.set_materialize_grads(False)
            return output, output.detach()  # type: ignore[union-attr]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any, other_grad: Any = None) -> Any:  # type: ignore[override]
        layout, settings, wanted = ctx.call
        saved = make(Saved, ctx.saved_tensors + ctx.exact + layout)
        if not compat.backward_keeps_graph():  # autograd lets go of the others itself
            ctx.exact = None
        # After an add alone, the residual's gradient needs no kernel.
        passes_through = (
            wanted.residual and other_grad is None and settings.activation == "identity"
        )
        ordinary = not (torch.is_grad_enabled() or compat.is_profiling() or compat.is_watched())
        if ordinary and grad is not None and not passes_through:
            try:
                return _C.backward(saved, settings, wanted, grad, other_grad, None)
            except _C.Refusal:
                pass  # as a gradient of a tensor subclass is
        return autograd.backward(saved, settings, wanted, kernels, grad, other_grad)


apply = compat.quick_apply(Normalise)
compat.hide_from_dynamo(Normalise.backward)
