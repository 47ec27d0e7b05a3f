"""The native entries, called directly: they refuse whatever a kernel could not safely use."""

import pytest
import torch

import torchnorm
from tests.conftest import CPU, needs_gpu, only_on
from tests.oracle import DTYPES
from torchnorm import _C
from torchnorm._core import activations
from torchnorm._core.call import Operands, ResidualNorm, Running, Saved, Settings, Wanted

native = only_on("best", "emulated-any", pytest.param("gpu-default", marks=needs_gpu))
Reason = _C.Reason


def good_values(device):
    """By name, every argument of a valid call of either pass."""
    large = ("input", "residual", "grad", "other_grad")
    gate_bytes = 120 // _C.gates_per_byte(device.type == "cuda", 4) + _C.spare_gate_bytes
    return {
        **{name: torch.randn(4, 6, 5, device=device) for name in large},
        **{
            name: torch.rand(6, device=device)
            for name in ("weight", "bias", "mean", "var", "offset")
        },
        **dict.fromkeys(
            ("slopes", "rectified", "gathered", "rebuilt_from", "residual_norm", "totals")
        ),
        "mask": torch.rand(4, 1, 5, device=device) < 0.8,
        "statistics": torch.rand(6, 3, dtype=torch.float64, device=device) + 2,
        "gates": torch.zeros(gate_bytes, dtype=torch.uint8, device=device),
        "batches": torch.tensor(3, device=device),
        "momentum": 0.1,
        "channels_last": False,
        "bias_like_weight": True,
        "wanted": Wanted(True, True, True, True),
        **Settings(1e-5, activation="relu")._asdict(),
    }


def pick(kind, values):
    return kind(*(values[name] for name in kind._fields))


def forward(values):
    given = (values[name] for name in ("gathered", "rebuilt_from", "residual_norm"))
    call = (pick(kind, values) for kind in (Operands, Settings, Running))
    return _C.forward(*call, True, True, True, False, True, *given)


def backward(values):
    given = (values[name] for name in ("wanted", "grad", "other_grad", "totals"))
    return _C.backward(pick(Saved, values), pick(Settings, values), *given)


def freed(tensor, offset=0):
    tensor = torch.stack([tensor, tensor])[offset]
    tensor.untyped_storage().resize_(0)
    return tensor


SPOILERS = {
    "shorter": (lambda t: t.flatten()[:0], {Reason.SHAPE}),
    "longer": (lambda t: t.flatten().repeat(2), {Reason.SHAPE}),
    "dtype": (lambda t: t.to(torch.int16), {Reason.DTYPE}),
    "freed": (freed, {Reason.FREED, Reason.TYPE}),  # the second if torch itself notices
    "freed view": (lambda t: freed(t, 1), {Reason.FREED, Reason.TYPE}),
    "lazy zero": (lambda t: torch._efficientzerotensor(t.shape), {Reason.FREED, Reason.TYPE}),
    "meta": (lambda t: t.to("meta"), {Reason.TYPE, Reason.DEVICE}),
    "lazily negated": (torch._neg_view, {Reason.TYPE}),
    "sparse": (torch.Tensor.to_sparse, {Reason.TYPE}),
    "subclass": (lambda t: t.as_subclass(type("Subclass", (torch.Tensor,), {})), {Reason.TYPE}),
    "array": (lambda t: t.cpu().numpy(), {Reason.TYPE}),
}
SHARED = ("input", "weight", "bias", "residual", "mask")
TENSORS = {
    forward: (*SHARED, "offset", "mean", "var", "batches"),
    backward: (*SHARED, "statistics", "gates", "grad", "other_grad"),
}


@native
@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("entry", TENSORS)
def test_each_wrong_tensor_is_refused(device, entry, spoiler):
    spoil, reasons = SPOILERS[spoiler]
    entry(good_values(device))
    for name in TENSORS[entry]:
        values = good_values(device)
        before = {key: values[key].clone() for key in ("mean", "var", "batches") if key != name}
        with pytest.raises(_C.Refusal, match=f"torchnorm: {name} ") as caught:
            entry(values | {name: spoil(values[name])})
        assert caught.value.reason in reasons and caught.value.argument == name
        assert all(torch.equal(values[key], old) for key, old in before.items())


def gapped(device):
    return torch.randn(4, 6, 10, device=device)[..., ::2]


