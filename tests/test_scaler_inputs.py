"""Data in every form gives one result, and bad data an error that leaves the fit alone."""

import copy
import weakref

import numpy as np
import pandas
import polars
import pyarrow
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.scaler_cases import (
    MAKERS,
    assert_near,
    assert_same_state,
    each_scaler,
    small_blocks,  # noqa: F401
    table,
    textbook,
)
from torchnorm import _C
from torchnorm.scalers import MinMaxScaler, StandardScaler, Whitening, _progress

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read_only(array):
    array.flags.writeable = False
    return array


def record_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = array
    return records["value"]


FORMS = {
    "array": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(">f8"),
    "long double": lambda a: a.astype(np.longdouble),
    "unsigned long long": lambda a: a.astype(np.ulonglong),
    "read-only": read_only,
    "record field": record_field,
    "objects": lambda a: a.astype(object),
    "lists": lambda a: a.tolist(),
    "sliced": lambda a: torch.tensor(a).repeat_interleave(2, 1)[:, 1::2],
    "parameter": lambda a: torch.nn.Parameter(torch.tensor(a)),
    **{
        name: lambda a, name=name: torch.tensor(a).to(getattr(torch, name))
        for name in ("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "bfloat16")
    },
}


@each_scaler
@pytest.mark.parametrize("form", FORMS)
def test_any_container_and_dtype(make, form):
    x = torch.randint(100, (60, 4)).float()
    data = FORMS[form](x.numpy().copy())
    assert_near(make().fit_transform(data).detach(), textbook(make(), x))
    np.testing.assert_array_equal(data.detach().float() if torch.is_tensor(data) else data, x)


@each_scaler
def test_booleans_and_integers_too_large_for_float32(make):
    for x in (torch.rand(80, 3) < 0.3, torch.randint(1000, (80, 3)) + 1_700_000_000):
        y = make().fit_transform(x)
        assert y.dtype == torch.float32
        assert_near(y, textbook(make(), x))


FRAMES = {
    "pandas": pandas.DataFrame,
    "pandas on arrow": lambda columns: pyarrow.table(columns).to_pandas(
        types_mapper=pandas.ArrowDtype
    ),
    "pandas nullable": lambda columns: pandas.DataFrame(columns).convert_dtypes(),
    "polars": polars.DataFrame,
    "arrow": pyarrow.table,
    "arrow batch": pyarrow.record_batch,
}
each_frame = pytest.mark.parametrize("frame_of", FRAMES.values(), ids=FRAMES)


@each_scaler
@each_frame
def test_frames(frame_of, make):
    columns = dict(zip("abc", table(50, 3).numpy().T, strict=True))
    columns |= {"flag": columns["a"] > 3, "count": np.arange(50)}
    frame, values = frame_of(columns), torch.tensor(np.stack(list(columns.values()), 1))
    expected = textbook(make(), values)
    assert_near(make().fit_transform(frame), expected)

    scaler = make()
    scaler.load_state_dict(make().fit([frame[:20], frame[20:]]).state_dict())
    assert scaler.feature_names_in_ == list(columns)
    assert_near(scaler(values), expected)
    for method in (scaler.transform, scaler.partial_fit, lambda new: make().fit([frame, new])):
        with pytest.raises(ValueError, match="column 0 must be 'a', got 'count'"):
            method(frame_of(dict(reversed(columns.items()))))
    with pytest.raises(TypeError, match="column 'city'"):
        scaler.fit(frame_of(columns | {"city": ["Oslo"] * 50}))

    output = dict(zip(scaler.get_feature_names_out(), expected.numpy().T, strict=True))
    assert_near(scaler.inverse_transform(frame_of(output)), values)
    with pytest.raises(ValueError, match="same order as its output"):
        scaler.inverse_transform(frame_of(dict(reversed(output.items()))))


@each_frame
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_frame_of_one_dtype_keeps_it(frame_of, dtype):
    if frame_of is FRAMES["pandas nullable"] and dtype == np.float16:
        dtype = np.float32  # pandas has no nullable float16
    x = table(dtype=torch.float64).numpy().astype(dtype)
    y = StandardScaler().fit_transform(frame_of(dict(zip("abcde", x.T, strict=True))))
    assert_near(y, textbook(StandardScaler(), torch.tensor(x)))
    assert y.numpy().dtype == dtype


@each_frame
@pytest.mark.parametrize("ends", [(1, 3), (0.5, 2.5), (False, True)])
def test_missing_values_in_frames(frame_of, ends):
    column = [ends[0], None, ends[1]]
    if frame_of is pandas.DataFrame:
        column = pandas.array(column)
    for others in ({}, {"b": [1.5, 2.5, 2.0]}):
        y = StandardScaler().fit_transform(frame_of({"a": column} | others))
        assert_near(y[:, 0], [-1, np.nan, 1])


def test_masked_values_are_missing():
    data = np.ma.masked_equal([[1], [99], [3]], 99)
    assert_near(StandardScaler().fit_transform(data), [[-1], [np.nan], [1]])


@pytest.mark.parametrize("labels", [["a", "a"], [1, 0], [("a", 1), ("a", 2)]])
def test_any_labels_of_pandas(labels):
    x = table(9, 2)
    y = MinMaxScaler().fit_transform(pandas.DataFrame(x.numpy(), columns=labels))
    assert_near(y, textbook(MinMaxScaler(), x))


@each_scaler
def test_images_per_channel(make):
    images = torch.randint(256, (40, 3, 96, 96), dtype=torch.uint8) // torch.tensor(
        [1, 2, 3], dtype=torch.uint8
    ).view(3, 1, 1)
    expected = textbook(make(), images)
    for order in (torch.contiguous_format, torch.channels_last):
        y = make().fit_transform(images.contiguous(memory_format=order))
        assert y.is_contiguous(memory_format=order)
        assert_near(y, expected)


