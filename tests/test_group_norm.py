"""GroupNorm's values, and the cases that torch's gets wrong."""

import itertools

import pytest
import torch
from torch import nn

import torchnorm
from tests.conftest import CPU, needs_gpu, on_each_device, only_on
from tests.oracle import DTYPES, check, padded, random

SHAPES = [
    (3, 12),
    (700, 12),
    (2, 12, 5),
    (3, 12, 7, 7),
    (2, 36, 16, 16),
    (1, 12, 70, 71),
    (2, 1200, 2, 2),
    (2, 12, 3, 4, 5),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_float64(device, dtype):
    for shape, last in itertools.product(SHAPES, (False, True)):
        if not last or len(shape) > 3:
            x = random(shape, device, dtype, last)
            for groups in (1, 4, shape[1]) if shape[0] < 100 else (3,):
                assert check(x, groups=groups).stride() == x.stride()


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_epilogue(device, activation):
    for last, added, masked in itertools.product((False, True), repeat=3):
        x = random((3, 12, 7, 9), device, last=last)
        x, mask = padded(x) if masked else (x, None)
        if masked:
            mask[1] = False  # a sample that is all padding
        check(
            x,
            groups=3,
            activation=activation,
            residual=torch.randn_like(x) if added else None,
            mask=mask,
        )


@only_on(*CPU)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sets_with_few_positions(device, dtype, set_threads):
    set_threads(3)
    for shape, groups, last in [
        ((150, 42), 6, False),
        ((9, 2400), 2, False),
        ((70, 30, 3, 3), 5, False),
        ((8, 12, 5), 12, False),
        ((2, 90, 3, 3), 2, False),
        ((17, 20, 5, 5), 4, False),
        ((40, 57, 2, 3), 3, True),
    ]:
        x = random(shape, device, dtype, last)
        assert torchnorm.tuning.plan(x, groups=groups).strategy == "short_sets"
        check(x, groups=groups)
        check(x, groups=groups, activation="relu", residual=torch.randn_like(x), bias=False)
        check(x, groups=groups, activation="silu", weight=False)


@only_on(*CPU)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [16, 17, 25, 31])
def test_short_planes_in_few_rows(device, dtype, length, set_threads):
    set_threads(3)
    x = random((3, 330, length), device, dtype)
    for call in ({}, {"groups": 10}):
        assert torchnorm.tuning.plan(x, **call).strategy == "runs"
        check(x, **call)
        check(x, **call, activation="relu", residual=torch.randn_like(x))


@only_on(*CPU)
def test_sets_with_few_positions_are_accurate_and_apart(device):
    x = random((20, 200), device) + 1e6
    x[:, 6] = 1e9
    x[3] *= 1e25
    check(x, groups=2)
    layer = torchnorm.GroupNorm(40, 200)
    layer.weight.data[5] = x[:, 10] = float("nan")
    x.requires_grad_()
    layer(x).backward(torch.ones_like(x))
    assert x.grad.isnan().any(0).nonzero().flatten().tolist() == list(range(5, 15))


@on_each_device
def test_stands_in_for_torchs(device):
    ours, theirs = (p.GroupNorm(3, 12, 1e-3, device=device) for p in (torchnorm, nn))
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    x = random((3, 12, 5, 5), device)
    assert isinstance(ours, nn.GroupNorm) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.eval()(x), theirs(x))


@on_each_device
def test_bias_without_weight(device):
    check(random((3, 12, 5, 5), device), groups=3, weight=False)


@on_each_device
@pytest.mark.parametrize("shape", [(2, 4, 0), (0, 4, 3)])
def test_empty_input_has_zero_gradients(device, shape):
    layer = torchnorm.GroupNorm(2, 4, device=device)
    layer(torch.empty(shape, device=device)).sum().backward()
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0] * 4


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_autocast_gives_torchs_dtype_unless_asked(kind):
    ours, theirs = (p.GroupNorm(2, 4, device=kind) for p in (torchnorm, nn))
    x = random((3, 4, 5), kind, torch.bfloat16)
    with torch.autocast(kind, torch.bfloat16):
        torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(ours(x, keep_dtype=True), theirs(x).bfloat16())
