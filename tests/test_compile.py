"""torch.compile keeps our kernels in one graph, and ends with eager mode's results."""

import copy
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import torchnorm
from tests import conftest, emulator
from tests.conftest import needs_gpu, only_on
from tests.oracle import padded, random
from torchnorm import compiler


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, checkpointing=None):
        super().__init__()
        self.first = torchnorm.BatchNorm2d(6)
        self.second = torchnorm.BatchNorm2d(6, momentum=None)
        self.third = torchnorm.GroupNorm(2, 6)
        self.activation = nn.LeakyReLU(0.3)
        self.checkpointing = checkpointing

    def body(self, x, mask):
        y = self.first(x, activation="silu", mask=mask)
        z = self.second(y * 2, activation=self.activation, residual=y)
        return self.first(self.third(z, residual=y))

    def forward(self, x, mask=None):
        if self.checkpointing is None:
            return self.body(x, mask)
        return checkpoint(self.body, x, mask, use_reentrant=self.checkpointing)


def train(call, model, shapes, last=False, masked=False):
    torch.manual_seed(1)
    results = []
    for shape in shapes:
        x = random(shape, "cpu", last=last)
        x, mask = padded(x) if masked else (x, None)
        y = call(x.requires_grad_(), mask)
        y.backward(torch.randn(shape))
        results += [y, x.grad]
    return results, [p.grad for p in model.parameters()], model.state_dict()


def agree(model, compile_, shapes, **options):
    twin = copy.deepcopy(model)
    torch.testing.assert_close(
        train(compile_(twin), twin, shapes, **options),
        train(model, model, shapes, **options),
        rtol=1e-5,
        atol=1e-5,
    )


SHAPES = [(4, 6, 5, 5)] * 2


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_same_results(backend, last, training):
    agree(
        Block().train(training),
        lambda m: torch.compile(m, fullgraph=True, backend=backend),
        SHAPES,
        last=last,
        masked=True,
    )


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_inductor_runs_our_kernels(checkpointing):
    model = Block(checkpointing)
    agree(model, lambda m: torch.compile(m, fullgraph=True), SHAPES, last=True)
    assert model.first.num_batches_tracked == 2 * len(SHAPES)
    with torch.profiler.profile() as profile:
        train(torch.compile(model, fullgraph=True), model, SHAPES[:1], last=True)
    assert sum(event.name == "torchnorm::backward" for event in profile.events()) == 4


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autograd_is_traced_out_of_the_graph(mode):
    called = []

    def record(graph, _):
        # An operator that writes is the first argument of one that does not.
        called.extend(
            str(name) for node in graph.graph.nodes for name in (node.target, *node.args[:1])
        )
        return make_boxed_func(graph)

    with mode():
        layer = torch.compile(torchnorm.BatchNorm(4), backend=aot_autograd(fw_compiler=record))
        layer(torch.randn(3, 4, 5))
    assert [name for name in called if "torchnorm" in name] == [
        "torchnorm.norm_forward_tracking.default"
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("chosen", ["inductor", compiler.backend], ids=["inductor", "ours"])
def test_a_compiled_layer_launches_no_more_than_an_eager_one(chosen, momentum, dtype):
    layer = torchnorm.BatchNorm(6, momentum=momentum, dtype=dtype)
    x = random(SHAPES[0], "cpu", dtype).requires_grad_()
    counts = []
    with conftest.backend("emulated-default"):
        for call in (layer, torch.compile(layer, fullgraph=True, backend=chosen)):
            torch.autograd.grad(call(x), [x, *layer.parameters()], x)
            settings = emulator.configure()
            _, sources = run_and_get_code(
                lambda call=call: torch.autograd.grad(call(x), [x, *layer.parameters()], x)
            )
            counts.append(settings.launches)
    assert counts == [2 + (momentum is None)] * 2 and layer.num_batches_tracked == 4
    assert len(sources) == 2 and not any("cpp_fused" in source for source in sources)


@pytest.mark.parametrize("way", ["policy", "budget"])
def test_a_pass_that_the_partitioner_may_repeat_updates_once(way):
    def compile_(model):
        def everything(*_, **__):
            return CheckpointPolicy.MUST_RECOMPUTE

        def under_policy(x, mask):
            context = partial(create_selective_checkpoint_contexts, everything)
            return checkpoint(model, x, mask, use_reentrant=False, context_fn=context)

        return torch.compile(under_policy if way == "policy" else model, fullgraph=True)

    with torch._functorch.config.patch(activation_memory_budget=0.0 if way == "budget" else 1.0):
        agree(Block(), compile_, SHAPES)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_a_compiled_block(reentrant):
    def compile_(model):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        return lambda x, mask: checkpoint(compiled, x, mask, use_reentrant=reentrant)

    agree(Block(), compile_, SHAPES)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_dynamic_shapes_compile_once(backend):
    shapes = [(4, 6, 5, 7), (9, 6, 3, 8), (2, 6, 11, 4)]
    agree(
        Block(),
        lambda m: torch.compile(m, fullgraph=True, dynamic=True, backend=backend),
        shapes,
        masked=True,
    )


@only_on("best", "emulated-any", pytest.param("gpu-default", marks=needs_gpu))
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_relu_after_a_residual(device, backend, training, last):
    layer = torchnorm.BatchNorm(6, device=device).train(training)
    x, mask = padded(random(SHAPES[0], device, last=last))
    skip, grad = (random(SHAPES[0], device, last=not last) for _ in range(2))
    inputs = (x.requires_grad_(), skip.requires_grad_(), *layer.parameters())

    def call():
        return layer(x, activation="relu", residual=skip, mask=mask)

    compiled = torch.compile(call, fullgraph=True, backend=backend)
    for twice in [False, True] if backend == "eager" else [False]:
        actual, expected = (
            torch.autograd.grad(f(), inputs, grad, create_graph=twice) for f in (compiled, call)
        )
        torch.testing.assert_close(actual, expected)


def test_inference_and_autocast():
    model = nn.Sequential(nn.Conv2d(3, 6, 1), Block()).eval()
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(4, 3, 5, 5)
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(compiled(x), model(x))


def test_strided_input_and_broadcast_residual():
    layer = torchnorm.BatchNorm(6)

    def call(x):
        return layer(x.transpose(1, 2)[..., ::2], activation="relu", residual=x[0, 0, :, None])

    x = torch.randn(4, 10, 6)
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(x), call(x))


def test_function_transform_inside_the_graph():
    layer = torchnorm.GroupNorm(2, 6)
    per_sample = torch.func.vmap(torch.func.grad(lambda x: layer(x[None]).sin().sum()))
    x = torch.randn(4, 6, 5)
    torch.testing.assert_close(
        torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x), per_sample(x)
    )


def test_bad_input_still_raises_and_changes_nothing():
    layer = torchnorm.BatchNorm(6)
    with pytest.raises(ValueError, match="more than 1 value"):
        torch.compile(layer, backend="eager")(torch.randn(1, 6))
    assert layer.num_batches_tracked == 0
