"""Draws every case of some benchmarks.layers --json files as speed-up over size."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def family_of(kind: str) -> str:
    """The layer, and whether anything is fused into it."""
    layer, *fused = kind.partition(",")[0].split(" + ")
    return f"{layer}, fused" if fused else layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("speed.png"))
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.results]
    rows = [row for run in runs for row in run["rows"]]

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for family in sorted({family_of(row["kind"]) for row in rows}):
        members = [row for row in rows if family_of(row["kind"]) == family]
        speed_ups = [row["seconds"]["torch"] / row["seconds"]["ours"] for row in members]
        axes.scatter([row["bytes"] for row in members], speed_ups, 12, alpha=0.7, label=family)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", yscale="log", xlabel="bytes of input", ylabel="speed-up over eager torch"
    )
    axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    axes.minorticks_off()
    axes.set_title(runs[0]["machine"], fontsize=10)
    axes.legend()
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
