"""An optimised model under DDP and FSDP, in two real processes."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchnorm
from tests.ranks import World
from tests.training import randomised
from torchnorm.optimization import fusion_notes


def network():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(2)]
    return randomised(nn.Sequential(*blocks))


def train(call, rows):
    torch.manual_seed(1)
    optimizer, outputs = torch.optim.SGD(call.parameters(), lr=0.1), []
    for x in torch.randn(3, 4, 4, 3, 3, dtype=torch.float64):
        optimizer.zero_grad()
        outputs.append(call(x[rows]))
        (outputs[-1] - x[rows]).square().mean().backward()
        optimizer.step()
    return torch.stack(outputs).detach()


def check(rank):
    mesh, mine = init_device_mesh("cpu", (2,)), slice(2 * rank, 2 * rank + 2)

    def by_block(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def flat(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    for wrap in (DistributedDataParallel, by_block, flat):
        model = torchnorm.optimize(network())
        torch.testing.assert_close(train(wrap(model), mine), train(wrap(network()), mine))
        assert all(note.endswith("relu") for note in fusion_notes(model).values()), wrap

    model = torchnorm.optimize(torchnorm.convert(network(), sync=True))
    whole = train(network(), slice(None))[:, mine]
    torch.testing.assert_close(train(DistributedDataParallel(model), mine), whole)
    assert all(note.endswith("relu") for note in fusion_notes(model).values())


@pytest.fixture
def world(tmp_path):
    world = World(2, tmp_path)
    yield world
    world.close()


def test_two_ranks(world):
    world.run(check)
