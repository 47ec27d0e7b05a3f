"""Where every layer's call comes, and the one choice among the routes that can serve it.

| Route     | For                                                                     |
|-----------|-------------------------------------------------------------------------|
| eager     | an ordinary training step                                               |
| kernels   | ordinary tensors otherwise: no gradient, hooks, checkpoints, ranks      |
| operators | the same kernels, where a compiler or a dispatch mode has to see them   |
| stock     | a device where our kernels cannot run                                   |
| export    | torch.export, ONNX and torch.jit.trace                                  |
| reference | torch.func, forward-mode AD, the meta device, and other kinds of tensor |
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from torchnorm import _C
from torchnorm._core import (
    autograd,
    backends,
    checks,
    compat,
    eager,
    export,
    kernels,
    layout,
    operators,
    reference,
    saving,
    stock,
)
from torchnorm._core.autograd import Way
from torchnorm._core.call import (
    UNTRACKED,
    Call,
    Operands,
    Ranks,
    ResidualNorm,
    Running,
    Settings,
)

_ABSENT_OR_PLAIN = {type(None), *layout.PLAIN}


def normalise(
    operands: Operands,
    settings: Settings,
    running: Running = UNTRACKED,
    twice: bool = False,
    checked: bool = False,
) -> Any:
    """The output.

    Args:
        twice: return two aliases of it, which must not be changed in place.
        checked: the call is one that checks.check has returned, or is the package's own.
    """
    if not (is_dynamo_compiling() or has_torch_function(operands) or settings.ranks):
        try:
            if compat.is_plain_training() and compat.any_requires_grad(*operands):
                input, weight, bias, residual, slopes, offset, _ = operands
                call = (operands, settings, running, twice, checked)
                return eager.apply(input, weight, bias, residual, slopes, offset, call)
            if not (compat.is_watched() or saving.must_unfuse(settings.activation)):
                return autograd.normalise(operands, settings, running, Way(kernels, checked, twice))
        except _C.Refusal:
            pass  # nothing has changed, and the long way round removes the reason or words it
    if not _is_recorded() and has_torch_function(operands):
        return _overridden(operands, settings, running, twice, checked)
    whole = Call(operands, settings, running)
    return _run(whole if checked else checks.check(whole), twice)


def normalise_in_place(operands: Operands, settings: Settings, running: Running) -> Tensor:
    """As normalise, for a call whose input nobody will read again. It may reuse that memory."""
    recorded = torch.is_grad_enabled() or is_dynamo_compiling() or compat.is_watched()
    if not (recorded or has_torch_function(operands)):
        with contextlib.suppress(_C.Refusal):
            return kernels.forward(operands, settings, running, overwrites=True, checked=False)[0]
    return normalise(operands, settings, running)


def run_checked(call: Call, twice: bool = False) -> Any:
    """As normalise, for a call that needs no checks."""
    return normalise(*call, twice, checked=True)


def _overridden(
    operands: Operands, settings: Settings, running: Running, twice: bool, checked: bool
) -> Any:
    """A subclass gets to wrap the call, as it would one of torch's functions. A function mode, such
    as a default device, has nothing to say to the kernels."""
    arguments = (*operands, settings, running, twice, checked)
    if not _ABSENT_OR_PLAIN.issuperset(map(type, operands)):
        return handle_torch_function(_norm, operands, *arguments)
    with compat.without_function_modes():
        return _norm(*arguments)


def _norm(*arguments: Any) -> Any:
    """A call with its tensors first, where a __torch_function__ looks for them."""
    *operands, settings, running, twice, checked = arguments
    return normalise(Operands._make(operands), settings, running, twice, checked)


def _is_recorded() -> bool:
    return is_dynamo_compiling() or torch.jit.is_tracing() or compat.is_exporting()


def normalise_pair(main: Call, side: Call, twice: bool = False) -> Any:
    """`main`, with the output of `side` as its residual. That is never written, if both are
    BatchNorms that the kernels serve. `side` runs first, and has no epilogue."""
    x, z = main.operands.input, side.operands.input
    fusable = (
        main.settings.activation in ("identity", "relu", "leaky_relu", "relu6")
        and side.settings.batch_statistics
        and main.settings.groups is side.settings.groups is None
        and main.settings.channel_dim == side.settings.channel_dim
        and main.operands.mask is None
        and not _is_recorded()
        # The modes that are active while a backend traces are the compiler's own.
        and (compat.is_traced(x) or not has_torch_function((*main.operands, *side.operands)))
        and (x.shape, x.dtype, x.device) == (z.shape, z.dtype, z.device)
    )
    passes = fusable and _passes_for(main)
    if not passes or passes is not _passes_for(side) or not (_counts(main) and _counts(side)):
        operands = main.operands._replace(residual=normalise(*side))
        return normalise(operands, main.settings, main.running, twice)

    main, side, order = checks.check(main), checks.check(side), layout.memory_format(x)
    residual, statistics = _by_kernels(side, order, Way(passes, deferred=True))
    norm = ResidualNorm(statistics, side.operands.weight, side.operands.bias, side.settings.eps)
    main = main._replace(operands=main.operands._replace(residual=residual))
    return _by_kernels(main, order, Way(passes, twice=twice, residual_norm=norm))


def _run(call: Call, twice: bool = False) -> Any:
    """The choice of route."""
    operands, settings, running = call
    x, residual = operands.input, operands.residual
    if torch.jit.is_tracing() or compat.is_exporting() or x.layout != torch.strided:
        output = export.normalise(*_with_offset_added(call))
    elif not _counts(call):
        # Module.type() casts the counter too, and torch's layer does not mind where it is.
        counter: Any = running.batches
        usual = counter.to(x.device, torch.int64)
        result = _run(call._replace(running=running._replace(batches=usual)), twice)
        counter.copy_(usual)
        return result
    elif (residual is not None and (residual.dtype, residual.shape) != (x.dtype, x.shape)) or (
        not is_dynamo_compiling() and saving.must_unfuse(settings.activation)
    ):
        # Promotion and broadcasting are left to torch's own add.
        alone = operands._replace(residual=None, slopes=None)
        z = _run(Call(alone, settings.without_activation(), running))
        output = reference.epilogue(z, operands, settings)
    elif is_dynamo_compiling():
        output = _record(call)
    else:
        order = layout.memory_format(x, settings.groups is not None)
        if passes := _passes_for(call):
            return _by_kernels(call, order, Way(passes, twice=twice))
        output = layout.arrange(_without_kernels(_with_offset_added(call)), order)
    return (output, output) if twice else output


def _counts(call: Call) -> bool:
    """Whether the kernels can count in the call's counter."""
    counter, device = call.running.batches, call.operands.input.device
    return counter is None or (counter.dtype == torch.int64 and counter.device == device)


