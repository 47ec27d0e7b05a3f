"""convert, revert and report."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import torchnorm
from tests.training import assert_trains_alike, kernel_calls, randomised, small_network


def kinds(model):
    return [type(module) for module in model.modules()]


def every_layer():
    return nn.Sequential(
        nn.BatchNorm1d(4),
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm3d(4, track_running_stats=False),
        nn.GroupNorm(2, 4),
        nn.SyncBatchNorm(4),
    )


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("sync", [False, True])
def test_trains_like_the_stock_model(sync):
    assert_trains_alike(randomised(small_network()), lambda m: torchnorm.convert(m, sync=sync))


def test_the_kernels_run():
    model = torchnorm.convert(small_network())
    assert kernel_calls(lambda: model(torch.randn(4, 3, 9, 9))) == 3


def test_each_layer_gets_its_namesake():
    model = every_layer()
    assert torchnorm.convert(model) is model
    assert kinds(model)[1:] == [
        torchnorm.BatchNorm1d,
        torchnorm.BatchNorm2d,
        torchnorm.BatchNorm3d,
        torchnorm.GroupNorm,
        nn.SyncBatchNorm,
    ]


def test_a_bare_layer():
    layer = nn.BatchNorm1d(3)
    assert torchnorm.convert(layer) is layer and type(layer) is torchnorm.BatchNorm1d
    assert layer(torch.randn(5, 3), activation="relu").min() == 0


@pytest.mark.parametrize("sync", [False, True])
def test_everything_about_a_layer_is_kept(sync):
    shared, calls = nn.BatchNorm1d(3, eps=0.1, momentum=None).eval(), []
    shared.bias.requires_grad_(False)
    shared.label = "kept"
    handle = shared.register_forward_hook(lambda module, *_: calls.append(module))
    model = nn.Sequential(shared, nn.Sequential(shared))
    before = model.state_dict(keep_vars=True)

    torchnorm.convert(model, sync=sync)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert after._metadata == before._metadata
    assert model[0] is model[1][0] is shared and isinstance(shared, torchnorm.BatchNorm)
    assert (shared.eps, shared.momentum, shared.label) == (0.1, None, "kept")
    assert model.training and not shared.training and not shared.bias.requires_grad
    model(torch.randn(4, 3))
    handle.remove()
    model(torch.randn(4, 3))
    assert calls == [shared, shared]


@pytest.mark.parametrize("sync", [False, True])
def test_converting_twice_is_harmless(sync):
    model = torchnorm.convert(every_layer(), sync=sync)
    once = kinds(model)
    assert kinds(torchnorm.convert(model, sync=sync)) == once
    assert kinds(torchnorm.convert(model)) == once


@pytest.mark.parametrize("sync", [False, True])
def test_revert_leaves_nothing(sync):
    stock = every_layer()
    model = torchnorm.convert(copy.deepcopy(stock), sync=sync)
    model = pickle.loads(pickle.dumps(model))
    assert torchnorm.revert(model) is model and kinds(model) == kinds(stock)
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in stock.modules()]
    assert b"torchnorm" not in pickle.dumps(model)


def test_revert_takes_layers_that_were_built_as_ours():
    layers = [torchnorm.BatchNorm1d(4), torchnorm.GroupNorm(2, 4), torchnorm.SyncBatchNorm(4)]
    model, x = nn.Sequential(*layers), torch.randn(5, 4, 3)
    expected = model(x)
    assert kinds(torchnorm.revert(model))[1:] == [nn.BatchNorm1d, nn.GroupNorm, nn.SyncBatchNorm]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(torchnorm.BatchNorm, "any rank"), (type("Mine", (torchnorm.BatchNorm2d,), {}), "subclass")],
)
def test_revert_is_all_or_nothing(kind, reason):
    model = nn.Sequential(torchnorm.BatchNorm2d(4), kind(4))
    with pytest.raises(TypeError, match=f"cannot revert 1, .*{reason}"):
        torchnorm.revert(model)
    assert type(model[0]) is torchnorm.BatchNorm2d


def test_sync_keeps_the_types_that_freezing_looks_for():
    stock = every_layer()
    model = torchnorm.convert(copy.deepcopy(stock), sync=True)
    for layer, original in zip(model[:3], stock, strict=False):
        assert isinstance(layer, torchnorm.SyncBatchNorm) and isinstance(layer, type(original))
    assert kinds(model)[4:] == [torchnorm.GroupNorm, torchnorm.SyncBatchNorm]
    with pytest.raises(ValueError, match="expected 4D input"):
        model[1](torch.randn(5, 4))


def test_convert_sync_batchnorm_takes_only_batch_norms():
    model = torchnorm.SyncBatchNorm.convert_sync_batchnorm(every_layer())
    synchronised = [isinstance(layer, torchnorm.SyncBatchNorm) for layer in model]
    assert synchronised == [True, True, True, False, True] and type(model[3]) is nn.GroupNorm


def test_sync_warns_of_a_layer_that_it_leaves():
    model = nn.Sequential(nn.BatchNorm2d(4), Doubled(4))
    with pytest.warns(UserWarning, match=r"not be synchronised: 1 \(a subclass"):
        torchnorm.convert(model, sync=True)
    assert type(model[1]) is Doubled


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"process_group": object()}, ValueError, "needs sync=True"),
        ({"sync": True, "process_group": [0, 1]}, TypeError, r"process_group .* got \[0, 1\]"),
    ],
)
def test_bad_arguments_change_nothing(keywords, error, message):
    model = every_layer()
    with pytest.raises(error, match=message):
        torchnorm.convert(model, **keywords)
    assert kinds(model) == kinds(every_layer())


@pytest.mark.parametrize("function", [torchnorm.convert, torchnorm.revert, torchnorm.report])
def test_only_a_module_will_do(function):
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got OrderedDict"):
        function(every_layer().state_dict())


def test_report_says_why_a_layer_was_left():
    patched, constrained = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    patched.forward = patched.forward
    parametrize.register_parametrization(constrained, "weight", nn.Softplus())
    left = {
        "subclass": Doubled(4),
        "a subclass": constrained,
        "replaced": patched,
        "lazy": nn.LazyBatchNorm2d(),
        "TorchScript": torch.jit.script(nn.BatchNorm2d(4)),
        "sync=True": nn.SyncBatchNorm(4),
        "not a BatchNorm": nn.LayerNorm(4),
    }
    model = nn.ModuleDict({"conv": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4), **left})
    assert torchnorm.report(model)[0].note == "convert(model) would convert it"
    before = [type(layer) for layer in left.values()]

    report = torchnorm.report(torchnorm.convert(model))
    assert report[0] == ("norm", torchnorm.BatchNorm2d, True, "")
    assert [entry.kind for entry in report[1:]] == before
    assert all(entry.name in entry.note and not entry.converted for entry in report[1:])
    lines = str(report).splitlines()
    assert lines[0].split() == ["norm", "torchnorm.BatchNorm2d"]
    assert lines[-1] == "1 of 8 normalisation layers converted"


def test_a_lazy_layer_converts_once_it_has_run():
    model = nn.Sequential(nn.LazyBatchNorm1d())
    model(torch.randn(4, 3))
    assert type(torchnorm.convert(model)[0]) is torchnorm.BatchNorm1d


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = torchnorm.convert(small_network())
        assert model(torch.empty(4, 3, 9, 9)).shape == (4, 6)


def test_neither_timm_nor_dynamo_is_imported():
    code = (
        "import sys, torch, torchnorm;"
        "torchnorm.convert(torch.nn.BatchNorm1d(2))(torch.randn(3, 2)).sum().backward();"
        "print(sorted({'timm', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_converting_nothing_warns_with_the_reasons():
    with pytest.warns(UserWarning, match=r"converted nothing:\n0 .*Doubled +a subclass"):
        torchnorm.convert(nn.Sequential(Doubled(4)))
    with pytest.warns(UserWarning, match="the model has no normalisation layer"):
        torchnorm.convert(nn.Linear(2, 2))


def test_every_batch_norm_is_one_of_torchs_public_classes():
    layers = [torchnorm.BatchNorm(3), torchnorm.SyncBatchNorm(3)]
    for layer in (*layers, *torchnorm.convert(every_layer(), sync=True)[::2]):
        kinds = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d]
        assert sum(isinstance(layer, kind) for kind in kinds) == 1
        assert isinstance(layer, torchnorm.BatchNorm)


def test_a_model_that_was_pickled_by_a_release():
    stored = torch.load(Path(__file__).parent / "released/converted-model.pt", weights_only=False)
    model, x = stored["model"], stored["x"]
    torch.testing.assert_close(model(x), stored["output"])
    assert all(entry.converted for entry in torchnorm.report(model))
    model.train()(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
