"""The cases that benchmarks.layers can time."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from benchmarks.case import MODES, Case

# Every (channels, side) at which ResNet-50 has a BatchNorm.
RESNET50 = [
    (64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28),
    (256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7),
]  # fmt: skip
NETWORKS: dict[str, list[tuple[int, ...]]] = {
    "EfficientNet": [(16, 32, 112, 112), (16, 144, 28, 28), (16, 672, 14, 14), (16, 1152, 7, 7),
                     (8, 40, 75, 75)],
    "MobileNet": [(32, 16, 56, 56), (32, 72, 28, 28), (32, 960, 7, 7), (64, 24, 1, 1)],
    "U-Net": [(2, 64, 284, 284), (1, 32, 512, 512), (4, 1024, 28, 28)],
    "3-D medical": [(1, 16, 96, 96, 96), (2, 128, 12, 12, 12)],
    "Conformer": [(16, 256, 375), (8, 512, 125)],
    "point clouds": [(32, 64, 1024), (16, 128, 32, 128), (200_000, 32)],
    "tabular": [(256, 128), (1024, 54), (32, 4096), (64, 20_000)],
}  # fmt: skip
GROUP_NORM = {
    "diffusion U-Net": [(4, 320, 64, 64), (4, 640, 32, 32), (4, 1280, 16, 16), (4, 1280, 8, 8)],
    "VAE": [(1, 128, 256, 256), (1, 512, 64, 64)],
    "detection": [(2, 256, 100, 152), (2, 256, 25, 38), (256, 256, 7, 7)],
}
INSTANCE_NORM = {
    "nnU-Net": [(1, 32, 64, 64, 64), (2, 64, 32, 32, 32), (2, 128, 16, 16, 16), (2, 320, 8, 8, 8)],
    "MONAI's UNet": [(2, 16, 48, 48, 48), (2, 128, 6, 6, 6)],
}
# A ResNet-50 backbone on two images of 608x800.
DETECTION = [
    (2, 64, 152, 200), (2, 128, 76, 100), (2, 512, 76, 100),
    (2, 256, 38, 50), (2, 1024, 38, 50), (2, 512, 19, 25),
]  # fmt: skip
PRELU = {
    "ArcFace": [(32, 64, 56, 56), (32, 128, 28, 28), (32, 256, 14, 14), (32, 512, 7, 7)],
    "SRGAN": [(16, 64, 24, 24)],
    "ENet": [(4, 128, 64, 128)],
}
CORNERS = [
    (10, 10),
    (2, 5, 3, 3),
    (8, 16, 8, 8),
    (256, 512, 2, 2),
    (1_000_000, 2),
    (1, 3, 1024, 1024),
    (64, 1, 128, 128),
    (2, 20_000),
]


@dataclass(frozen=True)
class Choices:
    dtypes: list[torch.dtype]
    batches: list[int]
    seed: int = 0
    fresh: int = 0  # how many random shapes take the place of a kind of network's


def _forms(shapes: Iterable[tuple[int, ...]], choices: Choices, **fields: Any) -> Iterator[Case]:
    for shape in shapes:
        for dtype in choices.dtypes:
            for layout in ["contiguous", "channels_last"][: 1 + (len(shape) > 3)]:
                yield Case(shape, dtype, layout, **fields)


def _between(generator: random.Random, low: float, high: float) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def _real_or_fresh(
    real: Iterable[tuple[int, ...]], choices: Choices, groups: int = 1
) -> list[tuple[int, ...]]:
    """Fresh shapes have the real ones' rank, and 150,000 to 8 million elements."""
    shapes, generator = list(real), random.Random(choices.seed)
    if not choices.fresh:
        return shapes
    rank, shapes = len(shapes[0]), []
    while len(shapes) < choices.fresh:
        sides = [_between(generator, 4, 200 if rank == 4 else 64) for _ in range(rank - 2)]
        channels = groups * _between(generator, max(16 / groups, 1), 2048 / groups)
        shape = (_between(generator, 1, 64), channels, *sides)
        if 1.5e5 <= math.prod(shape) <= 8e6:
            shapes.append(shape)
    return shapes


def _resnet_shapes(choices: Choices) -> list[tuple[int, ...]]:
    return [(n, c, side, side) for n in choices.batches for c, side in RESNET50]


def resnet(choices: Choices) -> Iterator[Case]:
    """ResNet-50's shapes, forward plus backward and forward alone."""
    for mode in ("train", "forward"):
        yield from _forms(_resnet_shapes(choices), choices, mode=mode)


def fused(choices: Choices) -> Iterator[Case]:
    """ResNet-50's shapes with ReLU, and with the residual too."""
    for residual in (False, True):
        yield from _forms(_resnet_shapes(choices), choices, activation="relu", residual=residual)


def networks(choices: Choices) -> Iterator[Case]:
    """Shapes from other networks."""
    yield from _forms(chain(*NETWORKS.values()), choices)


def group(choices: Choices) -> Iterator[Case]:
    """GroupNorm with 32 groups, plain and with SiLU."""
    shapes = _real_or_fresh(chain(*GROUP_NORM.values()), choices, 32)
    for activation in (None, "silu"):
        yield from _forms(shapes, choices, groups=32, activation=activation)


