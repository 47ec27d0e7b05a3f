"""The scalers against scikit-learn: fit plus transform. Also streaming, and torch.compile.

Run as `python -m benchmarks.scalers`.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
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
KINDS = (StandardScaler, MinMaxScaler, Whitening)
RIVALS = {
    "standard": (StandardScaler, preprocessing.StandardScaler),
    "minmax": (MinMaxScaler, preprocessing.MinMaxScaler),
}
# The solvers that can return every component, the faster first. "randomized" is for a few.
SOLVERS = ("covariance_eigh", "full")
# Output counts as white if its covariance is this near the identity, entry by entry.
WHITE = 1e-3


def make_data(rows: int, features: int, dtype: str, offset: float) -> np.ndarray:
    """Mildly correlated features with deviations near 1 and a mean of `offset`."""
    torch.manual_seed(0)
    x = torch.randn(rows, features, dtype=getattr(torch, dtype))
    x += 0.3 * x.roll(1, 1)
    return x.add_(offset).numpy().copy()


def seconds(run: Callable[[], object], rounds: int) -> float:
    """Alone, after a pause: each library's idle threads spin, and would slow the other's."""
    time.sleep(0.15)
    return timing.race({"only": run}, seconds=0.15, rounds=rounds)["only"]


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
    return [*milliseconds(seconds(ours, rounds), seconds(theirs, rounds)), solver, *errors]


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


def main() -> None:
    jobs = [*RIVALS, "whitening", "memory", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--offset", type=float, default=0.0, help="the mean of every feature")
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
        print(f"\n{job}: fit_transform of a {arguments.dtype} array, mean {arguments.offset:g}\n")
        table = []
        for rows, features in SHAPES:
            if rows <= arguments.max_rows:
                x = make_data(rows, features, arguments.dtype, arguments.offset)
                table.append([f"{rows:,}", features, *compare(x, arguments.rounds)])
        timing.print_table(header, table)


if __name__ == "__main__":
    main()
