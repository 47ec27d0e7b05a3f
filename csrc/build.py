"""Compiles csrc/ with ninja, for setup.py and for the tests.

torch's BuildExtension is not used: it refuses CUDA sources beside a CPU-only torch, with another
nvcc major version, or with no GPU in sight.
"""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ninja
import pybind11

CSRC = Path(__file__).resolve().parent
ELEMENT_TYPES = ("BFloat16", "Float16", "float", "double")

# Results must not depend on where the compiler chooses to fuse a multiply and an add.
CXX_FLAGS = (
    *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"),
    *("-Wall", "-Wextra", "-Wno-psabi"),
)
VECTORISE_FLAGS = (
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "-funswitch-loops",
    "-fno-trapping-math",
)
NVCC_FLAGS = ("-std=c++20", "-O3", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden")

INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {"baseline": ()}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ("-mavx2", "-mfma", "-mf16c")
    INSTRUCTION_SETS["avx512"] = (
        *("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
        "-Wno-uninitialized",  # gcc 12 warns of its own intrinsics
        "-Wno-maybe-uninitialized",
    )

# The oldest GPU, and those from which the kernels use asynchronous copies and clusters.
PORTABLE_ARCHITECTURES = ("compute_75", "compute_80", "compute_90")
OLDEST_CAPABILITY = 75
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


@dataclass(frozen=True)
class Unit:
    """One object file."""

    name: str
    source: Path
    command: tuple[str, ...]


@dataclass(frozen=True)
class Library:
    name: str
    units: Sequence[Unit]
    linker: tuple[str, ...]
    link_flags: tuple[str, ...] = ()


def cxx() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX", "c++")))


def cxx_command(*flags: str) -> tuple[str, ...]:
    return (*cxx(), *CXX_FLAGS, *flags, f"-I{CSRC}", *shlex.split(os.environ.get("CXXFLAGS", "")))


def cxx_library(name: str, units: Sequence[Unit], *link_flags: str) -> Library:
    return Library(name, units, cxx(), (*link_flags, *shlex.split(os.environ.get("LDFLAGS", ""))))


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("torchnorm needs torch's headers: install torch 2.10 or later first")
    return Path(spec.origin).parent


def find_nvcc() -> str | None:
    """CUDA_HOME's nvcc if that is set, else the one on PATH or in the usual place."""
    if "CUDA_HOME" in os.environ:
        return shutil.which("nvcc", path=os.path.join(os.environ["CUDA_HOME"], "bin"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def parse_architectures(text: str) -> list[str]:
    """nvcc's code names for a list in TORCH_CUDA_ARCH_LIST's format, less GPUs that are too old."""
    for name, expansion in NAMED_ARCHITECTURES.items():
        text = text.replace(name, expansion)
    codes = []
    for entry in re.findall(r"[^;,\s]+", text):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected entries like 8.6+PTX, got {entry!r}")
        major, minor, suffix, ptx = match.groups()
        if int(major + minor) >= OLDEST_CAPABILITY:
            codes += [f"{kind}_{major}{minor}{suffix}" for kind in ["sm"] + ["compute"] * bool(ptx)]
    return list(dict.fromkeys(codes))


def cuda_architectures(nvcc: str) -> list[str]:
    if requested := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        if codes := parse_architectures(requested):
            return codes
        raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected a GPU of 7.5 or later, got {requested!r}")
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True).stdout
        in_sight = sorted(set(re.findall(r"^\d+\.\d$", answer, re.MULTILINE)), key=float)
        codes = parse_architectures(";".join(in_sight) + "+PTX") if in_sight else []
        known = subprocess.check_output([nvcc, "--list-gpu-code", "--list-gpu-arch"], text=True)
        if codes and set(codes) <= set(re.split(r"[\s,=]+", known)):
            return codes
    return list(PORTABLE_ARCHITECTURES)


def cuda_units(command: tuple[str, ...]) -> list[Unit]:
    """What nvcc and the tests' emulator both compile."""
    folder = CSRC / "cuda"
    return [
        *(Unit(t, folder / "instances.cu", (*command, f"-DTN_ELEMENT={t}")) for t in ELEMENT_TYPES),
        Unit("backend", folder / "backend.cu", command),
        Unit("plan", folder / "plan" / "planner.cpp", cxx_command()),
    ]


def nvcc_command(nvcc: str, architectures: Iterable[str], *flags: str) -> tuple[str, ...]:
    targets = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in architectures]
    return (nvcc, *NVCC_FLAGS, *targets, *flags, f"-I{CSRC}")


def cuda_library(nvcc: str, architectures: Sequence[str]) -> Library:
    command = nvcc_command(nvcc, architectures)
    units = [*cuda_units(command), Unit("runtime", CSRC / "cuda" / "runtime.cu", command)]
    # Through libtorch the loader finds libtorch_cuda, which need not exist where this is built.
    torch = (f"-L{torch_folder() / 'lib'}", "-Xlinker=--no-as-needed,-ltorch,-z,lazy")
    return Library("_cuda", units, (nvcc, "-cudart=static"), torch)


def cpu_library(instruction_set: str) -> Library:
    command = cxx_command(*VECTORISE_FLAGS, *INSTRUCTION_SETS[instruction_set])
    # Templates from the standard library must not be shared with code for another instruction set.
    units = [Unit(path.stem, path, command) for path in sorted(CSRC.glob("cpu/*.cpp"))]
    return cxx_library(f"_cpu_{instruction_set}", units, "-Wl,-Bsymbolic")


def bindings_library(architectures: Sequence[str]) -> Library:
    headers = (torch_folder() / "include", pybind11.get_include(), sysconfig.get_path("include"))
    command = cxx_command(
        "-DNDEBUG",  # or pybind11 asks for Python's lock at every reference count
        f"-DTORCH_TARGET_VERSION={2 << 56 | 10 << 48:#x}",
        f'-DTN_CUDA_ARCHITECTURES="{" ".join(architectures)}"',
        *(f"-isystem{folder}" for folder in headers),
    )
    units = [Unit(path.stem, path, command) for path in sorted(CSRC.glob("bindings/*.cpp"))]
    return cxx_library("_C", units, f"-L{torch_folder() / 'lib'}", "-ltorch_cpu", "-ldl")


def library_names() -> list[str]:
    """The names of libraries(), which need no torch."""
    return ["_cuda"] * bool(find_nvcc()) + [f"_cpu_{name}" for name in INSTRUCTION_SETS] + ["_C"]


def libraries() -> list[Library]:
    """All that the package has on this machine, the slowest to build first."""
    nvcc = find_nvcc()
    architectures = cuda_architectures(nvcc) if nvcc else []
    cuda = [cuda_library(nvcc, architectures)] if nvcc else []
    return [*cuda, *map(cpu_library, INSTRUCTION_SETS), bindings_library(architectures)]


def build(targets: Sequence[Library], folder: Path) -> dict[str, Path]:
    """Brings the libraries in `folder` up to date, and returns their paths by name."""
    folder.mkdir(parents=True, exist_ok=True)

    def line(words: Iterable[str]) -> str:
        return str(ninja.escape(shlex.join(words)))

    with (folder / "build.ninja").open("w") as file:
        writer: Any = ninja.Writer(file)  # type: ignore[arg-type]  # its stubs are wrong
        compile_ = "$tool -MD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_, description="compile $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$tool -shared $in $flags -o $out", description="link $out")
        for library in targets:
            objects = [f"{library.name}/{unit.name}.o" for unit in library.units]
            for unit, output in zip(library.units, objects, strict=True):
                variables = {"tool": line(unit.command)}
                writer.build(output, "compile", str(unit.source), variables=variables)
            variables = {"tool": line(library.linker), "flags": line(library.link_flags)}
            writer.build(f"{library.name}.so", "link", objects, variables=variables)

    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    subprocess.run([program, "-C", str(folder), "-j", jobs], check=True)
    return {library.name: folder / f"{library.name}.so" for library in targets}
