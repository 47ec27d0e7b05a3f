"""Every layer, option and route beside torch's layer, under each facility of tests/facilities.py.

A new layer or option is a row of ROWS, and a new route is one of ROUTES.
"""

import copy

import pytest
import torch
from torch import nn
from torchvision import ops

import torchnorm
from tests import facilities
from tests.conftest import backend, needs_gpu
from tests.oracle import random


class Block(nn.Module):
    """torch's layer, and then what ours would fuse."""

    def __init__(self, norm, activation=None, added=False, modulated=False, masked=False):
        super().__init__()
        self.norm, self.activation = norm, activation
        self.added, self.modulated, self.masked, self.fuses = added, modulated, masked, False

    def forward(self, x, r):
        extras = {"residual": r} if self.added else {}
        if self.modulated:
            extras |= {"scale": r[:, :, 0, 0], "shift": r[:, :, 1, 1]}
        if self.masked:  # all but the last row
            extras["mask"] = (torch.arange(5, device=x.device) < 4)[:, None].expand_as(x[:, 0])
        if self.fuses:
            return self.norm(x, activation=self.activation, **extras)
        z = nn.functional.pad(self.norm(x[:, :, :4]), (0, 0, 0, 1)) if self.masked else self.norm(x)
        if self.modulated:
            z = z * extras["scale"][:, :, None, None] + extras["shift"][:, :, None, None]
        z = z + r if self.added else z
        return z if self.activation is None else self.activation(z)


def prelu(count):
    layer = nn.PReLU(count)
    nn.init.uniform_(layer.weight, -0.5, 1.5)
    return layer


def fixed(layer):
    return layer.requires_grad_(False).eval()


ROWS = {
    "BatchNorm": lambda: Block(nn.BatchNorm2d(6)),
    "BatchNorm, ReLU": lambda: Block(nn.BatchNorm2d(6, momentum=None), nn.ReLU()),
    "BatchNorm, add": lambda: Block(nn.BatchNorm2d(6, affine=False), added=True),
    "BatchNorm, add, ReLU": lambda: Block(nn.BatchNorm2d(6), nn.ReLU(), added=True),
    "BatchNorm, add, Mish": lambda: Block(nn.BatchNorm2d(6), nn.Mish(), added=True),
    "BatchNorm, mask, ELU": lambda: Block(nn.BatchNorm2d(6), nn.ELU(0.7), masked=True),
    "BatchNorm, add, PReLU": lambda: Block(nn.BatchNorm2d(6), prelu(6), added=True),
    "SyncBatchNorm alone": lambda: Block(nn.SyncBatchNorm(6), nn.Hardswish()),
    "eval, ReLU6": lambda: Block(nn.BatchNorm2d(6).eval(), nn.ReLU6()),
    "fixed eval": lambda: Block(fixed(nn.BatchNorm2d(6))),
    "frozen, add, ReLU": lambda: Block(ops.FrozenBatchNorm2d(6), nn.ReLU(), added=True),
    "GroupNorm": lambda: Block(nn.GroupNorm(2, 6)),
    "GroupNorm, scale, SiLU": lambda: Block(nn.GroupNorm(3, 6), nn.SiLU(), modulated=True),
    "InstanceNorm, PReLU": lambda: Block(nn.InstanceNorm2d(6), prelu(1)),
    "InstanceNorm, tracked": lambda: Block(
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True), nn.LeakyReLU(0.2)
    ),
}


def converted(model):
    model.fuses = True
    return torchnorm.convert(model, sync=isinstance(model.norm, nn.SyncBatchNorm))


# The backend of tests/conftest.py, and what makes our model of torch's.
ROUTES = {
    "kernels": ("best", converted),
    "cuda": ("emulated-any", converted),
    "timed": ("timed-any", converted),
    "gpu": ("gpu-default", converted),
    "stock": ("stock", converted),
    "reference": ("reference", converted),
    "optimize": ("best", torchnorm.optimize),
}


def table(rows=tuple(ROWS), routes=("kernels", "cuda", "gpu", "stock", "reference")):
    """And, with a few of the rows, the routes whose trace or search takes a while."""
    cells = [(row, route) for row in rows for route in routes]
    few = ("BatchNorm, add, ReLU", "GroupNorm, scale, SiLU")
    cells += [(row, route) for row in few for route in ("optimize", "timed")]
    return pytest.mark.parametrize(
        "pair",
        [
            pytest.param(cell, id="-".join(cell), marks=[needs_gpu] * (cell[1] == "gpu"))
            for cell in cells
        ],
        indirect=True,
    )


