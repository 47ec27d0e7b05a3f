"""Which values of a graph share memory, who writes to it, and who else can see it."""

import dataclasses
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from torchnorm._core import compat
from torchnorm.compiler import nodes, norms


@dataclasses.dataclass(eq=False)
class _Memory:
    writers: list[Node] = dataclasses.field(default_factory=list)
    visible: bool = False  # to the graph's caller, or to an operation that the pass does not know
    merged_into: "_Memory | None" = None


class Aliases:
    """Of the graph as it was when this was made. In doubt, values share and are written."""

    def __init__(self, graph: Graph) -> None:
        self._memories: dict[Any, _Memory] = {}
        for node in graph.nodes:
            called = nodes.name(node)
            for storage in _storages(nodes.example(node)):
                self._merge(node, storage)
            if called in nodes.MAY_ALIAS and node.args and _holds_tensors(node):
                self._merge(node, node.args[0])
            if node.op in ("placeholder", "get_attr"):
                self._find(node).visible = True
            elif node.target is norms.normalise:
                for buffer in norms.updated(node):
                    self._find(buffer).writers.append(node)
            elif called and "out" not in node.kwargs and not called.startswith("_foreach"):
                if nodes.is_in_place(node) and node.args:
                    self._find(node.args[0]).writers.append(node)
            else:
                for value in node.all_input_nodes:
                    self._find(value).visible = True
                    if node.op != "output":
                        self._find(value).writers.append(node)

    def _find(self, key: Any) -> _Memory:
        memory = self._memories.setdefault(key, _Memory())
        while memory.merged_into:
            memory = memory.merged_into
        return memory

    def _merge(self, new: Any, old: Any) -> None:
        a, b = self._find(new), self._find(old)
        if a is not b:
            b.writers += a.writers
            b.visible |= a.visible
            a.merged_into = b

    def stands_for(self, node: Node, replaced: Node) -> None:
        """`node` now gives the value that `replaced` gave."""
        self._memories[node] = self._find(replaced)

    def share(self, first: Node, second: Node) -> bool:
        return self._find(first) is self._find(second)

    def is_written(self, value: Node, after: Node) -> bool:
        """By this graph."""
        return any(writer > after for writer in self._find(value).writers)

    def is_exposed(self, value: Node, after: Node) -> bool:
        """Whether anything might write to it later, in this graph or outside."""
        return self._find(value).visible or self.is_written(value, after)


def _holds_tensors(node: Node) -> bool:
    return bool(_storages(nodes.example(node))) and isinstance(node.args[0], Node)


def _storages(example: Any) -> list[Any]:
    """All tensors that have no plain storage, such as sparse ones, count as sharing one."""
    tensors = [leaf for leaf in compat.leaves(example) if isinstance(leaf, Tensor)]
    return [tensor.untyped_storage() if norms.is_plain(tensor) else "other" for tensor in tensors]
