"""What the forward pass keeps for the backward pass, and where other code cannot damage it.

Tensors that torch's layer would also save go through save_for_backward, and so through any
saved-tensor hook, which may round them or change their layout. The statistics and the gates would
not survive that. They stay on the node, unless the hooks are known to give back the very same bits.
"""

from typing import Any

import torch
from torch import Tensor

from torchnorm._core import activations, compat
from torchnorm._core.call import Operands, Saved, Settings, Wanted, make

# The modules whose hooks give back what they were given, and want to be given everything.
EXACT_HOOKS = {"torch.utils.checkpoint"}
# Those whose hooks keep the values, if not the layout: torch's own offloading.
_LOSSLESS_HOOKS = {None, "torch.autograd.graph"}
# With gates, these activations' derivatives do not depend on anything that a hook sees.
_SAFE_FROM_HOOKS = (activations.PIECEWISE | {"identity"}) - {"prelu"}


def has_lossy_hooks() -> bool:
    module = compat.hooks_module()
    return module not in _LOSSLESS_HOOKS and module not in EXACT_HOOKS


def must_unfuse(activation: str) -> bool:
    """Whether the activation has to keep its own argument, as torch's does. Found again from an
    input that a hook has rounded, that would be the further off the larger the input's mean."""
    return activation not in _SAFE_FROM_HOOKS and has_lossy_hooks()


def select(
    operands: Operands,
    settings: Settings,
    gates: Tensor | None,
    rectified: Tensor | None,
    fixed: bool,
) -> tuple[tuple[Any, ...], tuple[bool, bool]]:
    """Only what the backward pass reads: the fields of a Saved before the statistics, and after the
    gates.

    `fixed`: the statistics are the running ones, and the weight gets no gradient. The norm is then
    a constant slope for each channel, and its backward pass does not read the input.
    """
    input, weight, bias, residual, slopes, _, mask = operands
    bias_like_weight = weight is not None and bias is not None and weight.dtype is bias.dtype
    layout = (gates is not None and not input.is_contiguous(), bias_like_weight)
    if gates is None and rectified is None and settings.activation != "identity":
        return (input, weight, bias, residual, slopes, mask, None), layout
    # The activation's argument is not needed. A weight by sample goes with its bias, though.
    if settings.groups is None or bias is None or bias.dim() == 1:
        bias = None
    return (None if fixed else input, weight, bias, None, slopes, mask, rectified), layout


def keep(
    ctx: Any,
    operands: Operands,
    settings: Settings,
    statistics: Tensor,
    gates: Tensor | None = None,
    rectified: Tensor | None = None,
    fixed: bool = False,
) -> None:
    ctx.settings = settings
    tensors, ctx.layout = select(operands, settings, gates, rectified, fixed)
    if compat.hooks_module() in EXACT_HOOKS:
        # In one dtype on every route, since a checkpoint compares its two passes.
        ctx.save_for_backward(*tensors, statistics.view(torch.int64), gates)
        ctx.exact = ()
    else:
        ctx.save_for_backward(*tensors)
        ctx.exact = (statistics, gates)


def restore(ctx: Any) -> Saved:
    saved = make(Saved, ctx.saved_tensors + ctx.exact + ctx.layout)
    if not compat.backward_keeps_graph():  # autograd lets go of the others itself
        ctx.exact = None
    return saved


def needs_gates(operands: Operands, wanted: Wanted, fixed: bool) -> bool:
    """For a piecewise-linear activation: whether gates spare the backward pass the residual or the
    input. The gradient of PReLU's slopes needs both anyway."""
    return not wanted.slopes and (fixed or operands.residual is not None)
