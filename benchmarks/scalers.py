"""The scalers against scikit-learn: fit plus transform. Also streaming, and torch.compile.

Run as `python -m benchmarks.scalers`.
"""

import argparse
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas
import sklearn
import torch
from sklearn import decomposition, preprocessing

from benchmarks import timing
from torchnorm.scalers import MinMaxScaler, StandardScaler, Whitening

SHAPES = [
    *((10**power, 8) for power in range(3, 8)),
    *((10**power, 64) for power in range(3, 7)),
    *((10**power, 512) for power in range(3, 6)),
]
# Whitening's time depends on how the features fill the vectors and the caches.
WHITENING_SHAPES = [
    (10_000, 3), (10_000, 8), (1_000_000, 8), (200_000, 30), (10_000, 64), (123_457, 77),
    (15_000, 145), (30_000, 300), (50_000, 512), (10_000, 999),
]  # fmt: skip
KINDS = (StandardScaler, MinMaxScaler, Whitening)
RIVALS = {
    "standard": (StandardScaler, preprocessing.StandardScaler),
    "minmax": (MinMaxScaler, preprocessing.MinMaxScaler),
}
# The solvers that can return every component, the faster first. "randomized" is for a few.
SOLVERS = ("covariance_eigh", "full")
# Output counts as white if its covariance is this near the identity, entry by entry.
WHITE = 1e-3


def make_data(rows: int, features: int, dtype: str, offset: float, shared: float) -> np.ndarray:
    """Mildly correlated features with deviations near 1 and a mean of `offset`, to which a
    factor with a deviation of `shared` is added."""
    torch.manual_seed(0)
    x = torch.randn(rows, features, dtype=getattr(torch, dtype))
    x += 0.3 * x.roll(1, 1) + shared * torch.randn(rows, 1)
    return x.add_(offset).numpy().copy()


def take_turns(runs: list[Callable[[], object]], rounds: int) -> list[float]:
    """The median seconds of each. A turn starts with a pause, since each library's idle threads
    spin for a while, and would slow the other's."""

    def turn(run: Callable[[], object]) -> float:
        time.sleep(0.12)
        return statistics.median(timeit.repeat(run, number=1, repeat=repeats))

    repeats = 1 + int(0.03 / timeit.timeit(runs[0], number=1))
    turns = [[turn(run) for run in runs] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def whiteness_error(output: Any) -> float:
    y = torch.as_tensor(output)
    gram = sum(block.double().T @ block.double() for block in y.split(1 << 14))
    return float((gram / (len(y) - 1) - torch.eye(y.size(1))).abs().max())


def milliseconds(ours: float, theirs: float) -> list[str]:
    return [f"{ours * 1e3:,.3f}", f"{theirs * 1e3:,.3f}", f"{theirs / ours:.2f}"]


def compare_scaler(name: str, x: np.ndarray, rounds: int) -> list[str]:
    ours, theirs = (partial(kind().fit_transform, x) for kind in RIVALS[name])
    np.testing.assert_allclose(ours()[:1000], theirs()[:1000], atol=1e-3)
    return milliseconds(*timing.race({"ours": ours, "theirs": theirs}, rounds=rounds).values())


def compare_whitening(x: np.ndarray, rounds: int) -> list[str]:
    ours = partial(Whitening().fit_transform, x)
    for solver in SOLVERS:
        theirs = partial(decomposition.PCA(whiten=True, svd_solver=solver).fit_transform, x)
        if (their_error := whiteness_error(theirs())) <= WHITE:
            break
    errors = [f"{error:.0e}" for error in (whiteness_error(ours()), their_error)]
    return [*milliseconds(*take_turns([ours, theirs], rounds)), solver, *errors]


def stream(rows: int, features: int = 16, batch: int = 10_000) -> Iterator[torch.Tensor]:
    for _ in range(rows // batch):
        yield torch.rand(batch, features)


def print_streaming(max_rows: int) -> None:
    print("\nPeak tensor memory in MB of a fit to batches of 10,000 x 16, one batch included\n")
    table = []
    for rows in (rows for rows in (10**5, 10**6, 10**7) if rows <= max_rows):
        fits = [partial(kind().fit, stream(rows), progress=False) for kind in KINDS]
        table.append([f"{rows:,}", *(f"{timing.peak_bytes(fit) / 1e6:.2f}" for fit in fits)])
    timing.print_table(["rows", *(kind.__name__ for kind in KINDS)], table)


def print_compiled() -> None:
    print("\nTransform of a float32 tensor in ms: eager, and under torch.compile\n")
    table = []
    for shape in ((256, 64), (100_000, 64), (32, 3, 224, 224)):
        x, cells = torch.randn(shape), []
        for scaler in (kind().fit(x) for kind in KINDS):
            torch.compiler.reset()
            ways = {"eager": partial(scaler, x), "compiled": partial(torch.compile(scaler), x)}
            cells.append(", ".join(f"{t * 1e3:.3f}" for t in timing.race(ways).values()))
        table.append(["x".join(map(str, shape)), *cells])
    timing.print_table(["shape", *(kind.__name__ for kind in KINDS)], table)


def parse_shape(text: str) -> tuple[int, int]:
    rows, features = map(int, text.split("x"))
    return rows, features


def main() -> None:
    jobs = [*RIVALS, "whitening", "memory", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--offset", type=float, default=0.0, help="the mean of every feature")
    parser.add_argument("--shared", type=float, default=0.0, help="correlates all the features")
    parser.add_argument("--frame", action="store_true", help="as a pandas frame, not an array")
    parser.add_argument("--shapes", nargs="+", type=parse_shape, metavar="ROWSxFEATURES")
    parser.add_argument("--max-rows", type=int, default=10**7)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="reuse memory, without page faults")
    arguments = parser.parse_args()

    timing.pin_allocator(arguments.warm)
    print(f"{timing.describe(timing.CPU)}, scikit-learn {sklearn.__version__}")
    for job in arguments.only:
        if job == "memory":
            print_streaming(arguments.max_rows)
            continue
        if job == "compiled":
            print_compiled()
            continue
        header = ["rows", "features", "torchnorm ms", "scikit-learn ms", "speed-up"]
        compare: Any = partial(compare_scaler, job)
        if job == "whitening":
            header += ["solver", "our error", "its error"]
            compare = compare_whitening
        print(f"\n{job}: fit_transform of {arguments.dtype}, mean {arguments.offset:g}\n")
        table = []
        for rows, features in arguments.shapes or (
            WHITENING_SHAPES if job == "whitening" else SHAPES
        ):
            if rows <= arguments.max_rows:
                x = make_data(rows, features, arguments.dtype, arguments.offset, arguments.shared)
                data = pandas.DataFrame(x) if arguments.frame else x
                table.append([f"{rows:,}", features, *compare(data, arguments.rounds)])
        timing.print_table(header, table)


if __name__ == "__main__":
    main()
