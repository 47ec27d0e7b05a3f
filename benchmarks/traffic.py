"""Counts the bytes that a training step's norms, activations and adds would move on an H100.

The step runs on the CPU with two samples. Each operation's tensors are then counted in half
precision at the full batch. torch's norms are taken to read their inputs twice. Ours read again
whatever the plan for an H100 does not keep on chip; the emulator's planner makes that plan.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchnorm import _C
from torchnorm.compiler import backend

SAMPLES = 2
ELEMENT_BYTES = 2
_aten, _ours = torch.ops.aten, torch.ops.torchnorm
# Passes over the input's size: forward is read, read, write; backward reads two tensors twice.
_TORCHS_NORMS = {
    _aten.native_batch_norm: 3,
    _aten.native_group_norm: 3,
    _aten.native_batch_norm_backward: 5,
    _aten.native_group_norm_backward: 5,
}
_UNTAGGED_POINTWISE = {
    *(_aten.relu_, _aten.hardtanh_, _aten.leaky_relu_, _aten.silu_, _aten.hardswish_, _aten.add_),
    *(_aten.hardswish, _aten.hardswish_backward, _aten.hardtanh_backward),
    *(_aten.leaky_relu_backward, _aten.elu_backward, _aten.mish_backward),
    *(_aten._prelu_kernel, _aten._prelu_kernel_backward),
}


class Recorder(TorchDispatchMode):
    """`elements` is what torch's operations moved, and `passes` lists our kernels' calls."""

    supports_higher_order_operators = True  # AOTAutograd wraps each update of a buffer in one

    def __init__(self) -> None:
        super().__init__()
        self.elements = self.norm_inputs = 0
        self.passes: list[dict[str, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        kind = getattr(op, "overloadpacket", None)
        results = result if isinstance(result, tuple | list) else [result]
        if args and args[0] is _ours.norm_forward_tracking.default:  # as AOTAutograd wraps it
            defaults = {
                argument.name: argument.default_value for argument in args[0]._schema.arguments
            }
            self.passes.append(dict(defaults | kwargs, results=results))
        elif kind in (_ours.norm_forward, _ours.norm_backward):
            names = [argument.name for argument in op._schema.arguments]
            self.passes.append(dict(zip(names, args, strict=False), results=results))
        elif kind in _TORCHS_NORMS:
            self.elements += _TORCHS_NORMS[kind] * args[0].numel()
            self.norm_inputs += args[0].numel() * (_TORCHS_NORMS[kind] == 3)
        elif kind in _UNTAGGED_POINTWISE or (kind and torch.Tag.pointwise in op.tags):
            self.elements += _elements(*args, *results)
        return result


def _elements(*values: Any) -> int:
    """Of those that are activations, and not vectors or statistics."""
    return sum(t.numel() for t in values if isinstance(t, Tensor) and t.dim() > 2)


def _kernel_elements(call: dict[str, Any], batch: int) -> float:
    backward = "grad" in call
    x = call["grad" if backward else "input"]
    first = _elements(*map(call.get, ("input", "residual", "grad", "other_grad", "rectified")))
    gated = call.get("gates" if backward else "gates_channels_last") is not None
    gates = gated * x.numel() / (8 * ELEMENT_BYTES)
    once = first + gates + _elements(*call["results"])
    if not call["batch_statistics"] or not call.get("output", True):
        return once
    if not backward:
        again: float = x.numel()
    elif call.get("other_grad") is not None:  # the input, and the gated sum of the two gradients
        again = 2 * x.numel()
    else:
        again = first + gates
    order = torch.contiguous_format
    if not x.is_contiguous():
        order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    full = torch.empty((batch, *x.shape[1:]), device="meta", memory_format=order)
    another = first > x.numel() * (1 + backward)
    plan = _C.plan(
        *(False, 0, full.shape, full.stride(), ELEMENT_BYTES, call["channel_dim"], call["groups"]),
        *(False, backward, another, gated),
    )
    return once + again * (1 - plan["on_chip"])


def _record(model: nn.Module, x: Tensor, inner: str | None) -> Recorder:
    """With `inner`, the step goes through the graph pass and then that backend."""
    recorder, model = Recorder(), copy.deepcopy(model)

    def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with recorder:
                return function(*args)

        return run

    def compile_(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return recorded(backend(graph, inputs, options={"inner": inner}))

    torch.compiler.reset()
    y = (torch.compile(model, backend=compile_) if inner else recorded(model))(x)
    recorded(y.backward)(torch.ones_like(y))
    return recorder


def record(model: nn.Module, x: Tensor) -> dict[str, Recorder]:
    """A step by each way. `x` has SAMPLES samples. Inductor is handed aot_eager's two graphs."""
    inners = {"stock": None, "optimized": "eager", "backend": "aot_eager"}
    return {way: _record(model, x, inner) for way, inner in inners.items()}


def bytes_moved(recorder: Recorder, batch: int) -> float:
    from tests import conftest, emulator

    with conftest.backend("emulated-default"):
        emulator.configure(emulator.H100)
        ours = sum(_kernel_elements(call, batch) for call in recorder.passes)
    return (recorder.elements + ours) * ELEMENT_BYTES * batch / SAMPLES


def table(steps: dict[str, dict[str, Recorder]], batch: int) -> list[list[str]]:
    """For each model and way: GB, and that over the size of the norms' inputs, both alone and
    beside NCCL. The planner then goes without "grid" for the rest of this process."""
    rows = {(name, way): [name, way] for name, ways in steps.items() for way in ways}
    for prepare in (lambda: None, _C.expect_collectives):
        prepare()
        for (name, way), row in rows.items():
            size = bytes_moved(steps[name][way], batch)
            unit = steps[name]["stock"].norm_inputs * ELEMENT_BYTES * batch / SAMPLES
            row += [f"{size / 1e9:.1f}", f"{size / unit:.2f}" if unit else ""]
    return list(rows.values())
