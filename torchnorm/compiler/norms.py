"""Rewrites each normalisation in a graph, torch's or torchnorm's, as one call to `normalise`."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torchnorm import functional
from torchnorm._core import compat, layout, route
from torchnorm._core.call import Call, Operands, Ranks, Running, Settings
from torchnorm.compiler import nodes

# The keywords that hold a Running.
RUNNING = ("running_mean", "running_var", "batches", "momentum")


def normalise(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    batches: Tensor | None = None,
    momentum: float | None = 0.0,
    batch_statistics: bool = True,
    groups: int | None = None,
    ranks: tuple[str, int] | None = None,
    channel_dim: int = 1,
    keep_dtype: bool = False,
    contiguous: bool = False,
    residual: Tensor | None = None,
    activation: str = "identity",
    negative_slope: float = 0.0,
    slopes: Tensor | None = None,
) -> Tensor:
    """A layer's call, in the flat arguments that a graph can hold.

    An inner backend that traces it finds the functional operators. One that runs it gets the eager
    path, which costs less for each call.
    """
    if groups and not keep_dtype:
        input, weight, bias = functional.autocast_for_group_norm(input, weight, bias, keep_dtype)
    output = route.normalise(
        Operands(input, weight, bias, residual, slopes),
        Settings(
            *(eps, batch_statistics, groups, channel_dim, activation, negative_slope),
            None if ranks is None else Ranks(*ranks),
        ),
        Running(running_mean, running_var, batches, momentum),
    )
    return output.contiguous() if contiguous else output


def rewrite(node: Node) -> bool:
    """Whether the node has become a call to `normalise`, with keyword arguments only."""
    if node.target in (F.batch_norm, F.group_norm):
        keywords = _from_torch(node)
    elif node.target is torch.ops.torchnorm.norm:
        keywords = _from_operators(node)
    else:
        return False
    if keywords is not None:
        node.target, node.args, node.kwargs = normalise, (), keywords
    return keywords is not None


def memory_format(norm: Node) -> torch.memory_format:
    """Of the output of a call to `normalise`."""
    if norm.kwargs.get("contiguous"):
        return torch.contiguous_format
    return layout.memory_format(
        nodes.example(norm.kwargs["input"]), bool(norm.kwargs.get("groups"))
    )


def _from_torch(node: Node) -> dict[str, Any] | None:
    """None where the kernels cannot stand in for torch's function."""
    call = nodes.arguments(node)
    if node.target is F.group_norm:
        call["groups"] = call.pop("num_groups")
    else:
        call["batch_statistics"] = call.pop("training")
    for key in call.keys() & {"eps", "momentum", "groups", "batch_statistics"}:
        call[key] = nodes.number(call[key])
        if call[key] is None:
            return None

    values = {key: nodes.example(value) for key, value in call.items()}
    x, weight, bias, output = values["input"], values["weight"], values["bias"], nodes.example(node)
    running = Running(*map(values.get, RUNNING))
    settings = Settings(call["eps"], call.get("batch_statistics", True), call.get("groups"))
    if running.momentum is None:
        running = running._replace(momentum=0.0)
    # torch takes a few calls that torchnorm refuses, such as a momentum of 2.
    if not compat.is_traced(x) or not route.takes(
        Call(Operands(x, weight, bias), settings, running)
    ):
        return None

    # The model may rely on the strides that torch gives. On a CPU those are ours, whatever the
    # example says; on a GPU torch's GroupNorm may make channels_last contiguous.
    call["contiguous"] = not x.is_cpu and output.is_contiguous()
    dense = output.is_contiguous() or output.is_contiguous(memory_format=layout.memory_format(x))
    return call if dense else None


def _from_operators(node: Node) -> dict[str, Any] | None:
    """From the one operator that Dynamo records for a layer of torchnorm's."""
    call = dict(zip(inspect.signature(route.unpack_recorded).parameters, node.args, strict=True))
    if call.pop("mask") is not None:  # it is applied last, so nothing can follow it in the kernel
        return None
    group_name, group_size, _ = (call.pop(key) for key in ("group_name", "group_size", "offset"))
    call["running_mean"], call["running_var"] = call.pop("mean"), call.pop("var")
    call["negative_slope"] = call.pop("parameter")
    ranks = None if group_name is None else (group_name, group_size)
    return call | {"ranks": ranks, "keep_dtype": True}  # a GroupNorm has been through autocast
