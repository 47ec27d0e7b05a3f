"""Checks torchnorm's layers, then times them beside torch's, on the GPU if there is one."""

import argparse
import json
import math
import random
import re
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import timing
from benchmarks.case import STRATEGIES, Case, Workload
from benchmarks.suites import SUITES, Choices

Row = dict[str, Any]


def measure(case: Case, device: torch.device, arguments: argparse.Namespace) -> Row:
    work = Workload(case, device)
    ours = {"ours": work.ours(), **(work.ours_by_strategy() if arguments.strategies else {})}
    if arguments.check:
        for step in ours.values():
            work.check(step)
    contenders = {**ours, "torch": work.torchs(), "floor": work.floor()}
    if arguments.control:
        contenders["torch again"] = work.torchs()
    if arguments.compile:
        torch.compiler.reset()
        contenders["compile"] = work.torchs(torch.compile)
        contenders["ours compiled"] = work.ours(torch.compile)
    row: Row = {
        "kind": case.kind,
        "case": str(case),
        "bytes": case.nbytes,
        "floor_bytes": case.floor_bytes,
    }
    row["seconds"] = timing.race(contenders, device, arguments.seconds)
    if arguments.graph and not case.masked:  # a graph cannot hold torch's indexing by a mask
        torch.cuda.empty_cache()  # of the last case's graphs
        calls = len(work.inputs)
        graphs = {name: timing.captured(step, calls) for name, step in contenders.items()}
        replays = timing.race(graphs, device, arguments.seconds)
        row["replay_seconds"] = {name: seconds / calls for name, seconds in replays.items()}
    if arguments.memory:
        measured = [name for name in ("ours", "torch", "compile") if name in contenders]
        row["peak_bytes"] = {name: timing.peak_bytes(contenders[name], device) for name in measured}
    return row


def cells(row: Row) -> dict[str, str]:
    seconds = row["seconds"]
    shown = {
        "case": row["case"],
        "ours ms": f"{seconds['ours'] * 1e3:.3f}",
        "torch ms": f"{seconds['torch'] * 1e3:.3f}",
    }
    shown |= {name: f"{ratio:.2f}" for name, ratio in ratios(row).items()}
    shown["GB/s"] = f"{row['floor_bytes'] / seconds['ours'] / 1e9:.0f}"
    return shown | {
        f"{name} MB": f"{peak / 1e6:.1f}" for name, peak in row.get("peak_bytes", {}).items()
    }


def ratios(row: Row) -> dict[str, float]:
    seconds = row["seconds"]
    found = {"speed-up": seconds["torch"] / seconds["ours"]}
    if "compile" in seconds:
        found["over compile"] = seconds["compile"] / seconds["ours"]
        found["over the faster"] = min(found.values())
        found["both compiled"] = seconds["compile"] / seconds["ours compiled"]
    if "torch again" in seconds:
        found["control"] = seconds["torch again"] / seconds["torch"]
    found |= {name: seconds["torch"] / seconds[name] for name in STRATEGIES if name in seconds}
    return found | {"times the floor": seconds["ours"] / seconds["floor"]}


def print_records(records: list[dict[str, str]]) -> None:
    columns = list(dict.fromkeys(name for record in records for name in record))
    timing.print_table(columns, [[record.get(name, "") for name in columns] for record in records])


def report(rows: list[Row]) -> None:
    kinds = defaultdict(list)
    for row in rows:
        kinds[row["kind"]].append(row)
        if "replay_seconds" in row:
            kinds[f"{row['kind']}, graph replay"].append(row | {"seconds": row["replay_seconds"]})
    summary = []
    for kind, members in kinds.items():
        print(f"\n{kind}\n")
        print_records([cells(row) for row in members])
        every = [ratios(row) for row in members]
        means = {
            name: f"{geometric_mean(r[name] for r in every):.2f}"
            for name in every[0]
            if all(name in r for r in every)
        }
        worst = min(members, key=lambda row: ratios(row)["speed-up"])
        summary.append(
            {
                "": kind,
                "cases": str(len(members)),
                **means,
                "worst speed-up": f"{ratios(worst)['speed-up']:.2f} on {worst['case']}",
            }
        )
    print("\nGeometric means\n")
    print_records(summary)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="suites:\n"
        + "\n".join(f"  {name:10}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["resnet"])
    add("--only", default="", metavar="REGEX", help="keep the cases whose kind and name match")
    add("--device", type=torch.device, default=timing.default_device())
    add("--dtypes", nargs="+", choices=["float32", "bfloat16", "float16", "float64"])
    add("--batch", nargs="+", type=int, help="of the ResNet shapes; 32 on a CPU, 128 on a GPU")
    add("--seed", type=int, default=2027, help="of the fresh shapes")
    add(
        "--fresh",
        type=int,
        default=0,
        metavar="N",
        help="time group, modulated, instance, frozen and prelu on N random shapes",
    )
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seconds", type=float, default=0.15, help="to spend timing a case, at least")
    add("--warm", action="store_true", help="reuse memory for tensors of any size")
    add("--compile", action="store_true", help="also time torch.compile; takes seconds per case")
    add("--strategies", action="store_true", help="also time each CUDA strategy that can run")
    add("--timed-plans", action="store_true", help="turn on torch.backends.cudnn.benchmark")
    add("--graph", action="store_true", help="also time replays of a CUDA graph")
    add("--budget", type=float, help="take the cases in random order for this many seconds")
    add("--control", action="store_true", help="also time torch against itself")
    add("--memory", action="store_true", help="also report peak memory")
    add("--no-check", dest="check", action="store_false", help="skip the float64 comparison")
    add("--json", type=Path, help="write the results here")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    device, gpu = arguments.device, arguments.device.type == "cuda"
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.benchmark = arguments.timed_plans
    timing.pin_allocator(arguments.warm)
    dtypes = [
        getattr(torch, name)
        for name in arguments.dtypes or ["float32", "bfloat16", "float16"][: 2 + gpu]
    ]
    choices = Choices(
        dtypes, arguments.batch or [128 if gpu else 32], arguments.seed, arguments.fresh
    )
    cases = [
        case
        for suite in arguments.suite
        for case in SUITES[suite](choices)
        if re.search(arguments.only, f"{case.kind} {case}")
    ]
    if not cases:
        raise SystemExit(f"no case matches {arguments.only!r}")

    bandwidth = timing.copy_bandwidth(device)
    print(f"{timing.describe(device)}. A large copy moves {bandwidth / 1e9:.0f} GB/s.")
    print("The floor is a copy, plus an add for a backward pass. GB/s counts each tensor once.")
    order = random.Random(0).sample(cases, len(cases)) if arguments.budget else cases
    deadline, done = time.monotonic() + (arguments.budget or math.inf), {}
    for case in tqdm(order, unit="case", leave=False):
        done[case] = measure(case, device, arguments)
        if time.monotonic() > deadline:
            print(f"The budget ran out after {len(done)} of {len(cases)} cases.")
            break
    rows = [done[case] for case in cases if case in done]
    report(rows)
    if arguments.json:
        results = {
            "machine": timing.describe(device),
            "copy_bytes_per_second": bandwidth,
            "rows": rows,
        }
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
