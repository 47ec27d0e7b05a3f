"""What a norm can take over from the rest of the graph, beyond its epilogue."""

import operator
from typing import Any

import torch
from torch.fx import Node

from torchnorm._core import activations, layout
from torchnorm.compiler import epilogue, nodes, norms
from torchnorm.compiler.aliases import Aliases
from torchnorm.compiler.snapshot import snapshot


def absorb_counter(norm: Node) -> None:
    """torch's layer adds 1 to `num_batches_tracked` just before. The kernel can do that."""
    step = norm.prev
    while step.op == "placeholder" or nodes.name(step) == "item":
        step = step.prev
    terms, (operands, settings, running) = nodes.terms(step, {"add_"}), norms.describe(norm.kwargs)
    tracks = settings.batch_statistics and settings.groups is None and running.mean is not None
    if not tracks or running.batches is not None or not terms or step.users:
        return
    counter, usual = nodes.example(terms[0]), ((), torch.int64, operands.input.device)
    fits = norms.is_plain(counter) and (counter.shape, counter.dtype, counter.device) == usual
    if fits and type(terms[1]) is int and terms[1] == 1:
        norm.update_kwarg("batches", terms[0])
        norm.graph.erase_node(step)


def absorb_bias(norm: Node, aliases: Aliases) -> list[str]:
    """Statistics by channel cancel a convolution's bias. It only moves the running mean."""
    producer: Any = norm.kwargs["input"]
    (x, *_), settings, _ = norms.describe(norm.kwargs)
    called = nodes.name(producer)
    if called not in nodes.ALLOCATING or len(producer.users) != 1 or "offset" in norm.kwargs:
        return []
    if len(producer.args) < 3 or not settings.batch_statistics or settings.channel_dim != 1:
        return []
    # Without a batch axis, or after a linear layer on sequences, the channels are on another axis.
    weight, bias = producer.args[1:3]
    by_channel = settings.groups is None or nodes.has_shape(bias, (settings.groups,))
    if not (by_channel and nodes.has_shape(bias, x.shape[1:2])):
        return []
    if nodes.example(weight).dim() != x.dim() or not norms.is_plain(nodes.example(bias)):
        return []
    if aliases.is_written(bias, after=producer) or norm.kwargs.get("residual") is producer:
        return []
    if not all(map(_keeps_grad_mode, nodes.between(producer, norm))):
        return []
    producer.update_arg(2, None)
    norm.update_kwarg("offset", bias)
    return ["the bias before it"]


def _keeps_grad_mode(node: Node) -> bool:
    return nodes.is_pure(node) or node.target is norms.normalise


def make_contiguous(norm: Node, aliases: Aliases) -> None:
    """As torch's norm would, unless the model cannot tell."""
    x: Any = norm.kwargs["input"]
    stays_last = norms.memory_format(norm) != torch.contiguous_format
    if not stays_last or aliases.is_exposed(x, after=norm) or _can_tell_layout(norm):
        norm.update_kwarg("input", nodes.insert(norm, "contiguous", x))


def _can_tell_layout(norm: Node) -> bool:
    """False if every path from the norm ends in a convolution that is channels_last anyway."""
    waiting, seen = [norm], {norm}
    while waiting:
        for user in waiting.pop().users.keys() - seen:
            seen.add(user)
            called = nodes.name(user).removesuffix("_").replace("iadd", "add")
            if called not in nodes.INDIFFERENT_TO_LAYOUT and user.target is not norms.normalise:
                return True
            if (
                called not in nodes.CONVOLUTIONS
                or len(user.args) < 2
                or user.args[1] in seen
                or layout.memory_format(nodes.example(user.args[1])) == torch.contiguous_format
            ):
                waiting.append(user)
    return False


def absorb_side_norm(norm: Node, aliases: Aliases) -> Node | None:
    """Where two BatchNorms meet in an add, the first is applied inside the second's kernel."""
    side: Any = norm.kwargs.get("residual")
    if side is None or side.target is not norms.normalise or len(side.users) != 1:
        return None
    settings, other = (norms.describe(node.kwargs).settings for node in (norm, side))
    if settings.activation == "prelu" or _reads_its_argument(norm) or not other.batch_statistics:
        return None
    if any(s.groups is not None or s.ranks is not None for s in (settings, other)):
        return None
    if other.activation != "identity" or side.kwargs.keys() & {"residual", "side"}:
        return None
    used_once = sum(value is side for value in norm.kwargs.values()) == 1
    if not used_once or epilogue.next_user(side, aliases, past_norms=True) is not norm:
        return None
    keywords = {key: value for key, value in norm.kwargs.items() if key != "residual"}
    norm.kwargs = keywords | {"side": dict(side.kwargs)}
    norm.graph.erase_node(side)
    return side


def _reads_its_argument(norm: Node) -> bool:
    """Whether the backward pass works out the activation's argument again, and has no gates."""
    operands, settings, _ = norms.describe(norm.kwargs)
    learns_slopes = operands.slopes is not None and operands.slopes.requires_grad
    gated = settings.activation in activations.PIECEWISE and not learns_slopes
    return settings.activation != "identity" and not gated


def protect(norm: Node, aliases: Aliases, written_out: bool) -> None:
    """Copies what our backward pass keeps and the model's own steps did not, if it might change."""
    if not nodes.example(norm).requires_grad:
        return
    # Without a weight or a bias of the norm's own, these take their places.
    kept = [key for key, own in (("scale", "weight"), ("shift", "bias")) if own not in norm.kwargs]
    if written_out:
        kept += ["weight", "bias", "input"] if _reads_its_argument(norm) else ["weight"]
    if _reads_its_argument(norm):
        kept += ["residual"]
    for key in kept:
        value: Any = norm.kwargs.get(key)
        if value is not None and aliases.is_exposed(value, after=norm):
            norm.update_kwarg(key, nodes.insert(norm, snapshot, value))


def reuse_input(norm: Node) -> None:
    """With running statistics and no gradient, the output can go where the convolution's was."""
    x: Any = norm.kwargs["input"]
    private = nodes.name(x) in nodes.ALLOCATING and len(x.users) == 1
    fixed = not (norm.kwargs.get("batch_statistics", True) or nodes.example(norm).requires_grad)
    if private and fixed and "side" not in norm.kwargs and norm.kwargs.get("residual") is not x:
        norm.update_kwarg("in_place", True)


def absorb_gradient_sum(norm: Node, aliases: Aliases) -> list[str]:
    """A block's output has two users. Each gets an alias, and the kernel adds their gradients.

    Nobody may see the output itself, since neither alias alone has its whole gradient.
    """
    side: Any = norm.kwargs.get("side")
    residual = nodes.example(norm if side else norm.kwargs.get("residual"))
    users = sorted(user for user in norm.users if nodes.name(user) not in ("size", "getattr"))
    if norm.kwargs.keys() & {"scale", "shift"}:
        return []
    if residual is None or not residual.requires_grad or len(users) < 2:
        return []
    if aliases.is_exposed(norm, after=norm) or not all(map(_keeps_grad_mode, norm.users)):
        return []
    output, following, everyone = nodes.example(norm), norm.next, list(norm.users)
    norm.update_kwarg("twice", True)
    norm.meta["example_value"] = (output, output)
    first, second = (nodes.insert(following, operator.getitem, norm, index) for index in (0, 1))
    for user in everyone:
        user.replace_input_with(norm, second if user is users[-1] else first)
    return ["the sum of its gradients"]
