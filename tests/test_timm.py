"""timm's layers that hold an activation, and timm's own tools on a converted model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torchnorm
from tests.training import assert_trains_alike, compiled, kernel_calls, randomised

timm = pytest.importorskip("timm")
from timm.layers import norm_act  # noqa: E402

LAYERS = {
    "batch": lambda **keywords: norm_act.BatchNormAct2d(6, **keywords),
    "group": lambda **keywords: norm_act.GroupNormAct(6, 2, **keywords),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
FUSED = ["relu", "relu6", "silu", "gelu", "gelu_tanh", "hard_swish", "sigmoid", "identity"]
FUSED += ["mish", "elu", "prelu"]
FUSED += [timm.layers.activations.Swish, timm.layers.activations.HardSwish]


def network(layer):
    return randomised(nn.Sequential(nn.Conv2d(3, 6, 1), layer))


def efficientnet(**keywords):
    return randomised(timm.create_model("test_efficientnet", num_classes=5, **keywords))


@each_layer
@pytest.mark.parametrize(
    ("keywords", "note"),
    [
        *(({"act_layer": name}, "is fused") for name in FUSED),
        ({"act_layer": "leaky_relu", "act_kwargs": {"negative_slope": 0.3}}, "is fused"),
        ({"act_layer": "tanh"}, "the kernels do not have it"),
        ({"act_layer": "gelu", "drop_layer": nn.Dropout}, "`drop` comes before it"),
    ],
    ids=str,
)
def test_same_results_fused_or_not(make, keywords, note):
    model = network(make(**keywords))
    assert_trains_alike(model, torchnorm.convert)
    assert note in torchnorm.report(torchnorm.convert(model))[0].note
    fused = type(model[1](torch.randn(4, 6, 3, 3).double()).grad_fn).__name__ == "NormaliseBackward"
    assert fused == (note == "is fused")


@each_layer
def test_a_hook_on_the_activation_sees_what_it_did_before(make):
    def seen(model):
        values = []
        model[1].act.register_forward_hook(lambda _, inputs, y: values.extend([*inputs, y]))
        model(torch.arange(96.0).double().view(2, 3, 4, 4).sin())
        return values

    model = network(make(inplace=False))
    converted = torchnorm.convert(copy.deepcopy(model))
    torch.testing.assert_close(seen(converted), seen(model))
    assert "has a hook" in torchnorm.report(converted)[0].note


def test_a_global_hook_sees_the_activation():
    layer, called = torchnorm.convert(norm_act.BatchNormAct2d(6)), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        layer(torch.randn(2, 6, 3, 3))
    assert called == [layer.drop, layer.act, layer]


def test_fast_norm_keeps_the_autocast_dtype():
    layer, x = norm_act.GroupNormAct(6, 2), torch.randn(2, 6, 4, 4)
    layer._fast_norm = True
    with torch.autocast("cpu"):
        torch.testing.assert_close(torchnorm.convert(copy.deepcopy(layer))(x), layer(x))


@each_layer
@pytest.mark.parametrize("sync", [False, True])
def test_keeps_timms_type_and_reverts_to_it(make, sync):
    stock = make()
    layer = pickle.loads(pickle.dumps(torchnorm.convert(copy.deepcopy(stock), sync=sync)))
    assert isinstance(layer, type(stock)) and torchnorm.report(layer)[0].converted
    assert type(torchnorm.revert(layer)) is type(stock)
    assert vars(layer).keys() == vars(stock).keys()


@each_layer
def test_torchscript_and_dynamo_keep_the_activation(make):
    model, x = network(make()).eval(), torch.randn(2, 3, 4, 4).double()
    expected = model(x)
    torchnorm.convert(model)
    torch.testing.assert_close(torch.jit.script(model)(x), expected)
    torch.testing.assert_close(compiled(model, "aot_eager", fullgraph=True)(x), expected)


def test_sync_takes_over_timms_synchronised_layer():
    model = norm_act.convert_sync_batchnorm(network(norm_act.BatchNormAct2d(6)))
    assert_trains_alike(model, lambda m: torchnorm.convert(m, sync=True))
    assert isinstance(torchnorm.convert(model, sync=True)[1], torchnorm.SyncBatchNorm)
    assert type(torchnorm.revert(model)[1]) is norm_act.SyncBatchNormAct


def test_timms_convert_sync_batchnorm_keeps_the_activation():
    assert_trains_alike(
        network(norm_act.BatchNormAct2d(6)),
        lambda model: norm_act.convert_sync_batchnorm(torchnorm.convert(model)),
    )


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet"])
def test_freezing(name, sync):
    stock, x = randomised(timm.create_model(name)), torch.randn(2, 3, 32, 32).double()
    model = torchnorm.convert(copy.deepcopy(stock), sync=sync)
    timm.utils.freeze(stock)
    timm.utils.freeze(model)
    assert kernel_calls(lambda: model(x)) == 0
    torch.testing.assert_close(model(x), stock(x))


def test_feature_extraction_by_tracing():
    stock, x = efficientnet(), torch.randn(2, 3, 32, 32).double()
    extractors = [
        timm.models.create_feature_extractor(model, ["blocks.1"]).eval()
        for model in (torchnorm.convert(copy.deepcopy(stock)), stock)
    ]
    torch.testing.assert_close(*(extractor(x) for extractor in extractors))


def test_a_pretrained_resnet_keeps_its_logits():
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except LocalEntryNotFoundError:
        pytest.skip("the weights cannot be downloaded")
    x = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        expected = model(x)
        torch.testing.assert_close(compiled(model, fullgraph=True)(x), expected)
        torch.testing.assert_close(torchnorm.convert(model)(x), expected)
        assert kernel_calls(lambda: model(x)) == 20
        assert torch.equal(torchnorm.revert(model)(x), expected)
