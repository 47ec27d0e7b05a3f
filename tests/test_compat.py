"""Each private name of torch's still means what torchnorm/_core/compat.py takes it to mean."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, graph
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchnorm
from torchnorm._core import compat


def test_no_other_file_names_a_private_module_of_torchs():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\b\S* import .*\b_[a-zA-Z]")
    files = Path(torchnorm.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["compat.py"]


def answer(question, run):
    """What `question` gives inside a function of one tensor that `run` calls."""
    answers = []
    run(lambda x: answers.append(question()) or x.sin().sum())
    return answers[0]


def under(context):
    def run(function):
        with context():
            function(torch.ones(2))

    return run


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("question", "run"),
    [
        *(
            (question, under(lambda: FlopCounterMode(display=False)))
            for question in (compat.dispatch_modes, compat.is_watched)
        ),
        *(
            (question, lambda f: func.grad(f)(torch.ones(2)))
            for question in (compat.is_transforming, compat.is_watched, compat.is_in_torch_func)
        ),
        (compat.is_transforming, under(forward_ad.dual_level)),
        (compat.is_watched, under(forward_ad.dual_level)),
        (compat.is_watched, lambda f: torch.jit.trace(f, torch.ones(2))),
        (compat.is_profiling, under(torch.profiler.profile)),
        (
            compat.is_exporting,
            lambda f: torch.export.export(
                type("M", (nn.Module,), {"forward": lambda _, x: f(x)})(), (torch.ones(2),)
            ),
        ),
        (compat.inductor_is_freezing, under(lambda: torch._inductor.config.patch(freezing=True))),
    ],
)
def test_who_is_watching(question, run):
    import torch._inductor.config  # noqa: F401

    assert not question() and answer(question, run)
    if question is not compat.inductor_is_freezing:
        assert compat.is_plain_training() and not answer(compat.is_plain_training, run)


def test_stepping_outside():
    def outside():
        with compat.outside_torch_func():
            return torch._C._functorch.is_functorch_wrapped_tensor(torch.ones(1) + 1)

    assert not answer(outside, lambda f: func.grad(f)(torch.ones(2)))
    with torch.device("meta"), compat.without_function_modes():
        assert torch.ones(1).is_cpu


def test_kinds_of_tensor():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(compat.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    func.grad(lambda t: seen.append(t) or t.sum())(torch.ones(2))
    assert seen[0] and not compat.is_batched_gradient(x)
    assert compat.unwrap_if_escaped(seen[1]).data_ptr() and compat.unwrap_if_escaped(x) is x
    assert compat.is_lazy_zero(torch._efficientzerotensor(2)) and not compat.is_lazy_zero(x)
    with FakeTensorMode():
        fake = torch.ones(2)
        assert compat.is_traced(fake) and not compat.is_traced(TwoTensor(fake, fake))
    assert not compat.is_traced(x) and not compat.only_carries_metadata(fake)
    assert compat.only_carries_metadata(x.as_subclass(type("Tagged", (torch.Tensor,), {})))


def test_autograd():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: seen.append(compat.backward_keeps_graph()) or g * 2)

    x, seen, number = torch.ones((), requires_grad=True), [], compat.next_sequence_number()
    y = compat.quick_apply(Double)(x)
    assert y.grad_fn._sequence_nr() == number == compat.next_sequence_number() - 1
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False] and x.grad == 4
    assert compat.any_requires_grad(None, x) and not compat.any_requires_grad(None, x.grad)
    version = x._version
    compat.increment_versions((x,))
    assert x._version == version + 1


def test_saved_tensor_hooks():
    assert compat.hooks_module() is None and compat.is_outside_checkpoints()
    assert answer(compat.hooks_module, under(graph.save_on_cpu)) == "torch.autograd.graph"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_two_passes(reentrant):
    seen = []

    def look(x):
        seen.append((compat.start_of_repeated_pass(), compat.hooks_module()))
        assert not compat.is_outside_checkpoints() and not compat.is_plain_training()
        return x.sin()

    def block(x):
        y = look(x)
        if y.requires_grad:
            y.register_hook(lambda grad: look(grad) * 1)
        return y

    number = compat.next_sequence_number()
    checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    hooks = None if reentrant else "torch.utils.checkpoint"
    first, *later = seen
    assert first == (None, hooks)
    assert set(later) == {(number if reentrant else -1, hooks), (None, None)}


def test_modules():
    layer = nn.BatchNorm1d(2)
    assert isinstance(layer, compat.BatchNormBase)
    assert isinstance(nn.InstanceNorm1d(2), compat.InstanceNormBase)
    for _ in ("as it is", "parametrised"):
        names = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        expected = tuple(getattr(layer, name) for name in names)
        torch.testing.assert_close(compat.batch_norm_tensors(layer), expected)
        torch.testing.assert_close(compat.weight_and_bias(layer), expected[:2])
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())
    assert compat.own_buffers(layer)["running_mean"] is layer.running_mean
    assert not compat.has_hooks(layer)
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        own = getattr(layer, f"register_{kind}_hook")
        for register in (own, getattr(nn.modules.module, f"register_module_{kind}_hook")):
            with register(lambda *_: None):
                assert compat.has_hooks(layer)


def test_distributed(tmp_path):
    for attempt in range(2):  # the table of groups must outlast a group
        dist.init_process_group("gloo", f"file://{tmp_path}/{attempt}", rank=0, world_size=1)
        try:
            ((group, (backend, _)),) = compat.process_groups.items()
            assert group is dist.group.WORLD and backend == "gloo"
            x = torch.rand(1, 3)
            assert torch.equal(compat.all_gather(x, group.group_name, 1), x)
            assert torch.equal(compat.all_sum(x, group.group_name), x)
        finally:
            dist.destroy_process_group()
        assert not compat.process_groups


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_is_labelled_as_torchs(strict):
    def labels(package):
        model = nn.Sequential(package.BatchNorm2d(2), nn.ReLU(), package.GroupNorm(1, 2))
        graph = torch.export.export(model, (torch.ones(2, 2, 2, 2),), strict=strict).graph
        calls = (node for node in graph.nodes if node.op == "call_function")
        return [(node.target, list(node.meta["nn_module_stack"].values())) for node in calls]

    assert labels(torchnorm) == labels(nn)
