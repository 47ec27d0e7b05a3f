"""From what a caller passes as `activation` to the kernels' names, and to torch operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchnorm import _C

Activation = str | nn.Module | None


class Curve(NamedTuple):
    function: Callable[..., Tensor]  # torch's, which takes the parameter if there is one
    module: type | None = None
    parameter: str | None = None  # the module's attribute, and the function's argument
    default: float = 0.0


# By their names in csrc/common/activation.h.
CURVES = {
    "identity": Curve(lambda z: z, nn.Identity),
    "relu": Curve(torch.relu, nn.ReLU),
    "leaky_relu": Curve(F.leaky_relu, nn.LeakyReLU, "negative_slope", 0.01),
    "relu6": Curve(F.relu6, nn.ReLU6),
    "silu": Curve(F.silu, nn.SiLU),
    "gelu": Curve(F.gelu, nn.GELU),
    "gelu_tanh": Curve(lambda z: F.gelu(z, approximate="tanh")),
    "hardswish": Curve(F.hardswish, nn.Hardswish),
    "sigmoid": Curve(torch.sigmoid, nn.Sigmoid),
    "mish": Curve(F.mish, nn.Mish),
    "elu": Curve(F.elu, nn.ELU, "alpha", 1.0),
    "prelu": Curve(lambda z, slopes: torch.where(z > 0, z, z * slopes), nn.PReLU),
}
# By exact type: a subclass may have a forward of its own.
MODULES = {curve.module: name for name, curve in CURVES.items() if curve.module}
# Made of straight pieces, so that one bit, a gate, tells an element's derivative.
PIECEWISE = frozenset(name for name in CURVES if _C.is_piecewise[name])


def parse(activation: Any) -> tuple[str, float, Tensor | None]:
    """The name, the parameter, and PReLU's slopes."""
    if activation is None:
        return "identity", 0.0, None
    if isinstance(activation, str):
        if activation not in CURVES or activation == "prelu":
            names = ", ".join(name for name in CURVES if name != "prelu")
            raise ValueError(
                f"activation must be one of {names}, or a module such as nn.PReLU(), "
                f"got {activation!r}"
            )
        return activation, CURVES[activation].default, None
    kind = type(activation)
    if kind not in MODULES:
        modules = ", ".join(f"nn.{c.module.__name__}" for c in CURVES.values() if c.module)
        raise TypeError(
            f"activation must be a name or an instance of {modules}, got {activation!r}"
        )
    if kind is nn.GELU and activation.approximate != "none":
        return parse(f"gelu_{activation.approximate}")
    name = MODULES[kind]
    attribute = CURVES[name].parameter
    parameter = float(getattr(activation, attribute)) if attribute else 0.0
    return name, parameter, activation.weight if name == "prelu" else None


def apply(z: Tensor, name: str, parameter: float, slopes: Tensor | None) -> Tensor:
    """`slopes` broadcast with `z`."""
    curve = CURVES[name]
    if slopes is not None:
        return curve.function(z, slopes.to(z.dtype))
    return curve.function(z, parameter) if curve.parameter else curve.function(z)
