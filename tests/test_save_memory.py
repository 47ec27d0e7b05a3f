"""save_memory gives the same bits as its absence, and holds less."""

import copy
import functools
import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import torchnorm
from benchmarks.timing import peak_bytes
from tests.conftest import on_each_device
from tests.training import randomised
from torchnorm._core import kernels, rebuilding
from torchnorm.compiler import backend, memory

SHAPE = (2, 4, 6, 6)
REBUILDS_IN_MIXED = 5  # its four norms, and one of them again for the concatenation


def conv(inputs=4):
    return nn.Conv2d(inputs, 4, 1)


class Block(nn.Module):
    def __init__(self, projects=False):
        super().__init__()
        self.body = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(True), conv())
        self.norm = nn.BatchNorm2d(4)
        self.skip = nn.Sequential(conv(), nn.BatchNorm2d(4)) if projects else nn.Identity()

    def forward(self, x):
        out = self.norm(self.body(x))
        out += self.skip(x)
        return out.relu_()


def residual(blocks=3):
    return nn.Sequential(conv(), *(Block(index == 0) for index in range(blocks)), conv())


class Mixed(nn.Module):
    """Each kind of norm, and each kind of step that is rebuilt with them."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([conv(), conv(), conv(), conv(8), conv(2), conv()])
        self.batch, self.dense = nn.BatchNorm2d(4), nn.BatchNorm2d(8)
        self.group, self.prelu = nn.GroupNorm(2, 4), nn.PReLU(4)
        self.instance = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)

    def forward(self, x):
        a = F.silu(self.batch(self.convs[0](x)))
        a = a * a.mean((2, 3), keepdim=True).sigmoid()
        b = self.prelu(self.group(self.convs[1](a)))
        c = F.leaky_relu(self.instance(self.convs[2](a + b)))
        d = self.convs[3](self.dense(torch.cat([b, c], 1)).relu())
        e = self.convs[4](c.chunk(2, 1)[1])
        return self.convs[5](F.interpolate(d + e, scale_factor=2.0))


def made(builder, dtype=torch.float32):
    torch.manual_seed(0)
    return randomised(builder()).to(dtype)


def optimized(model, save_memory):
    return torchnorm.optimize(model, save_memory=save_memory)


def by_backend(inner):
    def prepare(model, save_memory):
        options = {"inner": inner, "save_memory": save_memory}
        # Dynamo limits the graphs of one code object.
        call = lambda x: model(x)  # noqa: E731
        call.__code__ = call.__code__.replace()
        return torch.compile(call, backend=backend, options=options, dynamic=False)

    return prepare


@pytest.fixture(scope="module")
def traced():
    return [optimized(made(residual), save_memory) for save_memory in (False, True)]


@pytest.fixture
def pair(traced):
    """One model without the option and with it. Tracing takes a while, so tests share them."""
    for model in traced:
        model.load_state_dict(made(residual).state_dict())
    return traced


@pytest.fixture
def rebuilt(monkeypatch):
    """A weak reference to the storage of each norm's output that has been rebuilt."""
    forward, found = kernels.forward, []

    def spy(*args, **keywords):
        results = forward(*args, **keywords)
        if keywords.get("rebuilt_from") is not None:
            found.append(weakref.ref(results[0].untyped_storage()))
        return results

    monkeypatch.setattr(kernels, "forward", spy)
    return found


def alive(references):
    return sum(reference() is not None for reference in references)


def sample(shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).requires_grad_()


def outcome(model, call, x=None):
    """The output, every gradient, and the state after one step."""
    x = sample() if x is None else x
    y = call(x)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(y.float().square().sum(), leaves)
    return y.detach(), gradients, copy.deepcopy(model.state_dict())


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_option_changes_nothing(builder, prepare=optimized, run=outcome):
    models = made(builder), made(builder)
    assert_same_bits(*(run(m, prepare(m, bool(option))) for option, m in enumerate(models)))


def step_peak(call, x):
    def step():
        call(x).sum().backward()

    step()
    return peak_bytes(step)


@on_each_device
def test_the_same_bits_on_each_device(device):
    def run(model, call):
        return outcome(model.to(device), call, sample().to(device))

    assert_option_changes_nothing(lambda: nn.Sequential(residual(2), Mixed()), run=run)


@pytest.mark.parametrize("inner", [None, "aot_eager"])
def test_the_same_bits_from_the_backend(inner):
    assert_option_changes_nothing(lambda: nn.Sequential(residual(2), Mixed()), by_backend(inner))


def test_the_same_bits_under_autocast_in_channels_last_at_a_second_size(rebuilt):
    def run(model, call):
        model.to(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16):
            return [outcome(model, call, sample((n, 4, 6, 2 * n))) for n in (2, 3)]

    # The first norm's output is float32, and the convolution keeps a copy in bfloat16.
    assert_option_changes_nothing(lambda: nn.Sequential(nn.BatchNorm2d(4), Mixed()), run=run)
    assert len(rebuilt) == 2 * (1 + REBUILDS_IN_MIXED)


