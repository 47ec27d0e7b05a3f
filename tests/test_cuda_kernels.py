"""Launches every kernel that is compiled, under every strategy: the qualification's first stage."""

import faulthandler
import os
import sys

import pytest
import torch

import torchnorm
from tests import emulator
from tests.conftest import GPU, backend, only_on
from tests.oracle import DTYPES, check, random
from torchnorm.tuning import STRATEGIES, plan

WHOLE, RAGGED = (4, 2, 8, 8), (5, 3, 7, 7)  # whether the tensor is made of whole packs
HUNG_SECONDS = 15


def cumulative_average(x):
    ours, theirs = (
        kind(x.shape[1], momentum=None, device=x.device)
        for kind in (torchnorm.BatchNorm2d, torch.nn.BatchNorm2d)
    )
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


# What reaches each pair of tile kernels. float64 has one pair for everything.
TILE_KERNELS = {
    "plain": (WHOLE, check),
    "ragged": (RAGGED, check),
    "relu": (WHOLE, lambda x: check(x, activation="relu")),
    "add-relu": (WHOLE, lambda x: check(x, activation="relu", residual=x)),
    "any": (WHOLE, lambda x: check(x, activation="silu", residual=x)),
    "any-ragged": (RAGGED, lambda x: check(x, activation="relu", residual=x)),
}
CASES = {
    **{
        f"{name}-{str(dtype).removeprefix('torch.')}": (dtype, *case)
        for name, case in TILE_KERNELS.items()
        for dtype in DTYPES
        if dtype != torch.float64 or name == "any-ragged"
    },
    "groups": (torch.float32, WHOLE, lambda x: check(x, groups=1)),
    "cumulative": (torch.float32, WHOLE, cumulative_average),
}


def run(case, device, strategy):
    dtype, shape, exercise = CASES[case]
    x = random(shape, device, dtype)
    assert plan(x).strategy == plan(x, backward=True).strategy == strategy
    exercise(x)


@pytest.fixture
def _ends_a_broken_worker():
    """After a kernel has crashed, CUDA fails for the rest of the process. pytest-xdist reports a
    worker that ends, and starts another for the remaining tests."""
    faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True, file=sys.__stderr__)
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


@only_on(*GPU)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("_ends_a_broken_worker")
def test_on_a_gpu(request, device, case):
    strategy = request.node.callspec.params["device"].partition("-")[2]
    if strategy == "cluster" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("this GPU has no clusters")
    run(case, device, strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_cases_reach_every_kernel(strategy):
    with (
        backend(f"emulated-{strategy}") as device,
        emulator.recorded(emulator.configure(emulator.H100)) as launches,
    ):
        for case in CASES:
            run(case, device, strategy)
    together = (strategy == "cluster", strategy == "grid")
    tiles = {launch.kernel for launch in launches if launch[1:] == together}
    small = {launch.kernel for launch in launches if not launch.kernel.startswith("tile_kernel")}
    missed = set(emulator.kernels().values()) - tiles - small
    assert "unknown" not in small
    if strategy != "two_pass":  # the only one that launches this
        missed = {name for name in missed if not name.startswith("finalise_kernel")}
    assert not missed