@pytest.mark.usefixtures("small_blocks")
@given(st.data(), st.sampled_from(list(MAKERS)), st.sampled_from([torch.float64, torch.int16]))
def test_any_rank_axis_and_strides(data, name, dtype):
    others = data.draw(st.lists(st.integers(1, 4), max_size=3))
    x = (torch.randn(13, 3, *others) * 100).to(dtype)
    order = data.draw(st.permutations(range(x.dim())))
    axis = data.draw(st.integers(-x.dim(), x.dim() - 1))
    laid_out = x.permute(order).contiguous().permute(np.argsort(order).tolist()).movedim(1, axis)
    scaler = MAKERS[name](channel_dim=axis)
    y = scaler.fit_transform(laid_out)
    assert_near(y.movedim(axis, 1), textbook(scaler, x))
    assert_near(scaler.inverse_transform(y) / 100, laid_out.double() / 100)


@given(st.sampled_from(list(MAKERS)), st.lists(st.integers(0, 60), max_size=8), st.booleans())
def test_any_chunking(name, cuts, single):
    x = table(60, dtype=torch.float32 if single else torch.float64)
    chunks = x.tensor_split(sorted(cuts))
    streamed, stepwise = MAKERS[name]().fit(iter(chunks)), MAKERS[name]()
    for chunk in filter(len, chunks):
        stepwise.partial_fit(chunk)
    for scaler in (streamed, stepwise):
        assert scaler.n_samples_seen_.tolist() == [60] * 5
        assert_near(scaler(x), textbook(scaler, x))


@each_scaler
def test_loaders(make):
    class Endless(IterableDataset):
        def __iter__(self):
            return zip(x, labels, strict=True)

    x, labels = table(), torch.arange(200)
    for loader in (
        DataLoader(TensorDataset(x, labels), 32, shuffle=True),
        DataLoader(TensorDataset(x), 32),
        DataLoader(x, 32),
        DataLoader(Endless(), 32),
        [(x[:50].numpy(), None), x[50:].tolist()],
    ):
        assert_near(make().fit(loader)(x), textbook(make(), x))
    assert_near(make().fit(x, labels)(x), textbook(make(), x))


@each_scaler
def test_a_streamed_fit_lets_go_of_its_batches(make):
    alive, counts = weakref.WeakValueDictionary(), []

    def batches():
        for i in range(30):
            alive[i] = batch = table(10).numpy()
            counts.append(len(alive))
            yield batch

    make().fit(batches())
    assert len(counts) == 30
    assert max(counts) <= 2


def test_a_bar_appears_only_on_long_work(capsys, monkeypatch):
    batches = table().split(20)
    quick = StandardScaler().fit(batches)
    monkeypatch.setattr(_progress, "PATIENCE_SECONDS", 0)
    StandardScaler().fit(batches, progress=False)
    assert capsys.readouterr().err == ""
    assert_same_state(StandardScaler().fit(batches).state_dict(), quick.state_dict())
    assert "0/10" in capsys.readouterr().err


def spoiled(value):
    x = table()
    x[150, 3] = value
    return x


def breaks_off():
    yield table()
    raise KeyboardInterrupt


