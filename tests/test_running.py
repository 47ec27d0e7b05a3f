"""The running statistics: as torch's, except where torch's are wrong."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnorm
from tests.conftest import on_each_device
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
