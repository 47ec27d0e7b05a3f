"""A small model for the tests of `optimize`, and comparing it with its stock twin."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchnorm
from tests.training import randomised
from torchnorm.optimization import fusion_notes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

    def forward(self, x):
        return F.relu(self.bn(self.conv(x)) + x)


class Network(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.first, self.second, self.between = Block(), Block(), between
        self.norm = nn.GroupNorm(2, 4)

    def encode(self, x, gain=1):
        """To a code."""
        return F.silu(self.norm(self.first(x))) * gain

    def forward(self, x):
        x = self.encode(x)
        return self.second(self.between(self, x) if self.between else x)


NORMS = ["first.bn", "second.bn", "norm"]
FUSED = {
    "first.bn": "fused with add, relu",
    "norm": "fused with silu",
    "second.bn": "fused with add, relu",
}


def twins(model=None):
    stock = randomised(Network() if model is None else model)
    return torchnorm.optimize(copy.deepcopy(stock)), stock


def images(*shape):
    return torch.randn(shape or (3, 4, 5, 5), dtype=torch.float64)


def step(model, x, call=None):
    torch.manual_seed(2), random.seed(2), np.random.seed(2)
    model.zero_grad()
    y = (call or model)(x)
    y.square().sum().backward()
    return y, [p.grad for p in model.parameters()]


def assert_alike(model, stock, x=None):
    x = images() if x is None else x
    assert_close(step(model, x), step(stock, x))
    assert_close(model.state_dict(), stock.state_dict())


def notes(model):
    found = fusion_notes(model)
    return {name: found[layer] for name, layer in model.named_modules() if layer in found}
