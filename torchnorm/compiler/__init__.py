"""torch.compile(model, backend="torchnorm"), which torch finds by its entry point.

Dynamo has already turned the model into straight-line graphs, and guards them against changes of
control flow, hooks and mode. The backend rewrites each graph, and hands it to an inner backend.
"""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from torchnorm._core import compat
from torchnorm.compiler import memory
from torchnorm.compiler.fusion import Counts, Finding, fuse
from torchnorm.compiler.norms import normalise
from torchnorm.compiler.snapshot import snapshot

__all__ = ["backend"]

_log = logging.getLogger(__name__)


@functools.cache
def _cache_key() -> dict[str, str]:
    """torch caches a graph that calls a foreign function only if given a key to its code."""
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    names = [f"{function.__module__}.{function.__name__}" for function in (normalise, snapshot)]
    return dict.fromkeys(names, hashlib.sha256(sources).hexdigest())


def _inductor_defaults(inputs: Sequence[Any], save_memory: bool) -> dict[str, Any]:
    cacheable = compat.config_of("inductor").unsafe_marked_cacheable_functions
    if save_memory:  # which only tags nodes, and the cache does not look at their tags
        cacheable = cacheable | {memory.__name__: "tagged"}
    defaults: dict[str, Any] = {"unsafe_marked_cacheable_functions": cacheable | _cache_key()}
    # On a CPU Inductor always makes convolutions channels_last, but only in the forward graph. In
    # the backward one it transposes round each depthwise convolution, and it cannot fuse that into
    # a kernel that is not its own.
    on_cpu = all(x.is_cpu for x in inputs if isinstance(x, torch.Tensor))
    if on_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        defaults["force_layout_optimization"] = True
    return defaults


def _checkpoint(body: fx.GraphModule, *inputs: Any, **options: Any) -> Any:
    """Dynamo has made the buffers arguments, and a checkpoint's arguments must not change."""

    def is_buffer(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dim() <= 1 and not value.requires_grad

    buffers = {index: value for index, value in enumerate(inputs) if is_buffer(value)}

    def run(*others: Any) -> Any:
        return body(*(buffers.get(index, value) for index, value in enumerate(others)))

    context = body.meta.get(compat.CHECKPOINT_CONTEXT, noop_context_fn)
    options |= {"use_reentrant": False, "context_fn": context}
    return checkpoint(run, *(None if is_buffer(value) else value for value in inputs), **options)


def _run_as_it_is(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo's operator for a checkpoint is made to be traced. When it is run instead, it forgets
    the random state and refuses to update a buffer, so this puts the real one back."""
    for module in _graphs(graph):
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                node.target = _checkpoint
        module.recompile()
    return compat.OtherBackend("eager", None, None, None)(graph, inputs)


def _graphs(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """A checkpointed region, for one, is a graph of its own."""
    return [module for module in graph.modules() if isinstance(module, fx.GraphModule)]


def _inner_backend(
    inputs: Sequence[Any], mode: str | None, options: dict[str, Any], save_memory: bool
) -> Callable[..., Any]:
    """Wrapped as torch.compile wraps it, so that `mode` and `options` mean what they do there."""
    inner = options.get("inner", "inductor")
    rest = {key: value for key, value in options.items() if key not in ("inner", "save_memory")}
    if inner == "inductor":
        return compat.InductorBackend(mode, _inductor_defaults(inputs, save_memory) | rest, None)
    if inner is None:
        if rest:
            raise ValueError(f"options for an inner backend need one, got inner=None and {rest}")
        inner = "eager"
    if inner == "eager" and not rest:
        return _run_as_it_is
    if not (isinstance(inner, str) or callable(inner)):
        raise TypeError(f"inner must be a backend's name, a callable or None, got {inner!r}")
    return compat.OtherBackend(inner, mode, rest, None)


def rewrite(graph: fx.GraphModule) -> list[Finding]:
    """The whole graph pass, for the backend and `optimize` alike."""
    findings = [finding for module in _graphs(graph) for finding in fuse(module)]
    _log.info("%s", Counts.of(findings))
    return findings


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Turns each norm, with the add and the activation that follow it, into one fused call.

    options["inner"] compiles the result: "inductor" by default, any other backend of
    torch.compile, or None to run it as it is. options["save_memory"] is as for `optimize`.
    `mode` and the other options go to the inner backend.
    """
    save_memory = (options or {}).get("save_memory", False)
    if not isinstance(save_memory, bool):
        raise TypeError(f"save_memory must be True or False, got {save_memory!r}")
    inner = _inner_backend(example_inputs, mode, options or {}, save_memory)
    rewrite(graph)
    if save_memory and inner is _run_as_it_is:
        memory.rebuild_by_hooks(graph)
        return memory.under_hooks(inner(graph, example_inputs))
    if save_memory:
        memory.rebuild_by_partitioner(graph)
    return inner(graph, example_inputs)
