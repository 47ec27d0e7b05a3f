"""(x - centre) @ matrix.T + shift along the features' axis: Whitening's two maps."""

import contextlib
import math

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm.scalers import _blocks
from torchnorm.scalers._affine import affine, arithmetic_dtype

# The kernel first rearranges the matrix, which fewer rows do not pay for.
_MIN_KERNEL_ROWS = 64


def reads_in_place(x: Tensor) -> bool:
    """Whether the kernels take `x` as it is."""
    wide = x.dtype in (torch.float32, torch.float64)
    return wide and x.dim() == 2 and _blocks.has_own_kernels(x)


def kernel_serves(x: Tensor, axis: int) -> bool:
    """Whether `project` takes one kernel and no temporary."""
    return axis == 1 and reads_in_place(x) and x.size(0) >= _MIN_KERNEL_ROWS


def project(
    x: Tensor, axis: int, centre: Tensor | None, matrix: Tensor, shift: Tensor | None, run: float
) -> Tensor:
    """`run` is how many products float32 may add up in one run."""
    last = x.dim() - 1  # the tracing ONNX exporter does not take -1
    rows = x.to(arithmetic_dtype(x)).movedim(axis, last)
    if _blocks.has_own_kernels(rows) and rows.numel() >= _MIN_KERNEL_ROWS * rows.size(last):
        y = _by_kernel(rows.flatten(0, -2), centre, matrix, shift, run)
        return y.unflatten(0, rows.shape[:-1]).movedim(last, axis)

    rows = (rows if run == math.inf else rows.double()).contiguous()
    rows = rows if centre is None else affine(rows, last, centre, None)
    kind = rows.device.type
    casting = kind != "meta" and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if casting else contextlib.nullcontext():
        y = torch.nn.functional.linear(rows, matrix.to(rows.device, rows.dtype))
    return (y if shift is None else affine(y, last, None, None, shift)).movedim(last, axis)


def _by_kernel(
    rows: Tensor, centre: Tensor | None, matrix: Tensor, shift: Tensor | None, run: float
) -> Tensor:
    outputs, features = matrix.shape
    centre = matrix.new_zeros(features) if centre is None else centre
    shift = matrix.new_zeros(outputs) if shift is None else shift
    return _C.project(rows, centre.cpu(), matrix.cpu(), shift.cpu(), int(min(run, features)))
