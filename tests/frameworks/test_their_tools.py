"""Other libraries' tools treat a converted model as they treat the stock one."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchnorm


def network(norm):
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))


@pytest.mark.parametrize("imports", ["opacus, torchnorm", "torchnorm, opacus"])
def test_opacus_refuses_batch_norm_whichever_is_imported_first(imports):
    code = f"""import {imports}
assert not opacus.validators.ModuleValidator.is_valid(torchnorm.BatchNorm2d(4))"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4, track_running_stats=False),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.SyncBatchNorm(4),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    ],
)
def test_opacus_fixes_ours_as_it_fixes_torchs(make, sync):
    from opacus.validators import ModuleValidator

    stock = network(make())
    model = torchnorm.convert(copy.deepcopy(stock), sync=sync or type(stock[1]) is nn.SyncBatchNorm)
    assert not ModuleValidator.is_valid(model)
    assert repr(ModuleValidator.fix(model)) == repr(ModuleValidator.fix(stock))


@pytest.mark.parametrize(
    "make", [lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2d(4, affine=True)]
)
def test_opacus_per_sample_gradients(make):
    from opacus import GradSampleModule

    stock, x = network(make()).double(), torch.randn(5, 3, 2, 2, dtype=torch.float64)
    model = torchnorm.convert(copy.deepcopy(stock))
    for twin in (model, stock):
        GradSampleModule(twin)(x).sin().sum().backward()
    torch.testing.assert_close(*([p.grad_sample for p in m.parameters()] for m in (model, stock)))
    with pytest.raises(RuntimeError, match="Opacus"):
        model[1](model[0](x), activation="relu")


def test_fairscales_checkpoint_wrapper_updates_once():
    from fairscale.nn import checkpoint_wrapper

    stock, x = network(nn.BatchNorm2d(4)), torch.randn(5, 3, 2, 2, requires_grad=True)
    model = checkpoint_wrapper(torchnorm.convert(copy.deepcopy(stock)))
    for twin in (model, stock) * 2:
        twin(x).sum().backward()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


def test_pt2e_quantisation_aware_training_builds_stocks_graph():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    stock, x = network(nn.BatchNorm2d(4)), torch.randn(5, 3, 2, 2)

    def stages(model):
        config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
        graph = torch.export.export(model, (x,)).module()
        graph = prepare_qat_pt2e(graph, x86.X86InductorQuantizer().set_global(config))
        prepared = [str(node.target) for node in graph.graph.nodes], graph(x)
        graph = convert_pt2e(graph)
        return prepared, ([str(node.target) for node in graph.graph.nodes], graph(x))

    ours = stages(torchnorm.convert(copy.deepcopy(stock)))
    for (steps, y), (expected_steps, expected) in zip(ours, stages(stock), strict=True):
        assert steps == expected_steps
        torch.testing.assert_close(y, expected)
