"""Times what a call costs on the host: chains of layers on inputs too small to matter."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import torchnorm
from benchmarks import timing

LAYERS = 20  # in a chain, so that autograd's start is spread over them
TINY = (2, 8, 2, 2)


class Tagged(Tensor):
    """A subclass that only carries metadata, as MONAI's MetaTensor does."""


class Case(NamedTuple):
    make: Callable[[int], nn.Module] = nn.BatchNorm2d  # torch's layer, for so many channels
    shape: tuple[int, ...] = TINY
    relu: bool = False
    layers: int = LAYERS
    compiled: bool = False  # both sides, by Inductor
    mode: bool = False  # under a default device, which is a function mode
    subclass: bool = False
    sliced: bool = False  # the gradient is a slice, as that of a concatenation's part is
    penalty: bool = False  # differentiate the gradient's norm


def group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(4, channels)


KINDS: dict[str, Callable[[int], nn.Module]] = {
    "train": nn.BatchNorm2d,
    "eval": lambda channels: nn.BatchNorm2d(channels).eval(),
    "fixed eval": lambda channels: nn.BatchNorm2d(channels).eval().requires_grad_(False),
    "FrozenBatchNorm2d": torchvision.ops.FrozenBatchNorm2d,
    "GroupNorm": group_norm,
    "InstanceNorm": lambda channels: nn.InstanceNorm2d(channels, affine=True),
}
SHAPES = {"tiny": TINY, "33 KB": (4, 32, 8, 8), "260 KB": (4, 64, 16, 16)}
CASES = {
    **{
        f"{kind}, {size}": Case(make, shape)
        for kind, make in KINDS.items()
        for size, shape in SHAPES.items()
    },
    "train + ReLU, tiny": Case(relu=True),
    "sliced gradient, one layer, tiny": Case(layers=1, sliced=True),
    "function mode, tiny": Case(mode=True),
    "subclass, 3 MB": Case(shape=(16, 64, 28, 28), layers=2, subclass=True),
    "gradient penalty, BatchNorm, 3 MB": Case(shape=(16, 64, 28, 28), layers=2, penalty=True),
    "gradient penalty, GroupNorm, 3 MB": Case(group_norm, (16, 64, 28, 28), layers=2, penalty=True),
    "gradient penalty, BatchNorm, tiny": Case(penalty=True),
    "gradient penalty, GroupNorm, tiny": Case(group_norm, penalty=True),
    "Inductor, one layer, tiny": Case(layers=1, compiled=True),
}


def make_step(case: Case, ours: bool, device: torch.device) -> Callable[[], object]:
    layers = [case.make(case.shape[1]).to(device) for _ in range(case.layers)]
    x, grad = (torch.randn(case.shape, device=device) for _ in range(2))
    if case.sliced:
        grad = torch.cat([grad, grad], 1)[:, : grad.size(1)]
    wanted = [x.requires_grad_(), *(p for m in layers for p in m.parameters() if p.requires_grad)]
    relu = nn.ReLU(inplace=True)
    if ours:
        torchnorm.convert(nn.ModuleList(layers))

    def chain(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x) if not case.relu else layer(x, "relu") if ours else relu(layer(x))
        return x

    forward: Any = torch.compile(chain) if case.compiled else chain

    def step() -> object:
        with device if case.mode else contextlib.nullcontext():
            y = forward(x.as_subclass(Tagged) if case.subclass else x)
            if not case.penalty:
                return torch.autograd.grad(y, wanted, grad)
            (slope,) = torch.autograd.grad(y, x, grad, create_graph=True)
            return torch.autograd.grad(slope, wanted, grad, allow_unused=True)

    return step


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose name has this in it")
    parser.add_argument("--device", type=torch.device, default=timing.default_device())
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each case")
    arguments = parser.parse_args(argv)
    timing.pin_allocator()
    print(f"{timing.describe(arguments.device)}. Forward plus backward, for each layer.\n")
    rows = []
    for name, case in CASES.items():
        if arguments.only in name:
            steps = {
                side: make_step(case, side == "ours", arguments.device)
                for side in ("torch", "ours")
            }
            theirs, own = timing.race(steps, arguments.device, arguments.seconds).values()
            micros = (f"{seconds / case.layers * 1e6:.1f}" for seconds in (theirs, own))
            rows.append([name, *micros, f"{own / theirs:.2f}"])
    timing.print_table(["case", "torch us", "ours us", "share of torch's time"], rows)


if __name__ == "__main__":
    main()
