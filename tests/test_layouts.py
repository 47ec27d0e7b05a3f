"""Any strides give the same values, and the output's layout is torch's."""

import itertools

import pytest
import torch
from torch import nn

import torchnorm
from tests.conftest import CPU, on_each_device, only_on
from tests.oracle import DTYPES, channels_last, check, padded, random
from torchnorm import _C


def offset_by_one(x):
    storage = torch.empty(x.numel() + 1, dtype=x.dtype, device=x.device)
    return storage[1:].as_strided(x.shape, x.stride()).copy_(x)


FORMS = {
    "contiguous": lambda x: x,
    "channels_last": channels_last,
    "transposed": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "channels_first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "sliced_last": lambda x: channels_last(torch.cat([x, x], 1))[:, : x.shape[1]],
    "expanded": lambda x: x[:1].expand_as(x),
    "offset": offset_by_one,
    "offset_last": lambda x: offset_by_one(channels_last(x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_input_in_any_form(device, form, dtype):
    x = FORMS[form](random((3, 10, 6, 8), device, dtype))
    y = check(x, grad=torch.randn(x.shape).to(x))
    assert y.is_contiguous(
        memory_format=torch.channels_last if form.endswith("last") else torch.contiguous_format
    )


@pytest.mark.parametrize("last", [False, True])
def test_gradient_and_residual_unlike_the_input(device, last):
    x = random((3, 10, 6, 8), device, last=last)
    for form in FORMS.values():
        check(x, grad=form(random(x.shape, device)))
        check(x, residual=form(random(x.shape, device)), activation="relu")
    check(x, grad=torch.ones((), device=device).expand_as(x), activation="silu")


def test_axes_of_size_one(device):
    for shape in itertools.product((1, 5), repeat=4):
        for last in (False, True):
            check(random(shape, device, last=last), training=shape[0] * shape[2] * shape[3] > 1)


@on_each_device
def test_gradient_with_odd_strides_on_an_axis_of_size_one(device):
    like = {"device": device, "dtype": torch.float64}
    norm, linear = torchnorm.BatchNorm2d(8, **like), nn.Linear(8, 2, **like)
    x = torch.randn(4, 8, 20, 1, **like, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: linear(norm(x).squeeze(-1).transpose(1, 2)), x, fast_mode=True
    )


@pytest.mark.parametrize("groups", [0, 2])
def test_channel_dim(device, groups):
    for shape, last in [((4, 6, 10), False), ((2, 4, 6, 8), False), ((2, 4, 6, 8), True)]:
        for channel_dim in range(-len(shape) + bool(groups), 0):
            x = random(shape, device, last=last)
            assert check(x, channel_dim=channel_dim, groups=groups).stride() == x.stride()
            x, mask = padded(x, channel_dim=channel_dim)
            check(x, channel_dim=channel_dim, groups=groups, mask=mask)


@on_each_device
def test_strided_parameters_buffers_and_mask(device):
    x, mask = padded(random((6, 4, 5), device))
    vectors = torch.rand(4, 4, device=device)
    apart = [v.clone() for v in vectors.unbind(1)]
    expected = torchnorm.functional.batch_norm(x, *apart, True, mask=mask)
    actual = torchnorm.functional.batch_norm(
        x, *vectors.unbind(1), True, mask=mask.T.contiguous().T
    )
    assert torch.equal(actual, expected)
    assert torch.equal(vectors, torch.stack(apart, 1))


@pytest.mark.parametrize(("last", "channel_dim"), [(False, 1), (True, 1), (False, -1)])
def test_dense_inputs_are_not_copied(last, channel_dim):
    x = random((4, 6, 5, 6), "cpu", last=last).requires_grad_()
    grad = torch.randn_like(x)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(torchnorm.BatchNorm(6)(x, channel_dim=channel_dim), x, grad)
    names = {event.name for event in profile.events()}
    assert {"torchnorm::forward", "torchnorm::backward"} <= names
    assert not {"aten::copy_", "aten::clone"} & names


def test_batch_past_65535(device):
    check(random((66_000, 2, 2), device))


@only_on(*CPU)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_changing_the_memory_format(device, dtype, set_threads):
    set_threads(3)
    for shape in [(2, 3, 5, 7), (3, 37, 2, 2), (2, 16, 4, 4), (1, 530, 23, 25), (2, 19, 3, 4, 45)]:
        x = random(shape, device, dtype)
        for source, expected in itertools.permutations([x, channels_last(x)]):
            target = torch.empty_like(expected)
            assert _C.transpose_into(source, target)
            assert torch.equal(target, expected)
    for unserved in (
        x[:1],
        x.flip(0)[..., ::2],
        x.half().float() if dtype.itemsize == 2 else x.half(),
    ):
        assert not _C.transpose_into(unserved, channels_last(x))


def test_strides_on_axes_of_size_one_give_torchs_layout():
    for shape in [(1, 8, 5, 6), (3, 8, 1, 6), (3, 8, 5, 1)]:
        for order in itertools.permutations(range(4)):
            x = torch.empty_permuted(shape, order).normal_()
            for make in (lambda p: p.GroupNorm(2, 8), lambda p: p.BatchNorm2d(8)):
                ours, theirs = make(torchnorm)(x), make(nn)(x)
                assert ours.is_contiguous() == theirs.is_contiguous()
                assert ours.is_contiguous() or ours.stride() == theirs.stride()


def test_an_empty_input_of_one_dimension():
    assert torchnorm.functional.batch_norm(torch.empty(0), None, None, training=True).shape == (0,)
