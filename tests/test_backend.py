"""The torch.compile backend: what it fuses, what it must not, and that the results are eager's."""

import copy
import importlib.metadata
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnorm
from tests.training import assert_trains_alike, compiled, kernel_calls, randomised, small_network
from torchnorm.compiler import backend


@pytest.fixture(autouse=True)
def _fresh_compiler(caplog):
    torch.compiler.reset()
    caplog.set_level("INFO", "torchnorm.compiler")


def found(caplog):
    """The norms, adds and activations in each graph so far."""
    counts = (r.args[0] for r in caplog.records if r.name == "torchnorm.compiler")
    return [(c.norms, c.adds, c.activations) for c in counts]


class Case(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.bn, self.other, self.gn = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.conv, self.function = nn.Conv2d(4, 4, 1), function

    def forward(self, x, r):
        return self.function(self, x, r)


def observe(call, model):
    """All that a caller sees of one forward and backward pass, changes to the inputs included."""
    torch.manual_seed(1)
    leaves = [torch.randn(3, 4, 5, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    inputs = [leaf * 3 for leaf in leaves]
    outputs = call(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum((y * torch.randn(y.shape)).sum() for y in (*outputs, inputs[0])).backward()
    gradients = [t.grad for t in (*leaves, *model.parameters())]
    return outputs, [y.stride() for y in outputs], inputs, gradients, model.state_dict()


def check(caplog, function, expected, converted=False, inner=None):
    stock = randomised(Case(function))
    model = copy.deepcopy(stock)
    call = compiled(torchnorm.convert(model) if converted else model, inner, fullgraph=True)
    torch.testing.assert_close(observe(call, model), observe(stock, stock))
    assert found(caplog) == [expected]


ACTIVATIONS = [
    *(kind(inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish)),
    *(nn.ReLU6(), nn.LeakyReLU(0.3), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid()),
    *(torch.relu, torch.relu_, F.relu6, F.leaky_relu, F.leaky_relu_, F.sigmoid),
    *(nn.Mish(), nn.ELU(0.7, inplace=True), F.elu_),
    lambda z: z.relu(),
    lambda z: z.sigmoid_(),
    lambda z: F.leaky_relu(z, negative_slope=-0.5),
    lambda z: F.hardtanh(z, max_val=6, min_val=0),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_spelling_of_an_activation(caplog, activation):
    check(caplog, lambda m, x, r: activation(m.bn(x) + r), (1, 1, 1))


@pytest.mark.parametrize("activation", [F.relu, F.relu6, nn.LeakyReLU(-0.5), F.silu])
def test_traced_backward_with_a_residual(caplog, activation):
    check(caplog, lambda m, x, r: activation(m.gn(x) + r), (1, 1, 1), inner="aot_eager")


def results_ignored(m, x, r):
    z = m.bn(x)
    z.add_(r)
    z.relu_()
    return z, z * 2


def projection(m, x, r):
    z = m.bn(x)
    z += m.other(m.conv(r))
    return z.relu_()


def into_a_convolution(m, x, r):
    total = m.conv(r)
    total.add_(m.bn(x))
    return total.relu(), total


def into_an_input(m, x, r):
    r += m.bn(x)
    return r.relu()


def into_a_viewed_residual(m, x, r):
    total = m.conv(r)
    view = total[0]
    total += m.bn(x)
    return total.relu(), view


def viewed_before(m, x, r):
    z = m.bn(x)
    view = z[0]
    return z.relu_(), view


def input_overwritten(m, x, r):
    with torch.no_grad():
        z = m.bn(x)
        x.mul_(2)
        return (z + r).relu()


def residual_overwritten_between(m, x, r):
    z = m.bn(x)
    r[0].mul_(2)
    return (z + r).relu()


def residual_overwritten_later(m, x, r):
    y = F.silu(m.bn(x) + r)
    r[0] *= 2
    return y


def statistics_read_between(m, x, r):
    z = m.bn(x)
    return (z + r * m.bn.running_mean.view(4, 1, 1)).relu()


def grad_mode_changes(m, x, r):
    z = m.bn(x)
    with torch.no_grad():
        return z.relu()


def history_kept_under_no_grad(m, x, r):
    total = m.conv(r)
    with torch.no_grad():
        total += m.bn(x)
    return total


def other_layout(m, x, r):
    return (r.transpose(2, 3) + m.bn(x)).relu()


def channels_last(m, x, r):
    x = x.contiguous(memory_format=torch.channels_last)
    return (m.gn(x) + r).relu(), (r + m.gn(x)).relu().view(3, -1), (x + m.bn(x)).relu()


# The function, and the norms, adds and activations that are fused in it.
PATTERNS = {
    "alone": (lambda m, x, r: m.bn(x), (1, 0, 0)),
    "residual_first": (lambda m, x, r: torch.add(r, m.gn(x)), (1, 1, 0)),
    "own_input": (lambda m, x, r: m.bn(x).add(x).relu(), (1, 1, 1)),
    "later_residual": (lambda m, x, r: operator.iadd(m.bn(x), m.conv(r)).relu(), (1, 1, 1)),
    "shared_layer": (lambda m, x, r: (m.bn(x) + m.bn(r)).relu(), (2, 1, 1)),
    "chain": (lambda m, x, r: m.gn(m.bn(x).relu()).relu().sigmoid(), (2, 0, 2)),
    "add_after_activation": (lambda m, x, r: m.bn(x).relu() + r, (1, 0, 1)),
    "two_adds": (lambda m, x, r: (m.bn(x) + r + x).relu(), (1, 1, 0)),
    "norm_used_twice": (lambda m, x, r: ((z := m.bn(x)).relu(), z), (1, 0, 0)),
    "sum_used_twice": (lambda m, x, r: ((z := m.bn(x) + r).relu(), z), (1, 1, 0)),
    "added_to_itself": (lambda m, x, r: ((z := m.bn(x)) + z).relu(), (1, 0, 0)),
    "alpha": (lambda m, x, r: torch.add(m.bn(x), r, alpha=2).relu(), (1, 0, 0)),
    "scalar": (lambda m, x, r: (m.bn(x) + 1).relu(), (1, 0, 0)),
    "broadcast": (lambda m, x, r: (m.bn(x) + r[0]).relu(), (1, 0, 0)),
    "other_dtype": (lambda m, x, r: m.bn(x).add_(r.float()).relu(), (1, 0, 0)),
    "other_clamp": (lambda m, x, r: F.hardtanh(m.bn(x), 0, 5), (1, 0, 0)),
    "other_activation": (lambda m, x, r: F.softplus(m.bn(x) + r), (1, 1, 0)),
} | {
    function.__name__: (function, expected)
    for function, expected in [
        (results_ignored, (1, 1, 1)),
        (projection, (2, 1, 1)),
        (into_a_convolution, (1, 1, 0)),
        (into_an_input, (1, 0, 0)),
        (into_a_viewed_residual, (1, 0, 0)),
        (viewed_before, (1, 0, 0)),
        (input_overwritten, (1, 0, 0)),
        (residual_overwritten_between, (1, 0, 0)),
        (residual_overwritten_later, (1, 1, 1)),
        (statistics_read_between, (1, 0, 0)),
        (grad_mode_changes, (1, 0, 0)),
        (history_kept_under_no_grad, (1, 0, 0)),
        (other_layout, (1, 0, 0)),
        (channels_last, (3, 2, 2)),
    ]
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(caplog, name, converted):
    check(caplog, *PATTERNS[name], converted)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x, r: m.bn(x, residual=r).relu(), (1, 0, 1)),
        (lambda m, x, r: m.bn(x, residual=r) + x, (1, 0, 0)),
        (lambda m, x, r: m.bn(x, activation="silu").relu(), (1, 0, 0)),
        (lambda m, x, r: m.bn(x, mask=r[:, 0] > 0).sigmoid(), (0, 0, 0)),
        (lambda m, x, r: m.gn(x.movedim(1, 3), channel_dim=-1).relu(), (1, 0, 1)),
    ],
)
def test_calls_that_already_have_arguments(caplog, function, expected):
    eager = torchnorm.convert(randomised(Case(function)))
    model = copy.deepcopy(eager)
    torch.testing.assert_close(observe(compiled(model), model), observe(eager, eager))
    assert found(caplog) == [expected]


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("inner", [None, "aot_eager"])
def test_a_batch_norm_in_a_checkpoint_counts_once(caplog, inner, converted):
    def block(m, x, r):
        y = (m.bn(x) + r).relu()
        return y if inner else F.dropout(y)  # whose second pass must draw the same numbers

    stock = randomised(Case(block))
    model = copy.deepcopy(stock)
    model.function = lambda *inputs: checkpoint(block, *inputs, use_reentrant=False)
    call = compiled(torchnorm.convert(model) if converted else model, inner)
    torch.testing.assert_close(observe(call, model), observe(stock, stock))
    assert found(caplog) == [(1, 1, 1)]


@pytest.mark.parametrize("inner", [None, "aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("activation", [F.silu, F.leaky_relu])
def test_the_caller_may_overwrite_the_residual(caplog, inner, activation):
    def then_overwrite(block):
        return lambda x, r: r.add_(block(x, r))

    stock = randomised(Case(lambda m, x, r: activation(m.bn(x) + r)))
    model = copy.deepcopy(stock)
    got = observe(then_overwrite(compiled(model, inner)), model)
    torch.testing.assert_close(got, observe(then_overwrite(stock), stock))
    assert found(caplog) == [(1, 1, 1)]


def test_a_call_that_only_torch_accepts_is_left_to_torch(caplog):
    def function(m, x, r):
        return F.batch_norm(x, m.bn.running_mean, m.bn.running_var, training=True, momentum=2.0)

    check(caplog, function, (0, 0, 0))


def test_a_float32_residual_promotes_under_autocast(caplog):
    model = Case(lambda m, x, r: (m.other(m.conv(m.bn(m.conv(x)).relu())) + r).relu())
    x, model.conv.bias = torch.randn(3, 4, 5, 5), None
    with torch.autocast("cpu"):
        y, expected = compiled(model, "aot_eager")(x, x), torchnorm.convert(model)(x, x)
    torch.testing.assert_close(y, expected)
    assert y.dtype == torch.float32 and found(caplog) == [(2, 0, 1)]


def test_guards_follow_hooks_branches_and_modes(caplog):
    def function(m, x, r):
        z = m.bn(x)
        return z.relu() if m.rectify else z.sigmoid() + r

    stock, seen = randomised(Case(function)), []
    model = copy.deepcopy(stock)
    for twin in (stock, model):
        twin.rectify = True
        twin.bn.register_forward_hook(lambda m, _, z: seen.append(z) if not m.training else None)
    call = compiled(model)
    for change in (id, lambda m: setattr(m, "rectify", False), nn.Module.eval):
        change(stock), change(model)
        torch.testing.assert_close(observe(call, model), observe(stock, stock))
    torch.testing.assert_close(*seen)
    assert found(caplog) == [(1, 0, 1), (1, 0, 1), (1, 0, 0)]


@pytest.mark.parametrize("converted", [False, True])
def test_dynamic_shapes_compile_once(caplog, converted):
    stock = randomised(Case(lambda m, x, r: m.act(m.bn(x) + r)))
    stock.act = nn.ReLU6()
    model = copy.deepcopy(stock)
    call = compiled(torchnorm.convert(model) if converted else model, dynamic=True, fullgraph=True)
    for shape in [(3, 4, 5, 6), (7, 4, 2, 9)]:
        x, r = torch.randn(2, *shape, dtype=torch.float64).unbind()
        torch.testing.assert_close(call(x.clone(), r.clone()), stock(x, r))
    assert found(caplog) == [(1, 1, 1)]
    stock.bn.eps = model.bn.eps = stock.act.max_val = model.act.max_val = 0.5
    torch.testing.assert_close(call(x.clone(), r.clone()), stock(x, r))


def test_a_cumulative_average():
    model = randomised(nn.Sequential(nn.BatchNorm2d(3, momentum=None), nn.ReLU()))
    assert_trains_alike(model, compiled)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Conv2d(8, 2, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.branch(x)).relu())


def test_inductor_is_the_default_and_no_tensor_changes_layout_for_us():
    def compile_(model):
        return torch.compile(model, backend=backend, fullgraph=True)

    model = randomised(Residual())
    assert_trains_alike(model, compile_)

    call, x = compile_(model), torch.randn(4, 3, 9, 9, dtype=torch.float64)
    call(x).sum().backward()
    with torch.profiler.profile() as profile:
        call(x).sum().backward()
    ours = [
        e
        for e in profile.events()
        if e.name.startswith(("torchnorm::norm_forward", "torchnorm::norm_backward"))
    ]
    children = {child.name for event in ours for child in event.cpu_children}
    assert len(ours) == 4 and "aten::contiguous" not in children


def test_mode_and_options_reach_the_inner_backend():
    received = []

    def inner(graph, inputs, **keywords):
        received.append(keywords)
        return graph

    model, x = small_network(), torch.randn(4, 3, 9, 9)
    call = torch.compile(model, backend=backend, options={"inner": inner, "level": 3})
    assert kernel_calls(lambda: call(x)) == 3
    assert received == [{"options": {"level": 3}}]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"inner": "nonesuch"}}, "nonesuch"),
        ({"options": {"inner": 3}}, "inner must be .* got 3"),
        ({"options": {"inner": None, "max_autotune": True}}, "inner=None and .*max_autotune"),
        ({"options": {"nonesuch": True}}, "Unexpected optimization option nonesuch"),
        ({"mode": "nonesuch"}, "nonesuch"),
    ],
)
def test_bad_options_change_nothing(keywords, message):
    layer = nn.BatchNorm1d(3)
    with pytest.raises(RuntimeError, match=message):
        torch.compile(nn.Sequential(layer), backend=backend, **keywords)(torch.randn(4, 3))
    assert layer.num_batches_tracked == 0


@pytest.mark.skipif(
    not list(importlib.metadata.distributions(name="torchnorm-fused")), reason="not installed"
)
def test_torch_finds_the_backend_by_name(caplog):
    call = torch.compile(small_network(), backend="torchnorm", options={"inner": None})
    call(torch.randn(4, 3, 9, 9))
    assert found(caplog) == [(3, 0, 2)]
