"""The planner, and each strategy at the sizes where its plan changes."""

import itertools
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchnorm
from tests import emulator
from tests.conftest import EMULATED, GPU, backend, only_on
from tests.oracle import check, padded, random
from tests.test_cuda_kernels import two_gradients, two_norms
from torchnorm.tuning import STRATEGIES, plan, strategy

# The shape for a batch of n, and whether it is channels_last.
FAMILIES = {
    "even planes": (lambda n: (n, 5, 8, 8), False),
    "odd planes": (lambda n: (n, 19, 7, 7), False),
    "one long odd plane": (lambda n: (1, 2, 61 * n + 2), False),
    "interleaved": (lambda n: (n, 104, 3, 3), True),
    "odd channels": (lambda n: (n, 37, 3, 3), True),
    "few channels": (lambda n: (n, 3, 7, 5), True),
}


def unallocated(shape, last=False, dtype=torch.bfloat16, device="cpu"):
    """A plan needs sizes and strides only, and untouched CPU memory costs nothing."""
    order = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=order)


@only_on(*EMULATED, *GPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_both_sides_of_every_boundary(request, device, family, dtype):
    shape_of, last = FAMILIES[family]
    forced = request.node.callspec.params["device"].partition("-")[2]
    if forced == "cluster" and device.type == "cuda" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("this GPU has no clusters")

    def regime(n):
        x = unallocated(shape_of(n), last, dtype, device)
        plans = [plan(x), plan(x, backward=True), plan(x, residual=True)]
        return [
            (
                p.strategy,
                p.block_threads,
                p.on_chip == 1,
                p.parts > 1,
                p.workers < p.slabs * p.parts,
            )
            for p in plans
        ]

    def boundaries(low, high):
        if regime(low) == regime(high):
            return set()
        middle = (low + high) // 2
        return {low, high} if middle == low else boundaries(low, middle) | boundaries(middle, high)

    steps = [2**i for i in range(13 if device.type == "cuda" else 10)]
    sizes = {1, steps[-1]}.union(*itertools.starmap(boundaries, itertools.pairwise(steps)))
    for n in sorted(sizes):
        x = random(shape_of(n), device, dtype, last)
        check(x)
        check(x, activation="relu", residual=torch.randn_like(x))
    assert any(name == forced for n in sizes for name, *_ in regime(n))


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("activation", ["relu", "prelu"])
def test_the_order_of_threads_and_blocks_changes_no_bit(name, last, activation):
    x, grad = (random((3, 72, 5, 7), "cpu", torch.bfloat16, last) for _ in range(2))
    results = []
    for seed in range(4):
        with backend(f"emulated-{name}", seed):
            assert plan(x, backward=True).strategy == name
            layer, prelu = torchnorm.BatchNorm(72), torch.nn.PReLU(72)
            leaves = [x.clone().requires_grad_() for _ in range(2)]
            curve = prelu if activation == "prelu" else activation
            y = layer(leaves[0], activation=curve, residual=leaves[1])
            y.backward(grad)
            gradients = [t.grad for t in (*leaves, *layer.parameters(), prelu.weight)]
            results.append((y, gradients, layer.state_dict()))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*STRATEGIES, "any"])
@pytest.mark.parametrize("gpu", ["T4", "H100"])
def test_with_a_real_gpus_limits(gpu, name):
    with backend(f"emulated-{name}"):
        emulator.configure(getattr(emulator, gpu))
        for shape, last in [
            ((9, 24, 7, 7), False),
            ((3, 2, 75, 75), False),
            ((9, 40, 14, 14), True),
        ]:
            x = random(shape, "cpu", torch.float16, last)
            check(x, activation="relu", residual=x)
        x, mask = padded(x)
        check(x, groups=4, mask=mask, activation="silu")
        if gpu == "T4":  # the most shared memory that a pass needs, and the least that a GPU has
            check(x, activation="prelu", mask=mask, residual=x)


@pytest.mark.parametrize("name", ["cluster", "grid"])
def test_a_refused_launch_falls_back_to_two_passes(name):
    x = random((6, 40, 5, 7), "cpu", last=True)
    with backend(f"emulated-{name}"):
        settings = emulator.configure(refuse=True)
        assert plan(x).strategy == name
        check(x)
        assert settings.launches == 4


def test_launch_counts():
    layer, x = torchnorm.BatchNorm(16), random((4, 16, 4, 4), "cpu").requires_grad_()
    large = random((64, 16, 16, 16), "cpu", last=True)
    with backend("emulated-default"):
        settings = emulator.configure()
        y = layer(x, activation="relu", residual=x)
        assert (settings.launches, layer.num_batches_tracked) == (1, 1)
        y.backward(x)
        assert settings.launches == 2
        layer.eval()(large)
        assert settings.launches == 3


