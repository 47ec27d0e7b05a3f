"""SyncBatchNorm in real processes gives what one process gives on the whole batch."""

import contextlib
import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchnorm
from tests import emulator
from tests.conftest import backend
from tests.oracle import channels_last, padded, random
from tests.ranks import TIMEOUT, World

UNEVEN = (5, 1, 0, 3)
ALIKE = ("best",) * 4
MIXED = ("reference", "baseline", "reference", "best")
STOCK = ("stock", "stock", "stock", "best")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    emulator.library()
    world = World(4, tmp_path_factory.mktemp("world"))
    yield world
    world.close()


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and "wait" not in func.__name__:
            self.calls.append((func.__name__.partition(".")[0], args[0].dtype, args[0].numel()))
        assert func is not torch.ops.aten._local_scalar_dense.default, "a host synchronisation"
        return func(*args, **(kwargs or {}))


def assert_same_on_all_ranks(layer):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, dict(layer.named_buffers()))
    torch.testing.assert_close(states, [states[0]] * len(states), rtol=0, atol=0)


def pair(dtype=torch.float32, **options):
    synced, whole = (
        torchnorm.SyncBatchNorm(6, dtype=dtype, **options),
        torchnorm.BatchNorm(6, dtype=dtype, momentum=options.get("momentum", 0.1)),
    )
    for parameter in whole.parameters():
        parameter.data.normal_()
    synced.load_state_dict(whole.state_dict())
    return synced, whole


def compare(rank, sizes, paths, dtype, activation, fused, wrap=lambda layer: layer, group=None):
    synced, whole = pair(dtype, momentum=None, process_group=group)
    call = wrap(synced)
    for _ in range(2):
        x, residual, grad = (random((sum(sizes), 6, 5, 7), "cpu", dtype) for _ in range(3))
        x, mask = padded(x + 100) if fused else (x + 100, None)

        def run(layer, call, part, x=x, residual=residual, grad=grad, mask=mask):
            leaves = [part(t).detach().requires_grad_() for t in (x, residual)[: 1 + fused]]
            y = call(leaves[0], activation, *leaves[1:], mask=part(mask) if fused else None)
            *large, weight, bias = torch.autograd.grad(
                y, [*leaves, layer.weight, layer.bias], part(grad)
            )
            return [y, *large], torch.stack([weight, bias])

        def own(t):
            return (
                channels_last(t.split(sizes)[rank])
                if rank % 2 and t.dim() == 4
                else t.split(sizes)[rank]
            )

        expected, expected_parameters = run(whole, whole, lambda t: t)
        watch = Collectives() if call is synced else contextlib.nullcontext()
        with backend(paths[rank]), watch:
            actual, parameters = run(synced, call, own)
        dist.all_reduce(parameters, group=group)
        torch.testing.assert_close(actual, [own(t) for t in expected])
        assert (
            parameters - expected_parameters
        ).abs().max() < 1e-5 * expected_parameters.abs().max()
        torch.testing.assert_close(synced.state_dict(), whole.state_dict())
        if call is synced:
            assert watch.calls == [
                ("all_gather_into_tensor", torch.float64, 18),
                ("all_reduce", torch.float64, 12),
            ]
    if group is None:
        assert_same_on_all_ranks(synced)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "paths",
    [ALIKE, MIXED, MIXED[::-1], ("emulated-any",) * 4],
    ids=["alike", "mixed", "reversed", "emulated"],
)
@pytest.mark.parametrize(
    ("activation", "fused"), [(None, False), (None, True), ("relu", True), ("silu", True)]
)
def test_uneven_ranks(world, paths, dtype, activation, fused):
    world.run(compare, UNEVEN, paths, dtype, activation, fused)


@pytest.mark.parametrize(("activation", "fused"), [(None, False), ("silu", False), ("relu", True)])
def test_ranks_on_torchs_kernels(world, activation, fused):
    world.run(compare, UNEVEN, STOCK, torch.float64, activation, fused)


def compiled(rank, inner):
    torch.compiler.reset()
    compare(
        rank,
        UNEVEN,
        ALIKE,
        torch.float32,
        "relu",
        True,
        lambda layer: torch.compile(layer, fullgraph=True, backend=inner),
    )


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_compiles_whole(world, inner):
    world.run(compiled, inner)


