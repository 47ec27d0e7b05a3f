"""How often optimize(model) traces, and what happens when it cannot or the model raises."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnorm
from tests.twins import FUSED, Block, Network, assert_alike, images, notes, twins


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


UNTRACEABLE = {
    "branch": lambda m, x: x if x.sum() > 0 else -x,
    "number": lambda m, x: x * x.max().item(),
    "print": lambda m, x: print("once") or x,
    "numpy": lambda m, x: x * torch.from_numpy(np.random.rand(5)),
    "random": lambda m, x: x * random.random(),
    "function": lambda m, x: Cube.apply(x),
    "checkpoint": lambda m, x: checkpoint(F.dropout, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_dynamo_cannot_take_runs_as_it_did(name, capsys):
    model, stock = twins(Network(UNTRACEABLE[name]))
    for _ in range(2):
        assert_alike(model, stock)
    assert notes(model) == FUSED
    assert capsys.readouterr().out == ("once\n" * 4 if name == "print" else "")


def test_pythons_own_state_changes_once_for_each_call(traces, monkeypatch):
    def between(m, x):
        m.history.append(len(m.history))
        return x * len(m.history)

    monkeypatch.setattr("torchnorm.compiler.tracing._FREE_TRACES", 2)
    model, stock = twins(Network(between))
    model.history, stock.history = [], []
    for _ in range(5):
        assert_alike(model, stock)
    assert model.history == stock.history and notes(model) == FUSED
    assert traces() == 2 + 2  # of the whole, and then of `encode` and `second`


def test_a_fault_in_the_pass_costs_only_speed(monkeypatch):
    monkeypatch.setattr("torchnorm.compiler.tracing.rewrite", lambda graph: 1 / 0)
    model, stock = twins(Block())
    assert_alike(model, stock)
    assert "division by zero" in notes(model)["bn"]


def test_an_error_is_the_models_own_and_nothing_runs_twice():
    model, stock = twins(Network(lambda m, x: x[:, m.order]))
    for network in (model, stock):
        network.order = torch.tensor([0, 1, 2, 9])
        with pytest.raises(IndexError):  # while the graph runs
            network(images(3, 4, 5, 5).fill_(1))
        with pytest.raises(RuntimeError, match="to have 4 channels, but got 2"):  # while tracing
            network(images(3, 2, 5, 5))
        network.order[-1] = 3
    assert_alike(model, stock)
    assert notes(model) == FUSED


def test_an_error_inside_a_block_of_another_mode_leaves_that_mode(capsys):
    def between(m, x):
        with torch.no_grad(), torch.autocast("cpu"):
            return x[:, m.order]

    model = twins(Network(between))[0]
    model.order = torch.tensor([0, 1, 2, 9])
    with pytest.raises(IndexError):
        model(images())
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
    assert notes(model) == FUSED and capsys.readouterr().err == ""


def test_twenty_sizes_take_two_traces_in_each_mode(traces):
    layers = nn.Conv2d(4, 4, 3, 2, 1), Block(), nn.Conv2d(4, 4, 2, 2), Block()
    model, stock = twins(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    shapes = [(2, 8, 8), (3, 8, 8), (1, 8, 8), (3, 4, 4), (3, 4, 9)]
    shapes += [(2 + n % 3, 5 + n, 21 - n) for n in range(15)]
    for training in (True, False):
        before = traces()
        model.train(training), stock.train(training)
        for batch, *sides in shapes:
            assert_alike(model, stock, images(batch, 4, *sides))
        assert 1 <= traces() - before <= 2


def test_models_share_no_limit_and_leave_torchs_settings_alone():
    from torch.fx.experimental import _config

    def settings():
        return [c.get_config_copy() for c in (torch._dynamo.config, torch.compiler.config, _config)]

    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        before = settings()
        for width in (2, 3, 4):
            model = torchnorm.optimize(nn.Sequential(nn.BatchNorm1d(width), nn.ReLU()))
            for training in (True, False):
                model.train(training)(torch.randn(4, width))
                assert notes(model) == {"0": "fused with relu"}
        assert settings() == before
