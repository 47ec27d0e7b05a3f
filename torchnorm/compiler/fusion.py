"""The graph pass: norm -> (add) -> activation becomes one call.

A step is taken only where nothing else can see the value between the two nodes. Whatever is in
doubt stays as it is.
"""

import dataclasses
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from torchnorm.compiler import nodes, norms

# For each of torch's activations: its settings, in order, with their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "relu": {},
    "relu6": {},
    "silu": {},
    "hardswish": {},
    "sigmoid": {},
    "leaky_relu": {"negative_slope": 0.01},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "gelu": {"approximate": "none"},
}


@dataclasses.dataclass
class Finding:
    """What has become of one norm."""

    layer: int | None  # the id of the module that called it
    steps: list[str] = dataclasses.field(default_factory=list)  # that it has absorbed

    def note(self) -> str:
        return f"fused with {', '.join(self.steps)}" if self.steps else "nothing to fuse"


class Counts(NamedTuple):
    norms: int
    adds: int
    activations: int

    @classmethod
    def of(cls, findings: list[Finding]) -> "Counts":
        steps = [step for finding in findings for step in finding.steps]
        return cls(len(findings), steps.count("add"), len(steps) - steps.count("add"))

    def __str__(self) -> str:
        return f"{self.norms} norms, fused with {self.adds} adds and {self.activations} activations"


def fuse(module: GraphModule) -> list[Finding]:
    graph, findings = module.graph, []
    # Dynamo leaves a node wherever Python asked about a tensor, and that would count as a user.
    for node in reversed(graph.nodes):
        if not node.users and nodes.name(node) in ("size", "getattr", "getitem"):
            graph.erase_node(node)
    for norm in [node for node in graph.nodes if norms.rewrite(node)]:
        findings.append(finding := Finding(nodes.layer(norm)))
        if norm.kwargs.get("activation", "identity") == "identity":
            if norm.kwargs.get("residual") is None and _absorb_add(norm):
                finding.steps.append("add")
            if _absorb_activation(norm):
                finding.steps.append(str(norm.kwargs["activation"]))
    graph.lint()
    module.recompile()
    return findings


def _next_user(norm: Node) -> Node | None:
    """The first node to use the norm, if the two could be next to each other.

    So a norm never passes another norm, a collective, a mutation or a change of grad mode. Where
    two norms meet in an add, as at a ResNet's projection, it is the later one that takes it.
    """
    buffers = [norm.kwargs.get(key) for key in norms.RUNNING]
    node = norm.next
    while node not in norm.users:
        reads = node.all_input_nodes
        if not nodes.is_pure(node) or any(nodes.share_memory(a, b) for a in reads for b in buffers):
            return None
        node = node.next
    return node


def _hides(user: Node, norm: Node) -> bool:
    """Whether no later node sees the norm's own output: it has no other user, or is overwritten."""
    return len(norm.users) == 1 or (nodes.is_in_place(user) and user.args[:1] == (norm,))


def _absorb(norm: Node, user: Node, **keywords: Any) -> None:
    user.prepend(norm)
    norm.kwargs = {**norm.kwargs, **keywords}
    norm.meta["example_value"] = nodes.example(user)
    user.replace_all_uses_with(norm)
    norm.graph.erase_node(user)


def _absorb_add(norm: Node) -> bool:
    add = _next_user(norm)
    if add is None or nodes.name(add) not in ("add", "add_", "iadd") or not _hides(add, norm):
        return False
    others = [term for term in add.args if term is not norm]
    if len(add.args) != 2 or len(others) != 1 or add.kwargs not in ({}, {"alpha": 1}):
        return False
    residual = others[0]
    if not (isinstance(residual, Node) and nodes.alike(norm, residual)):
        return False  # the add would promote or broadcast
    if add.args[0] is residual and not nodes.example(residual).is_contiguous(
        memory_format=norms.memory_format(norm)
    ):
        return False  # a sum has the layout of its first term
    if nodes.is_in_place(add) and add.args[0] is residual:
        if not _is_private(residual, add, norm):
            return False
        residual.replace_all_uses_with(add, lambda user: user is not add)
    elif _is_overwritten(residual, after=add):  # the backward pass may have to read it
        return False
    _absorb(norm, add, residual=residual)
    return True


def _is_overwritten(value: Node, after: Node) -> bool:
    later = (node for node in value.graph.nodes if node > after and node.args)
    return any(nodes.share_memory(value, n.args[0]) and nodes.is_in_place(n) for n in later)


def _is_private(residual: Node, add: Node, norm: Node) -> bool:
    """Whether `residual += norm` may put its result in new memory instead."""
    fresh = residual.target is norms.normalise or nodes.name(residual) in nodes.ALLOCATING
    # Under no_grad the residual would keep its history, and a new tensor would have none.
    recorded = nodes.example(norm).requires_grad or not nodes.example(residual).requires_grad
    return fresh and recorded and min(residual.users) is add


def _absorb_activation(norm: Node) -> bool:
    user = _next_user(norm)
    if user is None or user.args[:1] != (norm,) or "out" in user.kwargs:
        return False
    keywords = _activation(user)
    if keywords is None or not _hides(user, norm) or not nodes.alike(norm, user):
        return False
    _absorb(norm, user, **keywords)
    return True


def _activation(node: Node) -> dict[str, Any] | None:
    """The keywords that make norms.normalise do what the node does."""
    name = nodes.name(node).removesuffix("_")
    if name not in _SETTINGS:
        return None
    given = dict(zip(_SETTINGS[name], node.args[1:], strict=False)) | dict(node.kwargs)
    settings = [given.get(key, default) for key, default in _SETTINGS[name].items()]
    if name == "hardtanh":  # which is what nn.ReLU6 calls
        return {"activation": "relu6"} if [*map(nodes.number, settings)] == [0, 6] else None
    if name == "gelu":
        return {"activation": "gelu_tanh" if settings == ["tanh"] else "gelu"}
    if name == "leaky_relu":
        slope = nodes.number(settings[0])
        return None if slope is None else {"activation": name, "negative_slope": slope}
    return {"activation": name}