@pytest.mark.parametrize(("groups", "launches"), [(0, 4), (1, 5), (5, 5)])
def test_two_passes_take_two_launches_each_way(groups, launches):
    """GroupNorm has one more, for the gradients of its parameters."""
    with backend("emulated-two_pass"):
        settings = emulator.configure()
        check(random((6, 200, 5, 7), "cpu", last=True), groups=groups)
        assert settings.launches == launches


@pytest.mark.parametrize(("last", "least_share"), [(True, 1), (False, 0.8)])
def test_a_forward_residual_leaves_the_input_its_room_on_chip(last, least_share):
    """Its few slots take the place of the reduction's terms, of which planes have fewer."""

    x = unallocated((1024, 64, 112, 112) if not last else (128, 64, 56, 56), last)
    with backend("emulated-grid"):
        emulator.configure(emulator.H100)
        alone, added = plan(x), plan(x, residual=True)
    assert 0 < alone.on_chip < 1 and added.on_chip >= least_share * alone.on_chip


def test_no_grid_by_default_beside_collectives_that_may_run_kernels(tmp_path):
    script = f"""
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from tests import emulator
from tests.conftest import backend
from torchnorm.tuning import plan, strategy

x = torch.empty(128 * 28 * 28, 512)
with backend("emulated-default"):
    emulator.configure(emulator.H100)
    assert plan(x).strategy == "grid"
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
    assert plan(x).strategy == "grid"
    torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    assert plan(x).strategy == "two_pass"
    with strategy("any"):
        assert plan(x).strategy == "grid"
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=emulator.HERE.parents[1])


@pytest.mark.parametrize(
    ("shape", "last", "expected"),
    [
        ((128, 2048, 7, 7), False, "block"),
        ((128, 256, 14, 14), False, "block"),
        ((2, 128, 56, 56), True, "cluster"),
        ((128, 256, 56, 56), False, "grid"),
        ((128, 512, 28, 28), True, "grid"),
        ((256, 64, 112, 112), True, "two_pass"),
    ],
)
def test_an_h100_gets_the_strategy_that_was_fastest_on_one(shape, last, expected):
    with backend("emulated-any"):
        emulator.configure(emulator.H100)
        chosen = plan(unallocated(shape, last))
    assert (chosen.strategy, chosen.on_chip > 0) == (expected, expected != "two_pass")


@given(data=st.data())
def test_every_plan_is_within_the_devices_limits(data):
    sizes = st.lists(
        st.integers(0, 17).flatmap(lambda bits: st.integers(1, 2**bits)), min_size=4, max_size=4
    )
    shape = data.draw(sizes.filter(lambda shape: math.prod(shape) < 2**32))
    x = unallocated(
        shape, data.draw(st.booleans()), data.draw(st.sampled_from([torch.half, torch.float]))
    )
    groups = data.draw(st.sampled_from([0, 1, math.gcd(shape[1], 32), shape[1]]))
    residual = data.draw(st.booleans())
    with backend("emulated-any"):
        for gpu, name, backward, masked in itertools.product(
            (emulator.T4, emulator.H100), [*STRATEGIES, "any"], *[(False, True)] * 2
        ):
            emulator.configure(gpu)
            with strategy(name):
                p = plan(x, backward=backward, groups=groups, masked=masked, residual=residual)
            assert name in (p.strategy, "any") or p.strategy == "two_pass"
            assert (
                0 < p.workers < 2**31
                and p.block_threads <= 512
                and p.shared_bytes <= gpu.shared_per_block
            )
            assert p.slabs * p.slab_channels >= shape[1]
            assert p.strategy != "cluster" or p.parts <= gpu.max_cluster
            assert p.strategy != "grid" or p.workers * p.block_threads <= 512 * gpu.multiprocessors


@only_on(*EMULATED, *GPU)
def test_each_kernel_once(device):
    """Small enough to run under compute-sanitizer."""
    for shape, last in [((3, 20, 7, 7), False), ((2, 2, 33, 35), False), ((3, 38, 5, 7), True)]:
        x = random(shape, device, torch.bfloat16, last)
        check(x.float())
        check(x, training=False)
        check(x, activation="relu", residual=x)
        x, mask = padded(x.half())
        check(x, groups=2, activation="silu", mask=mask)
        check(x, groups=2, activation="prelu", mask=mask, modulated=True)
    # Several rounds of a grid, and more than a block can hold.
    scale = 6 if device.type == "cuda" else 1
    check(random((16 * scale, 64 * scale, 4 * scale, 4), device, last=True))


@only_on(*EMULATED, *GPU)
@pytest.mark.parametrize("ragged", [False, True])
def test_the_rarer_epilogues_where_a_tile_does_not_fit_or_a_grid_takes_rounds(device, ragged):
    scale = 6 if device.type == "cuda" else 1
    for last in (False, True):
        shape = (12 * scale + ragged, 40 * scale + ragged, 8 * scale + ragged, 8 + ragged)
        x = random(shape, device, torch.bfloat16, last)
        check(x, activation="prelu")
        two_norms(x)
        two_gradients(x)
