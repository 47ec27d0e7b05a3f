"""The commands that the README and the manual give."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import layers, suites
from benchmarks.case import Case, Workload
from examples import train_digits
from tests.conftest import backend
from torchnorm import __main__ as self_check

ROOT = Path(__file__).resolve().parents[1]


def test_self_check(capsys, monkeypatch):
    assert self_check.main() == 0
    assert "Self-check on cpu: passed" in capsys.readouterr().out
    monkeypatch.setattr(self_check, "worst_error", lambda _: float("nan"))
    assert self_check.main() == 1


def test_digits_are_learnt_as_well_as_with_torch():
    theirs, *ours = train_digits.main([])
    assert theirs > 0.95 and ours == pytest.approx([theirs] * 2, abs=0.01)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(ROOT),
    }
    return subprocess.check_output(
        [sys.executable, *launcher, *arguments], cwd=ROOT, env=environment, text=True, timeout=240
    )


def test_distributed_example():
    assert (
        float(re.search(r"accuracy ([\d.]+)%", torchrun("examples/train_distributed.py"))[1]) > 90
    )


def test_readme_python():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block, names)
    assert isinstance(names["y"], torch.Tensor)


def test_benchmark_times_each_strategy_and_writes_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(layers.timing, "pin_allocator", lambda warm: None)
    path = tmp_path / "results.json"
    with backend("emulated-default"):
        layers.main(
            [
                "--suite",
                "corners",
                "--only",
                "BatchNorm, train 8x16x8x8 float32",
                "--device",
                "cpu",
                "--strategies",
                "--memory",
                "--control",
                "--json",
                str(path),
            ]
        )
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == 2 and "Geometric means" in capsys.readouterr().out
    assert {"ours", "torch", "floor", "two_pass", "block", "cluster", "grid"} <= rows[0][
        "seconds"
    ].keys()
    assert rows[0]["peak_bytes"]["ours"] >= 2 * rows[0]["bytes"]


def test_benchmark_refuses_a_wrong_result(monkeypatch):
    work = Workload(Case((4, 6, 5, 5), activation="relu", residual=True), torch.device("cpu"))
    work.check()
    right = work.ours()
    monkeypatch.setattr(work, "ours", lambda: lambda: [t * 1.001 for t in right()])
    with pytest.raises(AssertionError, match="output is wrong"):
        work.check()


def test_every_small_benchmark_case_is_right():
    choices = suites.Choices([torch.bfloat16], [1])
    cases = [
        case for suite in suites.SUITES.values() for case in suite(choices) if case.nbytes < 4e6
    ]
    assert len(cases) > 100
    for case in cases:
        Workload(case, torch.device("cpu")).check()