def modulated(choices: Choices) -> Iterator[Case]:
    """GroupNorm with a scale and a shift for each sample, and SiLU, as in a diffusion U-Net."""
    shapes = _real_or_fresh(GROUP_NORM["diffusion U-Net"], choices, 32)
    yield from _forms(shapes, choices, groups=32, modulated=True, activation="silu")


def instance(choices: Choices) -> Iterator[Case]:
    """InstanceNorm3d, plain and with LeakyReLU."""
    for activation in (None, "leaky_relu"):
        for shape in _real_or_fresh(chain(*INSTANCE_NORM.values()), choices):
            yield from _forms(
                [shape], choices, groups=shape[1], instance=True, activation=activation
            )


def frozen(choices: Choices) -> Iterator[Case]:
    """FrozenBatchNorm2d with ReLU, against torchvision's layer."""
    shapes = _real_or_fresh(DETECTION, choices)
    yield from _forms(shapes, choices, mode="frozen", frozen_layer=True, activation="relu")


def prelu(choices: Choices) -> Iterator[Case]:
    """BatchNorm with PReLU, which has a slope for each channel."""
    yield from _forms(_real_or_fresh(chain(*PRELU.values()), choices), choices, activation="prelu")


def corners(choices: Choices) -> Iterator[Case]:
    """Tiny tensors, tiny planes, and very few or very many channels, in every mode."""
    for mode in MODES:
        yield from _forms(CORNERS, choices, mode=mode)
    yield from _forms([(4096, 256), (64, 1024), (8, 16, 8, 8), (64, 512, 2, 2)], choices, groups=8)


def options(choices: Choices) -> Iterator[Case]:
    """Each activation, masks, channel_dim, eval, frozen layers, functions, a foreign gradient."""
    shapes = [(16, 96, 28, 28), (16, 480, 7, 7)]
    for activation in (
        "leaky_relu",
        "relu6",
        "silu",
        "gelu",
        "hardswish",
        "sigmoid",
        "mish",
        "elu",
    ):
        yield from _forms(shapes[:1], choices, activation=activation)
    for fields in (
        {"mode": "eval"},
        {"mode": "frozen"},
        {"foreign_grad": True},
        {"functional": True},
    ):
        yield from _forms(shapes, choices, **fields)
    yield from _forms(shapes, replace(choices, dtypes=[torch.float16, torch.float64]))
    for dtype in choices.dtypes:
        for masked in (False, True):
            yield Case((16, 375, 256), dtype, "last_axis", masked=masked)
        yield Case((16, 256, 375), dtype, masked=True)


def _random_shapes(generator: random.Random) -> Iterator[tuple[int, ...]]:
    between = partial(_between, generator)
    while True:
        rank = generator.choice([2, 3, 4, 4, 4, 5])
        sides = [between(1, {3: 4000, 4: 200, 5: 48}[rank]) for _ in range(rank - 2)]
        shape = (between(2, 1e6) if rank == 2 else between(1, 256), between(1, 20_000), *sides)
        if 100 <= math.prod(shape) <= 2e7 and math.prod(shape) > shape[1]:
            yield shape


def fresh(choices: Choices) -> Iterator[Case]:
    """Random shapes of 100 to 2e7 elements and 1 to 20,000 channels, from --seed."""
    yield from _forms(islice(_random_shapes(random.Random(choices.seed)), 24), choices)


def mixed(choices: Choices) -> Iterator[Case]:
    """Such shapes, each with a random layer, interface, mode and options."""
    generator = random.Random(choices.seed)
    pick = generator.choice
    for n, channels, *sides in islice(_random_shapes(generator), 160):
        groups = pick([0, min(pick([1, 2, 8, 32, channels, channels]), channels)])
        channels -= channels % max(groups, 1)
        if groups == channels and math.prod(sides) == 1:  # a group of one value
            groups = 0
        mode = pick(["train", "train", "forward"] + ["frozen", "eval"] * (not groups))
        frozen_layer = mode == "frozen" and len(sides) == 2 and generator.random() < 0.5
        yield Case(
            (n, channels, *sides),
            pick(choices.dtypes),
            pick(["contiguous", "channels_last"][: 1 + (len(sides) > 1)]),
            mode,
            groups,
            activation=pick(
                [None, None, "relu", "silu", pick(["leaky_relu", "prelu", "mish", "elu"])]
            ),
            residual=generator.random() < 0.2,
            foreign_grad=len(sides) > 1 and MODES[mode][1] and generator.random() < 0.3,
            functional=not frozen_layer and generator.random() < 0.3,
            instance=groups == channels and generator.random() < 0.7,
            frozen_layer=frozen_layer,
            modulated=groups > 0 and generator.random() < 0.25,
        )


def growth(choices: Choices) -> Iterator[Case]:
    """One shape at batches of 12, 125 and 1,250: up to 1e9 bytes in float32."""
    yield from _forms([(n, 64, 56, 56) for n in (12, 125, 1250)], choices)


SUITES: dict[str, Callable[[Choices], Iterator[Case]]] = {
    suite.__name__: suite
    for suite in (
        *(resnet, fused, networks, group, modulated, instance, frozen, prelu),
        *(corners, options, fresh, mixed, growth),
    )
}
