"""Loads the kernel libraries that suit this machine and this torch, and knows where they run."""

import importlib.util
import warnings

import torch

from torchnorm import _C
from torchnorm._core import compat

# By torch.backends.cpu.get_cpu_capability(), which honours ATEN_CPU_CAPABILITY. The best is first.
_INSTRUCTION_SETS = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}

instruction_sets = [*_INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), []), "baseline"]
has_cuda = bool(_C.cuda_architectures) and torch.version.cuda is not None
_warned: set[str] = set()


def library(name: str) -> str:
    spec = importlib.util.find_spec(f"torchnorm._{name}")
    if spec is None or spec.origin is None:
        raise ImportError(f"torchnorm's {name} kernels are missing: reinstall it")
    return spec.origin


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, and the remedy. None if they can."""
    if device.type not in ("cpu", "cuda"):
        return f"there are none for {device.type} devices, only for CPUs and NVIDIA's GPUs"
    if device.type == "cuda" and torch.version.hip:
        return "there are none for ROCm, only for CPUs and NVIDIA's GPUs"
    if device.type == "cuda" and not has_cuda:
        if _C.cuda_architectures:
            return "this torch has no CUDA; install one that has"
        return (
            "they were not built, as there was no nvcc; put NVIDIA's nvcc on PATH or set "
            "CUDA_HOME, and run `pip install --no-build-isolation .` again in torchnorm's source"
        )
    return _C.obstacle(device.type == "cuda", device.index or 0) or None


def has_kernels(device: torch.device) -> bool:
    return obstacle(device) is None


def explain(device: torch.device, cause: str) -> str:
    return f"torchnorm's kernels cannot run on {device}: {cause}. torch's own take their place."


def serve(device: torch.device) -> bool:
    """Whether the kernels run on a device. If not, warns once for each cause."""
    cause = obstacle(device)
    if cause is not None and cause not in _warned:
        _warned.add(cause)
        warnings.warn(explain(device, cause), stacklevel=2)
    return cause is None


def look_for_collectives() -> None:
    """Before a plan is made for a GPU; see csrc/bindings/backends.h.

    gloo runs no kernels, and in a group of one no kernel waits for another process.
    """
    for group, (backend, _) in list(compat.process_groups.items()):
        if backend != "gloo" and group.size() > 1:
            return _C.expect_collectives()


_C.load_backend(cuda=False, path=library(f"cpu_{instruction_sets[0]}"))
if has_cuda:
    _C.load_backend(cuda=True, path=library("cuda"))
