"""Loads the kernel libraries that suit this machine and this torch."""

import importlib.util
import warnings

import torch

from torchnorm import _C

# By torch.backends.cpu.get_cpu_capability(), which honours ATEN_CPU_CAPABILITY. The best is first.
_INSTRUCTION_SETS = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}

instruction_sets = [*_INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), []), "baseline"]
has_cuda = bool(_C.cuda_architectures) and torch.version.cuda is not None
_distributed = torch.distributed.is_available()
_warned = False


def library(name: str) -> str:
    spec = importlib.util.find_spec(f"torchnorm._{name}")
    if spec is None or spec.origin is None:
        raise ImportError(f"torchnorm's {name} kernels are missing: reinstall it")
    return spec.origin


def look_for_collectives() -> None:
    """Before a plan is made for a GPU; see csrc/bindings/backends.h."""
    if _distributed and torch.distributed.is_initialized():
        _C.expect_collectives()


def warn_of_missing_cuda() -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            "torchnorm has no CUDA kernels for this torch, so CUDA tensors take slower, plain "
            "torch operations. To get the kernels, put NVIDIA's nvcc on PATH or set CUDA_HOME, "
            "and run `pip install --no-build-isolation .` again in torchnorm's source folder.",
            stacklevel=2,
        )


_C.load_backend(cuda=False, path=library(f"cpu_{instruction_sets[0]}"))
if has_cuda:
    _C.load_backend(cuda=True, path=library("cuda"))
