"""The kinds of norm that the graph pass finds, and what each takes over from its surroundings."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchnorm
from tests.training import compiled, randomised
from torchnorm.optimization import fusion_notes


class FrozenBatchNorm(nn.Module):
    """Written out, as in torchvision, or with `flat` as in detectron2."""

    def __init__(self, flat=False):
        super().__init__()
        self.flat = flat
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        shape = (-1,) if self.flat else (1, -1, 1, 1)
        weight, bias, mean, var = (buffer.reshape(shape) for buffer in self.buffers())
        scale = weight * (var + 1e-5).rsqrt()
        shift = bias - mean * scale
        if self.flat:
            scale, shift = (vector.reshape(1, -1, 1, 1).to(x.dtype) for vector in (scale, shift))
        return x * scale + shift


class AffineBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("vectors", torch.randn(2, 4, 1, 1))

    def forward(self, x):
        return self.vectors[1] + self.vectors[0] * x


class Case(nn.Module):
    def __init__(self, norm, function):
        super().__init__()
        self.norm, self.function, self.other = norm, function, nn.BatchNorm2d(4)
        self.conv, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.linear, self.prelu, self.slope = nn.Linear(5, 5), nn.PReLU(4), nn.PReLU(init=-0.5)
        nn.init.normal_(self.prelu.weight)

    def forward(self, x, r, s):
        return self.function(self, x, r, s)


def observe(call, model, order=torch.contiguous_format):
    """The caller overwrites `r` before the backward pass, as it may with torch's layers."""
    torch.manual_seed(1)
    shapes = ((3, 4, 5, 5), (3, 4, 5, 5), (3, 4, 1, 1))
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, r, s = (leaf.contiguous(memory_format=order) * 3 for leaf in leaves)
    y = call(x, r, s)
    r.mul_(2)
    if y.requires_grad:
        (y * torch.randn(y.shape)).sum().backward()
    return y, y.stride(), x, [t.grad for t in (*leaves, *model.parameters())], model.state_dict()


def batch():
    return nn.BatchNorm2d(4)


def group():
    return nn.GroupNorm(2, 4)


def instance(**options):
    return nn.InstanceNorm2d(4, **options)


def tracking():
    return instance(affine=True, track_running_stats=True)


def two_users(m, x, r, s):
    y = (m.norm(x) + r).relu()
    return m.head(y) + y


def two_users_and_the_caller(m, x, r, s):
    y = (m.norm(x) + r).relu()
    m.head(y)
    return y


def projection_first(m, x, r, s):
    shortcut = m.norm(m.conv(x))
    y = (m.other(m.head(m.other(x).relu())) + shortcut).relu()
    return m.head(y) + y


def biased(m, x, r, s):
    return m.norm(m.conv(x))