@pytest.fixture
def pair(request):
    """Gives a function that makes our model, torch's, and the inputs."""
    row, route = request.param
    name, prepare = ROUTES[route]
    with backend(name) as device:

        def make(last, dtype=torch.float64, batch=4):
            theirs = ROWS[row]().to(device, dtype)
            for tensor in theirs.norm.state_dict().values():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5)
            inputs = [random((batch, 6, 5, 7), device, dtype, last) / 2 for _ in range(3)]
            return prepare(copy.deepcopy(theirs)), theirs, inputs

        yield make
    if route == "optimize":
        torch.compiler.reset()


def run(facility, model, inputs):
    return facility(model, *(t.clone() for t in inputs))


@table()
@pytest.mark.parametrize("name", facilities.EXACT)
def test_same_as_torch(request, pair, name):
    row, route = request.node.callspec.params["pair"]
    by_torch = route == "stock" or (route, name) == ("optimize", "forward mode")
    # The GroupNorm of torch 2.10 fails in channels_last, and if a hook changes the layout.
    faulty = by_torch and row.startswith(("Group", "Instance")) and torch.__version__ < "2.11"
    if faulty and name == "hooks that reverse the axes":
        pytest.skip("torch's own layer has a wrong gradient")
    ours, theirs, inputs = pair(last=not faulty)
    # torch's own kernels have faults with channels_last, and in 2.10 with such hooks.
    facility = facilities.step if name.startswith("hooks that") else facilities.EXACT[name]
    expected = run(facility, theirs, [t.contiguous() for t in inputs])
    torch.testing.assert_close(run(facilities.EXACT[name], ours, inputs), expected)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@table()
@pytest.mark.parametrize("name", facilities.CHECKPOINTS)
def test_a_checkpoint_changes_nothing(pair, name):
    ours, theirs, inputs = pair(last=False)
    for _ in range(2):
        actual = run(facilities.wrapped(facilities.CHECKPOINTS[name]), ours, inputs)
        expected = run(facilities.wrapped(facilities.checkpointed()), theirs, inputs)
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@table(routes=("kernels", "cuda", "gpu"))
@pytest.mark.parametrize("name", facilities.LOSSY)
def test_lossy_hooks_cost_no_more_than_with_torch(pair, name):
    ours, theirs, (x, r, dy) = pair(last=True, dtype=torch.float32, batch=64)
    inputs = x, r, dy + x  # so that the terms through the statistics count
    _, exact = run(facilities.step, copy.deepcopy(theirs), inputs)

    def errors(model):
        _, gradients = run(facilities.LOSSY[name], model, inputs)
        pairs = zip(gradients, exact, strict=True)
        return [(a - b).norm() / b.norm() for a, b in pairs if b is not None and b.shape == x.shape]

    for own, torchs in zip(errors(ours), errors(theirs), strict=True):
        assert own <= 2 * torchs + 1e-5


@table(routes=("kernels", "gpu"))
@pytest.mark.parametrize("name", facilities.COMPILERS)
def test_a_compiler_changes_nothing(pair, name):
    torch.compiler.reset()
    ours, theirs, inputs = pair(last=name != "dynamic checkpoints")
    actual = run(facilities.COMPILERS[name], ours, inputs)
    plain = facilities.checkpointed() if name == "dynamic checkpoints" else lambda model: model
    y, gradients = run(facilities.wrapped(plain), theirs, [t.contiguous() for t in inputs])
    expected = {"export": y, "compiled autograd": gradients}.get(name, (y, gradients))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@table(routes=("kernels", "cuda", "gpu", "stock"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_to_a_half_type(pair, dtype):
    ours, theirs, inputs = pair(last=True, dtype=torch.float32)
    theirs.load_state_dict(ours.to(dtype).state_dict())
    inputs = [t.to(dtype) for t in inputs]
    y, _ = run(facilities.step, ours, inputs)
    expected, _ = run(facilities.step, theirs, [t.float() for t in inputs])
    rounding = 4 * torch.finfo(dtype).eps
    assert y.dtype == dtype
    torch.testing.assert_close(y.float(), expected, rtol=rounding, atol=rounding)
    if ours.fuses:
        for name, buffer in ours.named_buffers():
            if "running" in name:
                assert buffer.dtype == torch.float32
                torch.testing.assert_close(buffer, theirs.get_buffer(name), rtol=0, atol=1e-3)
