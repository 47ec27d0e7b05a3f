"""InstanceNorm, and the scale and shift for each sample that it shares with GroupNorm."""

import copy
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import torchnorm
from tests.conftest import on_each_device
from tests.oracle import assert_output, random
from tests.test_bad_input import assert_rejected

SHAPES = {
    "InstanceNorm1d": (3, 4, 9),
    "InstanceNorm2d": (3, 4, 5, 3),
    "InstanceNorm3d": (3, 4, 2, 3, 2),
}


def observe(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
    return y, gradients, layer.state_dict()


@on_each_device
@pytest.mark.parametrize("name", SHAPES)
def test_every_option_as_in_torch(device, name):
    for affine, track, momentum in itertools.product((True, False), (True, False), (0.3, None)):
        ours, theirs = (
            getattr(p, name)(4, 1e-3, momentum, affine, track, device, torch.float64)
            for p in (torchnorm, nn)
        )
        assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
        for parameter in theirs.parameters():
            parameter.data.normal_()
        ours.load_state_dict(theirs.state_dict())
        for training, batched in itertools.product((True, False), repeat=2):
            x = random(SHAPES[name], device, torch.float64)
            x = x if batched else x[0]
            torch.testing.assert_close(*(observe(m.train(training), x) for m in (ours, theirs)))


def test_torchs_own_samples():
    """In a process of its own, since importing them freezes torch's global flags."""
    code = f"from {__name__} import check_torchs_samples; check_torchs_samples()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def check_torchs_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.instance_norm")
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    assert len(samples) > 8
    for sample in samples:
        results = []
        for function in (torchnorm.functional.instance_norm, nn.functional.instance_norm):
            x, keywords = copy.deepcopy((sample.input, sample.kwargs))
            keywords["momentum"] = abs(keywords.get("momentum", 0.1)) % 1  # ours is in [0, 1]
            y = function(x, *sample.args, **keywords)
            leaves = [t for t in (x, *keywords.values()) if getattr(t, "requires_grad", False)]
            results.append((y, torch.autograd.grad(y.sin().sum(), leaves), keywords))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["InstanceNorm2d", "InstanceNorm3d"])
def test_channels_last_is_read_in_place_and_kept(name):
    x = random(SHAPES[name], "cpu", last=True) + 1e4
    with torch.profiler.profile() as profile:
        y = getattr(torchnorm, name)(4)(x)
    assert y.stride() == x.stride() and "aten::copy_" not in {e.name for e in profile.events()}
    assert_output(y, getattr(nn, name)(4)(x.double()))


@on_each_device
def test_an_overflow_spares_the_running_statistics(device):
    layer = torchnorm.InstanceNorm1d(3, track_running_stats=True, device=device)
    x = random((4, 3, 9), device)
    x[2, 1, 0] = float("inf")
    layer(x)
    assert (layer.running_var == 1).tolist() == [False, True, False]


@on_each_device
def test_a_mask_is_the_same_as_leaving_the_padding_out(device):
    ours, theirs = (
        p.InstanceNorm1d(3, 1e-5, 1.0, track_running_stats=True) for p in (torchnorm, nn)
    )
    x, lengths = random((3, 3, 8), "cpu"), torch.tensor([8, 1, 5])
    y = ours.to(device)(x.to(device), mask=(torch.arange(8) < lengths[:, None]).to(device)).cpu()
    variances = []
    for sample in (0, 2):
        part = (sample, slice(None), slice(lengths[sample]))
        torch.testing.assert_close(y[part], theirs(x[part]))
        variances.append(theirs.running_var.clone())
    torch.testing.assert_close(ours.running_var.cpu(), sum(variances) / 2)


def test_an_unbatched_input_has_unbatched_arguments():
    layer, (x, r), (s, t) = torchnorm.InstanceNorm1d(4), torch.randn(2, 4, 9), torch.randn(2, 4)
    y = layer(x, "relu", r, torch.ones(9, dtype=torch.bool), scale=s, shift=t)
    torch.testing.assert_close(y, (layer(x) * s[:, None] + t[:, None] + r).relu())


