"""Cuts data into blocks, so that temporaries stay small whatever the data's size."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm._core import compat, layout
from torchnorm.scalers._affine import is_recording, needs_only_kernels

# From a tensor and its channel axis to a new tensor, row by row.
Map = Callable[[Tensor, int], Tensor]

# A block and its float64 copy stay in a CPU's last cache. On an accelerator each block of a fit
# costs a synchronisation, so they are larger.
_CPU_ELEMENTS = 1 << 20
_ACCELERATOR_ELEMENTS = 1 << 25

NATIVE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """A dtype that the kernels take and that holds the values of `dtype`."""
    if dtype in NATIVE_DTYPES:
        return dtype
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def has_own_kernels(x: Tensor) -> bool:
    """Whether the scalers' own kernels, which only the CPU has, may read `x`."""
    return x.is_cpu and needs_only_kernels(x) and _C.serves_scalers()


def for_kernels(block: Tensor) -> Tensor:
    native = block.dtype in NATIVE_DTYPES
    return (block if native else block.to(exact_dtype(block.dtype))).contiguous()


def rows_per_block(x: Tensor, axis: int, at_least: int) -> int:
    """A row is one value of every feature."""
    elements = _CPU_ELEMENTS if x.is_cpu else _ACCELERATOR_ELEMENTS
    return max(elements // x.size(axis), at_least)


def split(x: Tensor, axis: int, rows: int) -> Iterator[Tensor]:
    """Views of at most `rows` rows. Tensors that differ only along `axis` are cut alike."""
    total = x.numel() // x.size(axis)
    if total <= rows:
        yield x
        return
    outermost = next(dim for dim in range(x.dim()) if dim != axis and x.size(dim) > 1)
    step = max(rows // (total // x.size(outermost)), 1)
    for start in range(0, x.size(outermost), step):
        length = min(step, x.size(outermost) - start)
        yield from split(x.narrow(outermost, start, length), axis, rows)


def in_memory_order(x: Tensor, axis: int) -> tuple[Tensor, int]:
    """A view with the axes from the outermost to the innermost, and where `axis` went."""
    if x.is_contiguous():
        return x, axis
    order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
    return x.permute(order), order.index(axis)


def map_rows(
    function: Map,
    x: Tensor,
    axis: int,
    width: int,
    working: torch.dtype,
    dtype: torch.dtype,
    min_rows: int,
) -> Tensor:
    """`function` of `x` as `working`, which gives `width` features, rounded to `dtype`."""
    order = layout.memory_format(x)
    differentiated = x.requires_grad and torch.is_grad_enabled()
    if type(x) is Tensor and not (is_recording() or differentiated or compat.is_transforming()):
        rows = rows_per_block(x, axis, min_rows)
        if x.numel() > rows * x.size(axis):
            shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
            output = torch.empty(shape, dtype=dtype, device=x.device, memory_format=order)
            if output.is_cpu:
                _C.ask_for_huge_pages(output.data_ptr(), output.nbytes)
            for source, target in zip(split(x, axis, rows), split(output, axis, rows), strict=True):
                target.copy_(function(source.to(working), axis))
            return output
    return layout.arrange(function(x.to(working), axis).to(dtype), order)
