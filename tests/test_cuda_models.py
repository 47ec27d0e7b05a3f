"""Whole models on the CUDA kernels, through `convert` and the backend."""

import copy
import re

import pytest
import torch
import torchvision

import torchnorm
from tests.conftest import GPU, needs_gpu, only_on
from tests.training import compiled, randomised, small_network

WAYS = {
    "convert": torchnorm.convert,
    "backend": compiled,
    "inductor": lambda model: compiled(model, "inductor"),
}
NORMS = r"aten::\w*(batch|group)_norm"
RELUS = r"aten::(relu|threshold_backward)"


def train(model, prepare, x, steps=2, autocast=False):
    """The losses and the last state, and the operators that the last step ran."""
    torch.compiler.reset()
    model = copy.deepcopy(model)
    call, optimizer = prepare(model), torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        with torch.autocast(x.device.type, torch.float16, enabled=autocast):
            y = call(x)
        loss = torch.nn.functional.cross_entropy(y.to(x.dtype), torch.arange(len(x)).to(x.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses = [step() for _ in range(steps - 1)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        losses.append(step())
    return losses, model.state_dict(), " ".join({event.name for event in profile.events()})


def assert_trains_on_our_kernels(model, way, x):
    *expected, theirs = train(model, lambda stock: stock, x)
    *actual, ours = train(model, WAYS[way], x)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7)
    for replaced in (NORMS,) if way == "convert" else (NORMS, RELUS):
        assert re.search(replaced, theirs) and not re.search(replaced, ours)
    assert "torchnorm::" in ours


@only_on("emulated-any", *GPU)
@pytest.mark.parametrize("way", ["convert", "backend"])
def test_a_small_network(device, way):
    x = torch.randn(4, 3, 9, 9, dtype=torch.float64, device=device)
    assert_trains_on_our_kernels(randomised(small_network()).to(device), way, x)


@needs_gpu
def test_a_small_network_under_inductor():
    x = torch.randn(4, 3, 9, 9, dtype=torch.float64, device="cuda")
    assert_trains_on_our_kernels(randomised(small_network()).cuda(), "inductor", x)


@needs_gpu
@pytest.mark.parametrize("way", ["convert", "backend"])
def test_resnet_50_takes_the_steps_that_stock_takes(way):
    model = torchvision.models.resnet50(num_classes=8, zero_init_residual=True).double().cuda()
    x = torch.randn(8, 3, 64, 64, dtype=torch.float64, device="cuda")
    assert_trains_on_our_kernels(model, way, x)


@needs_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_resnet_50_learns_under_autocast_with_fused_calls(layout):
    model = torchvision.models.resnet50(num_classes=8, zero_init_residual=True)
    model, x = (t.to("cuda", memory_format=layout) for t in (model, torch.randn(8, 3, 64, 64)))
    expected, _, _ = train(model, lambda stock: stock, x, autocast=True)
    losses, _, operators = train(model, compiled, x, steps=10, autocast=True)
    assert losses[:2] == pytest.approx(expected, abs=0.05) and losses[-1] < losses[0] / 2
    assert not re.search(f"{NORMS}|{RELUS}", operators)
