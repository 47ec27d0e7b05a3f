"""The graph pass: its steps in order, and what became of each norm."""

import dataclasses
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from torchnorm._core import activations, compat
from torchnorm.compiler import epilogue, frozen, nodes, norms, surroundings
from torchnorm.compiler.aliases import Aliases


@dataclasses.dataclass
class Finding:
    """What has become of one norm."""

    layer: int | None  # the id of the module that called it
    served: bool = True  # by our kernels
    steps: list[str] = dataclasses.field(default_factory=list)  # that it has absorbed
    obstacle: str | None = None  # to serving it, or to fusing an activation

    def note(self) -> str:
        if not self.served:
            return f"left as it was: {self.obstacle}"
        if self.steps:
            return f"fused with {', '.join(self.steps)}"
        return f"by itself: {self.obstacle or 'nothing else is left to fuse'}"


class Counts(NamedTuple):
    norms: int
    adds: int
    activations: int

    @classmethod
    def of(cls, findings: list[Finding]) -> "Counts":
        steps = [step for finding in findings for step in finding.steps]
        curves = sum(step in activations.CURVES for step in steps)
        return cls(sum(finding.served for finding in findings), steps.count("add"), curves)

    def __str__(self) -> str:
        return f"{self.norms} norms, fused with {self.adds} adds and {self.activations} activations"


def fuse(module: GraphModule) -> list[Finding]:
    graph = module.graph
    _tidy(graph)
    findings: dict[Node, Finding] = {}
    contiguous = {node for node in list(graph.nodes) if _rewrite_call(node, findings)}

    aliases = Aliases(graph)
    written_out = [node for node in list(graph.nodes) if frozen.rewrite(node, aliases)]
    findings |= {node: Finding(nodes.layer(node)) for node in written_out}
    served = sorted(node for node, finding in findings.items() if finding.served)

    for norm in served:
        surroundings.absorb_counter(norm)
    aliases = Aliases(graph)
    for norm in served:
        findings[norm].steps += surroundings.absorb_bias(norm, aliases)
        if norm in contiguous:
            surroundings.make_contiguous(norm, aliases)

    aliases = Aliases(graph)
    for norm in served:
        findings[norm].steps += epilogue.absorb(norm, aliases)

    # The nodes that wrote over a norm's output are gone now.
    aliases = Aliases(graph)
    for norm in served:
        findings[norm].obstacle = epilogue.obstacle(norm, aliases)
        surroundings.protect(norm, aliases, norm in written_out)
        if side := surroundings.absorb_side_norm(norm, aliases):
            findings[side].steps.append("the norm that it is added to")
    for norm in graph.find_nodes(op="call_function", target=norms.normalise):
        surroundings.reuse_input(norm)
        findings[norm].steps += surroundings.absorb_gradient_sum(norm, aliases)

    graph.lint()
    module.recompile()
    return list(findings.values())


def _tidy(graph: Graph) -> None:
    """Erases the nodes that do nothing, but would count as a norm's users."""
    for node in reversed(graph.nodes):
        called = nodes.name(node)
        asks = called in ("size", "getattr", "getitem") or node.target in compat.QUESTIONS
        if asks and not node.users:
            graph.erase_node(node)  # Dynamo leaves one wherever Python asked a question
        elif called in nodes.DROPOUTS and node.target is getattr(torch.nn.functional, called):
            given = nodes.arguments(node)
            if given["training"] is False or (type(given["p"]) in (int, float) and not given["p"]):
                node.replace_all_uses_with(given["input"])
                graph.erase_node(node)


def _rewrite_call(node: Node, findings: dict[Node, Finding]) -> bool:
    """Returns whether the node is a norm whose output has to be contiguous."""
    ours = node.target is torch.ops.torchnorm.norm
    if not ours and node.target not in norms.TORCHS:
        return False
    findings[node] = Finding(nodes.layer(node))
    try:
        if not ours:
            return norms.from_torch(node)
        norms.from_layer(node)
    except norms.LeftAlone as reason:
        findings[node].served, findings[node].obstacle = False, str(reason)
    return False
