"""See how a call would be divided, and choose the CUDA strategy."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchnorm import _C
from torchnorm._core import backends, checks, layout

__all__ = ["STRATEGIES", "Plan", "plan", "strategy"]

STRATEGIES = tuple(name for name in _C.strategies if name not in ("default", "any"))


@dataclass(frozen=True)
class Plan:
    """The input is cut into `slabs` of `slab_channels` channels, and each slab into `parts`."""

    strategy: str
    slabs: int
    slab_channels: int
    parts: int
    workers: int  # CPU threads, or CUDA blocks
    block_threads: int
    shared_bytes: int
    on_chip: float  # the share of the input that a CUDA kernel reads only once


def plan(
    input: Tensor,
    *,
    backward: bool = False,
    groups: int = 0,
    masked: bool = False,
    channel_dim: int = 1,
    residual: bool = False,
) -> Plan:
    """The plan for a training pass over `input`: BatchNorm's, or GroupNorm's with `groups`.

    With `residual`, the pass adds one before a ReLU. Under torch.backends.cudnn.benchmark, this is
    the plan that was timed fastest, once such a pass has run.
    """
    channel_dim = checks.channel_axis(input, channel_dim, grouped=groups != 0)
    if not (input.is_cpu or input.is_cuda):
        raise ValueError(f"input must be on the CPU or a CUDA device, got {input.device}")
    if cause := backends.obstacle(input.device):
        raise RuntimeError(
            f"there is no plan, as the kernels cannot run on {input.device}: {cause}"
        )
    backends.look_for_collectives()
    dense = torch.empty_like(input, device="meta", memory_format=layout.memory_format(input))
    with torch.cuda.device_of(input):
        return Plan(
            **_C.plan(
                input.is_cuda,
                input.get_device(),
                dense.shape,
                dense.stride(),
                dense.element_size(),
                channel_dim,
                groups or None,
                masked,
                backward,
                residual and not backward,
                residual,
            )
        )


@contextlib.contextmanager
def strategy(name: str) -> Iterator[None]:
    """Sets the CUDA strategy of all threads, for the passes that run inside the block.

    "two_pass", "block", "cluster" or "grid" is used wherever it can run, and "two_pass" elsewhere.
    "any" lets the planner choose among all four. So does "default", but it leaves out "grid" once
    torch.distributed has a group of several processes whose backend is not gloo.
    """
    if name not in _C.strategies:
        raise ValueError(f"strategy must be one of {', '.join(_C.strategies)}, got {name!r}")
    previous = _C.exchange_strategy(_C.strategies.index(name))
    try:
        yield
    finally:
        _C.exchange_strategy(previous)
