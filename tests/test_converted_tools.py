"""torch's own tools on a converted model give what they give on the stock one."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import fuse_conv_bn_eval
from torch.optim import swa_utils

import torchnorm
from tests.training import assert_trains_alike, compiled, kernel_calls, randomised, small_network


def images(dtype=torch.float64):
    return torch.randn(8, 3, 9, 9, dtype=dtype)


@pytest.fixture
def twins():
    """A converted model and its stock twin, with running statistics that have moved."""
    stock = randomised(small_network())
    stock(images())
    return torchnorm.convert(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_is_as_accurate_as_it_was(twins, dtype):
    x = images()
    exact = twins[1](x)
    with torch.autocast("cpu", dtype):
        ours, stock = (model.float()(x.float()) for model in twins)
    assert ours.dtype == stock.dtype == dtype
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()


def test_grad_scaler_skips_an_overflow_and_training_goes_on(twins):
    model = twins[0].float()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler, x = torch.amp.GradScaler("cpu", init_scale=64.0), images(torch.float32)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(x), torch.arange(8) % 6)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    first = step(x)
    before = copy.deepcopy(list(model.parameters()))
    step(x * 1e6)
    assert scaler.get_scale() == 32 and all(map(torch.equal, model.parameters(), before))
    assert [step(x) for _ in range(5)][-1] < first
    assert model.eval()(x).isfinite().all()


def test_ema_by_deepcopy(twins):
    x, results = images(), []
    for model in twins:
        average = swa_utils.get_ema_multi_avg_fn(0.5)
        ema = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=True)
        for scale in (1, 2, 3):
            model(x * scale)
            ema.update_parameters(model)
        results.append((ema.eval()(x), ema.state_dict()))
        assert type(ema.module[1]) is type(model[1])
    torch.testing.assert_close(*results)


def test_update_bn(twins):
    loader = [images() * scale for scale in (1, 2, 3)]
    for model in twins:
        swa_utils.update_bn(loader, model)
    torch.testing.assert_close(*(model.state_dict() for model in twins))
    assert twins[0][1].momentum == 0.1 and twins[0][1].num_batches_tracked == 3


def test_folding_into_a_convolution(twins):
    (model, stock), x = (twin.eval() for twin in twins), images()
    model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    torch.testing.assert_close(model(x), stock(x))


def test_folding_by_exact_type_is_right_before_revert_and_folds_after(twins):
    (model, stock), x = (twin.eval() for twin in twins), images()
    torch.testing.assert_close(fuse(model)(x), stock(x))
    torchnorm.revert(model)
    for folded in (fuse(model), fuse_modules(model, ["0", "1", "2"])):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
        torch.testing.assert_close(folded(x), stock(x))


def test_torchs_convert_sync_batchnorm(twins):
    def prepare(model):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(torchnorm.convert(model))
        assert type(model[1]) is type(model[-1]) is nn.SyncBatchNorm
        return model

    assert_trains_alike(twins[1], prepare)


def test_grad_cam_hooks(twins):
    def heat_map(model, x):
        seen = {}
        model[4].register_forward_hook(lambda _, __, y: seen.update(value=y))
        model[4].register_full_backward_hook(lambda _, __, grads: seen.update(grad=grads[0]))
        model[1].register_forward_hook(lambda _, __, y: seen.update(early=y) or y.retain_grad())
        model.eval()(x)[:, 0].sum().backward()
        return (seen["grad"].mean((2, 3), keepdim=True) * seen["value"]).sum(1), seen["early"].grad

    x = images()
    torch.testing.assert_close(*(heat_map(model, x) for model in twins))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("source", ["torch", "timm"])
def test_onnx_export_runs_in_onnxruntime(twins, source, dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = twins[1], images(torch.float32)
    if source == "timm":
        layers = pytest.importorskip("timm.layers")
        model[1], model[4] = layers.BatchNormAct2d(8, act_layer="silu"), layers.GroupNormAct(8, 2)
    expected = model.float().eval()(x).detach()
    torchnorm.convert(model)
    assert kernel_calls(lambda: model(x)) == 3

    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantisation_stops_and_names_revert(twins):
    from torch.ao import quantization
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    (model, stock), x = (twin.float() for twin in twins), images(torch.float32)

    def prepared(model):
        mapping = quantization.get_default_qat_qconfig_mapping()
        return prepare_qat_fx(copy.deepcopy(model), mapping, (x,)).code

    with pytest.raises(TypeError, match=r"torchnorm\.revert"):
        prepared(model)
    eager = copy.deepcopy(model)
    eager.qconfig = quantization.get_default_qat_qconfig()
    with pytest.raises(TypeError, match=r"torchnorm\.revert"):
        quantization.prepare_qat(eager)
    quantization.quantize_dynamic(model)  # which concerns only the linear layers
    assert prepared(torchnorm.revert(model)) == prepared(stock)


@pytest.mark.parametrize("way", ["convert", "backend"])
def test_inductors_freezing_gets_torchs_norm_to_fold(way):
    torch.compiler.reset()
    stock, x = small_network()[:3].eval(), images(torch.float32)
    model = copy.deepcopy(stock)
    if way == "convert":
        call = torch.compile(torchnorm.convert(model), backend="aot_eager")
    else:
        call = compiled(model, "aot_eager")
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        torch.testing.assert_close(call(x), stock(x))
        with torch.profiler.profile() as profile:
            call(x)
    names = " ".join(event.name for event in profile.events())
    assert "aten::_native_batch_norm" in names and "torchnorm::" not in names
