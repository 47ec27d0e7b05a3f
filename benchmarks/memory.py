"""A training step's peak memory beside its time: stock, optimised, with save_memory, and with
torch.utils.checkpoint on each block.

Gradients are zeroed and not freed between steps, so that they count with the model and the
optimizer, and not in the peak.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torchnorm
from benchmarks import models, third_party, timing
from torchnorm.compiler import backend

# The classes of the blocks that a user would checkpoint.
BLOCKS = {
    *("Bottleneck", "_DenseLayer", "InvertedResidual", "DepthwiseSeparableConv"),
    *("ResBottleneckBlock", "C2f", "SPPF", "UnetBasicBlock", "ResidualUnit", "ResnetBlock2D"),
}
DEFAULT_MODELS = ["resnet50", "densenet121", "mobilenet_v2", "efficientnet_b0"]


def autoencoder() -> nn.Module:
    """Stable Diffusion's, at half its width."""
    from diffusers import AutoencoderKL

    model: Any = AutoencoderKL(
        block_out_channels=(64, 128, 256, 256),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )
    return third_party.Adapter(model, lambda model, x: model(x).sample)


models.FRAMEWORK_MODELS["autoencoder"] = models.Model(autoencoder, (3, 64, 64), 2)


def checkpoint_blocks(module: nn.Module) -> nn.Module:
    if type(module).__name__ not in BLOCKS:
        for child in module.children():
            checkpoint_blocks(child)
        return module
    forward = module.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        fixed = [list(x) if isinstance(x, list) else x for x in args]  # DenseNet's goes on growing
        return checkpoint(forward, *fixed, use_reentrant=False, **kwargs)

    module.forward = checkpointed
    return module


WAYS: dict[str, Callable[[nn.Module], Any]] = {
    "stock": models.WAYS["stock"],
    "optimized": models.WAYS["optimized"],
    "save_memory": functools.partial(torchnorm.optimize, save_memory=True),
    "checkpoint": checkpoint_blocks,
    "backend": models.WAYS["backend"],
    "backend_save_memory": functools.partial(
        torch.compile, backend=backend, options={"save_memory": True}
    ),
}


def make_step(model: nn.Module, way: str, x: Tensor, autocast: bool) -> Callable[[], float]:
    """A forward and a backward pass."""
    model = copy.deepcopy(model)
    call = WAYS[way](model)

    def step() -> float:
        model.zero_grad(set_to_none=False)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = (call(x).float() - 1).square().mean()
        loss.backward()
        return loss.item()

    return step


def measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    (model, x), device = models.build(name, arguments), arguments.device
    has_blocks = any(type(module).__name__ in BLOCKS for module in model.modules())
    ways = [way for way in arguments.ways if has_blocks or way != "checkpoint"]
    steps = {way: make_step(model, way, x, arguments.autocast) for way in ways}
    losses = {}
    for way, step in steps.items():
        torch.manual_seed(1)
        losses[way] = step()
    if max(losses.values()) > min(losses.values()) * (1.02 if arguments.autocast else 1.001):
        raise SystemExit(f"{name}: the losses disagree: {losses}")
    peaks = {way: timing.peak_bytes(step, device) for way, step in steps.items()}
    seconds = arguments.rounds and timing.race(steps, device, 0, arguments.rounds, repeats=1)
    return {"model": name, "input": list(x.shape), "peak_bytes": peaks, "seconds": seconds or {}}


def cells(result: dict[str, Any]) -> list[list[str]]:
    peaks, seconds = result["peak_bytes"], result["seconds"]
    base = next(iter(peaks))
    return [
        [
            f"{result['model']}, {' x '.join(map(str, result['input']))}",
            way,
            f"{peaks[way] / 1e6:.0f}",
            f"{peaks[way] / peaks[base]:.3f}",
            f"{seconds[way] * 1e3:.0f}" if seconds else "",
            f"{seconds[base] / seconds[way]:.2f}" if seconds else "",
        ]
        for way in peaks
    ]


def draw(runs: list[dict[str, Any]], out: Path) -> None:
    """A marker for each model and a colour for each way, as shares of the first way."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, colours = figure.subplots(), {way: f"C{n}" for n, way in enumerate(list(WAYS)[1:])}
    results = [result for run in runs for result in run["rows"] if result["seconds"]]
    for result, marker in zip(results, "os^vDP*Xhp<>d8H", strict=False):
        peaks, seconds = result["peak_bytes"], result["seconds"]
        base, *others = peaks
        for way in others:
            point = seconds[way] / seconds[base], peaks[way] / peaks[base]
            axes.scatter(*point, color=colours.get(way), marker=marker)
        axes.scatter([], [], color="grey", marker=marker, label=result["model"])
    for way, colour in colours.items():
        if any(way in result["peak_bytes"] for result in results):
            axes.plot([], [], color=colour, linewidth=6, label=way)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="step time, as a share of stock's", ylabel="peak memory, as a share of stock's")
    axes.set_ylim(bottom=0)
    axes.set_title(runs[0]["machine"], fontsize=10)
    figure.legend(loc="outside right center")
    figure.savefig(out, dpi=100)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    choices = models.MODELS | models.FRAMEWORK_MODELS
    add("--models", nargs="+", choices=choices, default=DEFAULT_MODELS)
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS)[:4], help="shares are of the first")
    add("--device", type=torch.device, default=timing.default_device())
    add("--batch", type=int, help="in place of each model's own")
    add("--side", type=int, help="of the images, in place of each model's own")
    add("--channels-last", action="store_true")
    add("--autocast", action="store_true", help="to bfloat16")
    add("--rounds", type=int, default=5, help="in which the ways take turns; 0 times nothing")
    add("--json", type=Path, help="write the results here")
    add("--chart", type=Path, help="draw them here")
    add("--results", nargs="+", type=Path, help="from --json, in place of measuring")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    if arguments.results:
        runs = [json.loads(path.read_text()) for path in arguments.results]
    else:
        torch.set_flush_denormal(True)
        timing.pin_allocator()
        rows = [measure(name, arguments) for name in arguments.models]
        runs = [{"machine": timing.describe(arguments.device), "rows": rows}]
    print(f"{runs[0]['machine']}\n")
    header = ["model, input", "way", "peak MB", "share", "step ms", "speed-up"]
    timing.print_table(header, [line for run in runs for row in run["rows"] for line in cells(row)])
    if arguments.json:
        arguments.json.write_text(json.dumps(runs[0], indent=1))
    if arguments.chart:
        draw(runs, arguments.chart)


if __name__ == "__main__":
    main()
