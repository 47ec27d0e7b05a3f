"""The command that refits the planner's cost model, on made-up timings."""

import json
import shutil

import numpy as np
import pytest
import torch

import torchnorm
from benchmarks import fit_cost
from benchmarks.suites import RESNET50
from tests import emulator
from tests.conftest import backend
from torchnorm import _C
from torchnorm.tuning import STRATEGIES


@pytest.fixture(scope="module")
def passes():
    """Every plan that an H100 would time for ResNet-50's shapes. Nothing runs."""
    found = []
    with backend("emulated-any"):
        emulator.configure(emulator.H100, dry=True)
        for channels, side in RESNET50:
            for batch in (2, 16, 64):
                for order in (torch.contiguous_format, torch.channels_last):
                    shape, layer = (batch, channels, side, side), torchnorm.BatchNorm(channels)
                    x = torch.empty(shape, dtype=torch.half, memory_format=order).requires_grad_()
                    found += _C.time_plans(lambda x=x, f=layer: torch.autograd.grad(f(x), x, x))
    return found


def timed_by(coefficients, passes, noise):
    times = fit_cost.estimate(passes, coefficients)
    times = iter(times * np.random.default_rng(0).lognormal(0, noise, len(times)))
    return [[plan | {"microseconds": next(times)} for plan in plans] for plans in passes]


def another_gpu():
    random = np.random.default_rng(1)
    changed = {name: old * random.uniform(0.5, 2) for name, old in fit_cost.read().items()}
    return changed | {"launch": 3.0}


def test_the_file_has_the_coefficients_that_the_planner_ranks_by(passes):
    assert {plan["strategy"] for plans in passes for plan in plans} == set(STRATEGIES)
    for plans in passes:
        assert len(plans[0]["work"]) == len(fit_cost.WORK)
        assert (np.diff(fit_cost.estimate([plans], fit_cost.read())) >= 0).all()


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 1e-3), (0.01, 0.1)])
def test_known_coefficients_are_found(passes, noise, tolerance):
    truth = another_gpu()
    found = fit_cost.fit(timed_by(truth, passes, noise), fit_cost.read())
    assert found == pytest.approx(truth, rel=tolerance)


def test_what_no_timing_bears_on_keeps_its_value(passes):
    unclustered = [[plan for plan in plans if plan["strategy"] != "cluster"] for plans in passes]
    old = fit_cost.read()
    found = fit_cost.fit(timed_by(another_gpu(), unclustered, 0.01), old)
    assert found["cluster_exchange"] == pytest.approx(old["cluster_exchange"], rel=1e-3)


@pytest.fixture
def header(tmp_path, monkeypatch):
    copy = tmp_path / "coefficients.h"
    shutil.copy(fit_cost.COEFFICIENTS, copy)
    monkeypatch.setattr(fit_cost, "COEFFICIENTS", copy)
    return copy


def test_the_command_rewrites_only_the_values(passes, header, tmp_path):
    truth, path, before = another_gpu(), tmp_path / "timings.json", header.read_text()
    made_up = timed_by(truth, passes, 0)
    path.write_text(json.dumps({"machine": "Pretend", "work": fit_cost.WORK, "passes": made_up}))
    fit_cost.main(["--load", str(path)])
    assert header.read_text() == before

    fit_cost.main(["--load", str(path), "--write"])
    assert fit_cost.read(header) == pytest.approx(truth, rel=2e-3)
    changed = set(header.read_text().splitlines()) - set(before.splitlines())
    assert all(line.startswith(("  double ", "// Fitted to: Pretend, ")) for line in changed)
    worst = [max(fit_cost.regrets(made_up, c)) for c in (fit_cost.read(), fit_cost.read(header))]
    assert worst[0] > 1.02 and worst[1] < 1.001


def test_the_command_times_every_plan_that_the_device_takes(header, tmp_path):
    path = tmp_path / "timings.json"
    with backend("emulated-default"):
        settings = emulator.configure(emulator.H100, dry=True, refuse=True)
        with emulator.recorded(settings, lambda launch: launch.blocks):
            fit_cost.main(
                ["--suite", "resnet", "--batch", "2", "--device", "cpu", "--save", str(path)]
            )
    timed = json.loads(path.read_text())["passes"]
    assert len(timed) == len(RESNET50) * 8  # two dtypes, layouts and directions
    plans = [plan for plans in timed for plan in plans]
    assert {plan["strategy"] for plan in plans} == {"block", "two_pass"}
    assert all(plan["microseconds"] >= 1 for plan in plans)


def test_timings_that_cannot_be_fitted_are_refused(tmp_path):
    path = tmp_path / "timings.json"
    for work, message in [(fit_cost.WORK[1:], "another version"), (fit_cost.WORK, "too few")]:
        path.write_text(json.dumps({"machine": "Pretend", "work": work, "passes": []}))
        with pytest.raises(SystemExit, match=message):
            fit_cost.main(["--load", str(path)])