BAD_DATA = {
    "infinity": (lambda: spoiled(torch.inf), ValueError, "infinity, got one in feature 3"),
    "later infinity": (lambda: spoiled(-torch.inf).split(64), ValueError, "infinity"),
    "only infinities": (lambda: torch.full((4, 5), torch.inf), ValueError, "infinity"),
    "beyond float64": (lambda: table(dtype=torch.float64) * 1e-310, ValueError, "spread"),
    "too spread": (lambda: (table(dtype=torch.float64) % 2 - 1) * 1.7e308, ValueError, "spread"),
    "no rows": (lambda: table(0), ValueError, "no data"),
    "no features": (lambda: torch.empty(4, 0), ValueError, "no data"),
    "no batches": (lambda: [], ValueError, "no data"),
    "ragged batches": (lambda: [table(), table(9, 4)], ValueError, "5 features.*got 4"),
    "vector": (lambda: torch.ones(5), ValueError, r"channel_dim.*\(5,\)"),
    "complex": (lambda: table().cfloat(), TypeError, "real numbers, got torch.complex64"),
    "strings": (lambda: np.array([["a"]]), TypeError, "real numbers"),
    "sparse": (lambda: table().to_sparse(), TypeError, "dense"),
    "scipy": (lambda: scipy.sparse.csr_array(table().numpy()), TypeError, "dense"),
    "lazy frame": (lambda: polars.LazyFrame({"a": [1.0]}), TypeError, "collect"),
    "categories": (lambda: pandas.DataFrame({"a": [1]}, dtype="category"), TypeError, "column 'a'"),
    "text among objects": (lambda: np.array([[1, "a"]], object), TypeError, "real numbers"),
    "path": (lambda: "train.csv", TypeError, "got str"),
    "data set": (lambda: TensorDataset(table()), TypeError, "DataLoader"),
    "dict batches": (lambda: [{"x": table()}], TypeError, "got dict"),
    "interrupted": (breaks_off, KeyboardInterrupt, None),
}


@each_scaler
@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_leaves_the_earlier_fit(make, case):
    data, error, message = BAD_DATA[case]
    scaler = make().fit(table())
    before = copy.deepcopy(scaler.state_dict())
    # Tiny values beside the ordinary ones of the earlier fit are in order.
    for method in [scaler.fit] if case == "beyond float64" else [scaler.fit, scaler.partial_fit]:
        with pytest.raises(error, match=message):
            method(data())
        assert_same_state(scaler.state_dict(), before)


@each_scaler
def test_misuse(make):
    scaler = make()
    for use in (scaler, scaler.inverse_transform, lambda _: scaler.n_features_in_):
        with pytest.raises(RuntimeError, match="not fitted"):
            use(table())
    scaler.fit(table())
    for use in (scaler, scaler.inverse_transform, scaler.partial_fit):
        with pytest.raises(ValueError, match=r"5 features.*got 1"):
            use(table(9, 1))
    with pytest.raises(TypeError, match="call fit and then transform"):
        scaler.fit_transform(table().split(50))
    assert scaler(table(0)).shape == (0, 5)
    assert scaler.fit(table(9, 2)).n_features_in_ == 2


def test_what_only_whitening_refuses():
    scaler = Whitening("pca", 4).fit(table())
    before = copy.deepcopy(scaler.state_dict())
    with pytest.raises(ValueError, match="NaN, got it in feature 3"):
        scaler.partial_fit(spoiled(torch.nan))
    with pytest.raises(ValueError, match="at most the data's 3 features, got 4"):
        scaler.fit(table(9, 3))
    with pytest.raises(torch.OutOfMemoryError, match=r"2000000 features.*covariance"):
        scaler.fit(torch.zeros(1, 1).expand(10**6, 2 * 10**6))
    assert_same_state(scaler.state_dict(), before)
    assert scaler(spoiled(torch.nan)).isnan().any(1).nonzero().tolist() == [[150]]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (StandardScaler, "with_mean", "yes"),
        (StandardScaler, "channel_dim", 1.0),
        *(
            (MinMaxScaler, "feature_range", v)
            for v in (1, (1, 1), (1, 0), (0, np.inf), (0, np.nan))
        ),
        (Whitening, "method", "ica"),
        *((Whitening, "n_components", v) for v in (0, -1, 1.0, True, "mle")),
        *((Whitening, "ridge", v) for v in (-1, np.nan, None)),
    ],
)
def test_bad_settings(kind, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        kind(**{name: value})
    scaler = kind()
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        scaler.set_params(**{name: value})
    assert scaler.get_params() == kind().get_params()


def test_the_projection_kernel_checks_its_arguments():
    rows, matrix = torch.randn(9, 4), torch.randn(3, 4, dtype=torch.float64)
    good = [rows, matrix[0], matrix, matrix[0, :3]]
    assert_near(_C.project(*good, 2), (rows - matrix[0]) @ matrix.T + matrix[0, :3])
    for place, bad in [
        *((0, value) for value in (rows.half(), rows[:0], rows[:, :3], rows[0])),
        *((2, value) for value in (matrix.float(), matrix[:2], matrix.T.contiguous().T, None)),
        (1, matrix[0, :3]),
        (3, matrix[:, 0]),
    ]:
        with pytest.raises(_C.Refusal):
            _C.project(*good[:place], bad, *good[place + 1 :], 0)
