"""Qualifies a GPU: builds, tests, sanitizes and times the kernels, offline, within 8 minutes.

Without a GPU it rehearses the same stages on the CPU and the emulator. Each command's output, the
timings as JSON, and result.json with the verdicts and a digest of the sources go to --out.
"""

import argparse
import hashlib
import json
import os
import re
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
SUMMARY = re.compile(r"Geometric means|\W*model\b")  # where a timing's last table starts
Commands = dict[str, list[str]]  # by the name of their log; those of one stage run at once


def digest(root: Path = ROOT) -> str:
    """Identifies the sources of the CUDA kernels, and how they are built."""
    csrc, hasher = root / "csrc", hashlib.sha256()
    files = [*csrc.glob("common/**/*"), *csrc.glob("cuda/**/*"), csrc / "build.py"]
    for path in sorted(path for path in files if path.suffix in (".h", ".cu", ".cpp", ".py")):
        hasher.update(f"{path.relative_to(csrc)}\0{path.read_text()}\0".encode())
    return hasher.hexdigest()[:16]


def python(arguments: str) -> list[str]:
    return [sys.executable, *shlex.split(arguments)]


def pytest(arguments: str) -> list[str]:
    return python(f"-m pytest -q --tb=short --maxfail=20 -p no:cacheprovider {arguments}")


def build(gpu: bool, out: Path) -> Commands:
    return {"build": python("setup.py build_ext --inplace")}


def kernels(gpu: bool, out: Path) -> Commands:
    """A worker whose kernel crashes or hangs is replaced, and the others' cases go on."""
    workers = "-n auto --maxprocesses 8 --max-worker-restart 1000 --maxfail 1000"
    run = pytest(f"{workers} tests/test_cuda_kernels.py -m '{'' if gpu else 'not '}gpu'")
    return {"kernels": ["env", "OMP_NUM_THREADS=1", *run]}


def tests(gpu: bool, out: Path) -> Commands:
    chosen = (
        "-m 'gpu and not large'"
        if gpu
        else "-k 'emulated-block and not float16' tests/test_values.py"
    )
    workers = "-n auto --maxprocesses 16 --dist worksteal"
    elsewhere = "--ignore tests/test_gpu.py --ignore tests/test_cuda_kernels.py"
    run = pytest(f"{workers} {elsewhere} {chosen}")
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
    """A tensor past 2^31 elements, graph capture, two streams at once, timed plans."""
    return {
        "hazards": pytest(f"tests/test_large.py tests/test_gpu.py -m {'gpu' if gpu else 'large'}")
    }


def models(gpu: bool, out: Path) -> Commands:
    """Whole training steps. Inductor is left out: it takes minutes to compile a model."""
    chosen = (
        "--models resnet50 mobilenet_v2 --autocast --channels-last --seconds 2"
        if gpu
        else "--models dcgan --batch 2 --seconds 0.1 --rounds 1"
    )
    command = python(f"-m benchmarks.models --ways stock converted optimized {chosen}")
    return {"models": [*command, "--json", str(out / "models.json")]}


def timings(arguments: str, name: str, seconds: int) -> Callable[[bool, Path], Commands]:
    def commands(gpu: bool, out: Path) -> Commands:
        options = f"--graph --budget {seconds}" if gpu else "--batch 2 --budget 5"
        command = python(f"-m benchmarks.layers --strategies --seconds 0.03 {arguments} {options}")
        return {name: [*command, "--json", str(out / f"{name}.json")]}

    return commands


# Each stage, and the seconds after which it is stopped on a GPU: a hang must not take the rest.
STAGES: dict[str, tuple[Callable[[bool, Path], Commands], int]] = {
    "build": (build, 85),
    "kernels": (kernels, 40),
    "tests": (tests, 100),
    "sanitize": (sanitize, 50),
    "hazards": (hazards, 30),
    "models": (models, 55),
    "resnet": (timings("--suite resnet fused --only train --batch 128 256", "resnet", 30), 45),
    "others": (
        timings("--suite resnet networks group corners --only train --batch 2 16", "others", 15),
        30,
    ),
    "compile": (timings("--suite resnet fused --only train --compile", "compile", 15), 40),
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
        summary = [i for i, line in enumerate(lines) if SUMMARY.match(line)]
        shown = lines[summary[0] :] if summary else lines[-1:]
        print(*(shown if verdict == "passed" else lines[-25:]), sep="\n", flush=True)
    return all(process.returncode == 0 for process in processes.values())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "qualify")
    parser.add_argument(
        "--patience", type=float, default=1, help="multiplies each stage's time limit"
    )
    parser.add_argument("--digest", action="store_true", help="only print the sources' digest")
    arguments = parser.parse_args(argv)
    if arguments.digest:
        print(digest())
        return 0
    out, gpu = arguments.out.resolve(), torch.cuda.is_available()
    out.mkdir(parents=True, exist_ok=True)
    print("Qualifying the GPU" if gpu else "No GPU: this is a rehearsal, and qualifies nothing")

    passed: dict[str, bool] = {}
    name_of_gpu = torch.cuda.get_device_name() if gpu else None
    result = {"digest": digest(), "gpu": name_of_gpu, "torch": torch.__version__, "passed": passed}
    for name in arguments.stages:
        commands, limit = STAGES[name]
        seconds = limit * arguments.patience if gpu else None
        passed[name] = run_stage(commands(gpu, out), seconds, out)
        (out / "result.json").write_text(json.dumps(result, indent=1))
        if name == "build" and not passed[name]:
            break
    failed = [name for name in passed if not passed[name]]
    print(f"Digest of the sources: {result['digest']}")
    print(f"Failed: {', '.join(failed)}" if failed else "All stages passed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
