"""Seeded random programs, with views, in-place steps and shared values and layers, beside eager."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchnorm
from tests.training import compiled, randomised
from torchnorm.optimization import fusion_notes

SHAPE = (2, 4, 3, 3)
NORMS = [
    *("m.bn({a})", "m.bn({a})", "m.other({a})", "m.other(m.conv({a}))", "m.bn(m.conv({a}))"),
    *("m.gn({a})", "m.instance({a})", "m.instance(m.conv({a}))", "m.fixed({a})"),
    "{a} * m.scale + m.shift",
]
JOINS = [
    *("{a} + {b}", "{b} + {a}", "{a}.add_({b})", "{b}.add_({a})", "{a} + m.other(m.conv({b}))"),
    *("{a} * {b}.mean((2, 3), True)", "{a} + {b}[:, :, :1, :1]", "{a}.mul_(t).add_(t)"),
]
ACTIVATIONS = [
    *("{a}.relu()", "{a}.relu_()", "F.silu({a})", "F.silu({a}, inplace=True)", "m.prelu({a})"),
    *("F.leaky_relu({a}, 0.2, True)", "F.elu({a})", "F.mish({a})", "F.relu6({a})"),
]
OTHERS = [
    *("{a}.view({a}.shape)", "{a}.transpose(2, 3)", "{a}[:]", "{a}.contiguous()", "{a}.detach()"),
    "{a}.contiguous(memory_format=torch.channels_last)",
    *("{a}.mul_(0.5)", "{a}[0].sub_(1) * {b}", "m.conv({a})", "F.dropout({a}, 0.0)"),
    *("{a} * m.bn.running_mean.view(4, 1, 1).clone()", "{a} - m.bn.num_batches_tracked"),
]


class Program(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.bn, self.other, self.fixed = (nn.BatchNorm2d(4) for _ in range(3))
        self.gn, self.instance = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)
        self.conv, self.prelu = nn.Conv2d(4, 4, 3, padding=1), nn.PReLU(4)
        self.fixed.eval().requires_grad_(False)
        for name in ("scale", "shift"):
            self.register_buffer(name, torch.randn(4, 1, 1))
        exec(source, scope := {"F": F, "torch": torch})
        self.function = scope["function"]

    def forward(self, *inputs):
        return self.function(self, *inputs)


def write(rng):
    """Mostly chains that could be fused, with any step between their links."""
    lines, count = ["def function(m, v0, v1, t):"], 2
    for _ in range(rng.randint(2, 3)):
        for steps, chance in ((NORMS, 1), (JOINS, 0.7), (ACTIVATIONS, 0.7)):
            for kind in (OTHERS,) * (rng.random() < 0.2) + (steps,) * (rng.random() < chance):
                a = count - 1 if rng.random() < 0.8 else rng.randrange(count)
                names = {"a": f"v{a}", "b": f"v{rng.randrange(count)}"}
                lines.append(f"    v{count} = {rng.choice(kind).format(**names)}")
                count += 1
    return "\n".join([*lines, f"    return v{count - 1}, v{rng.randrange(count)}"])


def observe(call, model, overwrite):
    """All that a caller sees. With `overwrite`, it changes an input before the backward pass."""
    torch.manual_seed(1)
    shapes = (SHAPE, SHAPE, (*SHAPE[:2], 1, 1))
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    inputs = [leaf * 2 for leaf in leaves]
    outputs = call(*inputs)
    if overwrite:
        inputs[1].mul_(3)
    sum((y * torch.randn(y.shape)).sum() for y in (*outputs, *inputs)).backward()
    gradients = [t.grad for t in (*leaves, *model.parameters())]
    return outputs, inputs, gradients, model.state_dict()


def working_program(seed):
    """Many programs overwrite what autograd has kept. This finds one that runs in eager mode."""
    rng = random.Random(seed)
    while True:
        source, overwrite = write(rng), rng.random() < 0.3
        model = randomised(Program(source))
        try:
            stock = copy.deepcopy(model)
            return source, model, overwrite, observe(stock, stock, overwrite)
        except RuntimeError:
            continue


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_gives_eagers_results(seed):
    source, model, overwrite, expected = working_program(seed)
    if seed % 3 == 0:
        torchnorm.convert(model)
    torch.compiler.reset()
    # AOTAutograd keeps other tensors than eager mode does, and minds if the caller changes them.
    traced_twice = seed % 10 == 1 and not overwrite
    call = compiled(model, "aot_eager") if traced_twice else torchnorm.optimize(model)
    torch.testing.assert_close(
        observe(call, model, overwrite), expected, msg=lambda text: f"{text}\n{source}"
    )
    assert not any("not traced" in note for note in fusion_notes(model).values()), source
