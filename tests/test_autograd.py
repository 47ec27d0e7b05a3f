"""Every derivative is right."""

import itertools

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import torchnorm
from tests.conftest import on_each_device
from tests.oracle import ACTIVATIONS, assert_gradient, padded, random
from torchnorm import _C
from torchnorm._core.call import Gradients

SHAPES = [((5, 4), False), ((3, 4, 2), False)] + [
    (s, last) for s in [(2, 4, 3, 2), (2, 4, 2, 1, 3)] for last in (False, True)
]


def problem(device, mode, shape, last=False, added=False, masked=False, activation=None):
    """A function of float64 leaves, and the leaves."""
    x = random(shape, device, torch.float64, last) / 2
    mask = padded(x)[1] if masked else None
    weight, bias, mean, var = torch.rand(4, shape[1], dtype=torch.float64, device=device) + 0.5
    leaves = [t.clone().requires_grad_() for t in (x, weight, bias, *[torch.randn_like(x)] * added)]

    def call(x, weight, bias, residual=None):
        keywords = {"activation": ACTIVATIONS.get(activation), "residual": residual, "mask": mask}
        if mode == "group":
            return torchnorm.functional.group_norm(x, 2, weight, bias, **keywords)
        stored = (mean, var) if mode == "eval" else (None, None)
        return torchnorm.functional.batch_norm(
            x, *stored, weight, bias, mode == "train", **keywords
        )

    return call, leaves


@pytest.mark.parametrize("mode", ["train", "eval", "group"])
def test_gradcheck_every_rank_and_layout(device, mode):
    for shape, last in SHAPES:
        assert gradcheck(*problem(device, mode, shape, last), fast_mode=True)


@on_each_device
@pytest.mark.parametrize("mode", ["train", "eval", "group"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_first_and_second_derivatives(device, activation, mode):
    for added, masked in itertools.product((False, True), repeat=2):
        call, leaves = problem(device, mode, (3, 4, 3, 2), added, added, masked, activation)
        assert gradcheck(
            call, leaves, fast_mode=True, check_forward_ad=True, check_batched_grad=True
        )
        assert gradgradcheck(call, leaves, fast_mode=True, check_fwd_over_rev=True)
        # gradgradcheck takes the differentiable first derivative on trust.
        y, grad = call(*leaves), torch.randn_like(leaves[0])
        torch.testing.assert_close(
            *(torch.autograd.grad(y, leaves, grad, True, graph) for graph in (False, True))
        )


@on_each_device
def test_gradient_penalty(device):
    def penalty_gradients(norm, dtype):
        torch.manual_seed(0)
        critic = nn.Sequential(
            nn.Conv2d(3, 8, 3), norm(8), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(8, 1, 3)
        )
        x = torch.randn(6, 3, 8, 8).to(device, dtype).requires_grad_()
        with torch.backends.cudnn.flags(enabled=False):
            (slope,) = torch.autograd.grad(critic.to(device, dtype)(x).sum(), x, create_graph=True)
            return torch.autograd.grad(
                (slope.flatten(1).norm(dim=1) - 1).square().mean(),
                [critic[0].weight, critic[1].weight],
            )

    for actual, expected in zip(
        penalty_gradients(torchnorm.BatchNorm2d, torch.float32),
        penalty_gradients(nn.BatchNorm2d, torch.float64),
        strict=True,
    ):
        assert_gradient(actual, expected.cpu(), "penalty")


@pytest.mark.parametrize("mode", ["train", "eval", "group"])
def test_any_subset_of_gradients(device, mode):
    call, leaves = problem(device, mode, (3, 4, 9, 5), True, added=True, activation="relu")
    grad = torch.randn_like(leaves[0])
    expected = torch.autograd.grad(call(*leaves), leaves, grad)
    for needs in list(itertools.product((False, True), repeat=4))[1:]:
        some = [t.detach().requires_grad_(needed) for t, needed in zip(leaves, needs, strict=True)]
        call(*some).backward(grad)
        torch.testing.assert_close(
            [t.grad for t in some],
            [e if needed else None for e, needed in zip(expected, needs, strict=True)],
        )


def test_unwanted_gradients_are_not_computed(monkeypatch):
    calls, backward = [], _C.backward
    monkeypatch.setattr(_C, "backward", lambda *given: calls.append(backward(*given)) or calls[-1])
    layer = torchnorm.BatchNorm(3)
    layer.weight.requires_grad_(False)
    layer(torch.randn(5, 3)).sum().backward()
    computed = {name for name, t in Gradients(*calls[0])._asdict().items() if t is not None}
    assert computed == {"bias"}


@pytest.mark.parametrize(
    "make",
    [
        lambda p: p.BatchNorm1d(4).eval(),
        lambda p: p.BatchNorm1d(4, track_running_stats=False),
        lambda p: p.GroupNorm(2, 4),
    ],
)
def test_function_transforms(make):
    def results(layer):
        torch.manual_seed(0)
        func, x = torch.func, torch.randn(3, 4, 2, dtype=torch.float64)

        def loss(parameters, x):
            return func.functional_call(layer, parameters, x).sin().sum()

        parameters = dict(layer.named_parameters())
        return (
            func.jacrev(layer)(x),
            func.jacfwd(layer)(x),
            func.hessian(loss, 1)(parameters, x),
            func.vmap(func.grad(loss), (None, 0))(parameters, torch.stack([x, x * x])),
            torch.autograd.functional.jacobian(layer, x, vectorize=True),
        )

    torch.testing.assert_close(results(make(torchnorm).double()), results(make(nn).double()))


def test_transforms_that_update_running_statistics():
    def results(package):
        torch.manual_seed(0)
        layer, x = package.BatchNorm1d(4), torch.randn(6, 4)
        # An ensemble, each with its own buffers.
        parameters, buffers = torch.func.stack_module_state(
            [package.BatchNorm1d(4) for _ in range(3)]
        )
        gradient = torch.func.grad(
            lambda p, b, x: torch.func.functional_call(layer, (p, b), x).sin().sum()
        )
        ensemble = torch.func.vmap(gradient)(parameters, buffers, torch.randn(3, 6, 4))
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, torch.randn_like(x))
            tangent = torch.autograd.forward_ad.unpack_dual(layer(dual)).tangent
        return ensemble, buffers, tangent, layer.state_dict()

    torch.testing.assert_close(results(torchnorm), results(nn))


@on_each_device
@pytest.mark.parametrize("activation", [None, "relu6", "leaky_relu", "silu"])
def test_the_output_may_be_changed_in_place(device, activation):
    call, leaves = problem(device, "train", (5, 4), added=True, activation=activation)
    assert gradcheck(lambda *leaves: call(*leaves).mul_(2).add_(1).tanh_(), leaves, fast_mode=True)


@on_each_device
def test_the_residual_may_be_changed_after_a_piecewise_activation(device):
    call, leaves = problem(device, "train", (5, 4), added=True, activation="relu")

    def reusing(x, weight, bias, residual):
        residual = residual.clone()
        return residual.add_(call(x, weight, bias, residual))

    assert gradcheck(reusing, leaves, fast_mode=True)


def test_changing_a_saved_input_raises():
    x = torch.randn(5, 3, requires_grad=True) * 1
    y = torchnorm.BatchNorm(3)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    layer, x = torchnorm.BatchNorm(3), torch.randn(5, 3)
    y = layer(x.as_subclass(Tagged))
    assert type(y) is Tagged
    torch.testing.assert_close(y.as_subclass(torch.Tensor), layer(x))


def test_checkpoint_under_a_dispatch_mode():
    layer, x = torchnorm.BatchNorm(3), torch.randn(5, 3, requires_grad=True)
    grad = torch.randn(5, 3)
    with FlopCounterMode(display=False):
        torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).backward(grad)
    assert torch.equal(x.grad, torch.autograd.grad(layer(x), x, grad)[0])


