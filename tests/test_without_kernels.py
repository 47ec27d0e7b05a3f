"""A device that cannot run the kernels still trains, on torch's. The emulator plays one."""

import contextlib
import copy
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchnorm
from tests import emulator
from tests.conftest import backend, only_on
from tests.oracle import check, random
from tests.training import assert_trains_alike, compiled, randomised, small_network
from torchnorm import _C
from torchnorm import __main__ as self_check
from torchnorm._core import backends, compat


@pytest.fixture(autouse=True)
def _nothing_warned_of(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())


@contextlib.contextmanager
def unusable(case):
    machine, cause = emulator.UNUSABLE[case]
    with backend("emulated-any"):
        yield emulator.configure(machine=machine), cause


def ours(recwarn):
    return [str(w.message) for w in recwarn if "torchnorm" in str(w.message)]


@pytest.mark.parametrize("case", emulator.UNUSABLE)
def test_it_warns_once_with_the_cause_and_trains(case, recwarn, capsys):
    recwarn.clear()
    with unusable(case) as (settings, cause):
        assert_trains_alike(randomised(small_network()), torchnorm.convert)
        (warning,) = ours(recwarn)
        assert re.search(cause, warning) and settings.examinations == 1
        assert self_check.main() == 0 and warning in capsys.readouterr().out
        with pytest.raises(RuntimeError, match=cause):
            torchnorm.tuning.plan(torch.empty(4, 3))


@pytest.mark.filterwarnings("ignore:torchnorm's kernels")
@pytest.mark.parametrize(
    "prepare",
    [
        compiled,
        torchnorm.optimize,
        lambda model: torch.compile(torchnorm.convert(model), backend="aot_eager", fullgraph=True),
    ],
    ids=["backend", "optimize", "compile"],
)
def test_the_other_ways_in_train_too(prepare):
    torch.compiler.reset()
    with unusable("old GPU"):
        assert_trains_alike(randomised(small_network()), prepare)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "hip", "built", "cause"),
    [
        ("cuda", "7.0", "compute_75", "none for ROCm"),
        ("cuda", "7.0", "", "none for ROCm"),
        ("cuda", None, "", "no nvcc; put NVIDIA's nvcc on PATH"),
        ("cuda", None, "compute_75", "this torch has no CUDA"),
        ("mps", None, "compute_75", "none for mps"),
    ],
)
def test_each_other_cause(monkeypatch, recwarn, kind, hip, built, cause):
    monkeypatch.setattr(backends, "has_cuda", False)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(_C, "cuda_architectures", built)
    assert not backends.serve(torch.device(kind)) and not backends.serve(torch.device(kind))
    (warning,) = ours(recwarn)
    assert cause in warning and ("nvcc" in warning) == ("nvcc" in cause)


class Traffic(TorchDispatchMode):
    """The tensors of the input's size that operators read or write. Views move nothing."""

    def __init__(self, size):
        super().__init__()
        self.size, self.tensors = size, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or "new_" in operator.__name__):
            moved = (t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor))
            self.tensors += sum(t.numel() for t in moved) / self.size
        return result


LAYERS = {
    "train": lambda: nn.BatchNorm2d(8),
    "cumulative": lambda: nn.BatchNorm2d(8, momentum=None),
    "eval": lambda: nn.BatchNorm2d(8).eval(),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
}


@only_on("stock")
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_it_moves_what_torch_moves_and_keeps_one_tensor(device, name, last):
    x = random((16, 8, 24, 24), device, last=last).requires_grad_()
    grad, stock = torch.randn_like(x), LAYERS[name]()

    def cost(layer):
        kept = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
        with Traffic(x.numel()) as traffic, hooks:
            torch.autograd.grad(layer(x), (x, layer.weight), grad)
        return traffic.tensors, sum(t.numel() for t in kept) / x.numel()

    (moved, kept), (torchs, _) = cost(torchnorm.convert(copy.deepcopy(stock))), cost(stock)
    assert moved <= 1.2 * torchs and kept == pytest.approx(1, abs=0.05)


@only_on("stock")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_option(device, dtype):
    x = random((5, 6, 4, 6), device, dtype)
    for groups, training in [(0, True), (0, False), (2, True)]:
        given = {"groups": groups, "training": training}
        check(x, activation="silu", residual=x, **given)
        check(x, weight=False, channel_dim=-1, **given)
        check(x, mask=x[:, 0] > x[:, 0].mean(), **given)


class Group:
    def __init__(self, size):
        self.size = lambda: size


@pytest.mark.parametrize(
    ("name", "size", "in_the_way"),
    [("gloo", 8, False), ("nccl", 1, False), ("nccl", 2, True), ("cpu:gloo,cuda:nccl", 2, True)],
)
def test_only_a_group_that_can_run_nccl_rules_out_the_grid(monkeypatch, name, size, in_the_way):
    heard = []
    monkeypatch.setattr(_C, "expect_collectives", lambda: heard.append(True))
    monkeypatch.setitem(compat.process_groups, Group(size), (name, None))
    torchnorm.BatchNorm(3)(torch.randn(4, 3))
    assert bool(heard) == in_the_way
