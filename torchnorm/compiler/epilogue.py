"""norm -> (scale, shift) -> (add) -> activation becomes one call.

A step is taken only where nothing else can see the value between the two nodes. Whatever is in
doubt stays as it is.
"""

from typing import Any

from torch.fx import Node

from torchnorm._core import activations, checks
from torchnorm.compiler import nodes, norms
from torchnorm.compiler.aliases import Aliases

# For each of torch's activations: its settings, in order, with their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    name: {curve.parameter: curve.default} if curve.parameter else {}
    for name, curve in activations.CURVES.items()
} | {
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "gelu": {"approximate": "none"},
    "prelu": {"weight": None},
}


def absorb(norm: Node, aliases: Aliases) -> list[str]:
    """Returns the names of the steps that the norm has taken in."""
    if norm.kwargs.get("activation", "identity") != "identity":
        return []
    steps = []
    if "residual" not in norm.kwargs:
        steps += _absorb_scale_and_shift(norm, aliases)
        steps += _absorb_add(norm, aliases)
    return steps + _absorb_activation(norm, aliases)


def obstacle(norm: Node, aliases: Aliases) -> str | None:
    """Why the norm has no activation, in words for `report`."""
    if norm.kwargs.get("activation", "identity") != "identity" or not norm.users:
        return None
    user = min(norm.users)
    if user.op == "output":
        return "its output is returned"
    if user.target is norms.normalise:
        return "another norm comes next"
    following = nodes.name(user) or getattr(user.target, "__name__", "another step")
    if not _hides(user, norm):
        return "its output is used more than once"
    if next_user(norm, aliases) is None:
        return f"a step with side effects comes before {following}"
    if following in nodes.ADDS:
        return "the add broadcasts, promotes, changes the layout or overwrites a shared tensor"
    return f"{following} comes next"


def next_user(norm: Node, aliases: Aliases, past_norms: bool = False) -> Node | None:
    """The first node to use the norm, if the two could be next to each other.

    So a norm never passes a collective, a mutation or a change of grad mode. Nor does it pass
    another norm unless asked to: where two meet in an add, it is the later one that takes it.
    """
    node = norm.next
    while node not in norm.users:
        independent = past_norms and node.target is norms.normalise and "ranks" not in node.kwargs
        if not (independent or nodes.is_pure(node)) or _reads_updates(node, norm, aliases):
            return None
        if independent and _reads_updates(norm, node, aliases):
            return None
        node = node.next
    return node


def _reads_updates(reader: Node, norm: Node, aliases: Aliases) -> bool:
    return any(aliases.share(a, b) for a in norms.updated(norm) for b in reader.all_input_nodes)


def _hides(user: Node, norm: Node) -> bool:
    """Whether no later node sees the norm's own output: it has no other user, or is overwritten."""
    return len(norm.users) == 1 or (nodes.is_in_place(user) and user.args[:1] == (norm,))


def _take(norm: Node, user: Node, aliases: Aliases, **keywords: Any) -> None:
    user.prepend(norm)
    norm.kwargs = {**norm.kwargs, **keywords}
    norm.meta["example_value"] = nodes.example(user)
    aliases.stands_for(norm, user)
    user.replace_all_uses_with(norm)
    norm.graph.erase_node(user)


def _absorb_scale_and_shift(norm: Node, aliases: Aliases) -> list[str]:
    """Each of shape (N, C, 1, 1), as in a diffusion model or AdaIN."""
    operands, settings, _ = norms.describe(norm.kwargs)
    by_sample = operands.weight is not None and operands.weight.dim() == 2
    if settings.groups is None or settings.channel_dim != 1 or by_sample:
        return []
    samples, channels, *plane = operands.input.shape
    steps = []
    for step, names in (("scale", nodes.PRODUCTS), ("shift", nodes.ADDS)):
        user: Any = next_user(norm, aliases)
        term = nodes.other_term(user, names, norm)
        if term is None or not _hides(user, norm) or nodes.alike(norm, term):
            continue
        fits = nodes.has_shape(term, (samples, channels, *[1] * len(plane)))
        value = nodes.example(term)
        if not (fits and norms.is_plain(value) and value.is_floating_point()):
            continue
        if nodes.alike(norm, user) and (user.args[0] is norm or not nodes.is_in_place(user)):
            _take(norm, user, aliases, **{step: nodes.insert(user, "flatten", term, 1)})
            steps.append(step)
    return steps


def _absorb_add(norm: Node, aliases: Aliases) -> list[str]:
    add: Any = next_user(norm, aliases)
    residual = nodes.other_term(add, nodes.ADDS, norm)
    if residual is None or not _hides(add, norm) or not nodes.alike(norm, residual):
        return []  # the add might promote or broadcast
    if add.args[0] is residual:
        if not nodes.example(residual).is_contiguous(memory_format=norms.memory_format(norm)):
            return []  # a sum has the layout of its first term
        if nodes.is_in_place(add):
            if not _is_private(residual, add, norm):
                return []
            residual.replace_all_uses_with(add, lambda user: user is not add)
    _take(norm, add, aliases, residual=residual)
    return ["add"]


def _is_private(residual: Node, add: Node, norm: Node) -> bool:
    """Whether `residual += norm` may put its result in new memory instead."""
    fresh = residual.target is norms.normalise or nodes.name(residual) in nodes.ALLOCATING
    # Under no_grad the residual would keep its history, and a new tensor would have none.
    recorded = nodes.example(norm).requires_grad or not nodes.example(residual).requires_grad
    return fresh and recorded and min(residual.users) is add


def _absorb_activation(norm: Node, aliases: Aliases) -> list[str]:
    user = next_user(norm, aliases)
    if user is None or user.args[:1] != (norm,) or not _hides(user, norm):
        return []
    keywords = _activation(user)
    if keywords is None or not nodes.alike(norm, user):
        return []
    if "slopes" in keywords and not _fit_as_slopes(keywords["slopes"], norm):
        return []
    _take(norm, user, aliases, **keywords)
    return [keywords["activation"]]


def _fit_as_slopes(slopes: Any, norm: Node) -> bool:
    (operands, settings, _), value = norms.describe(norm.kwargs), nodes.example(slopes)
    return (
        slopes is not norm
        and norms.is_plain(value)
        and value.dim() == settings.channel_dim == 1
        and value.dtype in checks.VECTOR_DTYPES[operands.input.dtype]
    )


def _activation(node: Node) -> dict[str, Any] | None:
    """The keywords that make norms.normalise do what the node does."""
    name = nodes.name(node).removesuffix("_")
    if name not in _SETTINGS:
        return None
    known = [*_SETTINGS[name], "inplace"]
    if len(node.args) > 1 + len(known) or node.kwargs.keys() - known:
        return None
    given = dict(zip(known, node.args[1:], strict=False)) | dict(node.kwargs)
    if not isinstance(given.get("inplace", False), bool):  # such as the `scale` of elu_
        return None
    settings = [given.get(key, default) for key, default in _SETTINGS[name].items()]
    if name == "hardtanh":  # which is what nn.ReLU6 calls
        return {"activation": "relu6"} if [*map(nodes.number, settings)] == [0, 6] else None
    if name == "gelu":
        return {"activation": "gelu_tanh" if settings == ["tanh"] else "gelu"}
    if name == "prelu":
        return {"activation": name, "slopes": settings[0]}
    if settings:
        parameter = nodes.number(settings[0])
        return None if parameter is None else {"activation": name, "parameter": float(parameter)}
    return {"activation": name}
