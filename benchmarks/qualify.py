"""Qualifies a GPU: builds, tests, sanitizes and times the kernels, offline, within 8 minutes.

Without a GPU it rehearses the same stages on the CPU and the emulator. Each command's output, and
the timings as JSON, go to --out.
"""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
Commands = dict[str, list[str]]  # by the name of their log; those of one stage run at once


def python(arguments: str) -> list[str]:
    return [sys.executable, *shlex.split(arguments)]


def pytest(arguments: str) -> list[str]:
    return python(f"-m pytest -q --tb=short --maxfail=20 -p no:cacheprovider {arguments}")


def build(gpu: bool, out: Path) -> Commands:
    return {"build": python("setup.py build_ext --inplace")}


def tests(gpu: bool, out: Path) -> Commands:
    chosen = (
        "-m 'gpu and not large'"
        if gpu
        else "-k 'emulated-block and not float16' tests/test_values.py"
    )
    workers = "-n auto --maxprocesses 16 --dist worksteal"
    run = pytest(f"{workers} --ignore tests/test_gpu.py {chosen}")
    return {"tests": ["env", "OMP_NUM_THREADS=1", *run]}


def sanitize(gpu: bool, out: Path) -> Commands:
    """Only our kernels are checked, and each tensor is an allocation of its own."""
    run = pytest(
        f"tests/test_cuda_strategies.py::test_each_kernel_once -m '{'' if gpu else 'not '}gpu'"
    )
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = [
        "--error-exitcode",
        "1",
        "--kernel-name",
        "kns=torchnorm",
        "--report-api-errors",
        "no",
    ]
    return {
        tool: [
            "env",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            *[sanitizer, "--tool", tool, *options] * gpu,
            *run,
        ]
        for tool in ("memcheck", "racecheck")
    }


def hazards(gpu: bool, out: Path) -> Commands:
    """A tensor past 2^31 elements, graph capture, two streams at once."""
    return {
        "hazards": pytest(f"tests/test_large.py tests/test_gpu.py -m {'gpu' if gpu else 'large'}")
    }


def timings(arguments: str, name: str, seconds: int) -> Callable[[bool, Path], Commands]:
    def commands(gpu: bool, out: Path) -> Commands:
        options = f"--graph --budget {seconds}" if gpu else "--batch 2 --budget 5"
        command = python(f"-m benchmarks.layers --strategies --seconds 0.03 {arguments} {options}")
        return {name: [*command, "--json", str(out / f"{name}.json")]}

    return commands


# Each stage, and the seconds after which it is stopped on a GPU: a hang must not take the rest.
STAGES: dict[str, tuple[Callable[[bool, Path], Commands], int]] = {
    "build": (build, 85),
    "tests": (tests, 100),
    "sanitize": (sanitize, 60),
    "hazards": (hazards, 35),
    "resnet": (timings("--suite resnet fused --only train --batch 128 256", "resnet", 75), 90),
    "others": (
        timings("--suite resnet networks group corners --only train --batch 2 16", "others", 30),
        45,
    ),
    "compile": (timings("--suite resnet fused --only train --compile", "compile", 30), 60),
}


def run_stage(commands: Commands, limit: float | None, out: Path) -> bool:
    start, processes = time.monotonic(), {}
    for name, command in commands.items():
        with (out / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(
                command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
    for name, process in processes.items():
        try:
            process.wait(limit and max(start + limit - time.monotonic(), 0))
            verdict = "passed" if process.returncode == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdict = "TIMED OUT"
        print(f"{name}: {verdict} after {time.monotonic() - start:.0f} s", flush=True)
        lines = (out / f"{name}.log").read_text().splitlines()
        shown = (
            lines[lines.index("Geometric means") :] if "Geometric means" in lines else lines[-1:]
        )
        print(*(shown if verdict == "passed" else lines[-25:]), sep="\n", flush=True)
    return all(process.returncode == 0 for process in processes.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "qualify")
    parser.add_argument(
        "--patience", type=float, default=1, help="multiplies each stage's time limit"
    )
    arguments = parser.parse_args()
    out, gpu = arguments.out.resolve(), torch.cuda.is_available()
    out.mkdir(parents=True, exist_ok=True)
    print("Qualifying the GPU" if gpu else "No GPU: this is a rehearsal, and qualifies nothing")

    failed = []
    for name in arguments.stages:
        commands, limit = STAGES[name]
        if not run_stage(commands(gpu, out), limit * arguments.patience if gpu else None, out):
            failed.append(name)
            if name == "build":
                break
    print(f"Failed: {', '.join(failed)}" if failed else "All stages passed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