def test_per_sample_gradients_in_channels_last():
    x = random((3, 4, 5, 6), "cpu", last=True)
    ours, theirs = (
        torch.func.vmap(torch.func.grad(lambda x, f=f: f.group_norm(x[None], 2).sin().sum()))(given)
        for f, given in [(torchnorm.functional, x), (nn.functional, x.contiguous())]
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("transform", ["jacrev", "jacfwd"])
def test_a_transform_may_capture_the_running_statistics(transform):
    def results(functional):
        torch.manual_seed(0)
        mean, var = torch.zeros(3), torch.ones(3)
        call = getattr(torch.func, transform)(
            lambda x: functional.batch_norm(x, mean, var, training=True)
        )
        return call(torch.randn(5, 3)), mean, var

    torch.testing.assert_close(results(torchnorm.functional), results(nn.functional))


@pytest.mark.parametrize("mode", ["train", "group"])
def test_third_derivatives(mode):
    call, leaves = problem("cpu", mode, (3, 4, 2))

    def slopes(*leaves):
        return torch.autograd.grad(call(*leaves).sin().sum(), leaves, create_graph=True)

    assert gradgradcheck(slopes, leaves, fast_mode=True, check_batched_grad=True)


def test_a_subclass_that_only_carries_metadata_runs_on_the_kernels():
    from torchvision import tv_tensors

    class Tagged(torch.Tensor):
        pass

    x = torch.randn(2, 4, 3, 3)
    for given in (x.as_subclass(Tagged), tv_tensors.Image(x)):
        with torch.profiler.profile() as profile:
            y = torchnorm.BatchNorm2d(4)(given)
        assert "torchnorm::forward" in {event.name for event in profile.events()}
        assert type(y) is type(nn.BatchNorm2d(4)(given))
