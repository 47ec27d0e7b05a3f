"""optimize(model) fuses what it can, and the model stays an ordinary one."""

import copy
import gc
import inspect
import io
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchnorm
from tests.training import assert_trains_alike, kernel_calls, randomised, small_network
from tests.twins import FUSED, NORMS, Block, Network, assert_alike, images, notes, step, twins


@pytest.mark.parametrize("prepare", [lambda model: model, torchnorm.convert])
def test_trains_like_the_stock_model(prepare):
    assert_trains_alike(randomised(small_network()), lambda m: torchnorm.optimize(prepare(m)))


def test_changes_no_class_and_is_undone():
    model, stock = twins()
    assert set(notes(model).values()) == {"has not run yet"}
    assert torchnorm.optimize(model) is model
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    assert_alike(model, stock)
    assert notes(model) == FUSED and kernel_calls(lambda: model(images())) == 3
    assert [entry.note for entry in torchnorm.report(model)] == [notes(model)[n] for n in NORMS]
    torchnorm.revert(model)
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in stock.modules()]
    assert notes(model) == {}


@pytest.mark.parametrize("model", [3, lambda x: x, [Block()]])
def test_takes_only_a_module(model):
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        torchnorm.optimize(model)


def replica_of(model):
    """What DataParallel makes for another device, which would need a GPU."""
    replica = model._replicate_for_data_parallel()
    for name, child in model.named_children():
        setattr(replica, name, replica_of(child))
    for name, tensor in (*model.named_parameters(recurse=False), *model._buffers.items()):
        setattr(replica, name, tensor.detach().clone())
    replica._parameters.update({k: None for k, p in model._parameters.items() if p is None})
    return replica


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replica_of]
)
def test_a_copy_runs_its_own_weights(duplicate):
    (model, stock), x = twins(), images()
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_close((twin(x), twin.encode(x)), (stock(x), stock.encode(x)))


def test_a_class_that_copies_its_whole_dictionary():
    (model, stock), x = twins(), images()
    for network in (model, stock):
        nn.utils.parametrize.register_parametrization(network.norm, "weight", nn.Softplus())
    twin = copy.deepcopy(model.norm)
    model.norm.bias.detach().add_(1)
    assert_close(twin(x), stock.norm(x))


@pytest.mark.parametrize("build", [Network, lambda: torch.fx.symbolic_trace(Block())])
def test_a_pickle_holds_nothing_of_ours(build):
    model, _ = twins(build())
    model(images())
    assert b"torchnorm" not in pickle.dumps(model)


def test_a_deleted_model_is_freed():
    model, _ = twins()
    step(model, images())
    alive = [weakref.ref(model), weakref.ref(model.norm.weight)]
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_later_hook_sees_the_unfused_value(traces):
    (model, stock), seen = twins(), {}
    assert_alike(model, stock)
    handles = []
    for network in (model, stock):
        keep = seen.setdefault(network, []).append
        handles += [
            network.second.bn.register_forward_hook(lambda m, x, y, keep=keep: keep(y.clone())),
            network.second.bn.register_full_backward_hook(lambda m, dx, dy, keep=keep: keep(dy)),
            network.first.register_forward_hook(lambda m, x, y: y * 2),
        ]
    for _ in range(3):
        assert_alike(model, stock)
    assert_close(seen[model], seen[stock])
    assert len(seen[model]) == 6 and notes(model)["first.bn"] == FUSED["first.bn"]
    assert notes(model)["second.bn"] == "by itself, as Block.forward is not traced: bn has a hook"

    before = traces()
    for handle in handles:
        handle.remove()
    assert_alike(model, stock)
    assert notes(model) == FUSED and traces() == before


def test_a_hook_in_a_sequential_costs_only_its_own_norm():
    model, stock = twins(small_network())
    model[1].register_forward_hook(lambda *_: None)
    assert_alike(model, stock, images(4, 3, 9, 9))
    assert notes(model)["4"] == "fused with silu" and "1 has a hook" in notes(model)["1"]


def test_a_hook_that_raises_leaves_nothing_behind():
    model, stock = twins()
    handle = model.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(images())
    handle.remove()
    assert "forward" not in vars(model)
    assert_alike(model, stock)


def test_a_hook_on_all_modules_sees_them_all():
    model, seen = twins()[0], []
    model(images())
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(m)):
        model(images())
    assert set(seen) == set(model.modules())


