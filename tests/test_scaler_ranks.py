"""Three processes merge their fits, fail together, and keep their fits under torch's wrappers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.nn.parallel import DistributedDataParallel

from tests.ranks import World
from tests.scaler_cases import MAKERS, assert_near, assert_same_state, table, textbook
from torchnorm.scalers.checkpoint import LoadPlanner

each_name = pytest.mark.parametrize("name", MAKERS)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(3, tmp_path_factory.mktemp("ranks"))
    yield world
    world.close()


def merge_fits(rank, name):
    make, pair = MAKERS[name], dist.new_group([1, 2])
    x, world = table(), dist.group.WORLD
    own = x[:150].split([0, 1, 149])[rank]
    scaler = make().fit(own.split(40), process_group=world)
    assert_near(scaler(x), textbook(scaler, x[:150], x))
    scaler.partial_fit(x[150:].chunk(3)[rank], process_group=world)
    assert scaler.n_samples_seen_.tolist() == [200] * 5
    assert_near(scaler(x), textbook(scaler, x))

    before = copy.deepcopy(scaler.state_dict())
    gathered = [None] * 3
    dist.all_gather_object(gathered, before)
    assert_same_state(gathered[0], before)

    for data, message in [
        (x * torch.inf if rank == 1 else x, "infinity"),
        ("train.csv" if rank == 2 else x, "got str"),
        (x[:, :4] if rank == 1 else x, "like the other ranks' data"),
        (x[:0], "no data"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            scaler.fit(data, process_group=world)
        assert_same_state(scaler.state_dict(), before)

    if rank > 0:
        y = make().fit_transform(x.chunk(2)[rank - 1], process_group=pair)
        assert_near(y, textbook(scaler, x).chunk(2)[rank - 1])


@each_name
def test_ranks_merge_their_fits(world, name):
    world.run(merge_fits, name)


def model_of(scaler):
    return nn.Sequential(scaler, nn.Linear(5, 2))


def wrap_in_ddp(rank, name):
    x = table()
    fitted = MAKERS[name]().fit(x)
    # What each rank fits, and whether it does so after wrapping. The first with a fit has x's.
    for data, late in [
        ([x, None, None], False),
        ([x, None, None], True),
        ([None, None, x], False),
        ([x, x[:, :3], x + 1], False),
        ([x, x * 2, x + 1], False),
    ]:
        model = model_of(MAKERS[name]())
        wrapped = DistributedDataParallel(model) if late else None
        if data[rank] is not None:
            model[0].fit(data[rank])
        wrapped = wrapped or DistributedDataParallel(model)
        for _ in range(2):
            wrapped(x).sum().backward()
            assert_same_state(model[0].state_dict(), fitted.state_dict())

    with pytest.raises(RuntimeError, match="not fitted"):
        DistributedDataParallel(model_of(MAKERS[name]()))(x)
    own = model_of(MAKERS[name]().fit(x + rank))
    DistributedDataParallel(own, broadcast_buffers=False)(x)
    assert_near(own[0](x + rank), fitted(x))


@each_name
def test_ddp_gives_every_rank_the_fit(world, name):
    world.run(wrap_in_ddp, name)


def wrap_in_fsdp(rank, name):
    x = table() + 1000
    scaler = MAKERS[name]().fit(x)
    before = copy.deepcopy(scaler.state_dict())
    policy = fsdp.MixedPrecision(buffer_dtype=torch.bfloat16)
    model = fsdp.FullyShardedDataParallel(
        model_of(scaler), device_id=torch.device("cpu"), mixed_precision=policy
    )
    model(x).sum().backward()
    assert_near(scaler(x), textbook(scaler, x))
    assert_same_state(scaler.state_dict(), before)


@each_name
def test_fsdp_does_not_cast_the_fit(world, name):
    world.run(wrap_in_fsdp, name)


def restore(rank, folder):
    def build():
        return model_of(MAKERS["zca"]())

    first = build()
    first[0].fit(table())
    whole = copy.deepcopy(first.state_dict())
    dcp.save(states.get_model_state_dict(DistributedDataParallel(first)), checkpoint_id=folder)

    for wrap in (DistributedDataParallel, fsdp.fully_shard):
        second = build()
        wrapped = wrap(second)
        state = states.get_model_state_dict(wrapped)
        dcp.load(state, checkpoint_id=folder, planner=LoadPlanner())
        states.set_model_state_dict(wrapped, state)
        assert_same_state(second[0].state_dict(), first[0].state_dict())

    third = build()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(third, whole if rank == 0 else {}, options=options)
    assert_same_state(third.state_dict(), first.state_dict())


def test_distributed_checkpoints_of_wrapped_models(world, tmp_path):
    world.run(restore, tmp_path)
