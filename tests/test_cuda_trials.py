"""With torch.backends.cudnn.benchmark on, plans are chosen by timing: here by a pretend clock."""

import copy
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchnorm
from benchmarks.suites import RESNET50
from benchmarks.timing import peak_bytes
from tests import emulator
from tests.conftest import backend
from tests.emulator import new_gpu
from tests.oracle import check, padded, random
from tests.test_cuda_kernels import two_gradients, two_norms
from tests.test_cuda_strategies import unallocated
from torchnorm._core import kernels
from torchnorm._core.call import Operands, Running, Settings
from torchnorm.tuning import plan, strategy

SHAPE = (16, 16, 12, 12)


@pytest.fixture(autouse=True)
def _benchmarking(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with backend("emulated-any"):
        yield


def strategy_of(launch):
    if launch.clustered or launch.cooperative:
        return "cluster" if launch.clustered else "grid"
    return "two_pass" if launch.epilogue < 0 else "block"  # which stands for any second pass too


def favouring(name):
    return lambda launch: 1 if strategy_of(launch) in (name, "block") else 50


def only_grid(launch):
    return 1 if launch.cooperative else 50


def launches_of(settings, step, clock=lambda launch: 1):
    with emulator.recorded(settings, clock) as launches:
        step()
    return launches


@pytest.mark.parametrize("name", ["cluster", "grid"])
def test_the_fastest_plan_wins_and_is_remembered(name):
    settings, layer = new_gpu(emulator.H100, dry=True), torchnorm.BatchNorm(128)
    x = unallocated((32, 128, 28, 28)).requires_grad_()

    def step():
        torch.autograd.grad(layer(x), x, x)

    launches_of(settings, step, lambda launch: 1 if strategy_of(launch) == name else 50)
    assert plan(x).strategy == plan(x, backward=True).strategy == name
    waits = settings.waits

    def in_a_new_thread():
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()

    assert [strategy_of(launch) for launch in launches_of(settings, in_a_new_thread)] == [name] * 2
    assert settings.waits == waits > 0


def test_a_pass_with_a_residual_has_a_winner_of_its_own():
    settings, x = new_gpu(emulator.H100, dry=True), unallocated((32, 128, 28, 28)).requires_grad_()
    y = []
    launches_of(settings, lambda: y.append(torchnorm.BatchNorm(128)(x, "relu", x)), only_grid)
    launches_of(settings, lambda: torch.autograd.grad(y, x, x), only_grid)
    for backward in (False, True):
        assert plan(x, backward=backward, residual=True).strategy == "grid"
        assert plan(x, backward=backward).strategy != "grid"


def test_the_planners_choice_wins_a_near_tie():
    settings, x = new_gpu(emulator.H100, dry=True), unallocated((32, 128, 28, 28))
    planned, layer = plan(x), torchnorm.BatchNorm(128)
    launches_of(settings, lambda: layer(x), lambda launch: 100 + (launch.blocks == planned.workers))
    assert settings.waits > 0 and plan(x) == planned


def test_one_disturbed_round_does_not_decide():
    settings, x = new_gpu(emulator.H100, dry=True), unallocated((32, 128, 28, 28))
    assert plan(x).strategy != "grid"

    def clock(launch):
        return 5 if not launch.cooperative else 1000 if settings.waits == 0 else 1

    launches_of(settings, lambda: torchnorm.BatchNorm(128)(x), clock)
    assert plan(x).strategy == "grid"


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", ["two_pass", "cluster", "grid"])
def test_results_are_right_after_a_search(name, last):
    settings, x = new_gpu(), random(SHAPE, "cpu", torch.bfloat16, last)
    with emulator.recorded(settings, favouring(name)):
        check(x, activation="relu", residual=x)
        check(x, training=False)
        check(x, groups=4, activation="prelu", mask=padded(x)[1])
        two_gradients(x)
        two_norms(x)
    assert settings.waits > 0


def test_a_third_launch_is_only_a_candidate():
    settings, x = new_gpu(), random(SHAPE, "cpu", last=True)

    def clock(launch):  # for the third launch to win, it has to give time back
        return -10 if launch.kernel.startswith("finalise") else 20

    with strategy("two_pass"):
        launches_of(settings, lambda: check(x), clock)
        assert len(launches_of(settings, lambda: check(x))) == 6
        torch.backends.cudnn.benchmark = False
        assert len(launches_of(settings, lambda: check(x))) == 4


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_search_changes_no_statistic_and_no_gradient(momentum, checkpointed):
    settings, x = new_gpu(), random(SHAPE, "cpu").requires_grad_()
    first = torchnorm.BatchNorm(SHAPE[1], momentum=momentum)
    results = []
    for layer in (first, copy.deepcopy(first)):  # the second finds the winners
        y = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], x)
        results.append((y, gradients, layer.state_dict(), settings.waits))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert first.num_batches_tracked == 1 and settings.waits > 0


