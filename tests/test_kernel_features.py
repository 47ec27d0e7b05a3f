"""What the kernels do beyond a plain norm, held to float64 on every walker and on hard inputs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchnorm
from tests.conftest import CPU, EMULATED, GPU, only_on
from tests.oracle import (
    ACTIVATIONS,
    DTYPES,
    assert_gradient,
    assert_output,
    assert_within,
    check,
    moments,
    padded,
    random,
)
from torchnorm._core import kernels
from torchnorm._core.call import Operands, ResidualNorm, Running, Saved, Settings, Wanted

on_kernels = only_on(*CPU, *EMULATED, *GPU)

# (shape, channels_last, groups). No size is a multiple of a vector, unless said.
BATCHES = [
    ((3, 5, 7, 11), False, 0),  # runs
    ((2, 1, 67, 131), False, 0),  # runs that threads share
    ((15, 7, 1, 3), False, 0),  # planes too short to be runs
    ((3, 37, 13, 19), True, 0),  # columns that threads share
    ((2, 16, 4, 8), True, 0),  # whole vectors only
]
GROUPS = [
    ((3, 6, 7, 11), False, 2),
    ((2, 21, 5, 9), True, 3),
    ((1, 9, 37, 61), True, 3),  # a sample that threads share
    ((18, 34, 1, 3), False, 2),  # short sets
    ((1, 5, 6, 7), False, 5),  # a set for each channel, as in BatchNorm
    ((3, 5, 6, 7), True, 5),
]


def inputs(cases, device):
    """Each case far from zero, and in a dtype that goes round, so that all are met."""
    for index, (shape, last, groups) in enumerate(cases):
        for dtype in dict.fromkeys([torch.float32, DTYPES[1 + index % 3]]):
            mean = 1000 if dtype.itemsize > 2 else 10
            yield random(shape, device, dtype, last) + mean, groups


def like(x):
    return torch.empty_like(x).copy_(torch.randn(x.shape))


def standardised(x, mask=None, eps=1e-5):
    _, mean, variance = moments(x, mask)
    return (x - mean) / (variance + eps).sqrt()


@pytest.mark.parametrize("option", ["alone", "one slope", "residual", "mask", "eval"])
def test_prelu(device, option):
    for x, groups in inputs(BATCHES + GROUPS * (option != "eval"), device):
        x, mask = padded(x) if option == "mask" else (x, None)
        check(
            x,
            groups=groups,
            activation="prelu",
            slopes=1 if option == "one slope" else x.size(1),
            residual=like(x) if option == "residual" else None,
            mask=mask,
            training=option != "eval",
        )


def test_prelu_passes_nan_to_the_slope_of_that_channel_only(device):
    x, prelu = random((3, 4, 21), device), nn.PReLU(4, device=device)
    x[1, 2, 5] = float("nan")
    y = torchnorm.BatchNorm(4, device=device).eval()(x, activation=prelu)
    y.sum().backward()
    assert torch.equal(y.isnan(), x.isnan())
    assert prelu.weight.grad.isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("activation", [None, "silu", "prelu"])
def test_a_scale_and_shift_for_each_sample(device, activation):
    for x, groups in inputs(GROUPS, device):
        check(x, groups=groups, activation=activation, modulated=True)
    x, mask = padded(random((3, 6, 7, 11), device))
    check(x, groups=3, activation=activation, modulated=True, mask=mask, residual=like(x))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
@pytest.mark.parametrize("frozen", [("weight",), ("weight", "bias")])
def test_fixed_statistics_and_weight(device, activation, frozen):
    for x, _ in inputs(BATCHES, device):
        check(x - x.mean(), training=False, activation=activation, frozen=frozen)
    x, mask = padded(random((3, 5, 7, 11), device))
    check(x, training=False, activation=activation, frozen=frozen, mask=mask)


@only_on(*CPU)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_derivative_that_is_kept_between_the_passes_or_is_too_large_to_be(
    device, threads, set_threads
):
    set_threads(threads)
    shapes = [
        ((3, 40, 33, 35), False, 0),
        ((2, 3, 301, 303), False, 0),
        ((1, 24, 181, 191), True, 3),
    ]
    for x, groups in inputs(shapes + BATCHES + GROUPS, device):
        check(x, groups=groups, activation="silu")


def through(activation, z):
    """The kernels' own activation of `z`, and its derivative."""
    z = z.reshape(1, 1, -1).requires_grad_()
    mean = z.new_zeros(1, dtype=torch.promote_types(z.dtype, torch.float32))
    y = torchnorm.functional.batch_norm(z, mean, mean + 1, eps=0.0, activation=activation)
    return y.flatten(), torch.autograd.grad(y, z, torch.ones_like(y))[0].flatten()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["mish", "elu", "silu", "sigmoid"])
