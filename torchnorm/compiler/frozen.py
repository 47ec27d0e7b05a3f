"""Finds a frozen BatchNorm that is written out as x * scale + shift, with a value for each channel.

torchvision's, timm's, DETR's and detectron2's all are.
"""

from typing import Any

import torch
from torch.fx import Node

from torchnorm._core import layout
from torchnorm.compiler import nodes, norms
from torchnorm.compiler.aliases import Aliases


def rewrite(add: Node, aliases: Aliases) -> bool:
    """Whether `add` was the last step of one, and has become a call to norms.normalise."""
    found = _match(add, aliases)
    if found is None:
        return False
    product, x, scale, shift = found
    dtype = nodes.example(add).dtype
    if nodes.example(x).dtype != dtype:  # as under autocast, where the float32 scale promotes it
        x = nodes.insert(add, "to", x, dtype)
    keywords = _from_buffers(scale, shift, aliases)
    if keywords is None or not _is_served(keywords, x):
        keywords = _from_vectors(scale, shift, add)
    served = _is_served(keywords, x)
    if served:
        norms.become(add, keywords | {"input": x, "batch_statistics": False})
    nodes.erase_unused(x, product, shift, *(v for v in keywords.values() if isinstance(v, Node)))
    return served


def _is_served(keywords: dict[str, Any], x: Node) -> bool:
    try:
        norms.require_served(keywords | {"input": x, "batch_statistics": False})
    except norms.LeftAlone:
        return False
    return True


def _match(add: Node, aliases: Aliases) -> tuple[Node, Node, Node, Node] | None:
    for product in nodes.terms(add, {"add"}):
        for x in nodes.terms(product, {"mul"}):
            scale = nodes.other_term(product, {"mul"}, x)
            shift = nodes.other_term(add, {"add"}, product)
            if not (scale and shift and _is_dense(x) and len(product.users) == 1):
                continue
            if not (_is_by_channel(scale, x) and _is_by_channel(shift, x)):
                continue
            changed = any(aliases.is_written(value, after=product) for value in (scale, product))
            if not changed and all(map(nodes.is_pure, nodes.between(product, add))):
                return product, x, scale, shift
    return None


def _is_dense(x: Any) -> bool:
    value = nodes.example(x)
    if not norms.is_plain(value) or value.dim() < 3 or not value.is_floating_point():
        return False
    return value.is_contiguous(memory_format=layout.memory_format(value))


def _is_by_channel(vector: Node, x: Node) -> bool:
    """A constant of shape (1, C, 1, 1) or (C, 1, 1), for a 4-D `x`."""
    _, channels, *plane = nodes.example(x).shape
    shape = (channels, *[1] * len(plane))
    fits = nodes.has_shape(vector, shape) or nodes.has_shape(vector, (1, *shape))
    return fits and not nodes.example(vector).requires_grad


def _from_vectors(scale: Node, shift: Node, add: Node) -> dict[str, Any]:
    dtype = nodes.example(add).dtype
    weight, bias = (
        nodes.insert(add, "to", nodes.insert(add, "flatten", v), dtype) for v in (scale, shift)
    )
    mean, var = (nodes.insert(add, fill, weight) for fill in (torch.zeros_like, torch.ones_like))
    return {"weight": weight, "bias": bias, "mean": mean, "var": var, "eps": 0.0}


def _from_buffers(scale: Node, shift: Node, aliases: Aliases) -> dict[str, Any] | None:
    """Spares a call some ten small operations, if they are the usual ones:

    scale = weight * (var + eps).rsqrt(); shift = bias - mean * scale
    """
    try:
        scale = _source(scale)
        weight, inverse = map(_source, nodes.terms(scale, {"mul"}))
        total: Any = inverse.args[0] if nodes.name(inverse) == "rsqrt" else None
        var, eps = map(_source, nodes.terms(total, {"add"}))
        bias, moved = map(_source, nodes.terms(_source(shift), {"sub"}))
        mean, same_scale = map(_source, nodes.terms(moved, {"mul"}))
    except ValueError:  # a step is another one
        return None
    buffers, eps = {"weight": weight, "bias": bias, "mean": mean, "var": var}, nodes.number(eps)
    channels = (nodes.example(scale).numel(),)
    usable = all(
        nodes.has_shape(buffer, channels)
        and not nodes.example(buffer).requires_grad
        and not aliases.is_written(buffer, after=buffer)
        for buffer in buffers.values()
    )
    steps = (scale, inverse, total, moved, _source(shift))
    unchanged = not any(aliases.is_written(step, after=step) for step in steps)
    fits = same_scale is scale and eps is not None
    return buffers | {"eps": eps} if usable and unchanged and fits else None


def _source(value: Any) -> Any:
    """Seen through changes of shape and of floating-point dtype."""
    while nodes.name(value) in ("reshape", "view", "to"):
        before, after = nodes.example(value.args[0]), nodes.example(value)
        cast = nodes.name(value) == "to" and after.is_floating_point()
        if before.device != after.device or not (cast or before.dtype == after.dtype):
            break
        value = value.args[0]
    return value
