"""Reads and makes the frames of pandas, polars and Arrow, all through narwhals.

This module is imported only once there is a frame.
"""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np


def read(data: Any) -> tuple[np.ndarray, list[Any], list[np.dtype]]:
    """The values, with NaN for the missing ones, then the name and the dtype of each column."""
    labels = None
    if nw.dependencies.is_pandas_dataframe(data) and data.columns.has_duplicates:
        labels, data = list(data.columns), data.set_axis(range(data.shape[1]), axis=1)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("data must be in memory, got a lazy frame; collect it first")
    if not isinstance(frame, nw.DataFrame):  # such as an Arrow record batch
        frame = nw.from_arrow(data, backend="pyarrow")
    dtypes, labels = frame.schema.dtypes(), labels or frame.columns
    for name, dtype in zip(labels, dtypes, strict=True):
        if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Unknown)):
            raise TypeError(f"data must hold real numbers, got {dtype} in column {name!r}")
    if set(dtypes) in ({nw.Float32}, {nw.Float64}, set()):  # often needs no copy
        values = frame.to_numpy()
        if values.dtype != object:  # as it is for some of pandas' types that can be missing
            return values, labels, [values.dtype] * len(dtypes)
    columns = [_numbers(column) for column in frame.iter_columns()]
    return np.stack(columns).T, labels, [column.dtype for column in columns]


def _numbers(column: Any) -> np.ndarray:
    """NumPy has no decimals, and no missing integers or booleans."""
    exact = not column.dtype.is_float() and column.dtype != nw.Unknown
    if column.dtype == nw.Decimal or (exact and column.null_count()):
        column = column.cast(nw.Float64)
    return column.to_numpy()


def make(values: np.ndarray, names: list[str], library: Any, source: Any) -> Any:
    """A pandas frame takes the index of `source`, if that has one."""
    frame = nw.from_numpy(values, names, backend=library).to_native()
    if library == "pandas" and nw.dependencies.is_pandas_dataframe(source):
        frame.index = source.index
    return frame
