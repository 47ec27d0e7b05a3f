"""The private names of torch's that `optimize` and the graph pass use still mean what they did."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, noop_context_fn

from torchnorm._core import compat, rebuilding
from torchnorm.compiler import tracing


def test_a_module_runs_its_compiled_call_in_place_of_its_hooks():
    module = nn.Sequential(nn.Identity())
    module.register_forward_hook(lambda *_: "hooked")
    vars(module)[compat.COMPILED_CALL] = lambda x: "ours"
    assert (module(0), compat.call_with_hooks(module, (0,), {})) == ("ours", "hooked")
    assert list(vars(module)[compat.CHILDREN]) == ["0"]
    assert compat.REPLICATE in nn.parallel.replicate.__code__.co_names


def test_compiled_modules_are_recognised():
    plain, in_place = nn.ReLU(), nn.ReLU()
    in_place.compile(backend="eager")
    modules = (plain, in_place, torch.compile(plain, backend="eager"))
    assert [*map(compat.is_compiled, modules)] == [False, True, True]


def test_who_is_watching_modules():
    seen = [compat.are_modules_watched()]
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        seen.append(compat.are_modules_watched())
    torch.fx.symbolic_trace(lambda x: seen.append(compat.are_modules_watched()) or x)
    assert seen == [False, True, True]


def test_backward_and_torch_func_are_recognised():
    x, seen = torch.ones(1, requires_grad=True), [compat.is_in_backward()]
    x.register_hook(lambda _: seen.append(compat.is_in_backward()))
    x.backward()
    torch.vmap(lambda row: seen.append(compat.is_wrapped_by_torch_func(row)) or row)(x)
    assert seen == [False, True, True] and not compat.is_wrapped_by_torch_func(x)


def test_a_skipped_frame_runs_under_dynamo_untraced():
    def state(x):
        return torch.compiler.is_compiling(), compat.dynamo_callback() is not None

    compat.skip_frames_of(state)
    assert state(0) == (False, False)
    assert torch.compile(state, backend="eager")(torch.ones(1)) == (False, True)


def test_running_without_tracing_uses_only_the_graphs_that_there_are():
    def function(x):
        return x + torch.compiler.is_compiling()

    torch.compile(function, backend="eager")(torch.zeros(1))
    run = compat.run_without_tracing(function)
    assert (run(torch.zeros(1)).item(), run(torch.zeros(1, 1)).item()) == (1, 0)


def test_a_checkpoint_is_an_operator_whose_graph_holds_its_context():
    def context():
        return noop_context_fn()

    def function(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=context)

    graphs = []
    torch.compile(function, backend=lambda g, _: graphs.append(g) or (lambda x: (x,)))(
        torch.ones(1)
    )
    assert any(isinstance(n.target, compat.HigherOrderOperator) for n in graphs[0].graph.nodes)
    assert [body.meta[compat.CHECKPOINT_CONTEXT] for body in graphs[0].children()] == [context]


@pytest.mark.parametrize(
    ("part", "names"),
    [
        ("compiler", ["dynamic_sources"]),
        ("dynamo", list(tracing._DYNAMO_SETTINGS)),
        ("shapes", ["backed_size_oblivious"]),
        ("inductor", ["unsafe_marked_cacheable_functions", "force_layout_optimization"]),
    ],
)
def test_the_settings_exist(part, names):
    assert [name for name in names if not hasattr(compat.config_of(part), name)] == []


@pytest.mark.parametrize("way", ["plain", "checkpoint", "budget"])
def test_what_the_partitioner_may_repeat_is_recognised(way):
    seen = []

    @torch.compiler.allow_in_graph
    def look(x):
        seen.append(compat.is_traced_to_run_once(x))
        return x.sin()

    def call(x):
        return checkpoint(look, x, use_reentrant=False) if way == "checkpoint" else look(x)

    torch.compiler.reset()
    with compat.config_of("functorch").patch(activation_memory_budget=0.5 + (way != "budget") / 2):
        torch.compile(call, backend="aot_eager")(torch.ones(2, requires_grad=True))
    assert seen[-1] == (way == "plain") and not compat.is_traced_to_run_once(torch.ones(2))


def test_the_names_that_rebuilding_uses():
    x, called = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: called.append(compat.current_backward_pass()))
    x.register_hook(lambda _: compat.after_backward(lambda: called.append("end")))
    for _ in range(2):
        x.sum().backward()
    assert called[1::2] == ["end", "end"] and called[0] != called[2]
    assert compat.version(torch.ones(1).add_(1)) == 1
    assert compat.pack_hook() is compat.users_hooks() is None
    with saved_tensors_hooks(abs, float):
        seen = rebuilding.run(lambda: (type(compat.pack_hook()), compat.users_hooks()))
    assert seen == (rebuilding.Recorder, (abs, float))
