"""The operators in torch.ops.torchnorm, called directly."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torchnorm
from tests.conftest import CPU, needs_gpu, only_on
from tests.oracle import DTYPES
from torchnorm import _C
from torchnorm._activations import CODES

ops = torch.ops.torchnorm
native = only_on("best", "emulated-any", pytest.param("gpu-default", marks=needs_gpu))


def arguments(operator, device, activation="relu", **changes):
    """A valid call, as a tuple, with `changes` by the schema's names."""

    def like():
        return torch.randn(4, 6, 5, device=device)

    def vector():
        return torch.rand(6, device=device)

    gates = torch.zeros(like().nbytes // 16 + 8, dtype=torch.uint8, device=device)
    values = {
        **{
            name: like()
            for name in (
                "input",
                "residual",
                "output",
                "grad_output",
                "grad_input",
                "grad_residual",
            )
        },
        **{
            name: vector()
            for name in (
                "weight",
                "bias",
                "running_mean",
                "running_var",
                "grad_weight",
                "grad_bias",
            )
        },
        "mask": torch.rand(4, 1, 5, device=device) < 0.8,
        "statistics": torch.rand(6, 3, dtype=torch.float64, device=device) + 2,
        "gates": gates if activation == "relu" else None,
        "batches": torch.tensor(3, device=device),
        "channel_dim": 1,
        "groups": 0,
        "activation": CODES[activation],
        "negative_slope": 0.0,
        "eps": 1e-5,
        "batch_statistics": True,
        "momentum": 0.1,
        "gathered": None,
        "totals": None,
        "totals_given": False,
        "rectified": False,
        "needs": [True] * 5,
        "group_name": "",
        "group_size": 1,
    } | changes
    return tuple(values[argument.name] for argument in operator.default._schema.arguments)


@only_on("best", pytest.param("gpu-default", marks=needs_gpu))
@pytest.mark.parametrize(
    "name",
    [
        "forward_into",
        "backward_into",
        "measure",
        "normalise_forward",
        "normalise_backward",
        "track",
    ],
)
def test_opcheck(device, name):
    operator = getattr(ops, name)
    assert set(torch.library.opcheck(operator.default, arguments(operator, device)).values()) == {
        "SUCCESS"
    }


@only_on("best", pytest.param("gpu-default", marks=needs_gpu))
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["identity", "relu", "gelu"])
def test_opcheck_with_gradients(device, activation, training):
    call = arguments(ops.normalise, device, activation, batch_statistics=training)
    for tensor in call[:4]:
        tensor.requires_grad_()
    assert set(torch.library.opcheck(ops.normalise.default, call).values()) == {"SUCCESS"}


def freed(tensor, offset=0):
    tensor = torch.stack([tensor, tensor])[offset]
    tensor.untyped_storage().resize_(0)
    return tensor


SPOILERS = {
    "shorter": lambda t: t.flatten()[:0],
    "longer": lambda t: t.flatten().repeat(2),
    "dtype": lambda t: t.to(torch.int16),
    "freed": freed,
    "freed view": lambda t: freed(t, 1),
    "meta": lambda t: t.to("meta"),
}


@native
@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("name", ["forward_into", "backward_into"])
def test_each_wrong_tensor_raises(device, name, spoil):
    operator = getattr(ops, name)
    good = arguments(operator, device)
    for argument, value in zip(operator.default._schema.arguments, good, strict=True):
        if isinstance(value, torch.Tensor):
            call = arguments(operator, device, **{argument.name: SPOILERS[spoil](value)})
            message = f"bad argument: .*({argument.name}|meta)"
            with pytest.raises(RuntimeError, match=message):
                operator(*call)
            with pytest.raises(RuntimeError, match=message):
                getattr(_C, name)(*call) or operator(*call)


@native
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("forward_into", {"channel_dim": 3}, "channel_dim"),
        ("forward_into", {"channel_dim": -1}, "channel_dim"),
        ("forward_into", {"groups": 4}, "groups"),
        ("forward_into", {"groups": -2}, "groups"),
        ("forward_into", {"statistics": None}, "statistics"),
        ("forward_into", {"running_var": None}, "go together"),
        ("forward_into", {"momentum": None, "batches": None}, "cumulative"),
        ("forward_into", {"batch_statistics": False}, "without batch statistics"),
        ("backward_into", {"totals_given": True}, "totals"),
        ("backward_into", {"rectified": True, "residual": None}, "rectified"),
    ],
)
def test_inconsistent_arguments_raise(device, name, changes, message):
    operator = getattr(ops, name)
    with pytest.raises(RuntimeError, match=message):
        operator(*arguments(operator, device, **changes))


