"""Dynamo as `optimize` uses it: a call is traced whole, or not at all."""

import contextvars
import dataclasses
import itertools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchnorm._core import compat
from torchnorm.compiler import memory, meta_tensors, nodes, rewrite

# In force only during a call that traces.
_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # notice a hook that is added later
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # notice a parameter that is frozen later
    "allow_unspec_int_on_nn_module": True,  # a counter on a module costs one more trace
    "trace_numpy": False,  # or numpy's random numbers would be torch's
    "optimize_ddp": False,  # the graph runs eagerly, so gradients arrive one by one anyway
    "suppress_errors": False,
    "use_lazy_graph_module": False,  # a lazy one prints a traceback of its own when it raises
    "recompile_limit": sys.maxsize,  # _FREE_TRACES takes their place
    "accumulated_recompile_limit": sys.maxsize,
}
_ARGUMENTS = r"L\['(args|kwargs)'\]"  # as Dynamo names those of _enter
# A region that needs a new trace for most calls, as one that appends to a list of its own does, is
# better left to the regions inside it.
_FREE_TRACES, _CALLS_PER_FURTHER_TRACE = 12, 100

_DEVICES = ("cpu", "cuda")
_NO_GRAPH = "torchnorm: no graph"
_serial_numbers = itertools.count()


def _enter(module: nn.Module, name: str, args: Any, kwargs: Any) -> Any:
    """Does nothing unless Dynamo has made a graph of it."""
    if not torch.compiler.is_dynamo_compiling():
        return _NO_GRAPH
    if name == "forward":
        return module.forward(*args, **kwargs)
    return getattr(type(module), name)(module, *args, **kwargs)


class _Refusal(Exception):
    """Dynamo has traced something that would not run quite as it does in eager mode."""


@dataclasses.dataclass
class _Attempt:
    """What passes between a call that traces and the backend. Dynamo's cache keeps it alive, so it
    does not refer to the model."""

    latest: types.SimpleNamespace  # the region's
    names: dict[int | None, str]  # of the region's modules, by id
    save_memory: bool
    started: bool = False  # to run the graph
    refusal: str | None = None


_attempt: contextvars.ContextVar[_Attempt] = contextvars.ContextVar("attempt")


def _backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    attempt = _attempt.get()
    attempt.refusal = _objection(graph)
    if attempt.refusal:
        raise _Refusal(attempt.refusal)
    notes = {attempt.names.get(found.layer, ""): found.note() for found in rewrite(graph)}
    if attempt.save_memory:
        memory.rebuild_by_hooks(graph)
    forward = memory.under_hooks(graph.forward) if attempt.save_memory else graph.forward
    if any(node.target in compat.MODE_SWITCHES for node in graph.graph.nodes):
        forward = _restoring_modes(forward)

    def run(*inputs: Any) -> Any:
        attempt.started, attempt.latest.notes = True, notes
        return forward(*inputs)

    return run


def _restoring_modes(forward: Callable[..., Any]) -> Callable[..., Any]:
    """In a graph, `with torch.no_grad()` or autocast is two plain calls. An error between them,
    such as running out of memory, would leave the caller in that mode."""

    def run(*inputs: Any) -> Any:
        grad, depth = torch.is_grad_enabled(), _autocast_depth()
        casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
        try:
            return forward(*inputs)
        except BaseException:
            torch.set_grad_enabled(grad)
            for device, enabled, dtype in casts:
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)
            while _autocast_depth() > depth:
                if torch.autocast_decrement_nesting() == 0:
                    torch.clear_autocast_cache()
            raise

    return run


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _objection(graph: fx.GraphModule) -> str | None:
    for node in graph.graph.nodes:
        # Traced, a checkpoint forgets the random state, and a Function its second derivative.
        if isinstance(node.target, compat.HigherOrderOperator):
            return f"it uses a checkpoint, an autograd.Function or the like ({node.target})"
        value = nodes.example(node)
        symbolic = isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
        if symbolic and free_unbacked_symbols(value):
            return "a size or a Python number in it depends on a tensor's values"
    return None