def test_a_smooth_activation_for_all_arguments(device, dtype, name):
    largest = torch.tensor(torch.finfo(dtype).max, dtype=torch.float64)
    sizes = torch.logspace(-40, 38, 1000, dtype=torch.float64).clamp(max=largest)
    sizes = torch.cat([torch.linspace(0, 110, 3001), sizes, largest[None]])
    z = torch.cat([sizes, -sizes]).to(dtype)
    wide = z.double().clone().requires_grad_()
    expected = ACTIVATIONS[name](wide)
    value, derivative = through(ACTIVATIONS[name], z.to(device))
    assert_output(value, expected.detach())
    assert_output(derivative, torch.autograd.grad(expected.sum(), wide)[0])


@on_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["mish", "elu", "silu", "sigmoid"])
def test_a_smooth_activation_and_its_derivative_pass_nan_through(device, dtype, name):
    special = torch.tensor([float("nan"), float("inf"), 1] * 23, dtype=dtype)
    value, derivative = through(ACTIVATIONS[name], special.to(device))
    assert value[::3].isnan().all() and value[1] == (1 if name == "sigmoid" else float("inf"))
    assert derivative[::3].isnan().all() and derivative[2::3].isfinite().all()


def test_elu_does_not_cancel_near_zero(device):
    z, elu = -torch.logspace(-12, 1, 500), nn.ELU(1e6)
    assert_output(through(elu, z.to(device))[0], elu(z.double()))


@on_kernels
def test_rounding_to_bfloat16_breaks_ties_to_even_and_keeps_every_nan(device):
    upper = torch.tensor([0x3F80, 0x3F81, 0x0001, 0x7F7F, 0x7FC0, 0x7FFF])
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = ((upper[:, None] << 16) + lower).flatten()
    bias = torch.cat([bits, bits - 2**31]).int().view(torch.float32).to(device)
    zero, x = torch.zeros_like(bias), torch.zeros(1, len(bias), 43, device=device).bfloat16()
    y = torchnorm.functional.batch_norm(x, zero, zero + 1, None, bias)
    expected = bias.bfloat16()[:, None].expand_as(x)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def passes_with_two_gradients(settings, mask, tensors, mean, var, grad):
    x, weight, bias, residual = (t.detach() for t in tensors.values())
    mask = None if mask is None else mask.unsqueeze(1)
    running = Running() if settings.groups else Running(mean, var, None, 0.75)
    operands = Operands(x, weight, bias, residual, mask=mask)
    gated = "relu" in settings.activation
    y, statistics, gates = kernels.forward(
        operands, settings, running, statistics=True, gates=gated
    )
    residual = residual if settings.activation == "silu" else None
    saved = Saved(
        x, weight, bias, residual, None, mask, None, statistics, gates, not x.is_contiguous(), True
    )
    # Each value goes to one of the two, or half to each, so that their sum is exact.
    first = grad * like(x).round().clamp(-1, 1).add(1).div(2)
    wanted = Wanted(input=True, weight=True, bias=True, residual=True)
    return y, kernels.backward(saved, settings, wanted, first, grad - first)[:4]