def subgroups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    layer = torchnorm.SyncBatchNorm(6, process_group=groups[rank % 2])
    assert copy.deepcopy(layer).process_group is layer.process_group  # as a moving average does
    torch.manual_seed(rank % 2)
    compare(rank // 2, (2, 3), ALIKE, torch.float32, None, False, group=groups[rank % 2])
    with pytest.raises(ValueError, match="process_group"):
        torchnorm.SyncBatchNorm(6, process_group=groups[1 - rank % 2])(torch.randn(3, 6))


def test_subgroups(world):
    world.run(subgroups)


def one_value_each(rank):
    (synced, whole), x = pair(), torch.randn(4, 6)
    torch.testing.assert_close(synced(x[rank : rank + 1]), whole(x)[rank : rank + 1])
    # One value in all: too few to count, and finding that out must not need the host.
    before = copy.deepcopy(synced.state_dict())
    synced(x[: int(rank == 0)])
    torch.testing.assert_close(synced.state_dict(), before, rtol=0, atol=0)


def test_one_value_per_rank(world):
    world.run(one_value_each)


def overflow(rank):
    layer, x = torchnorm.SyncBatchNorm(6), torch.randn(3, 6) + rank
    x[0, 2] = float("inf") if rank == 1 else 0
    with backend(MIXED[rank]):
        y = layer(x)
    spoilt = [channel == 2 for channel in range(6)]
    assert (
        y.isnan().all(0).tolist()
        == y.isnan().any(0).tolist()
        == (layer.running_var == 1).tolist()
        == spoilt
    )
    assert_same_on_all_ranks(layer)


def test_an_overflow_on_one_rank_shows_on_all(world):
    world.run(overflow)


def penalty(rank, paths):
    (synced, whole), x = pair(torch.float64), random((9, 6, 2), "cpu", torch.float64)

    def gradients(layer, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(layer(x, "relu", x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.pow(3).sum(), (x, layer.weight))

    expected = gradients(whole, x)
    with backend(paths[rank]):
        actual = gradients(synced, x.split(UNEVEN)[rank])
    dist.all_reduce(actual[1])
    torch.testing.assert_close(actual, (expected[0].split(UNEVEN)[rank], expected[1]))


@pytest.mark.parametrize("paths", [ALIKE, MIXED, STOCK], ids=["alike", "mixed", "stock"])
def test_double_backward(world, paths):
    world.run(penalty, paths)


def input_without_gradient(rank):
    layer, x = torchnorm.SyncBatchNorm(6), torch.randn(3, 6, requires_grad=rank > 1)
    with backend(MIXED[rank]), Collectives() as watch:
        layer(x).sin().sum().backward()
    assert len(watch.calls) == 2


def test_ranks_that_want_different_gradients_issue_the_same_collectives(world):
    world.run(input_without_gradient)


def data_parallel(rank, checkpointing):
    def model(norm):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(2, 6, 1), norm(6), nn.ReLU(), nn.Conv2d(6, 1, 1)).double()

    synced, whole = model(torchnorm.SyncBatchNorm), model(nn.BatchNorm2d)
    if checkpointing:
        forward = synced.forward
        synced.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    parallel = nn.parallel.DistributedDataParallel(synced)
    optimizer = torch.optim.SGD([*synced.parameters(), *whole.parameters()], 0.1)
    for _ in range(3):
        x = torch.randn(8, 2, 3, 3, dtype=torch.float64)
        optimizer.zero_grad()
        parallel(x.chunk(4)[rank]).square().mean().backward()
        whole(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(synced.state_dict(), whole.state_dict())
    with Collectives() as watch:
        y = synced.eval()(x)
    assert not watch.calls
    torch.testing.assert_close(y, whole.eval()(x))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_distributed_data_parallel_on_the_cpu(world, checkpointing):
    world.run(data_parallel, checkpointing)


def outlive_the_last_rank(rank):
    layer = torchnorm.SyncBatchNorm(6)
    layer(torch.randn(3, 6))
    before = copy.deepcopy(layer.state_dict())
    dist.barrier()
    if rank == 2:
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        layer(torch.randn(3, 6))
    assert time.monotonic() - start < 2 * TIMEOUT
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_rank_that_dies(tmp_path):
    with contextlib.closing(World(3, tmp_path)) as world:
        world.run(outlive_the_last_rank, survivors=2)


def test_without_a_process_group_it_is_batch_norm():
    (synced, whole), x = pair(), torch.randn(5, 6, 3)
    assert torch.equal(synced(x), whole(x))
    nn.SyncBatchNorm(6).load_state_dict(synced.state_dict())