def test_eval_mode_and_frozen_norms(rebuilt):
    def frozen():
        model = nn.Sequential(residual(1), Mixed()).eval()
        model[0].requires_grad_(False)
        return model

    assert_option_changes_nothing(frozen)
    assert len(rebuilt) == REBUILDS_IN_MIXED  # the frozen ones keep gates and no input


@pytest.mark.parametrize("way", ["optimize", None, "aot_eager", "inductor"])
def test_it_holds_less(way):
    def plain():
        layers = [(conv(), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(5)]
        return nn.Sequential(*(layer for three in layers for layer in three), conv())

    prepare = optimized if way == "optimize" else by_backend(way)
    models, x = [made(plain), made(plain)], sample((8, 4, 32, 32))
    calls = [prepare(model, bool(option)) for option, model in enumerate(models)]
    assert_same_bits(*(outcome(model, call, x) for model, call in zip(models, calls, strict=True)))
    without, with_option = (step_peak(call, x) for call in calls)
    assert with_option <= without - 3 * x.nbytes


def test_only_the_inputs_of_norms_are_kept_and_the_users_hooks_get_each_once(pair):
    def large_tensors(model, x):
        seen = []
        with saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
            model(x)
        return sum(t.nbytes for t in seen if t.dim() == 4 and t.size(0) == len(x)) / x.nbytes

    x = sample()
    # The input, the first convolution's output for each of its two users, and 7 norms' inputs.
    assert large_tensors(pair[1], x) == 1 + 2 + 7


def test_each_output_is_rebuilt_once_and_freed_after_its_last_use(pair, rebuilt):
    for retain in (False, True):
        rebuilt.clear()
        x, left = sample(), []
        x.register_hook(lambda _, left=left: left.append(alive(rebuilt)))
        y = pair[1](x)
        with torch.profiler.profile() as profile:
            torch.autograd.grad(y.sum(), x, retain_graph=retain)
        assert len(rebuilt) == 6 and left == [0]
        assert "aten::convolution" not in {event.name for event in profile.events()}


def test_a_chain_of_residuals_is_not_held_all_at_once(rebuilt):
    def run(model, call):
        y = under(saved_tensors_hooks(lambda t: [t.detach()], list.pop))(call, sample())
        y.grad_fn.register_hook(lambda *_: left.append(alive(rebuilt)))
        return torch.autograd.grad(y.square().sum(), list(model.parameters()))

    left = []
    assert_option_changes_nothing(lambda: residual(5), run=run)
    assert left[0] == 0 and left[1] <= 2  # the fourth, and the fifth itself


def test_a_skip_connection_is_not_held_across_the_net(rebuilt):
    class Skips(Writes):
        def forward(self, x):
            skip = self.norms[0](self.first(x))
            return self.last(torch.cat([skip, self.skip(skip)]))

    model, left = optimized(Skips(None), True), []
    y = model(sample())
    y.grad_fn.register_hook(lambda *_: left.append((len(rebuilt), alive(rebuilt))))
    y.sum().backward()
    assert left == [(1, 0)] and len(rebuilt) == 2


def test_retain_graph_partial_and_double_backward(pair, rebuilt):
    def run(model):
        x, weights = sample(), list(model.parameters())
        loss = model(x).square().sum()
        partial = torch.autograd.grad(loss, model[-1].weight, retain_graph=True)
        assert alive(rebuilt) == 0
        whole = torch.autograd.grad(loss, weights, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), weights, allow_unused=True)
        return partial, whole, second

    assert_same_bits(*map(run, pair))
    assert rebuilt and alive(rebuilt) == 0


def test_a_forward_pass_alone_leaks_nothing(pair):
    def existing():
        return {value for value in gc.get_objects() if type(value) is rebuilding._Value}

    before = existing()
    gc.disable()
    try:
        y = pair[1](sample())
        values = [weakref.ref(value) for value in existing() - before]
        del y
        assert values and alive(values) == 0
    finally:
        gc.enable()


def test_a_weight_that_changes_before_backward_raises_and_a_bias_does_not(pair):
    expected, model, x = outcome(pair[0], pair[0])[1], pair[1], sample()
    y = model(x)
    with torch.no_grad():
        model[1].norm.bias.add_(1)  # which torch's layer does not keep
    assert_same_bits(torch.autograd.grad(y.square().sum(), [x, *model.parameters()]), expected)
    for changed in (model[1].norm.weight, model[2].body[0].weight, x):
        y = model(x)
        with torch.no_grad():
            changed.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