class Traces:
    """The graphs of one region."""

    def __init__(self, name: str, save_memory: bool) -> None:
        self._name, self.save_memory = name, save_memory
        self.latest = types.SimpleNamespace(notes={})
        self._traces = self._calls = 0
        self._sizes: set[tuple[torch.Size, ...]] = set()
        self._failures: dict[tuple[bool, bool], str] = {}  # by training flag and grad mode
        self._just_failed: tuple[bool, bool] | None = None
        self._hooked: tuple[str, nn.Module] | None = None
        self._function: Any = None
        self._run_cached: Callable[..., Any] | None = None

    @property
    def notes(self) -> dict[str, str]:
        """What the graph that ran last has fused, by the name of each norm's layer."""
        return self.latest.notes

    def run(
        self, module: nn.Module, args: Any, kwargs: Any, prepare: Callable[..., object]
    ) -> tuple[str | None, Any]:
        """None and the call's result, or why it has not been run. `prepare` precedes a trace."""
        if sources := meta_tensors.among(args):
            obstacle, result = self.run(module, meta_tensors.strip(args), kwargs, prepare)
            return obstacle, meta_tensors.hand_on(sources, result)
        self._just_failed = None
        if self._hooked and compat.has_hooks(self._hooked[1]):
            return f"{self._hooked[0]} has a hook", None
        if self._run_cached is not None:
            result = self._run_cached(module, self._name, args, kwargs)
            if result is not _NO_GRAPH:
                self._calls += 1
                return None, result

        mode = (module.training, torch.is_grad_enabled())
        if mode in self._failures:
            return self._failures[mode], None
        if self._traces >= _FREE_TRACES + self._calls // _CALLS_PER_FURTHER_TRACE:
            return "it needed a new trace for most calls", None
        prepare(module, self.save_memory)
        inside = list(module.named_modules())
        self._hooked = next(((n, m) for n, m in inside[1:] if compat.has_hooks(m)), None)
        if self._hooked:
            return f"{self._hooked[0]} has a hook", None

        for name, layer in inside:
            if compat.is_compiled(layer):  # which a trace would undo
                self._failures[mode] = f"{name} is already compiled"
                return self._failures[mode], None

        attempt = _Attempt(self.latest, {id(m): name for name, m in inside}, self.save_memory)
        try:
            result = self._trace_and_run(attempt, module, args, kwargs)
        except Exception as error:
            if attempt.started:
                raise
            reason = attempt.refusal or f"Dynamo cannot trace it ({_first_line(error)})"
            self._failures[mode], self._just_failed = reason, mode
            return reason, None
        return ("torch.compile is turned off", None) if result is _NO_GRAPH else (None, result)

    def excuse(self) -> None:
        """The call has raised in eager mode too, so a trace that failed is not held against it."""
        if self._just_failed:
            self._failures.pop(self._just_failed, None)
            self._traces -= 1

    def _trace_and_run(self, attempt: _Attempt, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._function is None:
            self._function = _copy_of_enter()
        self._traces += 1
        # From the second size on, no size is taken for granted: not even that it is above 1.
        sizes = tuple(x.shape for x in compat.leaves((args, kwargs)) if torch.is_tensor(x))
        varies = bool(self._sizes - {sizes})
        token = _attempt.set(attempt)
        try:
            with (
                compat.config_of("dynamo").patch(_DYNAMO_SETTINGS),
                compat.config_of("shapes").patch(backed_size_oblivious=varies),
                compat.config_of("compiler").patch(dynamic_sources=_ARGUMENTS if varies else ""),
            ):
                compiled = torch.compile(self._function, backend=_backend, fullgraph=True)
                return compiled(module, self._name, args, kwargs)
        finally:
            _attempt.reset(token)
            if attempt.started:
                self._sizes.add(sizes)
                self._run_cached = compat.run_without_tracing(self._function)


def _copy_of_enter() -> Callable[..., Any]:
    """Dynamo keeps graphs and limits by code object, sizes by name, and its own values among the
    function's globals. With these to itself, a region disturbs no other and is freed whole."""
    code = _enter.__code__.replace(co_name=f"region_{next(_serial_numbers)}")
    return types.FunctionType(code, dict(globals()))


def _first_line(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # if it was the graph pass that raised
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
