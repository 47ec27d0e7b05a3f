"""What a node of Dynamo's graph does. These graphs are not functional: nodes mutate and alias."""

import builtins
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_scalar,
    statically_known_true,
)

_NAMESPACES = (torch, F, torch._C._nn, operator, builtins)
_ASSIGNMENTS = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem"}

# Each returns memory of its own.
ALLOCATING = {
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    "linear",
}
# None has a hidden effect, such as F.batch_norm has on its buffers. Whatever is not listed may.
_PURE = {
    *ALLOCATING,
    *(f"{kind}_pool{rank}d" for kind in ("avg", "max", "adaptive_avg") for rank in (1, 2, 3)),
    *("interpolate", "pad", "dropout", "cat", "matmul", "mean"),
    *("add", "sub", "mul", "truediv", "floordiv", "relu", "sigmoid", "silu", "gelu", "tanh"),
    *("getitem", "view", "reshape", "flatten", "permute", "transpose", "unsqueeze", "expand_as"),
    *("contiguous", "clone", "detach", "to", "float", "getattr", "size", "item"),
}


def name(node: Node) -> str:
    """Of the tensor method, or of the function if it is torch's or Python's own. Else empty."""
    if node.op == "call_method":
        return str(node.target)
    found = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return found if any(getattr(space, found, None) is node.target for space in _NAMESPACES) else ""


def layer(node: Node) -> int | None:
    """The id of the innermost module in whose call the node was traced."""
    keys = list(node.meta.get("nn_module_stack", ()))
    found = keys[-1].partition("@")[0] if keys else ""
    return int(found) if found.isdigit() else None


def arguments(node: Node) -> dict[str, Any]:
    """By name and with defaults, for a call to a function that is written in Python."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def is_in_place(node: Node) -> bool:
    """Whether the node is known to write to its first argument."""
    called = name(node)
    if called in _ASSIGNMENTS or called.endswith("_"):
        return True
    return bool(called and inspect.isfunction(node.target) and arguments(node).get("inplace"))


def is_pure(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return True
    return name(node) in _PURE and "out" not in node.kwargs and not is_in_place(node)


def example(value: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo traced a node with. A constant is its own."""
    return value.meta.get("example_value", value) if isinstance(value, Node) else value


def number(value: Any) -> float | None:
    """An argument as a constant, which the graph is then guarded on. None if data decides it."""
    value = example(value)
    if isinstance(value, (torch.SymInt, torch.SymFloat)) and not free_unbacked_symbols(value):
        value = guard_scalar(value)
    return value if isinstance(value, (int, float)) else None


def alike(first: Any, second: Any) -> bool:
    """Whether two nodes are tensors of one dtype, device and shape."""
    a, b = example(first), example(second)
    if not isinstance(a, Tensor) or type(a) is not type(b):
        return False
    if (a.dtype, a.device, a.layout, a.dim()) != (b.dtype, b.device, b.layout, b.dim()):
        return False
    return all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def share_memory(first: Any, second: Any) -> bool:
    a, b = example(first), example(second)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]
