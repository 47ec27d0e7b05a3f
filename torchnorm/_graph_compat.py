"""The private names of torch's that `optimize` and the graph pass use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm
from torch.nn.modules import module as torch_module

NormBase = batchnorm._NormBase  # of BatchNorm and InstanceNorm
COMPILED_CALL = "_compiled_call_impl"  # Module.__call__ runs this attribute if it is set
CHILDREN = "_modules"
REPLICATE = "_replicate_for_data_parallel"

# None unless the caller is running under torch.compile, between its graphs.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Module.__call__, without its look at COMPILED_CALL."""
    return module._call_impl(*args, **kwargs)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_watched_by_a_tool() -> bool:
    """By a tracer, a dispatch mode, torch.func, forward-mode AD or a hook on all modules."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch_module._has_any_global_hook()
    )


def skip_frames_of(*functions: Callable[..., Any]) -> None:
    """Dynamo may inline these, but never starts a graph in one."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def run_without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that Dynamo has for the function if its guards hold, and else the function."""
    return torch._dynamo.run(function)


def dynamo_settings(**settings: Any) -> Any:
    return torch._dynamo.config.patch(**settings)


def shape_settings(**settings: Any) -> Any:
    from torch.fx.experimental import _config

    return _config.patch(**settings)


HigherOrderOperator = torch._ops.HigherOrderOperator


def leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)