def test_bad_input():
    layer = torchnorm.InstanceNorm2d(4, affine=True, track_running_stats=True)
    x, ones = torch.randn(3, 4, 2, 2), torch.ones(3, 4)
    assert_rejected(layer, ValueError, "expected 3D or 4D", x[0, 0])
    assert_rejected(layer, ValueError, "does not match num_features", x[:, :3])
    assert_rejected(layer, ValueError, "more than 1 spatial element", x[:, :, :1, :1])
    assert_rejected(layer, TypeError, "input must be a Tensor", x.numpy())
    assert_rejected(layer, RuntimeError, r"scale must have shape \(3, 4\)", x, scale=ones[0])
    assert_rejected(layer, RuntimeError, r"shift must have shape", x, shift=ones[..., None, None])
    assert_rejected(layer, TypeError, "scale must have a floating", x, scale=ones.long())
    assert_rejected(layer, TypeError, "shift must be a Tensor", x, shift=1.0)
    assert_rejected(layer, RuntimeError, "scale must be on the", x, scale=ones.to("meta"))
    assert_rejected(layer, RuntimeError, r"PReLU must have shape \(4,\)", x, nn.PReLU(3))
    assert_rejected(layer, ValueError, r"nn\.PReLU\(\), got 'prelu'", x, "prelu")
    with pytest.warns(UserWarning, match="does not match num_features"):
        assert torchnorm.InstanceNorm2d(7)(x).shape == x.shape
    with pytest.raises(RuntimeError, match="must be given in evaluation mode"):
        torchnorm.functional.instance_norm(x, use_input_stats=False)


MODULATED = {
    "group": lambda: torchnorm.GroupNorm(2, 4),
    "no weight": lambda: torchnorm.InstanceNorm2d(4),
    "running": lambda: torchnorm.InstanceNorm2d(4, affine=True, track_running_stats=True).eval(),
}


@on_each_device
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", MODULATED)
def test_derivatives_of_scale_shift_and_slopes(device, name, batch):
    like = {"device": device, "dtype": torch.float64}
    layer, prelu = MODULATED[name]().to(**like), nn.PReLU(4, -0.3, **like)
    x, r = (random((batch, 4, 3, 2), device, torch.float64, last=True) for _ in range(2))
    # The halves of one tensor, as a diffusion model has them.
    given = [t.requires_grad_() for t in (x, r, torch.randn(batch, 8, **like))]
    for keys in (("scale",), ("shift",), ("scale", "shift")):

        def call(x, r, both, *parameters, keys=keys):
            return layer(x, prelu, r, **dict(zip(keys, both.chunk(2, 1), strict=False)))

        leaves = [*given, *layer.parameters(), prelu.weight]
        assert gradcheck(call, leaves, fast_mode=True) and gradgradcheck(
            call, leaves, fast_mode=True
        )
    scale, shift = given[2][..., None, None].chunk(2, 1)
    torch.testing.assert_close(call(*given), prelu(layer(x) * scale + shift + r))


class Styled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.prelu = torchnorm.InstanceNorm1d(4, affine=True), nn.PReLU(4)
        self.frozen = torchnorm.FrozenBatchNorm2d(4)

    def forward(self, x, style):
        y = self.norm(x, self.prelu, scale=style, shift=style * 2)
        return self.frozen(y[..., None], "mish")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_export_trace_script_and_onnx(tmp_path):
    import onnxruntime

    model, example = Styled().eval(), (torch.randn(3, 4, 6), torch.randn(3, 4))
    x, style = torch.randn(5, 4, 6), torch.randn(5, 4)
    size = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, example, dynamic_shapes=(size, size))
    assert not any("torchnorm" in str(node.target) for node in program.graph.nodes)
    for other in (
        program.module(),
        torch.jit.trace(model, example),
        torch.fx.symbolic_trace(model),
    ):
        torch.testing.assert_close(other(x, style), model(x, style))
    torch.onnx.export(model, (x, style), tmp_path / "m.onnx", input_names=["x", "s"], dynamo=False)
    inputs = {"x": x.numpy(), "s": style.numpy()}
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)
    torch.testing.assert_close(torch.from_numpy(y), model(x, style))
    for layer, given in [(model.norm, x), (model.norm, x[0]), (model.frozen, x[..., None])]:
        torch.testing.assert_close(torch.jit.script(layer)(given), layer(given))
