"""The two collectives of SyncBatchNorm. Every route uses these, with float64 buffers."""

from typing import Any

import torch
from torch import Tensor

from torchnorm._core import compat
from torchnorm._core.call import Ranks


def gather(statistics: Tensor, ranks: Ranks) -> Tensor:
    """From each rank's (channels, 3) to (ranks, channels, 3)."""
    return compat.all_gather(statistics.unsqueeze(0), ranks.group_name, ranks.size)


def add_up(totals: Tensor, ranks: Ranks) -> Tensor:
    return compat.all_sum(totals, ranks.group_name)


class AddUp(torch.autograd.Function):
    """add_up, differentiable to any order."""

    @staticmethod
    def forward(ctx: Any, totals: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return add_up(totals.contiguous(), ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return AddUp.apply(grad, ctx.ranks), None