@on_kernels
@pytest.mark.parametrize("option", ["identity", "relu", "leaky_relu", "silu", "eval", "mask"])
def test_a_second_gradient_gives_what_the_sum_of_both_gives(device, option):
    activation = "relu" if option in ("eval", "mask") else option
    for x, groups in inputs(BATCHES + GROUPS * (option != "eval"), device):
        x, mask = padded(x) if option == "mask" else (x, None)

        settings = Settings(1e-5, option != "eval", groups or None, 1, activation, 0.2)
        check(
            x,
            groups=groups,
            training=option != "eval",
            activation=None if activation == "identity" else activation,
            residual=like(x),
            mask=mask,
            passes=partial(passes_with_two_gradients, settings, mask),
        )


@on_kernels
@pytest.mark.parametrize("activation", ["identity", "relu", "leaky_relu"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_residual_that_is_normalised_on_the_way(device, activation, masked):
    for x, _ in inputs(BATCHES, device):
        residual = like(x) * 3 - (1e4 if x.dtype.itemsize > 2 else 100)
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = torch.randn(2, x.size(1), dtype=wide, device=device)
        norm = ResidualNorm(kernels.measure(residual, 1), weight, bias, 1e-3)
        mask = torch.ones_like(x[:, :1], dtype=torch.bool)
        mask[..., 1::3] = not masked
        operands = Operands(x, residual=residual, mask=mask if masked else None)
        settings = Settings(1e-5, activation=activation, parameter=0.01)
        gates = activation != "identity"
        y = kernels.forward(operands, settings, gates=gates, residual_norm=norm)[0]

        x, residual, weight, bias, mask = (
            t.cpu().double() for t in (x, residual, weight, bias, mask)
        )
        z = standardised(x, mask[:, 0])
        z += standardised(residual, eps=1e-3) * weight[:, None, None] + bias[:, None, None]
        assert_output(y, (getattr(F, activation)(z) if gates else z) * mask)


@on_kernels
@pytest.mark.parametrize("activation", ["identity", "relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
def test_an_output_is_rebuilt_to_the_bit_and_nothing_else_changes(device, activation, training):
    for x, groups in inputs(BATCHES + GROUPS * training, device):
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias, mean, var = torch.rand(4, x.size(1), dtype=wide, device=device)
        running = Running() if groups else Running(mean, var, None, 0.1)
        operands = Operands(x, weight, bias, like(x) if activation == "relu" else None)
        settings = Settings(1e-5, training, groups or None, 1, activation)
        y, statistics, _ = kernels.forward(operands, settings, running, statistics=True)
        before = statistics.clone()
        assert torch.equal(kernels.forward(operands, settings, rebuilt_from=statistics)[0], y)
        assert torch.equal(statistics, before)


@on_kernels
@pytest.mark.parametrize("momentum", [0.5, None])
def test_an_offset_moves_only_the_running_mean(device, momentum):
    for x, _ in inputs(BATCHES, device):
        wide = torch.promote_types(x.dtype, torch.float32)
        offset = torch.randn(x.size(1), dtype=wide, device=device) * 100
        mean, var = torch.zeros_like(offset), torch.ones_like(offset)
        running = Running(mean, var, torch.tensor(1, device=device), momentum)
        y = kernels.forward(Operands(x, offset=offset), Settings(1e-5), running)[0]
        shifted = x.cpu().double() + offset.cpu().double()[:, None, None]
        batch_var, batch_mean = torch.var_mean(shifted, (0, 2, 3))
        assert_output(y, standardised(shifted))
        assert_gradient(mean, batch_mean / 2, "running_mean")
        assert_gradient(var, (1 + batch_var) / 2, "running_var", 0.0)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("channel", [0, 299])
def test_a_cumulative_average_takes_a_batch_whole_or_not_at_all(device, bad, channel):
    layer = torchnorm.BatchNorm(300, momentum=None, device=device)
    first, spoilt, last = torch.randn(3, 4, 300, 3, device=device) + 10
    spoilt[2, channel, 1] = bad
    for x in (first, spoilt, last):
        layer(x)
    expected = torch.cat([first, last]).cpu().double().mean((0, 2))
    assert_within(layer.running_mean, expected, 1e-5, "running_mean")
    assert layer.num_batches_tracked == 2
