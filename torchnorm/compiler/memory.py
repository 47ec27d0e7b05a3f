"""save_memory: which values of a fused graph the backward pass rebuilds, instead of keeping them.

A value is chosen only if the graph shows that nothing writes to it or to what it is made from. So
one that leaves the graph is kept: outside it, a write through `.data` would leave no trace.

If the graph runs as it is, the hooks of _core/rebuilding.py do the rest. If an inner backend traces
it, the chosen nodes are tagged for that backend's partitioner.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torchnorm._core import activations, compat, rebuilding
from torchnorm.compiler import nodes, norms
from torchnorm.compiler.aliases import Aliases

# To rebuild the end of a chain of residuals is to rebuild all of it. Keeping one value in so many
# bounds the recursion, and what is held on the way.
LONGEST_CHAIN = 16
# A step is rebuilt if what must be kept for that alone is at most this share of its result.
_WORTHWHILE = 0.75

# Each takes one pass over its result, draws no random number, and returns memory of its own.
_CHEAP = {
    *activations.CURVES,
    *("cat", "concat", "add", "sub", "mul", "div", "truediv", "interpolate", "pad"),
    *("tanh", "hardtanh", "hardsigmoid"),
}
_COPYING_VIEWS = {"to", "float", "contiguous", "reshape", "flatten"}  # they copy if they have to
_VIEWS = nodes.MAY_ALIAS - nodes.DROPOUTS - _COPYING_VIEWS
_OWNERS = {"Tensor": Tensor, "torch": torch, "F": F, "nn": compat.builtin_functions, "op": operator}


def rebuild_by_hooks(module: GraphModule) -> None:
    """The graph is then to be run `under_hooks`."""
    for node in _choose(module.graph):
        called = nodes.name(node)
        if node.target is norms.normalise:
            node.target = _norm
        elif called in _CHEAP | _COPYING_VIEWS:
            owner = "Tensor" if node.op == "call_method" else _owner(node.target, called)
            node.op, node.target, node.args = "call_function", _step, (owner, called, *node.args)
    module.recompile()


def rebuild_by_partitioner(module: GraphModule) -> None:
    for node in _choose(module.graph):
        node.meta |= compat.recompute_tags(CheckpointPolicy.MUST_RECOMPUTE)
    module.recompile()


def under_hooks(graph: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(rebuilding.run, graph)


def _norm(**keywords: Any) -> Any:
    return rebuilding.norm(norms.normalise, keywords)


def _step(owner: str, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """A graph's arguments cannot be functions, so this takes its name."""
    return rebuilding.step(getattr(_OWNERS[owner], name), args, kwargs)


def _owner(function: Any, name: str) -> str:
    return next(key for key, owner in _OWNERS.items() if getattr(owner, name, None) is function)


def _choose(graph: Graph) -> list[Node]:
    aliases = Aliases(graph)
    depths: dict[Node, int] = {}  # of each chosen value: the most steps that rebuilding it takes
    for node in list(graph.nodes):
        called = nodes.name(node)
        if called in nodes.ALLOCATING and node.args and node.args[0] in depths:
            _spell_out_autocast(node, depths)
        if not _is_recorded(node) or aliases.is_exposed(node, after=node):
            continue
        depth = max((depths.get(source, 0) for source in node.all_input_nodes), default=0)
        if called in _VIEWS and node.args and node.args[0] in depths:
            depths[node] = depth
        elif depth < LONGEST_CHAIN and _is_worth_rebuilding(node, depths, aliases):
            depths[node] = depth + 1
    return list(depths)


def _is_recorded(node: Node) -> bool:
    """Whether it gives ordinary tensors that have gradients."""
    results = compat.leaves(nodes.example(node))
    return bool(results) and all(norms.is_plain(x) and x.requires_grad for x in results)


def _spell_out_autocast(layer: Node, depths: dict[Node, int]) -> None:
    """A convolution keeps the copy that autocast makes of its input, so that needs a node."""
    x: Any = layer.args[0]
    dtype = nodes.example(layer).dtype
    if nodes.example(x).dtype != dtype:
        layer.update_arg(0, cast := nodes.insert(layer, "to", x, dtype))
        depths[cast] = depths[x] + 1


def _is_worth_rebuilding(node: Node, chosen: dict[Node, int], aliases: Aliases) -> bool:
    if node.target is norms.normalise:
        residual: Any = node.kwargs.get("residual")
        return _keeps_input(node) and not (residual and aliases.is_exposed(residual, after=node))
    writes = nodes.is_in_place(node) or "out" in node.kwargs
    if writes or nodes.name(node) not in _CHEAP | _COPYING_VIEWS:
        return False
    sources = [x for x in node.all_input_nodes if isinstance(nodes.example(x), Tensor)]
    if any(aliases.is_exposed(source, after=node) for source in sources):
        return False
    added = sum(_bytes(x) for x in sources if x not in chosen and not _is_kept_anyway(x))
    return added <= _WORTHWHILE * _bytes(node)


def _keeps_input(norm: Node) -> bool:
    """A frozen norm keeps only gates, and its input would take as much memory as its output."""
    operands, settings, _ = norms.describe(norm.kwargs)
    learns = any(t is not None and t.requires_grad for t in (operands.weight, operands.slopes))
    smooth = settings.activation not in (*activations.PIECEWISE, "identity")
    return settings.batch_statistics or learns or smooth


def _is_kept_anyway(value: Node) -> bool:
    """By a layer, or for another concatenation, as each of DenseNet's features is."""
    called = [nodes.name(user) for user in value.users]
    return (
        any(name in nodes.ALLOCATING for name in called)
        or any(user.kwargs.get("input") is value for user in value.users if _is_norm(user))
        or sum(name in ("cat", "concat") for name in called) > 1
    )


def _is_norm(node: Node) -> bool:
    return node.target is norms.normalise


def _bytes(value: Node) -> float:
    """That keeping it would take, at the sizes that the graph was traced with."""
    tensor = nodes.example(value)
    size = (
        compat.traced_value(tensor.untyped_storage().nbytes()) if norms.is_plain(tensor) else None
    )
    return float("nan") if size is None else size  # with which no comparison holds
