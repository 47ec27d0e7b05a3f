"""The layers as stand-ins for torch's."""

import concurrent.futures
import inspect
import itertools

import pytest
import torch
from torch import nn

import torchnorm
from tests.conftest import on_each_device
from tests.oracle import random

NAMES = {"BatchNorm1d": (5, 4, 3), "BatchNorm2d": (5, 4, 3, 2), "BatchNorm3d": (5, 4, 3, 2, 2)}


@pytest.mark.parametrize("name", NAMES)
def test_every_option_and_state_dicts_both_ways(name):
    for affine, track, momentum in itertools.product((True, False), (True, False), (0.3, None)):
        ours, theirs = (
            getattr(p, name)(4, 1e-3, momentum, affine, track, "cpu", torch.float64)
            for p in (torchnorm, nn)
        )
        assert isinstance(ours, torchnorm.BatchNorm) and isinstance(ours, type(theirs))
        assert repr(ours) == repr(theirs)
        for source, target in [(theirs, ours), (ours, theirs)]:
            for parameter in source.parameters():
                parameter.data.normal_()
            source.train()(random(NAMES[name], "cpu", torch.float64))
            target.load_state_dict(source.state_dict())
            x = random(NAMES[name], "cpu", torch.float64)
            for training in (True, False):
                torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))


def test_state_dict_from_before_the_counter():
    layer = torchnorm.BatchNorm2d(3)
    layer.load_state_dict(
        {name: torch.full((3,), 2.0) for name in ("weight", "bias", "running_mean", "running_var")}
    )
    assert layer.num_batches_tracked == 0 and (layer.running_var == 2).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchnorm.BatchNorm(4, bias=False),
        lambda: torchnorm.GroupNorm(2, 4, bias=False),
        lambda: torchnorm.SyncBatchNorm(4, bias=False),
    ],
)
def test_no_bias(make):
    layer = make()
    layer.weight.data.fill_(3)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    assert layer(torch.randn(9, 4, 50)).std().item() == pytest.approx(3, rel=0.01)
    layer.reset_parameters()
    assert (layer.weight == 1).all()


@pytest.mark.parametrize(
    "name",
    [*NAMES, "SyncBatchNorm", "GroupNorm", "InstanceNorm2d"]
    + [f"functional.{kind}_norm" for kind in ("batch", "group", "instance")],
)
def test_signatures_start_as_torchs(name):
    def parameters(package):
        for part in name.split("."):
            package = getattr(package, part)
        return [(p.name, p.default, p.kind) for p in inspect.signature(package).parameters.values()]

    assert parameters(torchnorm)[: len(parameters(nn))] == parameters(nn)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    def run(package):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), package.BatchNorm1d(6)).to(device)
        with torch.autocast(device.type, dtype):
            y = model(torch.randn(50, 4, device=device))
        y.float().sin().sum().backward()
        return y, model[1].running_var, model[1].weight.grad

    ours, theirs = run(torchnorm), run(nn)
    assert [t.dtype for t in ours] == [dtype, torch.float32, torch.float32]
    torch.testing.assert_close(
        ours, theirs, rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps
    )


def step(seed):
    x = torch.randn(
        16, 8, 24, 24, generator=torch.Generator().manual_seed(seed), requires_grad=True
    )
    layer = torchnorm.BatchNorm(8)
    y = layer(x, activation="relu", residual=x)
    return y.detach(), torch.autograd.grad(y, x, x)[0], layer.running_var


def test_several_threads_at_once():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(step, range(32))), [step(seed) for seed in range(32)]
        )


def test_inside_dataloader_workers():
    expected = [step(seed) for seed in range(4)]  # starts the thread pool before the fork
    loader = torch.utils.data.DataLoader(
        range(4), batch_size=None, collate_fn=step, num_workers=2, timeout=60
    )
    torch.testing.assert_close(list(loader), expected)
