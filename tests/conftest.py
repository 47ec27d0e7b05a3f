"""The `device` fixture runs a test on every implementation of the kernels."""

import contextlib
import os
import zlib

# Idle threads would spin on the cores that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis
import pytest
import torch

import torchnorm
from tests import emulator
from torchnorm import _C
from torchnorm._core import backends, route
from torchnorm.tuning import STRATEGIES

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

needs_gpu = pytest.mark.gpu
CPU = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(
            name not in backends.instruction_sets, reason=f"this processor has no {name}"
        ),
    )
    for name in ("avx512", "avx2", "baseline")
]
EMULATED = [f"emulated-{name}" for name in STRATEGIES]
GPU = [pytest.param(f"gpu-{name}", marks=needs_gpu) for name in STRATEGIES]


def only_on(*names):
    return pytest.mark.parametrize("device", names, indirect=True)


# For what does not depend on the instruction set or the strategy.
on_each_device = only_on(
    "best", "emulated-any", "reference", pytest.param("gpu-default", marks=needs_gpu)
)


@contextlib.contextmanager
def cpu_tensors_served_by(path):
    _C.load_backend(cuda=False, path=str(path))
    try:
        yield
    finally:
        _C.load_backend(cuda=False, path=backends.library(f"cpu_{backends.instruction_sets[0]}"))


@contextlib.contextmanager
def backend(name, seed=0):
    """Gives the device on which tensors reach that backend."""
    kind, _, strategy = name.partition("-")
    with contextlib.ExitStack() as stack:
        if strategy:
            stack.enter_context(torchnorm.tuning.strategy(strategy))
        if kind == "emulated":
            emulator.configure(seed=seed)
            stack.enter_context(cpu_tensors_served_by(emulator.library()))
        elif kind == "timed":  # the emulator again, where plans are chosen by timing them
            emulator.new_gpu(seed=seed)
            stack.enter_context(cpu_tensors_served_by(emulator.library()))
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(torch.backends.cudnn, "benchmark", True)
        elif kind in ("reference", "stock"):
            # A device that the kernels cannot run on, where torch's take their place.
            emulator.configure(machine=emulator.UNUSABLE["old GPU"][0])
            stack.enter_context(cpu_tensors_served_by(emulator.library()))
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(backends, "serve", lambda _: False)
            if kind == "reference":
                patch.setattr(route, "_is_opaque", lambda _: True)
        elif kind not in ("gpu", "best"):
            stack.enter_context(cpu_tensors_served_by(backends.library(f"cpu_{kind}")))
        yield torch.device("cuda" if kind == "gpu" else "cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and backends.has_cuda):
        pytest.skip("needs a GPU, and torchnorm's CUDA kernels")


def pytest_generate_tests(metafunc):
    chosen = any(
        mark.args[0] == "device" for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "device" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("device", [*CPU, *EMULATED, "reference", *GPU], indirect=True)


@pytest.fixture
def device(request):
    # In this mode torch.empty fills with NaN, which shows any element that a kernel leaves out.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    with backend(request.param, seed=zlib.crc32(request.node.name.encode()) >> 8) as device:
        yield device
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def traces(caplog):
    """Counts the graphs that have been through the pass."""
    caplog.set_level("INFO", "torchnorm.compiler")
    return lambda: sum(record.name == "torchnorm.compiler" for record in caplog.records)