def test_an_input_that_is_overwritten_gets_no_trial():
    settings, x = new_gpu(), random(SHAPE, "cpu")
    expected = (x - 3) / 2
    running = Running(torch.full((SHAPE[1],), 3.0), torch.full((SHAPE[1],), 4.0))
    kernels.forward(Operands(x), Settings(0.0, batch_statistics=False), running, overwrites=True)
    torch.testing.assert_close(x, expected)
    assert settings.launches == 1


@pytest.mark.parametrize(
    ("shape", "groups"), [((64, 256, 14, 14), 0), ((2, 2048, 2, 2), 0), ((64, 512, 2, 2), 32)]
)
@pytest.mark.parametrize("last", [False, True])
def test_a_search_needs_at_most_an_outputs_memory(shape, groups, last):
    new_gpu(emulator.H100, dry=True)
    layer = torchnorm.GroupNorm(groups, shape[1]) if groups else torchnorm.BatchNorm(shape[1])
    x = unallocated(shape, last).requires_grad_()

    def step():
        torch.autograd.grad(layer(x), [x, layer.weight], x)

    searching = peak_bytes(step)
    torch.backends.cudnn.benchmark = False
    assert searching - peak_bytes(step) <= x.nbytes


@pytest.mark.parametrize("flag", ["benchmark off", "cudnn deterministic", "deterministic"])
def test_these_settings_keep_to_the_planners_choice(flag, monkeypatch, request):
    settings, layer = new_gpu(emulator.H100, dry=True), torchnorm.BatchNorm(128)
    known, new = unallocated((32, 128, 28, 28)), unallocated((8, 128, 28, 28))
    planned = plan(known)
    launches_of(settings, lambda: layer(known), only_grid)
    assert plan(known) != planned
    if flag == "deterministic":
        torch._C._set_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch._C._set_deterministic_algorithms(False))
    elif flag == "benchmark off":
        torch.backends.cudnn.benchmark = False
    else:
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    first, _ = launches_of(settings, lambda: (layer(known), layer(new)))
    assert (strategy_of(first), first.blocks) == (planned.strategy, planned.workers)


def test_a_capture_uses_a_known_winner_and_leaves_the_search_for_later():
    settings, layer = new_gpu(emulator.H100, dry=True), torchnorm.BatchNorm(128)
    x = unallocated((32, 128, 28, 28))
    for capturing, searches, cooperative in [(1, False, False), (0, True, True), (1, False, True)]:
        settings.capturing = capturing
        launches = launches_of(settings, lambda: layer(x), only_grid)
        assert (len(launches) > 1, launches[-1].cooperative) == (searches, cooperative)


def test_a_refused_plan_does_not_win():
    settings, x = new_gpu(refuse=True), random(SHAPE, "cpu", last=True)
    launches_of(settings, lambda: check(x))
    assert plan(x).strategy in ("block", "two_pass")


def test_a_strategy_that_is_forced_or_left_out_stays_so():
    settings, layer = new_gpu(emulator.H100, dry=True), torchnorm.BatchNorm(128)
    x = unallocated((32, 128, 28, 28))
    launches_of(settings, lambda: layer(x), only_grid)
    with strategy("cluster"):
        assert all(launch.clustered for launch in launches_of(settings, lambda: layer(x)))


def test_searching_stops_when_shapes_keep_changing():
    settings, layer = new_gpu(emulator.H100, dry=True), torchnorm.BatchNorm(64)
    searched = []
    for length in range(4000, 4600):
        waits = settings.waits
        layer(torch.empty(8, 64, length))
        searched.append(settings.waits > waits)
    assert all(searched[:10]) and not any(searched[512:])


def test_resnet50_is_searched_within_two_seconds():
    """Each of its shapes with every epilogue, at batch 256. No launch moves more than five tensors,
    and the pretend GPU moves them at a third of an H100's speed."""
    settings = new_gpu(emulator.H100, dry=True)
    for channels, side in RESNET50:
        layer = torchnorm.BatchNorm(channels)
        x, skip = (unallocated((256, channels, side, side), True).requires_grad_() for _ in "xs")
        with emulator.recorded(settings, lambda _, x=x: 5 * x.nbytes / 1e6):
            for options in ({}, {"activation": "relu"}, {"activation": "relu", "residual": skip}):
                torch.autograd.grad(layer(x, **options), x, x)
    assert 0 < settings.clock < 2e6