def _tensors(call: Call) -> list[Tensor]:
    return [t for t in (*call.operands, call.running.mean, call.running.var) if t is not None]


def _is_opaque(call: Call) -> bool:
    """Whether only plain torch operations can serve it."""
    x = call.operands.input
    readable = all(compat.only_carries_metadata(t) or compat.is_traced(t) for t in _tensors(call))
    # A rank with no samples must still take part.
    empty = x.size(call.settings.channel_dim) == 0 if call.settings.ranks else x.numel() == 0
    return not readable or compat.is_transforming() or x.is_meta or empty


def _passes_for(call: Call) -> Any:
    """kernels.py or operators.py, if either serves the call."""
    operands, settings, running = call
    if _is_opaque(call) or not backends.serve(operands.input.device):
        return None
    if not settings.batch_statistics and compat.is_traced(operands.input):
        differentiated = torch.is_grad_enabled() and compat.any_requires_grad(*operands)
        if compat.inductor_is_freezing() and not differentiated:
            return None  # Inductor folds torch's norm into the convolution before it
    # Only the operators track InstanceNorm's statistics.
    seen = compat.dispatch_modes() or compat.is_traced(operands.input)
    return operators if seen or (settings.groups and running.mean is not None) else kernels


def _by_kernels(call: Call, order: torch.memory_format, way: Way) -> Any:
    def plain(values: tuple[Any, ...]) -> list[Any]:
        return [layout.ordinary(t) if isinstance(t, Tensor) else t for t in values]

    operands, settings, running = call if call.settings.ranks is None else _with_offset_added(call)
    if not compat.is_traced(operands.input):
        operands, running = Operands(*plain(operands)), Running(*plain(running))
    # numpy's numbers, for one, are not Python's.
    if not isinstance(settings.eps, (float, torch.SymFloat)):
        settings = settings._replace(eps=float(settings.eps))
    if not isinstance(settings.groups, (int, torch.SymInt, type(None))):
        settings = settings._replace(groups=int(settings.groups))
    if not isinstance(running.momentum, (float, torch.SymFloat, type(None))):
        running = running._replace(momentum=float(running.momentum))
    return autograd.normalise(layout.dense(operands, order), settings, running, way)


def _with_offset_added(call: Call) -> Call:
    x, offset = call.operands.input, call.operands.offset
    if offset is None:
        return call
    x = x + reference.along_channels(offset.to(x.dtype), x.dim(), call.settings.channel_dim)
    return call._replace(operands=call.operands._replace(input=x, offset=None))


def _without_kernels(call: Call) -> Tensor:
    operands, settings, _ = call
    x = operands.input
    # torch's kernels take no mask, and would divide by zero on a rank with one value or none.
    by_torch = operands.mask is None and not _is_opaque(call)
    if settings.ranks is None:
        return (stock if by_torch else reference).normalise(*call)
    if compat.is_traced(x):
        return reference.normalise(*call)
    *differentiable, _ = operands
    by_torch = by_torch and x.numel() > x.size(settings.channel_dim)
    return stock.NormaliseAcrossRanks.apply(*differentiable, (*call, by_torch))


# Dynamo records a whole call as this one operator. Whoever runs or traces the graph comes back to
# _run() through it, so autograd's tracing leaves only the operators of operators.py.


def _record(call: Call) -> Tensor:
    operands, settings, running = call
    if compat.is_transforming() or any(type(t) not in layout.PLAIN for t in _tensors(call)):
        order = layout.memory_format(operands.input, settings.groups is not None)
        return layout.arrange(reference.normalise(*_with_offset_added(call)), order)
    *numbers, ranks = settings
    group_name, group_size = ranks or (None, 1)
    return torch.ops.torchnorm.norm(*operands, *numbers, group_name, group_size, *running)


def unpack_recorded(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    slopes: Tensor | None,
    offset: Tensor | None,
    mask: Tensor | None,
    eps: float,
    batch_statistics: bool,
    groups: int | None,
    channel_dim: int,
    activation: str,
    parameter: float,
    group_name: str | None,
    group_size: int,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
) -> Tensor:
    """The operator torchnorm::norm. Its arguments are those of a call that has been checked."""
    ranks = None if group_name is None else Ranks(group_name, group_size)
    operands = Operands(input, weight, bias, residual, slopes, offset, mask)
    settings = Settings(eps, batch_statistics, groups, channel_dim, activation, parameter, ranks)
    return _run(Call(operands, settings, Running(mean, var, batches, momentum)))


operators.library.define(
    "norm" + torch.library.infer_schema(unpack_recorded, mutates_args=("mean", "var", "batches"))
)
operators.library.impl("norm", unpack_recorded, "CompositeImplicitAutograd")
