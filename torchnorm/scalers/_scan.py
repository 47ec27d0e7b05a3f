"""The one pass of a fit: from data in any form, on any number of ranks, to its summary."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnorm.scalers import _blocks, _inputs, _progress, _ranks
from torchnorm.scalers._inputs import Names, Table


class Seen(NamedTuple):
    """All that a scaler keeps of some data."""

    # A named tuple of float64 tensors. Its `samples` has an entry for each feature, and its `merge`
    # gives the summary of its own data and another's.
    summary: Any
    names: Names

    def require_features(self, features: int, names: Names, source: str) -> None:
        expected = self.summary.samples.size(0)
        _inputs.require_same_features(features, names, expected, self.names, source)

    def to(self, device: torch.device | str) -> "Seen":
        return Seen(self.summary._make(tensor.to(device) for tensor in self.summary), self.names)


def join(a: Seen | None, b: Seen) -> Seen:
    if a is None:
        return b
    return Seen(a.summary.merge(b.to(a.summary.samples.device).summary), a.names or b.names)


class Scan(NamedTuple):
    """How a scaler reads data."""

    channel_dim: int
    rows_per_block: Callable[[Tensor, int], int]
    measure: Callable[[Table], Any]  # the summary of a block
    earlier: Seen | None  # says what features to expect

    def over(self, data: Any, title: str | None) -> Seen | None:
        """The summary of `data`, or None if it is empty. `title` is that of a progress bar."""
        batches: Iterable[Iterable[Table]]
        if _inputs.is_whole(data):
            batches = data = [[block] for block in self._blocks_of(data)]
        else:
            _inputs.require_batches(data)
            batches = (self._blocks_of(_inputs.without_targets(batch)) for batch in data)
        if title:
            batches = _progress.shown(batches, title, _length(data))
        seen: Seen | None = None
        for batch in batches:
            for block in batch:
                for known, source in (self.earlier, "the earlier fit"), (seen, "the first batch"):
                    if known is not None:
                        known.require_features(block.features, block.names, source)
                with torch.inference_mode():  # which makes small operations quicker
                    seen = join(seen, Seen(self.measure(block), block.names))
        return seen

    def over_ranks(self, data: Any, title: str | None, group: Any) -> Seen | None:
        """The summary of all the ranks' data, on the CPU. Only the first rank draws a bar."""

        def own() -> Seen | None:
            seen = self.over(data, title if torch.distributed.get_rank(group) == 0 else None)
            return seen and seen.to("cpu")

        merged: Seen | None = None
        for part in filter(None, _ranks.from_each(own, group)):
            if merged is not None:
                features = len(part.summary.samples)
                merged.require_features(features, part.names, "the other ranks' data")
            merged = join(merged, part)
        return merged

    def _blocks_of(self, batch: Any) -> Iterator[Table]:
        table = _inputs.as_table(batch, self.channel_dim)
        shape = tuple(table.values.shape)
        if len(shape) < 2:
            raise ValueError(f"data to fit must have at least 2 dimensions, got shape {shape}")
        if table.features == 0 and any(shape):
            raise ValueError(
                f"got no data: 0 feature(s) (shape={shape}) while a minimum of 1 is required."
            )
        if all(shape):
            x, axis = _blocks.in_memory_order(table.values.detach(), table.axis)
            for block in _blocks.split(x, axis, self.rows_per_block(x, axis)):
                yield table._replace(values=block, axis=axis)


def _length(batches: Any) -> int | None:
    # A DataLoader has __len__ even if its data set has none.
    with contextlib.suppress(TypeError):
        return len(batches)
    return None
