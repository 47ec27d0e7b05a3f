"""The scalers' results: against scikit-learn, and where it goes wrong."""

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import CPU, on_each_device, only_on
from tests.scaler_cases import assert_near, each_featurewise, each_scaler, table, textbook
from torchnorm.scalers import MinMaxScaler, StandardScaler, Whitening

DATA_SETS = ["iris", "wine", "diabetes", "breast_cancer", "digits", "linnerud"]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture
def sklearn():
    for module in ("datasets", "preprocessing", "decomposition"):
        pytest.importorskip(f"sklearn.{module}")
    return pytest.importorskip("sklearn")


@pytest.fixture(params=DATA_SETS)
def real(request, sklearn):
    return getattr(sklearn.datasets, f"load_{request.param}")().data


def covariance(y):
    return y.double().T.cov()


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (StandardScaler, {}),
        (StandardScaler, {"with_mean": False}),
        (StandardScaler, {"with_std": False}),
        (MinMaxScaler, {}),
        (MinMaxScaler, {"feature_range": (-2, 0.3), "clip": True}),
    ],
)
def test_featurewise_scalers_agree_with_sklearn(sklearn, real, kind, settings, missing):
    if missing:
        real[np.random.default_rng(0).random(real.shape) < 0.1] = np.nan
    ours = kind(**settings).fit(real[::2])
    theirs = getattr(sklearn.preprocessing, kind.__name__)(**settings).fit(real[::2])
    y = theirs.transform(real)
    assert_near(ours.transform(real), y)
    assert_near(ours.inverse_transform(y), theirs.inverse_transform(y))
    for name, value in vars(theirs).items():
        if name.endswith("_") and value is not None:
            np.testing.assert_allclose(getattr(ours, name), value, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("n_components", [None, 2, 0.95])
def test_pca_agrees_with_sklearn(sklearn, real, n_components):
    ours = Whitening("pca", n_components).fit(real)
    theirs = sklearn.decomposition.PCA(n_components, whiten=True, svd_solver="full").fit(real)
    assert ours.n_components_ == theirs.n_components_
    rank = min(np.linalg.matrix_rank(real - real.mean(0)), theirs.n_components_)
    y = ours(real)
    np.testing.assert_allclose(y[:, :rank], theirs.transform(real)[:, :rank], atol=1e-8)
    assert not y[:, rank:].any()
    for name in ("explained_variance_", "explained_variance_ratio_"):
        np.testing.assert_allclose(getattr(ours, name)[:rank], getattr(theirs, name)[:rank], 1e-9)
    np.testing.assert_allclose(ours.components_[:rank], theirs.components_[:rank], atol=1e-9)
    assert_near(ours.components_ @ ours.components_.T, torch.eye(ours.n_components_))
    assert_near(ours.inverse_transform(y), theirs.inverse_transform(theirs.transform(real)))


@each_scaler
def test_float32_is_accurate_on_features_that_differ_by_1e5(sklearn, make):
    x = torch.tensor(sklearn.datasets.load_breast_cancer().data, dtype=torch.float32)
    assert x.std(0).max() > 1e5 * x.std(0).min()
    assert_near(make().fit_transform(x), textbook(make(), x))


@on_each_device
@each_scaler
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_backend_and_dtype(device, make, dtype):
    x = table(300, dtype=dtype)
    scaler = make().to(device)
    y = scaler.fit_transform(x.to(device))
    assert y.dtype == dtype
    assert_near(y.cpu(), textbook(scaler, x))


@each_scaler
@pytest.mark.parametrize("mean", [1e3, 1e6])
def test_a_large_mean(make, mean):
    x = table(20_001, 8) + mean
    assert_near(make().fit_transform(x), textbook(make(), x))


@each_scaler
@pytest.mark.parametrize(
    ("dtype", "power"),
    [(torch.float32, p) for p in (-135, -100, -70, -55, 55, 70, 120)]
    + [(torch.float64, p) for p in (-980, -540, 520, 1000)],
)
def test_units_do_not_matter(make, dtype, power):
    x = (table(dtype=torch.float64) * 2.0**power).to(dtype)
    plain = x.double() * 2.0**-power
    scaler = make().fit(x.split(64))
    assert_near(scaler(x), textbook(scaler, plain))
    back = scaler.inverse_transform(scaler(x)).double() * 2.0**-power
    assert_near(back.to(dtype), plain)


@each_scaler
def test_float32_from_end_to_end_of_its_range(make):
    x = (torch.rand(100, 3) * 2 - 1).pow(3) * 3.4e38
    assert_near(make().fit_transform(x), textbook(make(), x))


@each_featurewise
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("value", [0.0, 100.1, 1e-30, -1e30])
def test_a_constant_feature_is_not_divided(make, dtype, value):
    x = table(1001, dtype=dtype)
    x[:, 2] = value
    scaler = make().fit(x.split(77))
    assert scaler.scale_[2] == 1
    assert not scaler(x)[:, 2].any()


@each_scaler
def test_rounding_noise_is_constant(make):
    x = torch.tensor([[0.1 + 0.2], [0.3]] * 10, dtype=torch.float64)
    assert make().fit_transform(x).abs().max() < 1e-15


@each_featurewise
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_chunk_that_is_all_nan_in_a_column(make, order):
    x = table()
    x[:100, 1] = torch.nan
    scaler = make()
    for i in order:
        scaler.partial_fit(x.split(100)[i])
    y = scaler(x)
    assert torch.equal(y.isnan(), x.isnan())
    assert_near(y, make().fit_transform(x))
    assert_near(y[100:, 1:2], textbook(scaler, x[100:, 1:2]))


@each_featurewise
def test_a_feature_with_no_values_gives_nan(make):
    x = table()
    y = make().fit(x.index_fill(1, torch.tensor([1]), torch.nan).split(50))(x)
    assert_near(y, textbook(make(), x).index_fill(1, torch.tensor([1]), torch.nan))


def test_min_max_on_float16_spanning_40000():
    x = torch.tensor([[-40000.0], [0.0], [40000.0]], dtype=torch.float16)
    assert MinMaxScaler().fit_transform(x).flatten().tolist() == [0, 0.5, 1]


def test_min_max_maps_bytes_onto_0_and_1():
    y = MinMaxScaler().fit_transform(torch.arange(256, dtype=torch.uint8)[:, None])
    assert (y.min(), y.max()) == (0, 1)


@on_each_device
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("ends", [(0, 1), (-1, 1), (0.1, 0.9), (0, 255), (-7.3, -7.1)])
def test_min_max_keeps_its_own_data_in_range(device, dtype, ends):
    x = (torch.randn(5, 2000, dtype=torch.float64) * 10 ** torch.randn(2000) + 1).to(device, dtype)
    y = MinMaxScaler(ends).fit_transform(x)
    bottom, top = torch.tensor(ends, dtype=dtype)
    assert (y.amin(0) == bottom).all()
    assert y.max() <= top


@given(st.integers(1, 700), st.integers(1, 140), st.sampled_from([1, 2, 49, 130]))
def test_extremes_at_any_shape(outer, features, inner):
    x = torch.randn(max(outer // inner, 1), features, inner)
    scaler = MinMaxScaler().fit(x)
    assert torch.equal(scaler.data_min_, x.amin((0, 2)).double())
    assert torch.equal(scaler.data_max_, x.amax((0, 2)).double())


@pytest.mark.parametrize("method", ["pca", "zca"])
@pytest.mark.parametrize("features", [8, 25, 100, 520])
@pytest.mark.parametrize("shared", [0, 0.5, 2, 8, 100])
def test_whitening_is_accurate_at_any_width_and_correlation(method, features, shared):
    rows = max(70_000 // features, 3 * features) + 1
    x = (torch.randn(rows, features) + shared * torch.randn(rows, 1)) * (1 + torch.rand(features))
    scaler = Whitening(method).fit(x)
    assert_near(covariance(scaler(x.double())), torch.eye(features))
    assert_near(scaler(x), scaler(x.double()))


@only_on(*CPU)
@pytest.mark.parametrize(("dtype", "shared"), [("f", 0), ("f", 3), ("f", 100), ("d", 3)])
def test_whitening_at_any_shape_and_strides(device, dtype, shared):
    """`shared` decides whether float32 adds whole rows, short runs, or nothing."""
    for rows, features, outputs in [
        (64, 1, 1),
        (65, 3, 3),
        (403, 17, 9),
        (777, 70, 70),
        (900, 401, 35),
    ]:
        x = torch.randn(rows, features) + shared * torch.randn(rows, 1) + 1000
        x = torch.tensor(x.numpy().astype(dtype))
        exact = Whitening("pca", outputs).fit(x.double()[None].mT)
        expected = (x - exact.mean_) @ exact.matrix.T
        torch.testing.assert_close(
            exact.explained_variance_,
            torch.linalg.eigvalsh(torch.atleast_2d(covariance(x))).flip(0)[:outputs],
        )
        spaced = x.repeat_interleave(2, 1)
        for form in (x, x.T.contiguous().T, spaced[:, ::2], x.repeat(1, 2)[:, features:]):
            scaler = Whitening("pca", outputs)
            y = scaler.fit_transform(form)
            assert_near(y, expected)
            assert_near(scaler.inverse_transform(y), expected @ exact.inverse.T + exact.mean_)


@pytest.mark.parametrize("decades", [5, 12, 30])
def test_whitening_features_of_any_scales(decades):
    scales = torch.logspace(0, decades, 12, dtype=torch.float64)[torch.randperm(12)]
    x = table(500, 12, torch.float64) * scales
    scaler = Whitening("zca").fit(x)
    assert_near(covariance(scaler(x)), torch.eye(12))
    assert_near(scaler.inverse_transform(scaler(x)) / scales, x / scales)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_directions_with_no_variance_give_0(dtype):
    x, new = table(20, 50, dtype).split(10)
    pca = Whitening().fit(x)
    assert not pca(new)[:, 9:].any()
    assert not pca.explained_variance_[9:].any()
    assert_near(pca(new)[:, :9], textbook(pca, x, new)[:, :9])
    unseen = pca.mean_ + pca.components_[9:]
    assert_near(Whitening("zca").fit(x)(unseen), torch.zeros(41, 50))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mean", [0, 1e4])
def test_a_column_that_sums_the_others_adds_no_direction(dtype, mean):
    x = table(2000, 4, dtype) + mean
    y = Whitening().fit_transform(torch.cat([x, x.sum(1, keepdim=True)], 1))
    assert not y[:, 4].any()
    assert_near(covariance(y[:, :4]).to(dtype), torch.eye(4))


def assert_whitens(scaler, data, rank):
    """The output's covariance is a projection of that rank, and the inverse returns each column to
    within a few of its own roundings, or to float64's accuracy at this condition number."""
    y = scaler.fit_transform(data)
    variances = torch.linalg.eigvalsh(torch.atleast_2d(covariance(y))).flip(0)
    torch.testing.assert_close(
        variances, (torch.arange(len(variances)) < rank).double(), atol=1e-4, rtol=0
    )
    back = scaler.inverse_transform(y).numpy()
    for i, (_, column) in enumerate(data.items()):
        exact = column.to_numpy(np.float64)
        rounding = max(8 * np.finfo(column.dtype).eps, 1e-11)
        assert np.abs(back[:, i] - exact).max() <= rounding * np.abs(exact).max(), i


@pytest.mark.parametrize("method", ["pca", "zca"])
@pytest.mark.parametrize("dtypes", ["ffff", "dddd", "ddfd", "dddf"])
def test_whitening_two_amounts_their_total_and_a_small_rate(method, dtypes):
    x = np.random.default_rng(0).random((10_000, 4)) * [1e7, 3e6, 0, 1e-2]
    x[:, 2] = x[:, 0] + x[:, 1]
    assert_whitens(Whitening(method), pandas.DataFrame(x).astype(dict(enumerate(dtypes))), 3)


@pytest.mark.parametrize("dtypes", ["f", "d", "fd"])
@pytest.mark.parametrize("seed", range(40))
def test_whitening_at_random_ranks_and_scales(seed, dtypes):
    random = np.random.default_rng(seed)
    rank, dependent = random.integers(1, 9), random.integers(0, 6)
    features, rows = rank + dependent, random.choice([60, 2000])
    # Each dependent column mixes some of the others, and every column has its own unit and offset.
    chosen = random.random((rank, dependent)) < 0.5
    chosen[random.integers(rank, size=dependent), range(dependent)] = True
    weights = random.uniform(0.3, 1, chosen.shape) * random.choice([-1, 1], chosen.shape) * chosen
    x = random.normal(size=(rows, rank)) @ np.hstack([np.eye(rank), weights])
    x += random.choice([0, 3, 100], features)
    x = x[:, random.permutation(features)] * 10 ** random.uniform(-12, 12, features)
    kinds = dict(enumerate(random.choice(list(dtypes), features)))
    assert_whitens(
        Whitening(random.choice(["pca", "zca"])), pandas.DataFrame(x).astype(kinds), rank
    )


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_whitening_keeps_a_small_part_of_a_total(ratio, dtype):
    x = np.random.default_rng(0).random((5000, 3)) * [ratio, 1, 0]
    x[:, 2] = x[:, 0] + x[:, 1]
    assert_whitens(Whitening(), pandas.DataFrame(x.astype(dtype)), 2)


def test_a_float32_column_does_not_coarsen_the_others():
    x = table(1000, 3, torch.float64).numpy()
    frame = pandas.DataFrame({"time": 1.7e9 + x[:, 0], "a": x[:, 1].astype("f"), "b": x[:, 2]})
    assert_whitens(Whitening(), frame, 3)
    resumed = Whitening().fit(frame[:500]).partial_fit(frame[500:])
    assert_near(covariance(resumed(frame)).float(), torch.eye(3))


@on_each_device
def test_whitening_measures_float32_in_float64(device):
    x = table(5000, 20).float() + 1000
    fit = Whitening().fit(x.to(device))
    exact = torch.linalg.eigvalsh(covariance(x)).flip(0)
    torch.testing.assert_close(fit.mean_.cpu(), x.double().mean(0), rtol=1e-14, atol=0)
    torch.testing.assert_close(fit.explained_variance_.cpu(), exact, rtol=1e-10, atol=0)


def test_whitening_one_row_or_constants_gives_0():
    assert not Whitening("zca").fit(table(1))(table()).any()
    assert not Whitening("pca", 0.9, ridge=0.1).fit(torch.ones(9, 5))(table()).any()


def test_tied_entries_do_not_leave_the_sign_to_the_chunking():
    x = StandardScaler().fit_transform(table(100, 2, torch.float64))
    for rows in range(1, 20):
        assert (Whitening().fit(x.split(rows)).components_[:, 0] > 0).all()


@pytest.mark.parametrize("n_components", [None, 3])
@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_the_ridge_is_relative_to_the_mean_variance(n_components, unit):
    x = table(dtype=torch.float64)
    values, vectors = torch.linalg.eigh(covariance(x))
    kept = slice(-(n_components or 5), None)
    axes, gains = vectors[:, kept], (values + 0.1 * values.mean())[kept].rsqrt()
    scaler = Whitening("zca", n_components, ridge=0.1)
    y = scaler.fit_transform(x * unit)
    assert_near(y, (x - x.mean(0)) @ axes * gains @ axes.T)
    assert_near(scaler.inverse_transform(y) / unit, (x - x.mean(0)) @ axes @ axes.T + x.mean(0))
