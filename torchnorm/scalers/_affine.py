"""(x - centre) * gain + shift for each feature: BatchNorm in evaluation, with unit variance."""

import torch
from torch import Tensor

from torchnorm._core import backends, kernels, layout, reference, route
from torchnorm._core.call import Call, Operands, Running, Settings


def is_recording() -> bool:
    """Compiling, exporting or tracing: the graph gets plain operations, and no loop over blocks."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def needs_only_kernels(x: Tensor) -> bool:
    """Whether the kernels may read `x` with nobody to see it, not even autograd."""
    differentiated = x.requires_grad and torch.is_grad_enabled()
    return not (differentiated or is_recording()) and kernels.can_read(x)


def arithmetic_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def affine(
    x: Tensor, axis: int, centre: Tensor | None, gain: Tensor | None, shift: Tensor | None = None
) -> Tensor:
    """A new tensor. All of a float64 `centre` counts, even if `x` is narrower."""
    dtype, device = arithmetic_dtype(x), x.device
    ones = torch.ones(x.size(axis), dtype=dtype, device=device)
    centre = torch.zeros_like(ones) if centre is None else centre.to(device)
    gain = None if gain is None else gain.to(device, dtype)
    shift = None if shift is None else shift.to(device, dtype)
    settings = Settings(eps=0.0, batch_statistics=False, channel_dim=axis)
    call = Call(Operands(x, gain, shift), settings, Running(centre, ones))
    if needs_only_kernels(x) and x.is_contiguous():  # which saves most of a small call's time
        return kernels.forward(*call)[0]
    if is_recording() or not backends.has_kernels(device):
        return layout.arrange(reference.normalise(*call), layout.memory_format(x))
    return route.run_checked(call)


def require_scalable(divisor: Tensor) -> tuple[float, float]:
    """Raises unless float64 can divide by these. Returns the least and the greatest."""
    # NaN marks a feature that had no values.
    least, most = map(float, divisor.nan_to_num(1.0, torch.inf).aminmax())
    if not (least >= 2.0**-1000 and most <= 2.0**1022):
        raise ValueError(
            "the spread of each feature must be 0 or from 1e-301 to 4e307, for float64 to scale "
            f"it, got spreads from {least:g} to {most:g}"
        )
    return least, most


def is_moderate(divisor: Tensor) -> bool:
    """Whether float32 can divide by these too."""
    least, most = require_scalable(divisor)
    return least > 2.0**-60 and most < 2.0**60
