"""FrozenBatchNorm2d, and what any call with fixed statistics and weights keeps for backward."""

import copy
import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torchvision import ops

import torchnorm
from tests.conftest import on_each_device, only_on
from tests.oracle import random
from tests.training import kernel_calls


def twins():
    theirs, ours = ops.FrozenBatchNorm2d(4, 1e-3), torchnorm.FrozenBatchNorm2d(4, 1e-3)
    for buffer in theirs.buffers():
        buffer.uniform_(0.5, 1.5)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("module", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "given", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str
)
def test_any_pair_of_dtypes_as_in_torchvision(module, given):
    ours, theirs = (layer.to(module).train() for layer in twins())
    x = (torch.rand(2, 4, 3, 5) * 3).to(given)
    before, rounding = copy.deepcopy(ours.state_dict()), 8 * torch.finfo(module).eps
    for image in (x, x[0]):
        torch.testing.assert_close(ours(image), theirs(image), rtol=rounding, atol=rounding)
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)
    assert not given.is_floating_point or ours(x, keep_dtype=True).dtype == given


def test_state_dicts_and_use_as_a_norm_layer():
    ours, theirs = twins()
    assert repr(ours) == repr(theirs) and not list(ours.parameters())
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(nn.BatchNorm2d(4).state_dict())
    model = torchvision.models.resnet18(norm_layer=torchnorm.FrozenBatchNorm2d)
    assert kernel_calls(lambda: model(torch.randn(1, 3, 32, 32))) == 20
    with pytest.raises(ValueError, match="expected 4D input"):
        ours(torch.randn(2, 4))


def test_convert_and_revert():
    from timm.layers import norm_act

    stock, x = nn.Sequential(twins()[1], norm_act.FrozenBatchNormAct2d(4)), torch.randn(2, 4, 3, 3)
    model = pickle.loads(pickle.dumps(torchnorm.convert(copy.deepcopy(stock))))
    for layer, original in zip(model, stock, strict=True):
        assert isinstance(layer, type(original)) and isinstance(layer, torchnorm.FrozenBatchNorm2d)
    assert [entry.note for entry in torchnorm.report(model)] == ["", "ReLU is fused"]
    assert kernel_calls(lambda: torch.testing.assert_close(model(x), stock(x))) == 2
    torch.testing.assert_close(torch.jit.script(model)(x), stock(x))
    assert b"torchnorm" not in pickle.dumps(torchnorm.revert(model))


FIXED = {
    "frozen": lambda: twins()[0],
    "eval": lambda: torchnorm.BatchNorm2d(4).eval().requires_grad_(False),
    "eval with a bias to train": lambda: only_bias(torchnorm.BatchNorm2d(4).eval()),
}
ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", nn.PReLU(4).requires_grad_(False)]


def only_bias(layer):
    layer.weight.requires_grad_(False)
    return layer


@only_on("best")
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("name", FIXED)
def test_it_keeps_a_bit_of_each_element_at_most(device, name, activation, added):
    x = random((8, 4, 32, 32), device).requires_grad_()
    node = FIXED[name]()(x, activation, x + 1 if added else None).grad_fn
    kept = sum(t.nbytes for t in (*node.saved_tensors, *node.exact) if t is not None)
    assert kept <= (activation is not None) * x.numel() / 8 + 200


@on_each_device
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "silu"], ids=str)
@pytest.mark.parametrize("name", FIXED)
def test_derivatives(device, name, activation):
    layer = FIXED[name]().to(device, torch.float64)
    if isinstance(activation, nn.Module):
        activation = copy.deepcopy(activation).to(device, torch.float64)
    x, r = (
        random((2, 4, 3, 5), device, torch.float64, last=True).requires_grad_() for _ in range(2)
    )
    leaves = [x, r, *(p for p in layer.parameters() if p.requires_grad)]

    def call(x, r, *_):
        return layer(x, activation, r).sin() + layer(x, activation)

    assert gradcheck(call, leaves, fast_mode=True) and gradgradcheck(call, leaves, fast_mode=True)


def test_what_is_kept_goes_with_the_backward_pass():
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    y = twins()[0](x, "relu")
    y.backward(x, retain_graph=True)
    y.backward(x)
    assert y.grad_fn.exact is None
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(x)
