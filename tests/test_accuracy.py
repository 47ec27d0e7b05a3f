"""Data on which a float32 mean and variance usually go wrong."""

import pytest
import torch

import torchnorm
from tests.conftest import CPU, GPU, only_on
from tests.oracle import assert_output, channels_last, check, padded

SHAPE = (8, 8, 28, 28)


@pytest.fixture(params=[False, True], ids=["contiguous", "channels_last"])
def place(request, device):
    return lambda x: channels_last(x.to(device)) if request.param else x.to(device)


@pytest.mark.parametrize("mean", [1e3, 1e4, -1e6])
def test_large_mean(place, mean):
    check(place(torch.randn(SHAPE) + mean))
    check(place(torch.randn(SHAPE) + mean), groups=4)


def test_large_mean_under_a_sparse_mask(place):
    x, mask = padded(place(torch.randn(SHAPE) + 1e5), share=0.01)
    check(x, mask=mask)


@only_on(*CPU, "emulated-two_pass", "reference", *GPU)
@pytest.mark.parametrize("mean", [0, 1000])
def test_ten_million_rows(device, mean):
    x = torch.randn(10**7, 2, device=device) + mean
    layer = torchnorm.BatchNorm(2, momentum=1.0, device=device)
    y = layer(x)
    var, centre = torch.var_mean(x.cpu().double(), 0)
    assert_output(y, (x.cpu().double() - centre) / (var + 1e-5).sqrt())
    torch.testing.assert_close(layer.running_var.cpu().double(), var, rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [100.1, -3e30, 1e-30])
def test_a_constant_gives_the_bias(place, device, value):
    layer = torchnorm.BatchNorm(8, momentum=1.0, device=device)
    layer.bias.data.fill_(0.5)
    assert (layer(place(torch.full(SHAPE, value))) == 0.5).all()
    assert (layer.running_var == 0).all()


def test_an_outlier_anywhere(place):
    x = torch.randn(SHAPE)
    x[0, :, 0, 0] = 1e4
    check(place(x))
    # One channel for each position, so that the outlier is among the samples that pick the centre.
    check(
        place(
            torch.randn(8, 512, 8, 8) + 1e4 * torch.eye(512).reshape(512, 8, 8, 8).transpose(0, 1)
        )
    )


def test_drifting_and_two_valued_data(place):
    check(place(torch.arange(8 * 8 * 28 * 28.0).reshape(SHAPE) / 3))
    check(place((torch.rand(SHAPE) < 0.2) * 0.1 + 7.3))


@pytest.mark.parametrize("std", [1e-18, 1e18, 1.5e19])
def test_extreme_spread(place, std):
    x = torch.randn(SHAPE)
    x[:, ::2] *= std
    check(place(x))


def test_the_oracle_sees_a_lost_gradient_in_a_channel_of_extreme_spread(monkeypatch):
    def losing(input, *arguments, **keywords):
        input.register_hook(lambda grad: grad.index_fill(1, torch.tensor([0]), 0))
        return batch_norm(input, *arguments, **keywords)

    batch_norm = torchnorm.functional.batch_norm
    monkeypatch.setattr(torchnorm.functional, "batch_norm", losing)
    x = torch.randn(SHAPE)
    x[:, 0] *= 1e18
    with pytest.raises(AssertionError, match="gradient of input"):
        check(x)


def test_a_variance_beyond_float32_still_normalises(place, device):
    x = place(torch.randn(SHAPE) * 1e30)
    layer = torchnorm.BatchNorm(8, device=device)
    var, mean = torch.var_mean(x.cpu().double(), (0, 2, 3), correction=0, keepdim=True)
    assert_output(layer(x), (x.cpu().double() - mean) / var.sqrt())
    assert (layer.running_var == 1).all()
