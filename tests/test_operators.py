"""The operators of torch.ops.torchnorm, which compilers and dispatch modes see."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torchnorm
from tests.conftest import needs_gpu, only_on
from tests.oracle import random
from torchnorm._core.call import Running


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "torchnorm":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return operator(*args, **(kwargs or {}))


CALLS = {
    "gates": lambda x: torchnorm.BatchNorm(6).to(x.device)(x, "relu6", x),
    "mask": lambda x: torchnorm.BatchNorm(6).to(x.device)(x, "gelu", x, x[:, 0] > 0),
    "half": lambda x: torchnorm.BatchNorm(6).to(x.device).half()(x.half()),
    "no weight": lambda x: torchnorm.functional.group_norm(x, 2, None, x[0, :, 0, 0]),
    "frozen": lambda x: torchnorm.FrozenBatchNorm2d(6).to(x.device)(x, "relu"),
    "by sample": lambda x: torchnorm.GroupNorm(2, 6).to(x.device)(x, scale=x[:, :, 0, 0]),
    "prelu": lambda x: torchnorm.InstanceNorm2d(6, track_running_stats=True).to(x.device)(
        x, nn.PReLU().to(x.device)
    ),
}


@only_on("best", pytest.param("gpu-default", marks=needs_gpu))
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name):
    x = random((4, 6, 5, 3), device, last=len(name) % 2 == 1).requires_grad_()
    with Recorder() as recorder:
        CALLS[name](x).sum().backward()
    names = [operator.__name__ for operator, _ in recorder.calls if "track" not in str(operator)]
    assert names == ["norm_forward.default", "norm_backward.default"]
    for operator, arguments in recorder.calls:
        # Spare bytes of the gates are never written, so two runs cannot be compared.
        gated = operator is torch.ops.torchnorm.norm_forward.default and name in ("gates", "frozen")
        tests = ("test_schema", "test_faketensor", *["test_aot_dispatch_dynamic"] * (not gated))
        results = torch.library.opcheck(operator, arguments, test_utils=tests)
        assert set(results.values()) == {"SUCCESS"}


def test_a_tracer_sees_the_kernels():
    layer, (x, other) = torchnorm.BatchNorm(3).eval(), torch.randn(2, 4, 3)
    with torch.no_grad():
        assert torch.equal(make_fx(lambda x: layer(x))(x)(other), layer(other))


def test_a_tracer_of_the_backward_pass_alone_sees_them():
    x = torch.randn(4, 3, requires_grad=True)
    y, (grad, other) = torchnorm.BatchNorm(3)(x), torch.randn(2, 4, 3)

    def backward(grad):
        return torch.autograd.grad(y, x, grad, retain_graph=True)[0]

    assert torch.equal(make_fx(backward)(grad)(other), backward(other))


def test_one_meta_tensor_does_not_pass_for_a_run():
    x, weight = torch.randn(4, 3), torch.ones(3, device="meta")
    with pytest.raises(RuntimeError, match="one device"):
        torch.ops.torchnorm.norm_forward(
            x, weight, None, 1e-5, True, None, 1, "identity", 0.0, *Running()
        )
