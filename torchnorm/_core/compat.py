"""Every private name of torch's that the package uses. tests/test_compat.py tests each one."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase

__all__ = ["BatchNormBase", "InstanceNormBase"]

# Who is watching

dispatch_modes = torch._C._len_torch_dispatch_stack  # how many are active
is_profiling = torch._C._autograd._profiler_enabled
_functorch_is_active = torch._C._are_functorch_transforms_active
_jit_is_tracing = torch._C._is_tracing


def _modes_are_checkpoints() -> list[bool]:
    """For each active dispatch mode, whether it is one of torch.utils.checkpoint's."""
    modes = map(torch._C._get_dispatch_stack_at, range(dispatch_modes()))
    return [type(mode).__module__ == "torch.utils.checkpoint" for mode in modes]


def is_transforming() -> bool:
    """Inside torch.func or forward-mode AD, which cannot see into a kernel."""
    return forward_ad._current_level >= 0 or _functorch_is_active()


def is_watched() -> bool:
    """Whether anything but autograd has to see each operation."""
    return (
        dispatch_modes() > 0
        or _jit_is_tracing()
        or forward_ad._current_level >= 0
        or _functorch_is_active()
    )


def is_in_torch_func() -> bool:
    return _functorch_is_active()


without_function_modes = torch._C.DisableTorchFunction
outside_torch_func = torch._C._DisableFuncTorch


def is_exporting() -> bool:
    # Not torch.compiler.is_exporting(), which the Dynamo of torch 2.10 takes to be always true.
    return torch.compiler._is_exporting_flag


def export_as_stock() -> None:
    """Has torch.export label the layer that is running with the class that it stands in for."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_relabel_in_dynamo)
    elif mode := torch.fx.experimental.proxy_tensor.get_proxy_mode():
        _relabel(getattr(mode.tracer, "module_stack", {}))


def _relabel_in_dynamo(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    while frame is not None:  # each has a copy
        _relabel(frame.nn_module_stack)
        frame = getattr(frame, "parent", None)


def _relabel(module_stack: dict[str, tuple[str, type]]) -> None:
    for key, (path, kind) in module_stack.items():
        if kind.__module__.startswith("torchnorm.layers"):
            stock = next(k for k in kind.__mro__ if not k.__module__.startswith("torchnorm."))
            module_stack[key] = (path, stock)


def inductor_is_freezing() -> bool:
    """Whether Inductor will turn parameters into constants, and fold what it can."""
    config = sys.modules.get("torch._inductor.config")
    return config is not None and config.freezing


# Kinds of tensor

is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # as from is_grads_batched
unwrap_if_escaped = torch._C._functorch.unwrap_if_dead  # from a transform that has ended
is_lazy_zero = Tensor._is_zerotensor  # it has no memory; autograd makes these


def is_traced(tensor: Tensor) -> bool:
    """A compiler's stand-in for an ordinary tensor, and not for a subclass."""
    return isinstance(tensor, FunctionalTensor) or (
        is_fake(tensor) and not hasattr(tensor, "__tensor_flatten__")
    )


def only_carries_metadata(tensor: Tensor) -> bool:
    """A subclass whose memory holds its values, since it leaves torch's operators alone."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


# Autograd

any_requires_grad = torch._C._any_requires_grad
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
next_sequence_number = torch._C._autograd._get_sequence_nr  # that this thread gives to a node
_graph_task = torch._C._current_graph_task_id
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]
increment_versions = torch._C._increment_version  # less the public one's Python


def quick_apply(function: Any) -> Callable[..., Any]:
    """function.apply, less its care for torch.func, which takes as long as a small input's kernels.

    Its node is also spared finding out, on every call, which method to run.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def pack_hook() -> Any:
    """The first of the two saved-tensor hooks in force, if there are any."""
    hooks = _top_hooks(False)
    return hooks and hooks[0]


def users_hooks() -> Any:
    """The saved-tensor hooks in force. Those of rebuilding.py, which lose nothing, do not count."""
    hooks = _top_hooks(False)
    return hooks and getattr(hooks[0], "outer_hooks", hooks)


def hooks_module() -> str | None:
    """The module that defines the user's saved-tensor hooks, if there are any."""
    hooks = _top_hooks(False) and users_hooks()
    return hooks and (getattr(hooks[0], "__module__", None) or "")


def is_outside_checkpoints() -> bool:
    """True only for a pass that no checkpoint will repeat, and that repeats none."""
    return torch.is_grad_enabled() and _graph_task() == -1 and users_hooks() is None


def is_plain_training() -> bool:
    """Whether autograd records, and nothing else has any interest in a call."""
    return torch.is_grad_enabled() and not (
        _top_hooks(False)
        or _graph_task() != -1
        or is_profiling()
        or dispatch_modes()
        or _jit_is_tracing()
        or forward_ad._current_level >= 0
        or _functorch_is_active()
    )


def start_of_repeated_pass() -> int | None:
    """If torch.utils.checkpoint is recomputing, a sequence number from before its first pass."""
    frame: FrameType | None = sys._getframe() if _graph_task() != -1 else None
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            if frame.f_code.co_name == "recompute_fn":
                return -1
            if frame.f_code.co_name == "backward":  # the reentrant kind
                return frame.f_locals["ctx"]._sequence_nr()
        frame = frame.f_back
    return None


# Modules


def has_hooks(module: nn.Module) -> bool:
    """Of its own, or for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """Module.__getattr__ would be a quarter of a small input's time."""
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return module.weight, module.bias  # pruning, parametrisations and sharding move them


