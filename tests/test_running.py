"""The running statistics: as torch's, except where torch's are wrong."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnorm
from tests.conftest import on_each_device, only_on
from tests.oracle import random


@pytest.mark.parametrize("momentum", [0.0, 0.1, 1.0, None])
def test_same_as_torch_over_several_steps(device, momentum):
    ours, theirs = (p.BatchNorm2d(40, momentum=momentum, device=device) for p in (torchnorm, nn))
    for step in range(4):
        x = random((3 + step, 40, 9, 9), device, last=step % 2 == 1)
        ours(x), theirs(x)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("bad", [float("inf"), float("-inf"), float("nan")])
def test_an_overflow_spares_the_statistics_but_shows_in_the_output(device, bad):
    layer = torchnorm.BatchNorm2d(4, device=device)
    layer(random((5, 4, 6, 6), device))
    before = copy.deepcopy(layer)
    x = random((5, 4, 6, 6), device, torch.float16)
    x[2, 1, 3, 3] = bad
    y = layer(x, activation="relu")
    assert not y[:, 1].isfinite().all() and y[:, [0, 2, 3]].isfinite().all()
    assert (layer.running_mean == before.running_mean).tolist() == [False, True, False, False]
    assert (layer.running_var == before.running_var).tolist() == [False, True, False, False]


@on_each_device
def test_a_variance_too_large_for_the_buffer_is_not_stored(device):
    mean, var = torch.ones(2, 2, device=device, dtype=torch.float16)
    x = (torch.randn(100, 2) * torch.tensor([1, 5000])).to(device, torch.float16)
    assert torchnorm.functional.batch_norm(x, mean, var, training=True).isfinite().all()
    assert var[0] != 1 and var[1] == 1


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_once(device, reentrant):
    plain = nn.Sequential(
        torchnorm.BatchNorm(3, momentum=None), nn.Tanh(), torchnorm.BatchNorm(3)
    ).to(device)
    checkpointed = copy.deepcopy(plain)
    for _ in range(2):
        x = random((7, 3), device).requires_grad_()
        plain(x).sin().sum().backward()
        checkpoint(checkpointed, x, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(checkpointed[0].weight.grad, plain[0].weight.grad)


@on_each_device
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4), (2, 3, 0), (4, 0, 2)])
def test_an_empty_batch_is_not_counted(device, shape, training):
    layer = torchnorm.BatchNorm(shape[1], momentum=None, device=device).train(training)
    before = copy.deepcopy(layer.state_dict())
    x = torch.empty(shape, device=device, requires_grad=True)
    y = layer(x, activation="relu", residual=x)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert (layer.weight.grad == 0).all() and (layer.bias.grad == 0).all()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_backward_uses_the_statistics_of_its_forward(device, training, create_graph):
    layer = torchnorm.BatchNorm(3, device=device).train(training)
    x, grad = random((7, 3), device).requires_grad_(), random((7, 3), device)
    expected = torch.autograd.grad(layer(x), (x, layer.weight), grad)
    y = layer(x)
    layer.train()(x * 50)
    layer.train(not training).eps = 1.0
    torch.testing.assert_close(
        torch.autograd.grad(y, (x, layer.weight), grad, create_graph=create_graph), expected
    )


CHANGES = {
    "momentum": lambda m: setattr(m, "momentum", 0.7),
    "cumulative": lambda m: setattr(m, "momentum", None),
    "eps": lambda m: setattr(m, "eps", 0.5),
    "untracked": lambda m: setattr(m, "track_running_stats", False),
    "no buffers": lambda m: [setattr(m, name, None) for name in ("running_mean", "running_var")],
    "no counter": lambda m: [
        setattr(m, name, None) for name in ("num_batches_tracked", "momentum")
    ],
    "no weight": lambda m: setattr(m, "weight", None),
    "reset": lambda m: m.reset_running_stats(),
    "counter cast": lambda m: [m.type(torch.float32), setattr(m, "momentum", None)],
}


@on_each_device
@pytest.mark.parametrize("change", CHANGES)
def test_attributes_changed_later_act_as_in_torch(device, change):
    ours, theirs = (p.BatchNorm1d(3, device=device) for p in (torchnorm, nn))
    x = random((7, 3), device)
    for layer in (ours, theirs):
        layer(x)
        CHANGES[change](layer)
    for training in (True, True, False):
        x = random((7, 3), device)
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_graph_that_saved_a_buffer_notices_its_update():
    layer, scale = torchnorm.BatchNorm(3), torch.ones(3, requires_grad=True)
    product = (layer.running_var * scale).sum()
    layer(torch.randn(5, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@on_each_device
@pytest.mark.parametrize(
    ("how", "reentrant"),
    [*itertools.product(["untracked", "no momentum"], [False, True]), ("eval", True)],
)
def test_a_wrapper_that_leaves_the_update_to_its_second_pass(device, how, reentrant):
    layer, passes = torchnorm.BatchNorm1d(2, device=device), []

    def block(x):
        first = len(passes) % 2 == 0
        passes.append(first)
        layer.track_running_stats = not (first and how == "untracked")
        layer.momentum = 0.0 if first and how == "no momentum" else 0.5
        layer.train(not (first and how == "eval"))
        return layer(x).sin()

    x = torch.tensor([[6.0, -1.0], [10.0, -3.0], [8.0, -2.0]], device=device, requires_grad=True)
    for expected in ([4.0, -1.0], [6.0, -1.5]):
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        assert layer.running_mean.tolist() == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_forward_pass_in_a_backward_hook_is_a_first_one(reentrant):
    layer, x = torchnorm.BatchNorm1d(2), torch.randn(5, 2, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    y.register_hook(lambda grad: layer(grad) * 0 + grad)
    y.sum().backward()
    assert layer.num_batches_tracked == 2


@only_on("best", "emulated-any", "reference", "stock")
def test_a_skipped_batch_is_left_out_of_the_whole_cumulative_average(device):
    layer = torchnorm.BatchNorm1d(2, momentum=None, device=device)
    layer(torch.tensor([[float("inf"), 1.0], [11.0, 5.0]], device=device))
    layer(torch.tensor([[9.0, 19.0], [11.0, 21.0]], device=device))
    assert (layer.running_mean.tolist(), layer.num_batches_tracked) == ([10, 20], 1)


def assigned(layer, dtype):
    layer.load_state_dict(nn.BatchNorm1d(1, dtype=dtype).state_dict(), assign=True)
    return layer


def cast_from_outside(layer, dtype):
    """As FSDP's buffer_dtype does."""
    for buffer in (layer.running_mean, layer.running_var):
        buffer.data = buffer.to(dtype)
    return layer


