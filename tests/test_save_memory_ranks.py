"""save_memory under DDP, FSDP and SyncBatchNorm."""

import contextlib

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchnorm
from tests.ranks import World
from tests.test_save_memory import SHAPE, by_backend, made, optimized, residual


def check_ranks(rank):
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(2, *SHAPE)[rank]

    def by_block(model):
        fully_shard(model[1], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def flat(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def train(call, parameters):
        optimizer, loss = torch.optim.SGD(parameters, lr=0.1), call(x).square().mean()
        with torch.profiler.profile() as profile:
            loss.backward()
        optimizer.step()
        names = [event.name for event in profile.events()]
        sent = sorted(name for name in names if name.startswith("gloo:"))
        return call(x).detach(), sent, names.count("torchnorm::forward")

    def wrapped(wrap):
        return lambda model, save_memory: (call := wrap(optimized(model, save_memory)), call)

    def compiled(model, save_memory):
        return by_backend("aot_eager")(model, save_memory), model

    for prepare in (*map(wrapped, (DistributedDataParallel, by_block, flat)), compiled):
        results = []
        for save_memory in (False, True):
            model = torchnorm.convert(made(lambda: residual(1)), sync=True)
            call, owner = prepare(model, save_memory)
            results.append(train(call, owner.parameters()))
        (y, sent, _), (same_y, same_sent, rebuilds) = results
        assert torch.equal(y, same_y) and sent == same_sent and rebuilds > 0, (prepare, results)


def test_two_ranks_send_the_same_collectives(tmp_path):
    with contextlib.closing(World(2, tmp_path)) as world:
        world.run(check_ranks)
