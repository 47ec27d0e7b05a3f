"""Rewrites each normalisation in a graph, torch's or torchnorm's, as one call to `normalise`."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torchnorm import functional
from torchnorm._core import backends, checks, compat, layout, route
from torchnorm._core.call import UNTRACKED, Call, Operands, Ranks, Running, Settings
from torchnorm.compiler import nodes

TORCHS = (F.batch_norm, F.group_norm, F.instance_norm)
_TORCHS_NAMES = {
    "running_mean": "mean",
    "running_var": "var",
    "training": "batch_statistics",
    "use_input_stats": "batch_statistics",
    "num_groups": "groups",
}
_BUFFERS = ("mean", "var", "batches")


class LeftAlone(Exception):
    """The kernels cannot stand in for this norm. The message says why."""


def normalise(
    input: Tensor,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    slopes: Tensor | None = None,
    offset: Tensor | None = None,
    batch_statistics: bool = True,
    groups: int | None = None,
    channel_dim: int = 1,
    activation: str = "identity",
    parameter: float = 0.0,
    ranks: tuple[str, int] | None = None,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    batches: Tensor | None = None,
    momentum: float | None = 0.0,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    twice: bool = False,
    in_place: bool = False,
    side: dict[str, Any] | None = None,
    only_describe: bool = False,
) -> Any:
    """A Call, in the flat keywords that a graph can hold.

    An inner backend that traces it finds the functional operators. One that runs it gets the eager
    route, which costs less for each call.

    Args:
        scale, shift: for each sample and channel.
        in_place: nobody will read the input again.
        twice: return two aliases of the output, for two users.
        side: the keywords of another norm, whose output is this one's residual.
        only_describe: return the Call.
    """
    operands = Operands(input, weight, bias, residual, slopes, offset)
    settings = Settings(
        eps, batch_statistics, groups, channel_dim, activation, parameter, ranks and Ranks(*ranks)
    )
    running = UNTRACKED if mean is var is batches is None else Running(mean, var, batches, momentum)
    if only_describe:
        return Call(operands, settings, running)
    if side is not None:
        other = normalise(**side, only_describe=True)
        return route.normalise_pair(Call(operands, settings, running), other, twice)
    if in_place:
        return route.normalise_in_place(operands, settings, running)
    if scale is not None or shift is not None:
        return functional.modulated(Call(operands, settings, running), scale, shift)
    if groups is not None and weight is not None and weight.dim() == 2:  # a row for each sample
        return route.run_checked(Call(operands, settings, running), twice)
    return route.normalise(operands, settings, running, twice)


def describe(keywords: Any) -> Call:
    """The call that these keywords of `normalise` make, on the graph's example tensors."""
    return normalise(**{k: nodes.example(v) for k, v in keywords.items()}, only_describe=True)


def updated(norm: Node) -> list[Node]:
    """The buffers that a call to `normalise` writes to."""
    calls: Any = (norm.kwargs, norm.kwargs.get("side") or {})
    tracking = [call for call in calls if call.get("batch_statistics", True)]
    return [call[key] for call in tracking for key in _BUFFERS if call.get(key) is not None]


def memory_format(norm: Node) -> torch.memory_format:
    """Of the output of a call to `normalise`."""
    grouped = norm.kwargs.get("groups") is not None
    return layout.memory_format(nodes.example(norm.kwargs["input"]), grouped)


def is_plain(example: Any) -> bool:
    """Whether it stands for an ordinary, dense tensor."""
    return (
        isinstance(example, Tensor)
        and not compat.is_wrapped_by_torch_func(example)
        and compat.is_traced(example)
        and example.layout == torch.strided
        and not example.is_nested
    )


def become(node: Node, keywords: dict[str, Any]) -> None:
    """Makes the node a call to `normalise`. It has no keyword for a tensor that is absent."""
    node.op, node.target, node.args = "call_function", normalise, ()
    node.kwargs = {key: value for key, value in keywords.items() if value is not None}
    if "momentum" in keywords:  # where None has a meaning
        node.update_kwarg("momentum", keywords["momentum"])


def require_served(keywords: dict[str, Any]) -> None:
    call = describe(keywords)
    tensors = [t for t in (*call.operands, call.running.mean, call.running.var) if t is not None]
    if not all(map(is_plain, tensors)):
        raise LeftAlone("its tensors are not ordinary ones")
    device = call.operands.input.device
    if device.type == "meta" or not backends.serve(device):
        raise LeftAlone(f"the kernels do not run on {device}")
    try:  # torch takes a few calls that torchnorm refuses, such as a momentum of 2
        checks.check(call)
    except (RuntimeError, TypeError, ValueError) as error:
        raise LeftAlone(str(error)) from None


def from_torch(node: Node) -> bool:
    """Rewrites a call to one of TORCHS. Returns whether that function's output is contiguous even
    where ours would be channels_last."""
    call = {_TORCHS_NAMES.get(key, key): value for key, value in nodes.arguments(node).items()}
    x, output, instances = nodes.example(call["input"]), nodes.example(node), False
    if not is_plain(x):
        raise LeftAlone("its tensors are not ordinary ones")
    if node.target is F.instance_norm:
        instances = True
        if nodes.number(call["batch_statistics"]):
            call["groups"] = x.size(1)
    for key in call.keys() & {"eps", "momentum", "groups", "batch_statistics"}:
        call[key] = nodes.number(call[key])
        if call[key] is None:
            raise LeftAlone(f"its {key} depends on a tensor's values")

    # A GPU's autocast runs group_norm in float32.
    tensors = [key for key in ("input", "weight", "bias") if call[key] is not None]
    widened = tensors if output.dtype != x.dtype else []
    require_served(call | {key: nodes.example(call[key]).to(output.dtype) for key in widened})
    order = layout.memory_format(x, call.get("groups") is not None)
    if not (output.is_contiguous() or output.is_contiguous(memory_format=order)):
        raise LeftAlone("its input is transposed")
    become(node, call | {key: nodes.insert(node, "to", call[key], output.dtype) for key in widened})
    # On a CPU torch's GroupNorm keeps channels_last, whatever the example says.
    return instances or (not x.is_cpu and "groups" in call and output.is_contiguous())


def from_layer(node: Node) -> None:
    """Rewrites the operator that Dynamo records for one of our own layers."""
    call = dict(
        zip(inspect.signature(route.unpack_recorded).parameters, node.args, strict=False)
    ) | dict(node.kwargs)
    if call.pop("mask") is not None:
        raise LeftAlone("nothing can follow a mask in the kernel")
    group = call.pop("group_name"), call.pop("group_size")
    become(node, call | {"ranks": None if group[0] is None else group})
