"""What a node of Dynamo's graph does. These graphs are not functional: nodes mutate and alias."""

import builtins
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_or_false,
    guard_scalar,
)
from torch.fx.node import map_arg

from torchnorm._core import activations, compat
from torchnorm.compiler import snapshot

_NAMESPACES = (torch, F, compat.builtin_functions, operator, builtins, snapshot)
_ASSIGNMENTS = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "setitem"}
_signature = functools.cache(inspect.signature)

ADDS = {"add", "add_", "iadd"}
PRODUCTS = {"mul", "mul_", "imul"}
CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
# Each returns memory of its own.
ALLOCATING = {*CONVOLUTIONS, "linear"}
# Each gives the same values whatever the layout of its inputs.
INDIFFERENT_TO_LAYOUT = {
    *CONVOLUTIONS,
    *activations.CURVES,
    *(f"{kind}_pool{rank}d" for kind in ("avg", "max", "adaptive_avg") for rank in (1, 2, 3)),
    *("interpolate", "pad", "cat", "mean", "add", "sub", "mul", "truediv", "floordiv"),
    *("tanh", "hardtanh", "hardsigmoid", "sqrt", "rsqrt"),
}
# Each may return its argument's memory, and whether it does can depend on strides or sizes.
MAY_ALIAS = {
    *DROPOUTS,
    *("getitem", "view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze"),
    *("expand_as", "chunk", "split", "contiguous", "detach", "to", "float", "type_as"),
}
# None has a hidden effect, such as F.batch_norm has on its buffers. Whatever is not listed may.
_PURE = {
    *ALLOCATING,
    *INDIFFERENT_TO_LAYOUT,
    *MAY_ALIAS,
    *("matmul", "clone", "zeros_like", "ones_like", "getattr", "size", "item", "snapshot"),
}


def name(node: Any) -> str:
    """Of the tensor method, or of the function if it is torch's, Python's or ours. Else empty."""
    if not isinstance(node, Node):
        return ""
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
    bound = _signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def terms(node: Any, names: set[str]) -> tuple[Any, ...]:
    """The two operands, if the node is a plain call to one of these. Else none."""
    plain = name(node) in names and len(node.args) == 2 and node.kwargs in ({}, {"alpha": 1})
    return node.args if plain else ()


def other_term(node: Any, names: set[str], term: Node) -> Node | None:
    """The node that `node` adds to `term`, or multiplies it by."""
    others = [other for other in terms(node, names) if other is not term]
    return others[0] if len(others) == 1 and isinstance(others[0], Node) else None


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


def has_shape(value: Any, shape: Any) -> bool:
    """The graph is guarded on the answer, as it is already wherever a tensor is broadcast."""
    tensor = example(value)
    if not isinstance(tensor, Tensor) or tensor.dim() != len(shape):
        return False
    return all(guard_or_false(m == n) for m, n in zip(tensor.shape, shape, strict=True))


def alike(first: Any, second: Any) -> bool:
    """Whether two nodes are tensors of one dtype, device and shape."""
    a, b = example(first), example(second)
    if not isinstance(a, Tensor) or type(a) is not type(b):
        return False
    return (a.dtype, a.device, a.layout) == (b.dtype, b.device, b.layout) and has_shape(b, a.shape)


def between(first: Node, last: Node) -> list[Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found


def insert(before: Node, target: str | Callable[..., Any], *args: Any) -> Node:
    """A new call to a tensor's method or to a function, with its example."""
    graph, (first, *rest) = before.graph, map_arg(args, example)
    with graph.inserting_before(before):
        if isinstance(target, str):
            node, value = graph.call_method(target, args), getattr(first, target)(*rest)
        else:
            node, value = graph.call_function(target, args), target(first, *rest)
    node.meta["example_value"] = value
    return node


def erase_unused(*spent: Node) -> None:
    """Each of these that is pure and has no user, and then likewise what it used."""
    waiting = set(spent)
    while waiting:
        waiting.remove(node := max(waiting))
        if node.op.startswith("call") and not node.users and is_pure(node):
            waiting.update(node.all_input_nodes)
            node.graph.erase_node(node)
