"""Where every layer's call comes: checks it, and sends it down the one path that can serve it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from torchnorm import _activations, _autograd, _backends, _checks, _compiled, _layout, _reference
from torchnorm._call import Operands, Options, Running
from torchnorm._collectives import Ranks

_PLAIN = (Tensor, nn.Parameter, type(None))
_TRACED = (*_PLAIN, FakeTensor, FunctionalTensor)


def normalise(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    eps: float,
    batch_statistics: bool,
    groups: int,
    ranks: Ranks | None,
    activation: Any,
    residual: Tensor | None,
    mask: Tensor | None,
    channel_dim: int,
) -> Tensor:
    """`groups` is 0 for BatchNorm."""
    if (
        mask is None
        and ranks is None
        and channel_dim == 1
        and type(channel_dim) is int
        and _is_usual(input, weight, bias, residual, running, eps, groups)
    ):
        curve = _activations.parse(activation)
        options = tuple.__new__(Options, (1, groups, *curve, eps, batch_statistics))
        try:
            return _autograd.normalise(
                (input, weight, bias, residual, None), options, running, None
            )
        except RuntimeError as error:
            # The operator checks sizes and devices before it changes anything. The long way round
            # gives its reason in the caller's terms, or removes it.
            if not str(error).startswith("torchnorm: bad argument"):
                raise

    channel_dim = _checks.channel_axis(input, channel_dim, groups)
    options = Options(channel_dim, groups, *_activations.parse(activation), eps, batch_statistics)
    _checks.numbers(options, running)
    tracing = torch.jit.is_tracing()
    if not tracing:  # where sizes are tensors, and comparing them warns
        _checks.channels(input, weight, bias, running, options, ranks is None)
        if residual is not None:
            _checks.residual(residual, input)
        if mask is not None:
            _checks.mask(mask, input, channel_dim)
    if mask is not None:
        mask = mask.unsqueeze(channel_dim)

    operands = (input, weight, bias, residual, mask)
    # Not is_exporting(), which the Dynamo of torch 2.10 takes to be always true.
    if tracing or torch.compiler._is_exporting_flag:
        return _exportable(operands, options, running, ranks)
    if residual is None or (residual.dtype == input.dtype and residual.shape == input.shape):
        return _fused(operands, options, running, ranks)
    # Promotion and broadcasting are left to torch's own add.
    plain = options._replace(activation=_activations.IDENTITY)
    return _reference.epilogue(
        _fused((input, weight, bias, None, mask), plain, running, ranks), residual, mask, options
    )


def _is_usual(
    x: Any, weight: Any, bias: Any, residual: Any, running: Running, eps: float, groups: int
) -> bool:
    """Whether the kernels can take this call as it is. On a small input the full checks would take
    longer than the kernels do."""
    if (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._is_tracing()
        or _autograd.is_transforming()
    ):
        return False
    mean, var, _, momentum = running
    shape, dtype = x.shape, x.dtype
    allowed = _checks.VECTOR_DTYPES.get(dtype, ())
    for vector in (weight, bias, mean, var):
        if vector is not None and (type(vector) not in _PLAIN or vector.dtype not in allowed):
            return False
    return (
        (x.is_cpu or (x.is_cuda and _backends.has_cuda))
        and len(shape) > 1
        and x.numel() > (groups or shape[1]) > 0
        and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))
        and (mean is None or var is None or not (mean.requires_grad or var.requires_grad))
        and eps > 0
        and (momentum is None or 0 <= momentum <= 1)
        and (
            residual is None
            or (
                type(residual) is Tensor
                and residual.dtype is dtype
                and residual.shape == shape
                and residual.stride() == x.stride()
            )
        )
    )


def _kernels_serve(operands: Operands, running: Running, compiling: bool) -> bool:
    x = operands[0]
    if not x.is_cpu and not (x.is_cuda and _backends.has_cuda):
        if x.is_cuda and not compiling:
            _backends.warn_of_missing_cuda()
        return False
    kinds = _TRACED if compiling else _PLAIN
    for tensor in (*operands, running.mean, running.var):
        if type(tensor) not in kinds:
            return False
    return not _autograd.is_transforming()


def _fused(operands: Operands, options: Options, running: Running, ranks: Ranks | None) -> Tensor:
    x = operands[0]
    counter = running.batches
    if counter is not None and (counter.dtype != torch.int64 or counter.device != x.device):
        # Module.type() casts it too, and torch's layer does not mind where it is.
        usual = counter.to(x.device, torch.int64)
        output = _fused(operands, options, running._replace(batches=usual), ranks)
        counter.copy_(usual)
        return output

    order = _layout.memory_format(x)
    # In torch 2.10 the flag is off while a backend traces Dynamo's graph.
    compiling = torch.compiler.is_compiling() or type(x) is FunctionalTensor
    if not _kernels_serve(operands, running, compiling):
        if ranks is None or compiling:
            output = _reference.normalise(operands, options, running, ranks)
        else:
            output = _autograd.NormaliseWithoutKernels.apply(*operands, options, running, ranks)
        return _layout.arrange(output, order)

    operands = _layout.dense(operands, order)
    return (_compiled if compiling else _autograd).normalise(operands, options, running, ranks)


def _exportable(
    operands: Operands, options: Options, running: Running, ranks: Ranks | None
) -> Tensor:
    """torch's own normalisation wherever it means the same, since runtimes know how to fold it."""
    x, weight, bias, residual, mask = operands
    cumulative = options.batch_statistics and running.momentum is None
    if mask is not None or ranks is not None or cumulative:
        plain = options._replace(activation=_activations.IDENTITY)
        z = _reference.normalise((x, weight, bias, None, mask), plain, running, ranks)
        return _reference.epilogue(z, residual, mask, options)

    moved = options.channel_dim != 1
    x = x.movedim(options.channel_dim, 1) if moved else x
    if options.groups:
        z = F.group_norm(x, options.groups, weight, bias, options.eps)
    else:
        if running.batches is not None:
            running.batches.add_(1)
        z = F.batch_norm(
            x,
            *running[:2],
            weight,
            bias,
            options.batch_statistics,
            running.momentum or 0.0,
            options.eps,
        )
    z = z.movedim(1, options.channel_dim).contiguous() if moved else z
    return _reference.epilogue(z, residual, None, options)
