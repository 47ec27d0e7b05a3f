"""Times every plan of the CUDA planner on the GPU at hand, and refits its cost model to them.

The model is csrc/cuda/plan/cost.h, and is evaluated by that very code. One pass in four is left out
of the fit, to show how the result carries over to other shapes.
"""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from scipy.optimize import least_squares
from tqdm import tqdm

from benchmarks import timing
from benchmarks.case import Case, Workload
from benchmarks.suites import SUITES, Choices
from torchnorm import _C, tuning

PLANNER = Path(__file__).resolve().parents[1] / "csrc" / "cuda" / "plan"
COEFFICIENTS = PLANNER / "coefficients.h"
HELD_OUT_EVERY = 4
# A plan that is off by more than about this share counts for less: it may have been disturbed.
USUAL_ERROR = 0.1
# How firmly a coefficient that no timing bears on is held to its old value.
INERTIA = 1e-3

Coefficients = dict[str, float]
Pass = list[dict[str, Any]]  # for each of its plans: "strategy", "work" and "microseconds"

_DECLARATION = re.compile(r"double (\w+) = ([^;]+);")


def _members_of_work() -> list[str]:
    body = re.findall(r"struct Work \{(.*?)\};", (PLANNER / "cost.h").read_text(), re.DOTALL)[0]
    return [name for name in re.findall(r"\w+", re.sub(r"//.*", "", body)) if name != "double"]


WORK = _members_of_work()


def read(path: Path = COEFFICIENTS) -> Coefficients:
    return {name: float(value) for name, value in _DECLARATION.findall(path.read_text())}


def write(coefficients: Coefficients, source: str, path: Path = COEFFICIENTS) -> None:
    text = _DECLARATION.sub(
        lambda found: f"double {found[1]} = {coefficients[found[1]]:.4g};", path.read_text()
    )
    path.write_text(re.sub(r"(?<=// Fitted to: ).*", lambda _: source, text))


def time_plans(cases: Iterable[Case], device: torch.device) -> list[Pass]:
    with tuning.strategy("any"):
        return [plans for case in cases for plans in _C.time_plans(Workload(case, device).ours())]


def _works(passes: Sequence[Pass]) -> torch.Tensor:
    return torch.tensor([plan["work"] for plans in passes for plan in plans], dtype=torch.float64)


def _times(passes: Sequence[Pass]) -> np.ndarray:
    return np.array([plan["microseconds"] for plans in passes for plan in plans])


def estimate(passes: Sequence[Pass], coefficients: Coefficients) -> np.ndarray:
    """The microseconds of all their plans, in order."""
    return np.array(_C.estimate_plans(_works(passes), list(coefficients.values())))


def fit(passes: Sequence[Pass], start: Coefficients) -> Coefficients:
    """By least squares on the logarithms, so that small and large passes count alike."""
    works, measured = _works(passes), np.log(_times(passes))
    old = np.array(list(start.values()))
    units = np.where(old > 0, old, 1.0)

    def errors(multiples: np.ndarray) -> np.ndarray:
        estimated = np.log(_C.estimate_plans(works, (multiples * units).tolist()))
        return np.concatenate([estimated - measured, INERTIA * (multiples - 1)])

    found = least_squares(
        errors, np.ones_like(units), bounds=(0, np.inf), loss="soft_l1", f_scale=USUAL_ERROR
    )
    return dict(zip(start, (found.x * units).tolist(), strict=True))


def regrets(passes: Sequence[Pass], coefficients: Coefficients) -> list[float]:
    """For each pass: the time of the plan that the planner would choose, over the best one's."""
    ends = np.cumsum([len(plans) for plans in passes])[:-1]
    estimates, times = (
        np.split(estimate(passes, coefficients), ends),
        np.split(_times(passes), ends),
    )
    return [t[e.argmin()] / t.min() for e, t in zip(estimates, times, strict=True)]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["resnet", "fused", "networks", "fresh"])
    add("--batch", nargs="+", type=int, default=[2, 32, 128], help="of the ResNet shapes")
    add("--device", type=torch.device, default="cuda")
    add("--save", type=Path, metavar="JSON", help="write the timings here")
    add("--load", type=Path, metavar="JSON", help="fit saved timings, which needs no GPU")
    add("--write", action="store_true", help=f"put the result into {COEFFICIENTS.name}")
    return parser.parse_args(argv)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no GPU to time the plans on; --load fits saved timings")
    choices = Choices([torch.float32, torch.float16], arguments.batch)
    cases = [c for suite in arguments.suite for c in SUITES[suite](choices) if c.mode == "train"]
    passes = time_plans(tqdm(cases, unit="case", leave=False), arguments.device)
    return {"machine": timing.describe(arguments.device), "work": WORK, "passes": passes}


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    timings = json.loads(arguments.load.read_text()) if arguments.load else measure(arguments)
    if arguments.save:
        arguments.save.write_text(json.dumps(timings))
    if timings["work"] != WORK:
        raise SystemExit("these timings are of another version of cost.h: take them again")
    passes = timings["passes"]
    if len(passes) < HELD_OUT_EVERY:
        raise SystemExit("too few passes ran on the CUDA kernels; see `python -m torchnorm`")

    # At random, or only one direction or layout would be held out.
    shuffled = [passes[i] for i in np.random.default_rng(0).permutation(len(passes))]
    cut = len(passes) // HELD_OUT_EVERY
    groups = {"fitted": shuffled[cut:], "held out": shuffled[:cut]}
    old = read(COEFFICIENTS)
    new = fit(groups["fitted"], old)

    source = f"{timings['machine']}, {len(_times(groups['fitted']))} plans"
    print(source)
    timing.print_table(["", "old", "new"], [[k, f"{old[k]:.4g}", f"{new[k]:.4g}"] for k in old])
    print("\nThe chosen plan's time over the best plan's: geometric mean, and worst\n")
    rows = []
    for name, group in groups.items():
        both = [regrets(group, coefficients) for coefficients in (old, new)]
        rows.append([name, len(group), *(f"{geometric_mean(r):.3f}, {max(r):.2f}" for r in both)])
    timing.print_table(["", "passes", "old", "new"], rows)
    if arguments.write:
        write(new, source, COEFFICIENTS)
        print(f"\nWrote {COEFFICIENTS}. Reinstall torchnorm to plan by it.")


if __name__ == "__main__":
    main()