@native
def test_wrong_strides_and_codes_raise(device):
    gapped = torch.randn(4, 6, 10, device=device)[..., ::2]
    for name in ("input", "residual", "output"):
        with pytest.raises(RuntimeError, match=name):
            ops.forward_into(*arguments(ops.forward_into, device, **{name: gapped}))
    with pytest.raises(RuntimeError, match="expanded"):
        ops.forward_into(
            *arguments(ops.forward_into, device, running_var=torch.ones(1, device=device).expand(6))
        )
    call = list(arguments(ops.forward_into, device))
    call[7] = len(CODES)
    with pytest.raises(RuntimeError, match="activation"):
        ops.forward_into(*call)


def test_no_memory_for_a_workspace_is_torchs_error(monkeypatch):
    def operator(*_):
        raise RuntimeError("torchnorm: out of memory for a workspace of 48 bytes")

    monkeypatch.setattr(_C, "forward_into", lambda *_: False)
    monkeypatch.setattr(ops.forward_into.default, "_op", operator)
    with pytest.raises(torch.OutOfMemoryError, match="48 bytes"):
        torchnorm.BatchNorm(3)(torch.randn(4, 3))


@native
@pytest.mark.parametrize("name", ["forward_into", "backward_into"])
def test_the_shortcut_writes_what_the_operator_writes(device, name):
    calls = []
    for function in (getattr(ops, name), getattr(_C, name)):
        torch.manual_seed(0)
        calls.append(arguments(getattr(ops, name), device))
        assert function(*calls[-1]) is not False
    torch.testing.assert_close(*calls, rtol=0, atol=0)


@native
@pytest.mark.parametrize(
    "unusual",
    [
        torch._neg_view,
        torch.Tensor.to_sparse,
        lambda t: t.as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda t: torch._efficientzerotensor(t.shape, device=t.device),
        SPOILERS["meta"],
    ],
)
def test_the_shortcut_leaves_unusual_tensors_to_the_dispatcher(device, unusual):
    weight = unusual(torch.rand(6, device=device))
    call = arguments(ops.forward_into, device, weight=weight)
    assert _C.forward_into(*call) is False
    assert call[16] == 3


def test_a_tracer_sees_the_kernels():
    layer, (x, other) = torchnorm.BatchNorm(3).eval(), torch.randn(2, 4, 3)
    with torch.no_grad():
        assert torch.equal(make_fx(lambda x: layer(x))(x)(other), layer(other))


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
        ranges = torch.empty(shape[1], 2, dtype=torch.float64)
        ops.extremes_into(x, 1, ranges)
        columns, inf = x.double().transpose(0, 1).flatten(1), float("inf")
        assert torch.equal(ranges[:, 0], columns.nan_to_num(inf).amin(1))
        assert torch.equal(ranges[:, 1], columns.nan_to_num(-inf).amax(1))
    with pytest.raises(RuntimeError, match="ranges must have 80 elements"):
        ops.extremes_into(x, 1, ranges[1:])
    assert set(
        torch.library.opcheck(ops.extremes_into.default, (x.nan_to_num(), 1, ranges)).values()
    ) == {"SUCCESS"}


@only_on(*CPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("threads", [1, 5])
def test_covariance(device, dtype, threads, set_threads):
    set_threads(threads)
    for shape in [(1, 1), (2, 3), (70_001, 3), (129, 25), (3001, 64), (700, 193), (260, 401)]:
        rows = torch.randn(shape, dtype=dtype) + 100
        centre, gain = torch.rand(2, shape[1], dtype=torch.float64) + torch.tensor([[99.5], [1]])
        values = (rows.double() - centre) * gain
        expected = values.T.cov(correction=0).view(shape[1], shape[1])
        mean, covariance = torch.empty_like(centre), torch.full_like(expected, torch.nan)
        ops.covariance_into(rows, centre, gain, mean, covariance)
        torch.testing.assert_close(mean, values.mean(0), rtol=0, atol=1e-13)
        torch.testing.assert_close(covariance, expected, rtol=0, atol=1e-13)
        assert torch.equal(covariance, covariance.T)


def test_covariance_checks_its_arguments():
    rows, vectors = torch.randn(9, 4), torch.rand(3, 4, dtype=torch.float64).unbind()
    call = (rows, *(v.clone() for v in vectors), torch.empty(4, 4, dtype=torch.float64))
    assert set(torch.library.opcheck(ops.covariance_into.default, call).values()) == {"SUCCESS"}
    for bad in (rows.half(), rows[:0], rows[:, :3].contiguous(), rows.T.contiguous().T):
        with pytest.raises(RuntimeError, match="bad argument"):
            ops.covariance_into(bad, *call[1:])
    with pytest.raises(RuntimeError, match="covariance must have 16 elements"):
        ops.covariance_into(*call[:4], call[4][1:])