class Writes(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.norms = write, nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))
        self.first, self.skip, self.last = conv(), conv(), conv()

    def forward(self, x):
        skip = self.skip(x)
        y = self.norms[0](self.first(x)) + skip
        z = self.norms[1](x)
        self.write(z, skip)
        return self.last(y) * self.last(z)


WRITES = {
    "output": lambda z, _: z.mul_(2),
    "view": lambda z, _: z[:, 1].zero_(),
    "data": lambda z, _: z.data.mul_(2),
    "residual": lambda _, skip: skip.zero_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_the_graph(write):
    assert_option_changes_nothing(lambda: Writes(WRITES[write]))


def test_a_write_that_autograd_cannot_see_after_the_graph():
    def hooked():
        model = residual(2)
        model[1].register_forward_hook(lambda _, __, y: y.data.clamp_(max=1) is None or None)
        return model

    assert_option_changes_nothing(hooked)


def test_an_output_that_is_changed_after_it_was_saved_raises():
    class Late(Writes):
        def forward(self, x):
            z = self.norms[0](x)
            return self.last(z) + z.mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimized(Late(None), True)(sample()).sum().backward()


def under(hooks):
    def run(model, x):
        with hooks:
            return model(x)

    return run


# Each with the number of outputs that are rebuilt inside it.
SURROUNDINGS = {
    "checkpoint": (functools.partial(checkpoint, use_reentrant=False), 6),
    "reentrant": (functools.partial(checkpoint, use_reentrant=True), 6),
    "save_on_cpu": (under(save_on_cpu()), 6),
    "one unpacking": (under(saved_tensors_hooks(lambda t: [t.detach()], list.pop)), 6),
    "rounding": (under(saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float)), 0),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_inside_the_users_checkpoint_or_hooks(name, pair, rebuilt):
    surround, rebuilds = SURROUNDINGS[name]

    def run(model):
        x = sample()
        model.zero_grad()
        surround(model, x).square().sum().backward()
        return x.grad, [p.grad for p in model.parameters()], model.state_dict()

    assert_same_bits(*map(run, pair))
    assert len(rebuilt) == rebuilds


def test_offloading_that_changes_the_layout(rebuilt):
    def run(model):
        x = sample().double().contiguous(memory_format=torch.channels_last)
        return outcome(model, functools.partial(under(save_on_cpu(pin_memory=True)), model), x)

    stock, model = (made(Mixed, torch.float64) for _ in range(2))
    torch.testing.assert_close(run(optimized(model, True)), run(stock))
    assert len(rebuilt) == REBUILDS_IN_MIXED


@pytest.mark.parametrize("inner", [None, "aot_eager"])
def test_a_checkpoint_and_a_backward_pass_inside_the_compiled_function(inner):
    def run(save_memory):
        model, x = made(residual), sample()

        def step(x):
            y = checkpoint(model[2], model[1](model[0](x)), use_reentrant=False)
            model[4](model[3](y)).square().sum().backward()

        options = {"inner": inner, "save_memory": save_memory}
        torch.compile(step, backend=backend, options=options)(x)
        return x.grad, [p.grad for p in model.parameters()], model.state_dict()

    assert_same_bits(run(False), run(True))


def test_a_chain_of_a_thousand_blocks(rebuilt):
    """Dynamo would take minutes over it, so the graph is put together here."""
    graph, x, weight = torch.fx.Graph(), sample((2, 4, 2, 2)), torch.randn(4, 4, 1, 1)
    with torch._subclasses.FakeTensorMode():
        examples = [torch.empty(x.shape, requires_grad=True) for _ in range(2002)]

        def node(function, *args, **keywords):
            added = graph.create_node(*function, args, keywords)
            added.meta["example_value"] = examples.pop()
            return added

        y, w = node(("placeholder", "x")), node(("placeholder", "w"))
        for _ in range(1000):
            z = node(("call_function", torch.conv2d), y, w)
            y = node(("call_function", memory.norms.normalise), input=z, eps=1e-5, residual=y)
        graph.output(y)
    module = torch.fx.GraphModule({}, graph)
    expected = torch.autograd.grad(module(x, weight.requires_grad_()).square().sum(), weight)
    memory.rebuild_by_hooks(module)
    loss, limit = memory.under_hooks(module)(x, weight).square().sum(), sys.getrecursionlimit()
    sys.setrecursionlimit(300)
    try:
        assert_same_bits(torch.autograd.grad(loss, weight), expected)
    finally:
        sys.setrecursionlimit(limit)
    assert 1000 < len(rebuilt) < 2000  # none more than twice


def test_the_option_must_be_a_bool():
    with pytest.raises(TypeError, match="save_memory must be True or False, got 'no'"):
        torchnorm.optimize(residual(), save_memory="no")
    with pytest.raises(Exception, match="save_memory must be True or False"):
        by_backend(None)(residual(1), "no")(sample())
