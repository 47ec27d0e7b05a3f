"""What all the scalers share: fitting, and applying the fit."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from torchnorm.scalers import _blocks, _inputs, _ranks, _scan
from torchnorm.scalers._affine import is_recording
from torchnorm.scalers._fitted import Fit
from torchnorm.scalers._inputs import Names, Table
from torchnorm.scalers._scan import Seen
from torchnorm.scalers._sklearn import Transformer

S = TypeVar("S", bound="Scaler")


class Scaler(Transformer):
    """A scaler measures blocks of data, merges their summaries, and solves for its coefficients."""

    _MIN_BLOCK_ROWS: ClassVar[int] = 64  # so that merging costs less than measuring

    # What a scaler defines, besides what FittedModule asks for.

    def _measure(self, block: Table) -> Any:
        raise NotImplementedError

    def _map(self, x: Tensor, axis: int) -> Tensor:
        raise NotImplementedError

    def _unmap(self, y: Tensor, axis: int) -> Tensor:
        raise NotImplementedError

    def _outputs(self) -> int:
        return self.n_features_in_

    def _rows_to_measure(self, x: Tensor, axis: int) -> int:
        return _blocks.rows_per_block(x, axis, self._MIN_BLOCK_ROWS)

    def _maps_at_once(self, x: Tensor, axis: int, working: torch.dtype) -> bool:
        """Whether mapping `x` takes one kernel and no temporary."""
        return working == x.dtype

    # Fitting.

    def fit(
        self: S, data: Any, y: Any = None, *, process_group: Any = None, progress: bool = True
    ) -> S:
        """Replaces the fit, in one pass over `data`. If that fails, the earlier fit stands.

        Args:
            data: a tensor, array or frame, or an iterable of these or of (x, y) batches.
            y: ignored, as in scikit-learn.
            process_group: every rank of it must call this, and gets the fit of all their data.
            progress: whether to draw a bar once the pass has taken two seconds.
        """
        self._learn(None, data, process_group, progress)
        return self

    def partial_fit(
        self: S, data: Any, y: Any = None, *, process_group: Any = None, progress: bool = True
    ) -> S:
        """Adds `data` to the fit. The arguments are those of `fit`."""
        earlier = Seen(self._summary(), self.feature_names_in_) if self.is_fitted else None
        self._learn(earlier, data, process_group, progress)
        return self

    def fit_transform(
        self, data: Any, y: Any = None, *, process_group: Any = None, progress: bool = True
    ) -> Any:
        """`fit`, then `transform`. `data` is one tensor, array or frame."""
        if not _inputs.is_whole(data):
            raise TypeError(
                f"fit_transform takes a tensor, an array or a DataFrame, got {type(data).__name__}"
                "; for batches, call fit and then transform each"
            )
        if process_group is not None:  # whose ranks must all hear of data that does not convert
            return self.fit(data, process_group=process_group, progress=progress).transform(data)
        table = _inputs.as_table(data, self.channel_dim)
        self._frame_library(data, table.values.dim())  # raises before the fit changes
        self.fit(table, progress=progress)
        return self._in_container(self(self._placed(table.values, data)), data)

    def _learn(self, earlier: Seen | None, data: Any, group: Any, progress: bool) -> None:
        scan = _scan.Scan(self.channel_dim, self._rows_to_measure, self._measure, earlier)
        title = f"Fitting {self._KIND}" if progress else None
        if group is None:
            self._adopt(*self._conclude(earlier, scan.over(data, title)))
            return
        seen = scan.over_ranks(data, title, group)
        earlier = earlier and earlier.to("cpu")
        # One rank solves: eigenvectors of equal eigenvalues differ from machine to machine.
        self._adopt(*_ranks.from_first(lambda: self._conclude(earlier, seen), group))

    def _conclude(self, earlier: Seen | None, new: Seen | None) -> tuple[Fit, Names]:
        if new is None:
            raise ValueError("data must hold at least one row and one feature, got no data")
        with torch.inference_mode():
            summary, names = _scan.join(earlier, new)
            return self._complete(summary), names

    # Applying.

    def forward(self, input: Any) -> Tensor:
        """A new tensor, of a floating input's dtype, and otherwise of the module's."""
        return self._run(self._map, input, inverse=False)

    def transform(self, input: Any) -> Any:
        """The same as calling the scaler, unless `set_output` asked for a frame."""
        return self._in_container(self(input), input)

    def inverse_transform(self, input: Any) -> Tensor:
        """From the scaler's output back to the data's units."""
        return self._run(self._unmap, input, inverse=True)

    def _placed(self, x: Tensor, data: Any) -> Tensor:
        """A tensor stays where it is; anything else goes to the scaler's device."""
        return x if isinstance(data, Tensor) else x.to(self._device)

    def _run(self, function: _blocks.Map, data: Any, inverse: bool) -> Tensor:
        x, axis, names, _ = _inputs.as_table(data, self.channel_dim)
        features, width, known = self.n_features_in_, self._outputs(), self.feature_names_in_
        if inverse:  # which takes any names but its own in another order
            features, width = width, features
            known = list(self.get_feature_names_out()) if names else None
            known = known if set(known or ()) == set(names or ()) else None
        if not torch.jit.is_tracing():  # where sizes are tensors, and comparing them warns
            source = "its output" if inverse else "its fit"
            _inputs.require_same_features(x.size(axis), names, features, known, source)
        if not is_recording():
            self._reassess()
        x = self._placed(x, data)
        if x.dim() == 1:
            return self._run_on_rows(function, x.unsqueeze(0), 1, width).squeeze(0)
        return self._run_on_rows(function, x, axis, width)

    def _run_on_rows(self, function: _blocks.Map, x: Tensor, axis: int, width: int) -> Tensor:
        dtype = x.dtype if x.dtype in _blocks.NATIVE_DTYPES else self._dtype
        narrow = dtype != torch.float64 and self._float32_run > 0
        working = _blocks.exact_dtype(x.dtype) if narrow else torch.float64
        if self._maps_at_once(x, axis, working):
            return function(x, axis)
        return _blocks.map_rows(function, x, axis, width, working, dtype, self._MIN_BLOCK_ROWS)


def require_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