def test_the_model_may_change_afterwards():
    model, stock = twins()
    replacement = randomised(Block())
    changes = [
        lambda m: m,
        lambda m: m.first.eval(),
        lambda m: m.first.requires_grad_(False),
        lambda m: setattr(m, "second", copy.deepcopy(replacement)),
        lambda m: setattr(m.second.bn, "momentum", 0.5),
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    ]
    for change in changes:
        change(model), change(stock)
        assert_alike(model, stock)
        assert notes(model) == FUSED


def test_a_cumulative_average_is_fused_once_it_is_converted():
    model, stock = twins(nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.ReLU()))
    assert_alike(model, stock)
    torchnorm.optimize(torchnorm.convert(model))
    assert_alike(model, stock)
    assert notes(model) == {"0": "fused with relu"}


def test_autocast():
    model, stock = (network.float() for network in twins(Block()))
    x = images().bfloat16()
    with torch.autocast("cpu"):
        assert_close(model(x), stock(x), atol=0.05, rtol=0.02)
    assert notes(model) == {"bn": "fused with add, relu"}


def test_another_entry_point():
    (model, stock), x = twins(), images()
    assert_close(model.encode(x, gain=2), stock.encode(x, gain=2))
    assert notes(model)["norm"] == "fused with silu"
    assert inspect.signature(model.encode) == inspect.signature(stock.encode)
    assert model.encode.__doc__ == "To a code."


def saving_convolutions():
    return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])


@pytest.mark.parametrize(
    "options",
    [{}, {"use_reentrant": True}, {"context_fn": saving_convolutions}],
    ids=["plain", "reentrant", "selective"],
)
def test_inside_a_checkpoint(options):
    (model, stock), x = twins(), images().requires_grad_()
    got = step(model, x, lambda x: checkpoint(model, x, **{"use_reentrant": False} | options))
    assert_close(got, step(stock, x))
    assert_close(model.state_dict(), stock.state_dict())
    assert notes(model) == FUSED


def test_a_checkpoint_repeats_a_pass_that_was_watched():
    (model, stock), x = twins(Block()), images()

    def call(x):
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            return checkpoint(model, x, use_reentrant=False)

    assert_close(step(model, x, call), step(stock, x))


def test_a_gradient_penalty():
    def penalty(network):
        def call(x):
            return torch.autograd.grad(network(x).square().sum(), x, create_graph=True)[0]

        return step(network, x, call)

    (model, stock), x = twins(), images().requires_grad_()
    assert_close(penalty(model), penalty(stock))


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_flop_counts()


def by_onnx(model, x):
    pytest.importorskip("onnx")
    file = io.BytesIO()
    torch.onnx.export(model.float(), x.float(), file, dynamo=False)
    return len(file.getvalue())


TOOLS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module()(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(x),
    "script": lambda model, x: torch.jit.script(model.first)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
    "vmap": lambda model, x: torch.vmap(model)(x[None]),
    "flops": flops,
    "onnx": by_onnx,
}


@pytest.mark.parametrize("name", TOOLS)
def test_other_tools_see_the_stock_model(name, traces):
    model, stock, x = *(network.eval() for network in twins()), images()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of these are deprecated
        assert_close(TOOLS[name](model, x), TOOLS[name](stock, x))
    assert traces() == 0 or name in ("trace", "fx")  # which then run the model's own layers


def test_what_the_user_has_compiled_stays_compiled():
    (model, stock), graphs = twins(), []
    model.second.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_alike(model, stock)
    assert len(graphs) == 1 and notes(model)["first.bn"] == FUSED["first.bn"]
    with pytest.warns(UserWarning, match="already compiled"):
        torchnorm.optimize(torch.compile(stock, backend="eager"))
    assert notes(stock) == {}


def test_a_lazy_layer_and_inference_mode():
    model, stock = (nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU()).double() for _ in range(2))
    model, x = torchnorm.optimize(model), images()
    assert_alike(model, stock)
    with torch.inference_mode():
        assert_close(model.eval()(x * 2), stock.eval()(x * 2))
    assert notes(model) == {"0": "fused with relu"}


def test_functional_call_uses_the_weights_that_it_is_given():
    (model, stock), x = twins(), images()
    model(x)
    weights = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    assert_close(*(torch.func.functional_call(m, weights, x) for m in (model, stock)))
