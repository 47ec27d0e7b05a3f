"""From what a caller passes as `activation` to the kernels' codes, and back to torch operations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnorm import _C

Activation = str | nn.Module | None

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda z, _: z,
    "relu": lambda z, _: torch.relu(z),
    "leaky_relu": lambda z, slope: F.leaky_relu(z, slope),
    "relu6": lambda z, _: F.relu6(z),
    "silu": lambda z, _: F.silu(z),
    "gelu": lambda z, _: F.gelu(z),
    "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh"),
    "hardswish": lambda z, _: F.hardswish(z),
    "sigmoid": lambda z, _: torch.sigmoid(z),
}
# By exact type: a subclass may have a forward of its own.
MODULES: dict[type, str] = {
    nn.Identity: "identity",
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
    nn.Hardswish: "hardswish",
    nn.Sigmoid: "sigmoid",
}
NAMES = tuple(_C.activations)
CODES = {name: code for code, name in enumerate(NAMES)}
IDENTITY = CODES["identity"]
NONE = (IDENTITY, 0.0)
PIECEWISE = (CODES["relu"], CODES["leaky_relu"], CODES["relu6"])
_DEFAULT_SLOPE = 0.01


def parse(activation: Any) -> tuple[int, float]:
    """The code, and the negative slope."""
    if activation is None:
        return NONE
    if isinstance(activation, str):
        if activation not in CODES:
            raise ValueError(f"activation must be one of {', '.join(NAMES)}, got {activation!r}")
        return CODES[activation], _DEFAULT_SLOPE
    kind = type(activation)
    if kind not in MODULES:
        modules = ", ".join(f"nn.{module.__name__}" for module in MODULES)
        raise TypeError(
            f"activation must be a name or an instance of {modules}, got {activation!r}"
        )
    if kind is nn.GELU and activation.approximate != "none":
        return parse(f"gelu_{activation.approximate}")
    return CODES[MODULES[kind]], float(activation.negative_slope) if kind is nn.LeakyReLU else 0.0


def apply(z: Tensor, code: int, negative_slope: float) -> Tensor:
    return _FUNCTIONS[NAMES[code]](z, negative_slope)