WAYS_TO_HALF = {
    "to": lambda dtype: torchnorm.BatchNorm1d(1).to(dtype),
    "type": lambda dtype: nn.Sequential(torchnorm.SyncBatchNorm(1)).type(dtype)[0],
    "constructor": lambda dtype: torchnorm.BatchNorm(1, dtype=dtype),
    "convert": lambda dtype: torchnorm.convert(nn.BatchNorm1d(1, dtype=dtype)),
    "assigned": lambda dtype: assigned(torchnorm.BatchNorm1d(1), dtype),
    "from outside": lambda dtype: cast_from_outside(torchnorm.BatchNorm1d(1), dtype),
    "instance": lambda dtype: torchnorm.InstanceNorm1d(1, track_running_stats=True).to(dtype),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("way", WAYS_TO_HALF)
def test_the_statistics_of_a_half_layer_neither_stall_nor_overflow(way, dtype):
    layer, x = WAYS_TO_HALF[way](dtype), torch.tensor([[[-984.0, 1064.0]]], dtype=dtype)
    layer.momentum = 0.05
    for _ in range(200):
        layer(x)
    assert layer.running_mean.item() == pytest.approx(40, rel=1e-3)
    assert layer.running_var.item() == pytest.approx(2 * 1024**2, rel=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_half_layer_still_loads_folds_exports_and_reverts():
    model = nn.Sequential(nn.Conv2d(2, 3, 1), torchnorm.BatchNorm2d(3))
    x = torch.randn(4, 2, 5, 5)
    model(x)
    exact, x = model[1].running_mean.clone(), x.bfloat16()
    assert torch.equal(model.bfloat16().eval()[1].running_mean, exact)
    stock = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).bfloat16().eval()
    stock.load_state_dict(model.state_dict())
    others = [
        stock,
        nn.utils.fuse_conv_bn_eval(*model),
        torch.export.export(model, (x,)).module(),
        torch.jit.script(model),
        torchnorm.revert(copy.deepcopy(model)),
    ]
    for other in others:
        torch.testing.assert_close(other(x), model(x), rtol=0.02, atol=0.02)
    model.load_state_dict(stock.state_dict())
    assert model[1].running_mean.dtype == torch.float32
