"""Builds csrc/cuda for the CPU, and pretends to be a device."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from csrc import build

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"


@dataclasses.dataclass(frozen=True)
class Device:
    multiprocessors: int
    max_threads: int
    shared_per_block: int
    shared_per_multiprocessor: int
    shared_reserved: int
    max_cluster: int
    cooperative: bool = True


# So small that tensors of a few thousand elements reach every strategy.
TINY = Device(6, 128, 31 << 10, 32 << 10, 1 << 10, 4)
T4 = Device(40, 1024, 64 << 10, 64 << 10, 0, 1)
A100 = Device(108, 1024, 163 << 10, 164 << 10, 1 << 10, 1)
H100 = Device(132, 1024, 227 << 10, 228 << 10, 1 << 10, 8)
RTX5090 = Device(170, 1024, 99 << 10, 100 << 10, 1 << 10, 8)


@dataclasses.dataclass(frozen=True)
class Machine:
    """What decides whether the kernels load. Versions are as 12080 for CUDA 12.8."""

    driver: int = 13000
    toolkit: int = 13000
    capability: int = 90
    built_for: int = 75
    busy: int = 0


WORKING = Machine()
# Each machine on which they do not, and a pattern for the cause and the remedy that it is told.
UNUSABLE = {
    "driver older than the runtime": (
        Machine(driver=12080),
        r"driver supports CUDA 12\.8.*nvcc 13\.0; update the driver.*no newer than 12\.8",
    ),
    "driver older than the PTX": (
        Machine(toolkit=13010),
        r"driver supports CUDA 13\.0.*nvcc 13\.1; update the driver.*no newer than 13\.0",
    ),
    "old GPU": (Machine(capability=70), r"capability 7\.0.*need a GPU of 7\.5 or later"),
    "built for another GPU": (
        Machine(capability=86, built_for=90),
        r"no code.*reinstall torchnorm with TORCH_CUDA_ARCH_LIST=8\.6",
    ),
    "busy": (Machine(busy=1), r"the device is busy.*nvidia-smi"),
}


class _Limits(ctypes.Structure):
    _fields_ = [
        (f.name, ctypes.c_bool if f.type is bool else ctypes.c_int)
        for f in dataclasses.fields(Device)
    ]


_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int] * 3, ctypes.c_bool)


class Settings(ctypes.Structure):
    _fields_ = [
        ("device", _Limits),
        *((f.name, ctypes.c_int) for f in dataclasses.fields(Machine)),
        *((name, ctypes.c_int) for name in ("seed", "refuse", "dry", "capturing")),
        *((name, ctypes.c_int) for name in ("launches", "examinations", "waits")),
        ("clock", ctypes.c_double),
        ("on_launch", _OnLaunch),
    ]


def units():
    # This folder comes first, so that its cuda/device.h hides the real one.
    command = build.cxx_command("-O1", "-U_FORTIFY_SOURCE", f"-I{HERE}", "-xc++")
    return [*build.cuda_units(command), build.Unit("emulator", HERE / "emulator.cpp", command)]


@functools.cache
def library():
    BUILD.mkdir(exist_ok=True)
    with FileLock(BUILD / "emulator.lock"):
        return build.build([build.cxx_library("emulator", units())], BUILD / "emulator")["emulator"]


def configure(device=TINY, *, machine=WORKING, seed=0, refuse=False, dry=False, path=None):
    """Returns the live settings, whose counts and clock start from here."""
    settings = Settings.in_dll(ctypes.CDLL(str(path or library())), "emulator_settings")
    limits = _Limits(**dataclasses.asdict(device))
    settings.__init__(limits, **dataclasses.asdict(machine), seed=seed, refuse=refuse, dry=dry)
    settings.capturing = settings.launches = settings.examinations = settings.waits = 0
    settings.clock = 0
    return settings


_serial = itertools.count(1)


def new_gpu(like=TINY, **options):
    """As configure, for a device with no timed plans yet: those last as long as the process."""
    spare = like.shared_per_multiprocessor + next(_serial)
    return configure(dataclasses.replace(like, shared_per_multiprocessor=spare), **options)


class Launch(NamedTuple):
    kernel: str
    epilogue: int  # that a tile kernel applied, else -1
    blocks: int
    clustered: bool
    cooperative: bool


@functools.cache
def kernels():
    """The name of every kernel that is compiled, by its distance from the settings in memory."""
    table = subprocess.check_output(["nm", "--demangle", library()], text=True)
    origin = int(re.search(r"^(\w+) \w emulator_settings$", table, re.MULTILINE)[1], 16)
    table = re.sub(r"torchnorm::|cuda::|\(anonymous namespace\)::", "", table)
    found = re.findall(r"^(\w+) [tTW] (?:void )?(\w+_kernel\b[^{\n]*\))$", table, re.MULTILINE)
    return {int(address, 16) - origin: name for address, name in found}


@contextlib.contextmanager
def recorded(settings, microseconds=lambda launch: 1):
    """Gives a list that each Launch is added to. Each moves the pretend clock by so much."""
    launches, names = [], kernels()

    def record(address, epilogue, blocks, cluster, cooperative):
        name = names.get(address - ctypes.addressof(settings), "unknown")
        launches.append(Launch(name, epilogue, blocks, cluster > 1, cooperative))
        settings.clock += microseconds(launches[-1])

    settings.on_launch = _OnLaunch(record)
    try:
        yield launches
    finally:
        settings.on_launch = _OnLaunch()
