"""What only a real GPU can show."""

import copy

import pytest
import torch

import torchnorm
from tests.conftest import GPU, needs_gpu, only_on
from tests.oracle import check, padded, random
from torchnorm import _C

pytestmark = needs_gpu
SHAPE = (16, 64, 14, 14)


def step(layer, x, grad, mask=None):
    x = x.detach().requires_grad_()
    y = layer(x, activation="relu", residual=x, mask=mask)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)


@only_on(*GPU)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_graph_capture(device, last, momentum):
    layer = torchnorm.BatchNorm(64, momentum=momentum, device=device)
    twin = copy.deepcopy(layer)
    x, grad = (random(SHAPE, device, torch.float16, last) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(layer, x, grad)
    for _ in range(3):
        x.copy_(random(SHAPE, device))
        graph.replay()
        torch.testing.assert_close(captured, step(twin, x, grad), rtol=0, atol=0)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


@only_on(*GPU)
def test_two_streams_at_once(device):
    inputs = [random((64, 256, 14, 14), device, last=last) for last in (False, True)]
    layers = [torchnorm.BatchNorm(256, device=device) for _ in inputs]
    expected = [step(copy.deepcopy(layer), x, x) for layer, x in zip(layers, inputs, strict=True)]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, layer, x in zip(streams, layers, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)  # a kernel on another stream would overtake the copy
                results.append(step(layer, x.clone(), x))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 10, rtol=0, atol=0)


@only_on(*GPU)
def test_no_host_synchronisation(device):
    layer = torchnorm.BatchNorm(64, momentum=None, device=device)
    x, mask = padded(random(SHAPE, device))
    step(layer, x, x, mask)
    torch.cuda._sleep(1_000_000_000)
    step(layer, x, x, mask)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("last", [False, True])
def test_timed_plans_are_right_and_can_be_captured(monkeypatch, last):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    x = random((32, 64, 56, 56), "cuda", torch.float16, last)
    check(x, activation="relu", residual=x)
    layer = torchnorm.BatchNorm(64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(layer, x, x)  # has a winner
        step(layer, x[1:], x[1:])  # has none
    graph.replay()
    assert layer.num_batches_tracked == 2


def test_every_plan_can_be_timed():
    x = random(SHAPE, "cuda")
    passes = _C.time_plans(lambda: step(torchnorm.BatchNorm(64, device="cuda"), x, x))
    assert len(passes) == 2 and all(1 < p["microseconds"] < 1e4 for plans in passes for p in plans)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    check(random(SHAPE, "cuda:1"))
    assert torch.cuda.current_device() == 0


def test_running_out_of_memory():
    layer = torchnorm.BatchNorm(2, device="cuda")
    x = torch.empty(torch.cuda.mem_get_info()[0] // 12, 2, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        layer(x)
    assert layer.num_batches_tracked == 0
    del x
    torch.cuda.empty_cache()