BIAS = "fused with the bias before it"
RETURNED = "by itself: its output is returned"
# The norm, the function, and what is reported of the norm.
CASES = {
    "instance": (instance, lambda m, x, r, s: F.leaky_relu(m.norm(x)), "fused with leaky_relu"),
    "unbatched": (instance, lambda m, x, r, s: m.norm(x[0]), "by itself: squeeze comes next"),
    "instance_eval": (lambda: tracking().eval(), biased, RETURNED),
    "prelu": (batch, lambda m, x, r, s: m.prelu(m.norm(x) + r), "fused with add, prelu"),
    "one_slope": (group, lambda m, x, r, s: m.slope(m.norm(x)), "fused with prelu"),
    "no_dropout": (batch, lambda m, x, r, s: F.dropout(m.norm(x), 0).relu(), "fused with relu"),
    "dropout": (batch, lambda m, x, r, s: F.dropout(m.norm(x)), "by itself: dropout comes next"),
    "frozen": (FrozenBatchNorm, lambda m, x, r, s: (m.norm(r) + x).relu(), "fused with add, relu"),
    "frozen_smooth": (FrozenBatchNorm, lambda m, x, r, s: F.silu(m.norm(r)), "fused with silu"),
    "frozen_flat": (lambda: FrozenBatchNorm(True), biased, RETURNED),
    "affine": (AffineBatchNorm, lambda m, x, r, s: F.mish(m.norm(r)), "fused with mish"),
    "scale_shift": (
        group,
        lambda m, x, r, s: F.silu(m.norm(x) * (1 + s) + s),
        "fused with scale, shift, silu",
    ),
    "adain": (
        instance,
        lambda m, x, r, s: (s * m.norm(x) + r[:, :, :1, :1] + r).relu(),
        "fused with scale, shift, add, relu",
    ),
    "batch_scale": (batch, lambda m, x, r, s: m.norm(x) * s, "by itself: mul comes next"),
    "bias": (batch, biased, BIAS),
    "instance_bias": (instance, biased, BIAS),
    "tracking_bias": (tracking, biased, BIAS),
    "group_bias": (group, biased, RETURNED),
    "eval_bias": (lambda: batch().eval(), biased, RETURNED),
    "linear_bias": (lambda: nn.BatchNorm1d(5), lambda m, x, r, s: m.norm(m.linear(x[0, 0])), BIAS),
    "other_axis": (lambda: nn.BatchNorm1d(5), lambda m, x, r, s: m.norm(m.linear(x[0])), RETURNED),
    "two_users": (batch, two_users, "fused with add, relu, the sum of its gradients"),
    "visible": (batch, two_users_and_the_caller, "fused with add, relu"),
    "projection": (batch, projection_first, f"{BIAS}, the norm that it is added to"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(name):
    make, function, note = CASES[name]
    stock = randomised(Case(make(), function))
    model = torchnorm.optimize(copy.deepcopy(stock))
    assert_close(observe(model, model), observe(stock, stock))
    assert fusion_notes(model)[model.norm] == note


@pytest.mark.parametrize("name", ["prelu", "frozen", "adain", "tracking_bias", "projection"])
def test_an_inner_backend_can_trace_it(name):
    make, function, _ = CASES[name]
    stock = randomised(Case(make(), function))
    model = copy.deepcopy(stock)
    torch.compiler.reset()
    call, order = compiled(model, "aot_eager", fullgraph=True), torch.channels_last
    assert_close(observe(call, model, order), observe(stock, stock, order))


def test_a_traced_projection_is_never_written_and_keeps_gates():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    inner = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph)
    )
    model = Case(batch(), projection_first).to(memory_format=torch.channels_last)
    x = torch.randn(3, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    torch.compiler.reset()
    compiled(model, inner)(x, x, x)
    # An operator that writes is the first argument of one that returns the buffers too.
    target = (torch.ops.torchnorm.norm_forward_tracking.default,)
    results = [node.meta["val"][:3] for node in graphs[0].graph.nodes if node.args[:1] == target]
    made = [(output.numel() > 0, gates.numel() > 0) for output, _, gates in results]
    assert made == [(True, False), (False, False), (True, True)]


def operations(run):
    run()
    with torch.profiler.profile() as profile:
        run()
    return [event.name for event in profile.events()]


def test_the_steps_that_were_absorbed_no_longer_run():
    model = torchnorm.optimize(Case(batch(), projection_first))
    x = torch.randn(3, 4, 5, 5)
    names = operations(lambda: model(x, x, x).sum().backward(inputs=[model.conv.weight]))
    assert names.count("aten::add") == 1 and "aten::add_" not in names[:-8]  # head(y) + y alone

    model = torchnorm.optimize(nn.Sequential(FrozenBatchNorm(), nn.ReLU()))
    assert not {"aten::mul", "aten::rsqrt", "aten::relu"} & set(operations(lambda: model(x)))


@pytest.mark.parametrize("observed", [False, True])
def test_an_instance_norm_keeps_channels_last_unless_the_model_can_tell(observed):
    def function(m, x, r, s):
        y = m.norm(m.conv(x)).relu()
        return y.view(3, -1) if observed else m.head(y)

    stock = randomised(Case(instance(), function)).to(memory_format=torch.channels_last)
    model, order = torchnorm.optimize(copy.deepcopy(stock)), torch.channels_last
    assert_close(observe(model, model, order), observe(stock, stock, order))
    x = torch.randn(3, 4, 5, 5).double().contiguous(memory_format=order).requires_grad_() * 1
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        model(x, x + 1, x[:, :, :1, :1] + 1)
    assert any(t.shape == x.shape and t.is_contiguous() for t in seen) == observed


def test_a_frozen_norm_promotes_under_autocast_as_it_did():
    stock = randomised(nn.Sequential(nn.Conv2d(4, 4, 1), FrozenBatchNorm(), nn.ReLU())).float()
    model, x = torchnorm.optimize(copy.deepcopy(stock)), torch.randn(3, 4, 5, 5)
    with torch.autocast("cpu"):
        assert_close(model(x), stock(x))
    assert fusion_notes(model)[model[1]] == "fused with relu"


def test_two_forward_passes_may_have_their_buffers_rewritten_between():
    """As DistributedDataParallel does, when it broadcasts them."""
    model = torchnorm.optimize(randomised(nn.Sequential(FrozenBatchNorm(), nn.SiLU())))
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64, requires_grad=True)
    (expected,), y = torch.autograd.grad(model(x).sum(), x), model(x)
    for buffer in model.buffers():
        buffer.add_(1)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_inference_reuses_memory_and_never_has_stale_weights(order):
    def function(m, x, r, s):
        shared = m.head(x)
        return (m.norm(m.conv(m.other(x))) + m.other(shared)).relu() + shared

    stock = randomised(Case(batch(), function)).eval()
    model = torchnorm.optimize(copy.deepcopy(stock))
    with torch.no_grad():
        for _ in range(2):
            assert_close(observe(model, model, order), observe(stock, stock, order))
            for network in (model, stock):
                for tensor in (network.conv.weight, network.norm.running_mean, network.norm.bias):
                    tensor.data.add_(0.5)
