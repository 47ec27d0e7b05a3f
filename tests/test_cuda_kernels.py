"""Launches each epilogue of each kernel under every strategy: the qualification's first stage."""

import faulthandler
import os
import re
import sys
from functools import partial

import pytest
import torch

import torchnorm
from tests import emulator
from tests.conftest import GPU, backend, only_on
from tests.oracle import DTYPES, assert_output, check, moments, random
from torchnorm._core import kernels
from torchnorm._core.call import Gradients, Operands, ResidualNorm, Saved, Settings, Wanted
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


def sums_alone(x):
    """Passes that only reduce, as SyncBatchNorm's first ones do."""
    statistics = kernels.measure(x, 1)
    exact = x.cpu().double()
    torch.testing.assert_close(statistics[:, 1].cpu(), exact.mean((0, 2, 3)), rtol=1e-5, atol=1e-6)
    saved = Saved(x, None, None, None, None, None, None, statistics)
    gradients = Gradients(*kernels.backward(saved, Settings(1e-5), Wanted(bias=True), x))
    torch.testing.assert_close(
        gradients.bias.cpu(), exact.sum((0, 2, 3)).float(), rtol=1e-5, atol=1e-4
    )


def two_gradients(x, with_input=True):
    """The two add up to x exactly, so the result is that of one."""
    operands, settings = Operands(x, residual=x), Settings(1e-5, activation="relu")
    _, statistics, gates = kernels.forward(operands, settings, statistics=True, gates=True)
    weight = torch.ones(x.size(1), device=x.device)
    saved = Saved(
        x, weight, None, None, None, None, None, statistics, gates, not x.is_contiguous(), True
    )
    wanted = Wanted(input=with_input, weight=True, residual=True)
    torch.testing.assert_close(
        *(
            [t for t in kernels.backward(saved, settings, wanted, *gradients) if t is not None]
            for gradients in ([x / 2, x / 2], [x])
        )
    )


def two_norms(x):
    norm = ResidualNorm(kernels.measure(x, 1), None, None, 1e-5)
    y = kernels.forward(Operands(x, residual=x), Settings(1e-5), residual_norm=norm)[0]
    _, mean, variance = moments(x.cpu().double())
    assert_output(y, 2 * (x.cpu().double() - mean) / (variance + 1e-5).sqrt())


# What reaches each epilogue of each tile kernel. float64 has only the ragged ones.
EPILOGUES = {
    "plain": (WHOLE, check),
    "relu": (WHOLE, partial(check, activation="relu")),
    "add-relu": (WHOLE, lambda x: check(x, activation="relu", residual=x)),
    "two-norms": (WHOLE, two_norms),
    "two-gradients": (WHOLE, partial(two_gradients, with_input=False)),
    "two-gradients-kept": (WHOLE, two_gradients),
    "prelu": (WHOLE, partial(check, activation="prelu")),
    "any": (WHOLE, lambda x: check(x, activation="silu", residual=x)),
    "ragged-plain": (RAGGED, check),
    "ragged-any": (RAGGED, lambda x: check(x, activation="relu", residual=x)),
    "ragged-every": (RAGGED, partial(check, activation="prelu")),
}
CASES = {
    **{
        f"{name}-{str(dtype).removeprefix('torch.')}": (dtype, *case)
        for name, case in EPILOGUES.items()
        for dtype in DTYPES
        if dtype != torch.float64 or name.startswith("ragged")
    },
    "groups": (torch.float32, WHOLE, partial(check, groups=1, activation="prelu")),
    "sums-alone": (torch.float32, WHOLE, sums_alone),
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
    reached = {
        (launch.kernel, launch.epilogue)
        for launch in launches
        if launch.epilogue < 0 or (launch.clustered, launch.cooperative) == together
    }
    compiled = {
        (name, int(epilogue))
        for name in emulator.kernels().values()
        for epilogue in re.findall(r"\(Epilogue\)(\d+)", name) or [-1]
    }
    assert {name for name, _ in reached} <= set(emulator.kernels().values())
    assert not compiled - reached
