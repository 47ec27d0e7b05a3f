"""The activation, the residual and the mask."""

import itertools

import pytest
import torch
from torch import nn

import torchnorm
from tests.conftest import on_each_device, only_on
from tests.oracle import ACTIVATIONS, DTYPES, assert_gradient, assert_output, check, padded, random
from torchnorm import _C

LAYOUTS = [
    ((5, 11, 7, 7), False),
    ((5, 11, 7, 7), True),
    ((3, 4, 16, 20), False),
    ((70, 32), False),
    ((9, 6, 3), False),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_against_float64(device, activation, dtype):
    for (shape, last), added, masked, training in itertools.product(LAYOUTS, *[(False, True)] * 3):
        x = random(shape, device, dtype, last)
        x, mask = padded(x) if masked else (x, None)
        residual = torch.randn_like(x) * 3 + x * 0 if added else None  # NaN where x is
        check(x, activation=activation, residual=residual, mask=mask, training=training)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_curves_over_a_wide_range(device, activation):
    magnitudes = torch.cat([torch.linspace(0.001, 12, 4000), torch.logspace(-20, 12, 800)])
    x = torch.stack([magnitudes, -magnitudes], 1).to(device).requires_grad_()
    identity = torch.zeros(2, device=device), torch.ones(2, device=device)
    y = torchnorm.functional.batch_norm(x, *identity, eps=0.0, activation=ACTIVATIONS[activation])
    y.sum().backward()
    exact = x.detach().cpu().double().requires_grad_()
    expected = ACTIVATIONS[activation](exact)
    expected.sum().backward()
    assert_output(y, expected.detach())
    assert_output(x.grad, exact.grad)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_passes_through(device, activation):
    x = random((40, 3), device)
    x[7, 1] = float("nan")
    y = torchnorm.BatchNorm(3, device=device)(x, activation=activation)
    assert y[:, 1].isnan().all() and y[:, ::2].isfinite().all()


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
def test_infinities_meet_a_closed_gate_as_in_torch(device, activation):
    inf = float("inf")
    x = torch.tensor([[-inf], [inf], [-1.0], [7.0]], device=device, requires_grad=True)
    grad = torch.tensor([[1.0], [1.0], [inf], [inf]], device=device)
    identity = torch.zeros(1, device=device), torch.ones(1, device=device)
    y = torchnorm.functional.batch_norm(x, *identity, eps=0.0, activation=activation)
    expected = getattr(nn.functional, activation)(x)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        torch.autograd.grad(y, x, grad), torch.autograd.grad(expected, x, grad)
    )


@on_each_device
def test_names_mean_torchs_defaults(device):
    layer, x = torchnorm.BatchNorm(3, device=device), random((50, 3), device)
    for name in ("relu", "leaky_relu", "relu6", "silu", "gelu", "hardswish", "sigmoid"):
        torch.testing.assert_close(
            layer(x, activation=name), getattr(nn.functional, name)(layer(x))
        )


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "shape", "residual_dtype"),
    [
        (torch.bfloat16, (4, 3, 5), torch.float32),
        (torch.float32, (4, 3, 5), torch.float16),
        (torch.float32, (3, 1), torch.float32),
        (torch.float32, (2, 4, 3, 5), torch.float64),
        (torch.float16, (), torch.float64),
    ],
)
def test_residual_that_promotes_or_broadcasts(device, dtype, shape, residual_dtype):
    layer = torchnorm.BatchNorm(3, device=device)
    x = random((4, 3, 5), device, dtype).requires_grad_()
    residual = torch.randn(shape, dtype=residual_dtype, device=device, requires_grad=True)
    y, expected = layer(x, activation="relu", residual=residual), (layer(x) + residual).relu()
    torch.testing.assert_close(y, expected)
    grad = torch.randn_like(y)
    torch.testing.assert_close(
        *(torch.autograd.grad(t, (x, residual), grad) for t in (y, expected))
    )


def test_mask_is_the_same_as_leaving_the_padding_out(device):
    x, mask = padded(torch.randn(6, 20, 5, device=device), channel_dim=-1)
    ours, theirs = torchnorm.BatchNorm(5, device=device), nn.BatchNorm1d(5, device=device)
    y = ours(x, mask=mask, channel_dim=-1)
    torch.testing.assert_close(y[mask], theirs(x[mask]))
    assert (y[~mask] == 0).all()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("count", [0, 1])
def test_mask_that_leaves_too_few_values(device, count):
    layer = torchnorm.BatchNorm(3, momentum=None, device=device)
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    x, mask = random((4, 3, 5), device), torch.arange(20, device=device).reshape(4, 5) < count
    assert (layer(x, mask=mask) == 0).all()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    check(x, mask=mask, activation="sigmoid")


@only_on("best", "emulated-any")
@pytest.mark.parametrize(
    ("activation", "added", "tensors"),
    [
        ("relu", False, 1),
        ("gelu", False, 1),
        (None, True, 1),
        ("relu", True, 1 + 1 / 16),
        ("silu", True, 2),
    ],
)
def test_what_is_kept_for_backward(device, activation, added, tensors):
    x = random((8, 4, 32, 32), device).requires_grad_()
    y = torchnorm.BatchNorm(4)(x, activation=activation, residual=x + 1 if added else None)
    kept = sum(t.nbytes for t in (*y.grad_fn.saved_tensors, *y.grad_fn.exact) if t is not None)
    if tensors % 1 and _C.gates_per_byte(False, 4) == 8:
        tensors = 1 + 1 / 32  # the CPU's gates are a bit each
    assert kept / x.nbytes == pytest.approx(tensors, abs=0.01)


@on_each_device
def test_the_input_may_be_its_own_residual(device):
    layer = torchnorm.BatchNorm(3, device=device)
    x = random((9, 3), device).requires_grad_()
    grad = torch.randn_like(x)
    (expected,) = torch.autograd.grad((layer(x) + x).relu(), x, grad)
    for create_graph in (False, True):
        (actual,) = torch.autograd.grad(
            layer(x, activation="relu", residual=x), x, grad, create_graph=create_graph
        )
        assert_gradient(actual, expected.cpu().double(), "gradient")
