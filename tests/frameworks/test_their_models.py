"""Every norm of other frameworks' models runs on our kernels, with stock's results."""

import copy

import pytest
import torch
from torch import nn

import torchnorm
from benchmarks import third_party
from tests.training import compiled, randomised
from torchnorm.optimization import fusion_notes

# The framework, the model, the input's shape, and some steps that must be among those fused.
MODELS = {
    "faster_rcnn": ("torchvision", third_party.faster_rcnn, (2, 3, 64, 64), "add, relu"),
    "detr": ("transformers", third_party.detr, (2, 3, 64, 64), "add, relu"),
    "monai_unet": ("monai", third_party.monai_unet, (2, 1, 8, 8, 8), "the bias before it, prelu"),
    "dynunet": ("monai", third_party.dynunet, (2, 1, 8, 8, 8), "add, leaky_relu"),
    "diffusion": ("diffusers", third_party.diffusion_unet, (2, 3, 8, 8), "scale, shift, silu"),
    "yolo": ("ultralytics", lambda tiny: third_party.yolo(), (2, 3, 64, 64), "silu"),
}


def is_norm(layer):
    kinds = (nn.GroupNorm, nn.InstanceNorm3d)
    return isinstance(layer, kinds) or "BatchNorm" in type(layer).__name__


def step(model, call, x):
    torch.manual_seed(1)
    y = call(x)
    (y * torch.randn(y.shape)).sum().backward()
    return y, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


def build(name):
    framework, builder, shape, _ = MODELS[name]
    pytest.importorskip(framework)
    stock = randomised(builder(tiny=True)).train()
    return copy.deepcopy(stock), stock, torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("name", MODELS)
def test_optimize(name):
    model, stock, x = build(name)
    torch.testing.assert_close(step(model, torchnorm.optimize(model), x), step(stock, stock, x))
    notes = fusion_notes(model)
    found = [notes[layer] for layer in model.modules() if is_norm(layer)]
    assert all(note.startswith(("fused with", "by itself:")) for note in found), found
    assert any(MODELS[name][-1] in note for note in found), found


@pytest.mark.parametrize("name", [name for name in MODELS if name != "yolo"])
def test_the_backend(name, caplog):
    model, stock, x = build(name)
    torch.compiler.reset()
    with caplog.at_level("INFO", "torchnorm.compiler"):
        torch.testing.assert_close(step(model, compiled(model), x), step(stock, stock, x))
    counts = [record.args[0] for record in caplog.records if record.name == "torchnorm.compiler"]
    assert sum(count.norms for count in counts) == sum(map(is_norm, model.modules()))


def test_monais_tensors_keep_their_metadata():
    model, stock, x = build("dynunet")
    x = pytest.importorskip("monai.data").MetaTensor(x, meta={"patient": 7})
    got, expected = step(model, torchnorm.optimize(model), x), step(stock, stock, x)
    torch.testing.assert_close(got, expected)
    assert type(got[0]) is type(expected[0]) and got[0].meta["patient"] == 7
    assert all(note.startswith(("fused", "by itself:")) for note in fusion_notes(model).values())
