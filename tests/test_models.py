"""Whole models train as they did, by either way in. TORCHNORM_FULL_MODELS=1 uses the full sizes."""

import os

import pytest
import torch
from torch import nn

import torchnorm
from benchmarks.networks import Generator, UNet
from tests.training import assert_trains_alike, compiled, randomised

timm = pytest.importorskip("timm")
vision = pytest.importorskip("torchvision.models")

FULL = os.environ.get("TORCHNORM_FULL_MODELS") == "1"
IMAGES = (4, 3, 64, 64)


def small_resnet():
    return vision.ResNet(vision.resnet.Bottleneck, [2, 1, 1, 1], 10, width_per_group=4)


def small_mobilenet():
    block = vision.mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 8, 8, False, "RE", 1, 1, 1), block(8, 5, 24, 16, True, "HS", 2, 1, 1)]
    return vision.MobileNetV3([*blocks, block(16, 3, 32, 16, True, "HS", 1, 1, 1)], 32, 10)


def group_unet(widths):
    return UNet(widths, norm=lambda width: nn.GroupNorm(4, width), activation=nn.SiLU)


# The small model, the full one, and the input's shape.
MODELS = {
    "resnet50": (small_resnet, vision.resnet50, IMAGES),
    "densenet": (
        lambda: vision.DenseNet(4, (2, 2), 8, num_classes=10),
        vision.densenet121,
        IMAGES,
    ),
    "mobilenet_v3": (small_mobilenet, vision.mobilenet_v3_large, IMAGES),
    "efficientnet": (
        lambda: timm.create_model("test_efficientnet", num_classes=10),
        lambda: timm.create_model("efficientnet_b0"),
        IMAGES,
    ),
    "unet": (lambda: UNet((4, 8)), UNet, (2, 3, 16, 16)),
    "group_unet": (lambda: group_unet((8, 12)), lambda: group_unet((32, 64, 128)), (2, 3, 16, 16)),
    "dcgan": (lambda: Generator((8, 4)), Generator, (6, 100)),
}
WAYS = {
    "converted": torchnorm.convert,
    "optimized": torchnorm.optimize,
    "both": lambda model: compiled(torchnorm.convert(model), "aot_eager", fullgraph=True),
}
# Tracing a backward pass is slow, so only two models go through an inner backend by default.
CASES = [
    (name, way)
    for name in MODELS
    for way in WAYS
    if FULL or way != "both" or name in ("resnet50", "group_unet")
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("name", "way"), CASES)
def test_trains_like_the_stock_model(name, way):
    assert_trains_alike(randomised(MODELS[name][FULL]()), WAYS[way], MODELS[name][2])


@pytest.mark.parametrize(
    ("name", "small", "full"),
    [
        ("resnet50", (20, 5, 16), (53, 16, 49)),
        ("densenet", (11, 0, 11), (121, 0, 121)),
    ],
)
def test_what_the_pass_finds(name, small, full, caplog):
    """The norms, and the adds and activations that are fused with them."""
    with caplog.at_level("INFO", "torchnorm.compiler"):
        torchnorm.optimize(MODELS[name][FULL]())(torch.randn(2, 3, 32, 32))
    found = [record.args[0] for record in caplog.records if record.name == "torchnorm.compiler"]
    assert found == [full if FULL else small]


def test_the_benchmark_runs():
    from benchmarks import models

    ways = ["stock", "converted", "optimized", "deleted"]
    arguments = models.parse(["--batch", "2", "--seconds", "0", "--rounds", "1", "--ways", *ways])
    result = models.measure("dcgan", arguments)
    assert [row[1] for row in models.cells(result)] == ways
    assert min(result["seconds"].values()) > 0 and min(result["peak_bytes"].values()) > 0
