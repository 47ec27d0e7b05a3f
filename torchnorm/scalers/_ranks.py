"""Passes fits between the ranks of a process group, and failures too, so that no rank hangs."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")


def from_each(work: Callable[[], T], group: Any) -> Iterator[T]:
    """Every rank's result, one at a time, in rank order. If any rank fails, all raise."""
    result, error = None, None
    try:
        result = work()
    except Exception as caught:
        error = caught
    reports: list[str | None] = [None] * dist.get_world_size(group)
    own = None if error is None else f"{type(error).__name__}: {error}"
    dist.all_gather_object(reports, own, group)
    if error is not None:
        raise error
    for rank, report in enumerate(reports):
        if report is not None:
            raise RuntimeError(f"the fit failed on rank {rank} of the process group: {report}")
    for rank in range(len(reports)):
        yield _broadcast(cast(T, result), rank, group)


def from_first(work: Callable[[], T], group: Any) -> T:
    """What the first rank alone computes."""
    first = dist.get_rank(group) == 0
    results: list[Any] = list(from_each(lambda: work() if first else None, group))
    return results[0]


def even_out(scaler: Any, group: Any) -> None:
    """If the ranks' fits differ in size, all take that of the first rank that has one."""
    sizes: list[Any] = [None] * dist.get_world_size(group)
    own = [tuple(buffer.shape) for buffer in scaler.buffers()] if scaler.is_fitted else None
    dist.all_gather_object(sizes, own, group)
    if any(other != own for other in sizes):
        source = next(rank for rank, shapes in enumerate(sizes) if shapes)
        state = {key: tensor.cpu() for key, tensor in scaler.state_dict().items()}
        scaler.load_state_dict(_broadcast(state, source, group))


def _broadcast(value: T, source: int, group: Any) -> T:
    message = [value]
    dist.broadcast_object_list(message, group=group, group_src=source)
    return message[0]