@native
@pytest.mark.parametrize(
    ("entry", "changes", "argument"),
    [
        (forward, lambda v: {"channel_dim": 3}, "channel_dim"),
        (forward, lambda v: {"channel_dim": -4}, "channel_dim"),
        (forward, lambda v: {"channel_dim": 2**70}, "channel_dim"),
        (forward, lambda v: {"groups": 4}, "groups"),
        (forward, lambda v: {"groups": 0}, "groups"),
        (forward, lambda v: {"groups": 2}, "groups"),  # with running statistics
        (forward, lambda v: {"activation": "swish"}, "activation"),
        (forward, lambda v: {"activation": "silu"}, "gates"),
        (forward, lambda v: {"activation": "prelu"}, "slopes"),
        (forward, lambda v: {"eps": "small"}, "eps"),
        (forward, lambda v: {"var": None}, "var"),
        (forward, lambda v: {"var": v["var"][:1].expand(6)}, "var"),
        (forward, lambda v: {"momentum": None, "batches": None}, "batches"),
        (forward, lambda v: {"batch_statistics": False}, "batches"),
        (forward, lambda v: {"input": gapped(v["input"].device)}, "input"),
        (forward, lambda v: {"residual": gapped(v["input"].device)}, "residual"),
        (forward, lambda v: {"gathered": v["statistics"][1:]}, "gathered"),
        (forward, lambda v: {"rebuilt_from": v["statistics"]}, "rebuilt_from"),
        (
            forward,
            lambda v: {"residual_norm": ResidualNorm(v["mean"], None, None, 1)},
            "statistics",
        ),
        (backward, lambda v: {"residual": gapped(v["input"].device)}, "residual"),
        (backward, lambda v: {"totals": v["statistics"][:, :2].contiguous()}, "totals"),
        (backward, lambda v: {"rectified": v["input"]}, "rectified"),
        (backward, lambda v: {"input": None}, "input"),
        (backward, lambda v: {"statistics": None}, "statistics"),
        (backward, lambda v: {"weight": None}, "weight"),
        (backward, lambda v: {"channels_last": True}, "gates"),
        (backward, lambda v: {"wanted": Wanted(input=True)}, "other_grad"),
    ],
)
def test_inconsistent_arguments_are_refused(device, entry, changes, argument):
    values = good_values(device)
    with pytest.raises(_C.Refusal) as caught:
        entry(values | changes(values))
    assert caught.value.argument == argument


@native
@pytest.mark.parametrize("form", ["gapped", "expanded", "transposed"])
def test_gradients_with_other_strides_need_no_refusal(device, form):
    values = good_values(device)
    grad = {
        "gapped": gapped(device).normal_(),
        "expanded": torch.randn((), device=device).expand_as(values["input"]),
        "transposed": values["grad"].mT.contiguous().mT,
    }[form]
    results = [backward(values | {"grad": g, "other_grad": g}) for g in (grad, grad.contiguous())]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_both_languages_have_the_same_activations():
    assert list(_C.is_piecewise) == list(activations.CURVES)


def test_no_memory_for_a_result_is_torchs_error_and_changes_nothing():
    class Full(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.new_empty:
                raise torch.OutOfMemoryError("full")
            return function(*args, **(kwargs or {}))

    values = good_values(torch.device("cpu"))
    with pytest.raises(torch.OutOfMemoryError, match="full"), Full():
        forward(values)
    assert values["batches"] == 3


@pytest.mark.parametrize("activation", [None, "relu"])
def test_an_ordinary_step_is_one_native_call_each_way_and_no_check_in_python(
    monkeypatch, activation
):
    calls = []
    for name in ("forward", "backward"):
        entry = getattr(_C, name)
        monkeypatch.setattr(_C, name, lambda *given, f=entry: calls.append(f.__name__) or f(*given))
    monkeypatch.delattr(torchnorm._core.checks, "check")
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    layers = (torchnorm.BatchNorm(4), torchnorm.BatchNorm(4).eval(), torchnorm.GroupNorm(2, 4))
    for layer in (*layers, torchnorm.FrozenBatchNorm2d(4), torchnorm.InstanceNorm2d(4)):
        calls.clear()
        layer(x, activation=activation, residual=x).backward(torch.ones_like(x))
        assert calls == ["forward", "backward"]


@only_on(*CPU)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_extremes(device, dtype, set_threads):
    set_threads(3)
    for shape in [
        (1, 1),
        (5, 3),
        (40_001, 3),
        (700, 37),
        (9, 2100),
        (300, 5, 7),
        (2, 3, 40_001),
        (9, 40, 33),
    ]:
        x = torch.randn(shape).to(dtype)
        x[torch.rand(shape) < 0.3] = float("nan")
        ranges = _C.extremes(x, 1)
        columns, inf = x.double().transpose(0, 1).flatten(1), float("inf")
        assert torch.equal(ranges[:, 0], columns.nan_to_num(inf).amin(1))
        assert torch.equal(ranges[:, 1], columns.nan_to_num(-inf).amax(1))
    with pytest.raises(_C.Refusal):
        _C.extremes(x[:0], 1)


@only_on(*CPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("threads", [1, 5])
def test_covariance(device, dtype, threads, set_threads):
    set_threads(threads)
    for shape in [(1, 1), (2, 3), (70_001, 3), (129, 25), (3001, 64), (700, 193), (260, 801)]:
        rows = torch.randn(shape, dtype=dtype) + 100
        centre, gain = torch.rand(2, shape[1], dtype=torch.float64) + torch.tensor([[99.5], [1]])
        values = (rows.double() - centre) * gain
        expected = values.T.cov(correction=0).view(shape[1], shape[1])
        mean, covariance = _C.covariance(rows, centre, gain)
        torch.testing.assert_close(mean, values.mean(0), rtol=0, atol=1e-13)
        torch.testing.assert_close(covariance, expected, rtol=0, atol=1e-13)
        assert torch.equal(covariance, covariance.T)


def test_covariance_checks_its_arguments():
    rows, (centre, gain) = torch.randn(9, 4), torch.rand(2, 4, dtype=torch.float64)
    for bad in (rows.half(), rows[:0], rows[:, :3].contiguous()):
        with pytest.raises(_C.Refusal):
            _C.covariance(bad, centre, gain)
    with pytest.raises(_C.Refusal, match="gain has the wrong dtype"):
        _C.covariance(rows, centre, gain.float())
