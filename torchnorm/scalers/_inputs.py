"""Turns what users pass into tensors: arrays, frames, nested lists, and batches of these."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A frame's columns, if they are all strings.
Names = list[str] | None


class NotRealError(TypeError, ValueError):
    """scikit-learn expects the second."""


class Table(NamedTuple):
    values: Tensor
    axis: int  # of the features, counted from the front
    names: Names
    # Whether the values were rounded to float32 or less: for each feature, or once for all.
    rounded: list[bool]

    @property
    def features(self) -> int:
        return self.values.size(self.axis)


def _is_frame(data: Any) -> bool:
    return hasattr(type(data), "columns")


def _is_sparse(data: Any) -> bool:
    """As SciPy's matrices are."""
    return hasattr(data, "toarray")


def is_whole(data: Any) -> bool:
    """One array of values, as opposed to an iterable of batches."""
    if isinstance(data, (Tensor, Table)) or hasattr(data, "__array__"):
        return True
    if _is_frame(data) or _is_sparse(data):
        return True
    while isinstance(data, (list, tuple)) and data:
        if isinstance(data[0], Number):
            return True
        data = data[0] if isinstance(data[0], (list, tuple)) else None
    return False


def require_batches(data: Any) -> None:
    if isinstance(data, Iterable) and not isinstance(data, (str, bytes, Mapping)):
        return
    hint = "; wrap a Dataset in a DataLoader" if isinstance(data, torch.utils.data.Dataset) else ""
    raise TypeError(
        "data must be a tensor, an array, a DataFrame or an iterable of batches, "
        f"got {type(data).__name__}{hint}"
    )


def without_targets(batch: Any) -> Any:
    """The x of an (x, y) batch."""
    paired = isinstance(batch, (list, tuple)) and batch and not is_whole(batch)
    return batch[0] if paired else batch


def as_table(data: Any, channel_dim: int) -> Table:
    """The values share `data`'s memory where they can."""
    if isinstance(data, Table):
        return data
    names, rounded = None, None
    if not isinstance(data, Tensor):
        if _is_frame(data):
            from torchnorm.scalers import _frames

            data, labels, dtypes = _frames.read(data)
            rounded = [dtype.kind == "f" and dtype.itemsize < 8 for dtype in dtypes]
            if channel_dim % 2 == 0:  # each feature is a row, with a value from every column
                rounded = [any(rounded)]
            elif all(isinstance(label, str) for label in labels):
                names = labels
        data = _from_array(data)
    if data.is_nested or data.layout != torch.strided:
        kind = "a nested tensor" if data.is_nested else data.layout
        raise TypeError(f"data must be a dense tensor, got {kind}")
    if data.is_complex() or data.is_quantized:
        raise _not_real(data.dtype, data.is_complex())
    rank = data.dim()
    if not -rank <= channel_dim < rank:
        raise ValueError(
            f"data must have an axis {channel_dim} (channel_dim) for its features, got shape "
            f"{tuple(data.shape)}. Reshape your data to (-1, 1) for one feature, or to (1, -1) "
            "for one row"
        )
    rounded = rounded or [data.is_floating_point() and data.dtype != torch.float64]
    return Table(data, channel_dim % rank, names, rounded)


def _not_real(dtype: Any, is_complex: bool) -> NotRealError:
    remark = ". Complex data not supported" if is_complex else ""
    return NotRealError(f"data must hold real numbers, got {dtype}{remark}")


def require_same_features(
    features: int, names: Names, expected: int, expected_names: Names, source: str
) -> None:
    """`source` is where the expected ones come from."""
    if features != expected:
        raise ValueError(
            f"data must have {expected} features on its channel_dim, like {source}, got {features}"
            # scikit-learn's words, which its checks and its users search for
            f" (X has {features} features, but scaler is expecting {expected} features as input)"
        )
    if names is not None and expected_names is not None and names != expected_names:
        i = next(i for i in range(features) if names[i] != expected_names[i])
        raise ValueError(
            f"data must have the same columns in the same order as {source}: column {i} must be "
            f"{expected_names[i]!r}, got {names[i]!r}"
        )


def _from_array(data: Any) -> Tensor:
    if _is_sparse(data):
        raise TypeError(f"data must be dense, got a sparse {type(data).__name__}")
    if not is_whole(data):
        raise TypeError(
            f"data must be a tensor, an array or a DataFrame, got {type(data).__name__}"
        )
    array = np.asarray(data)
    if array.dtype == object:  # as are the numeric columns of an array that also has text
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise NotRealError(f"data must hold real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise _not_real(f"an array of {array.dtype}", array.dtype.kind == "c")
    if np.ma.is_masked(data):
        array = np.where(data.mask, np.nan, array)
    # torch has no long double, foreign byte order, negative stride or unaligned element.
    size = min(array.itemsize, 8)
    dtype = np.dtype(array.dtype.kind + str(size))
    strided = all(stride >= 0 and stride % size == 0 for stride in array.strides)
    if array.dtype != dtype or not strided or not array.flags.aligned:
        array = array.astype(dtype, order="C")
    if array.flags.writeable:
        return torch.from_numpy(array.view(dtype))
    with warnings.catch_warnings():  # a scaler never writes to its input
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array.view(dtype))