def batch_norm_tensors(module: nn.Module) -> tuple[Any, Any, Any, Any, Any]:
    """Those two, the running mean and variance, and the count of batches, as quickly."""
    parameters, buffers = module._parameters, module._buffers
    try:
        return (
            parameters["weight"],
            parameters["bias"],
            buffers["running_mean"],
            buffers["running_var"],
            buffers["num_batches_tracked"],
        )
    except KeyError:
        weight, bias = weight_and_bias(module)
        return weight, bias, module.running_mean, module.running_var, module.num_batches_tracked


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The very dict that holds them."""
    return module._buffers


# Distributed


# Each group of this process, with a pair whose first is the name of its backend.
process_groups: dict[Any, tuple[str, Any]] = (
    torch.distributed.distributed_c10d._pg_map if torch.distributed.is_available() else {}
)


# The functional collectives, which trace, and which torch.compile keeps in order.


def all_gather(tensor: Tensor, group_name: str, size: int) -> Tensor:
    c10d = torch.ops._c10d_functional
    return c10d.wait_tensor(c10d.all_gather_into_tensor(tensor, size, group_name))


def all_sum(tensor: Tensor, group_name: str) -> Tensor:
    c10d = torch.ops._c10d_functional
    return c10d.wait_tensor(c10d.all_reduce(tensor, "sum", group_name))


# What `optimize` sets on a module, and how it calls one

COMPILED_CALL = "_compiled_call_impl"  # Module.__call__ runs this attribute if it is set
CHILDREN = "_modules"
REPLICATE = "_replicate_for_data_parallel"
# None unless the caller is running under torch.compile, between its graphs.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Module.__call__, without its look at COMPILED_CALL."""
    return module._call_impl(*args, **kwargs)


def is_compiled(module: nn.Module) -> bool:
    """By TorchScript, by torch.compile, or by its own compile()."""
    wrapped = "_torchdynamo_orig_callable" in vars(module)
    in_place = hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")
    return wrapped or in_place or isinstance(module, torch.jit.ScriptModule)


def are_modules_watched() -> bool:
    """By a tracer, a transform, a hook on all of them, or any dispatch mode but a checkpoint's."""
    return bool(
        (dispatch_modes() and not all(_modes_are_checkpoints()))
        or _jit_is_tracing()
        or is_transforming()
        or torch_module._has_any_global_hook()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def is_in_backward() -> bool:
    return _graph_task() != -1


# The compiler. Its modules take a second to import, so that waits until one is needed.

HigherOrderOperator = torch._ops.HigherOrderOperator
InductorBackend, OtherBackend = torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper
builtin_functions = torch._C._nn  # those of torch.nn.functional that are written in C++
is_wrapped_by_torch_func = torch._C._functorch.is_functorch_wrapped_tensor
leaves, map_leaves = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map
QUESTIONS = (_functorch_is_active,)  # that our layers ask, and Dynamo keeps in its graphs
# What Dynamo records for `with torch.no_grad()` and `with torch.autocast()`.
MODE_SWITCHES = (torch._C._set_grad_enabled, torch.amp.autocast_mode._enter_autocast)
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # in the `meta` of a checkpoint's graph


def config_of(part: str) -> Any:
    """The settings of "compiler", "dynamo", "functorch", "inductor" or "shapes"."""
    paths = {
        "compiler": "torch.compiler.config",
        "dynamo": "torch._dynamo.config",
        "functorch": "torch._functorch.config",
        "inductor": "torch._inductor.config",
        "shapes": "torch.fx.experimental._config",
    }
    return importlib.import_module(paths[part])


def skip_frames_of(*functions: Callable[..., Any]) -> None:
    """Dynamo may inline these, but never starts a graph in one."""
    for function in functions:
        torch._dynamo.eval_frame.skip_code(function.__code__)


def run_without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that Dynamo has for the function if its guards hold, and else the function."""
    return torch._dynamo.run(function)


# Rebuilding a value in the backward pass

current_backward_pass = _graph_task  # a number that no other pass has
flatten = torch.utils._pytree.tree_flatten


def version(tensor: Tensor) -> int:
    """How often autograd has heard of a write to it."""
    return tensor._version


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """For what a backward pass runs. If a compiled function has called backward(), Dynamo would
    start a graph in each of these, and in what they call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def traced_value(size: Any) -> Any:
    """What a symbolic size was when it was traced, with no guard. None if data decides it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def recompute_tags(policy: Any) -> dict[str, Any]:
    """For the `meta` of a node of Dynamo's. All that is traced from it passes them to the
    partitioner."""
    return {"recompute": policy, "ac_graph_id": 0}


def is_traced_to_run_once(tensor: Tensor) -> bool:
    """Whether autograd is being traced out of a graph, whose partitioner will not repeat what is
    traced now: it is in no checkpoint, has none of those tags, and memory has no budget."""
    if not isinstance(tensor, FunctionalTensor) or any(_modes_are_checkpoints()):
        return False
    tagged = recompute_tags(None).keys() & torch.fx.traceback.get_current_meta().keys()
    return not tagged and config_of("functorch").activation_memory_budget >= 1


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """What is traced in here does not get those tags."""
    meta = torch.fx.traceback.get_current_meta()
    tags = {key: meta.pop(key) for key in recompute_tags(None) if key in meta}
    try:
        yield
    finally:
        meta.update(tags)
