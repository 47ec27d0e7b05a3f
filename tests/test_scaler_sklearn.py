"""The scalers inside scikit-learn: its own checks, and its tools."""

import subprocess
import sys

import numpy as np
import pandas
import polars
import pytest
import sklearn
import torch
from sklearn import compose, decomposition, linear_model, model_selection, pipeline, preprocessing
from sklearn.utils import estimator_checks

from tests.scaler_cases import assert_near, assert_same_state, each_scaler, table, textbook
from torchnorm.scalers import MinMaxScaler, StandardScaler, Whitening

# docs/scalers.md has the same list.
CANNOT_HOLD = {
    "check_no_attributes_set_in_init": "a torch module has `training` from the start",
    "check_do_not_raise_errors_in_init_or_set_params": "a module refuses a bad setting at once",
    "check_transformer_preserve_dtypes": "the output is a tensor, whose dtype is torch's",
    "check_fit_idempotent": "it takes its tolerance from the output's dtype, as NumPy's",
}
CANNOT_HOLD_FOR_WHITENING = {
    "check_estimators_nan_inf": "looking for NaN in `transform` would stall a GPU and break graphs",
}


@pytest.mark.filterwarnings("ignore:Estimator .* does not inherit")
@each_scaler
def test_estimator_checks(make):
    expected = CANNOT_HOLD | (CANNOT_HOLD_FOR_WHITENING if isinstance(make(), Whitening) else {})
    results = estimator_checks.check_estimator(
        make(), expected_failed_checks=expected, on_fail=None, on_skip=None
    )
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == expected.keys()
    assert sum(r["status"] == "passed" for r in results) >= 35


@each_scaler
@pytest.mark.parametrize(
    "check",
    [
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
    ],
)
def test_the_checks_of_names_and_frames(make, check):
    getattr(estimator_checks, check)(type(make()).__name__, make())


def test_only_frames_and_sklearn_itself_import_them():
    program = (
        "import sys; sys.modules.update(sklearn=None, narwhals=None, pandas=None);"
        "import torchnorm; torchnorm.Whitening().set_params(ridge=1).fit_transform([[1], [2]])"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@each_scaler
def test_fitting_again_gives_the_same(make):
    """What check_fit_idempotent is after."""
    x, scaler = table(), make()
    assert torch.equal(scaler.fit_transform(x), scaler.fit_transform(x))


@each_scaler
def test_a_clone_has_all_but_the_fit(make):
    scaler = make(channel_dim=-1).double().set_output(transform="polars").fit(table())
    twin = sklearn.clone(scaler)
    assert scaler.is_fitted and not twin.is_fitted
    assert twin.get_params() == scaler.get_params()
    assert twin.fit_transform((table() * 100).int()).dtypes == [polars.Float64] * 5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (StandardScaler, {"with_mean": False}),
        (MinMaxScaler, {"feature_range": [-1, 1e30], "clip": True}),
        (Whitening, {"method": "zca", "n_components": np.int64(2), "ridge": 0.1}),
    ],
)
def test_new_settings_apply_to_the_fit(kind, settings):
    x = table()
    expected, scaler = kind(**settings).fit(x), kind().fit(x)
    assert torch.equal(kind().fit(x).set_params(**settings)(x), expected(x))
    for name, value in settings.items():
        setattr(scaler, name, value)
    assert_same_state(scaler.state_dict(), expected.state_dict())


def test_refused_settings_change_nothing():
    x = table()
    scaler = Whitening().fit(x)
    for settings in ({"whiten": True}, {"n_components": 6}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            scaler.set_params(method="zca", **settings)
    assert_same_state(scaler.state_dict(), Whitening().fit(x).state_dict())


@pytest.mark.parametrize("container", ["default", "pandas", "polars"])
@pytest.mark.parametrize("library", [pandas, polars])
def test_a_column_transformer_matches_sklearns_own(container, library):
    def build(standard, min_max, whitening):
        parts = [("s", standard, ["b", "a"]), ("m", min_max, ["c"]), ("w", whitening, ["d", "e"])]
        return compose.ColumnTransformer(parts).set_output(transform=container)

    frame = library.DataFrame(dict(zip("abcde", table().double().numpy().T, strict=True)))
    if library is pandas:
        frame.index += 1000
    ours = build(StandardScaler(), MinMaxScaler(), Whitening()).fit(frame)
    theirs = build(
        preprocessing.StandardScaler(), preprocessing.MinMaxScaler(), decomposition.PCA(whiten=True)
    )
    y, expected = ours.transform(frame), theirs.fit_transform(frame)
    assert type(y) is type(expected)
    np.testing.assert_allclose(y, expected, atol=1e-9)
    if container == "pandas":
        assert y.index.equals(expected.index)
    names = ["s__b", "s__a", "m__c", "w__whitening0", "w__whitening1"]
    assert list(ours.get_feature_names_out()) == names


def test_a_grid_over_the_settings():
    x = table().double().numpy()
    steps = pipeline.make_pipeline(MinMaxScaler(), Whitening(), linear_model.LinearRegression())
    grid = {"minmaxscaler__feature_range": [(0, 1), (-1, 1)], "whitening__n_components": [1, 5]}
    search = model_selection.GridSearchCV(steps, grid, cv=2, error_score="raise").fit(x, x.sum(1))
    assert search.best_params_["whitening__n_components"] == 5
    assert search.best_score_ == pytest.approx(1)
    assert "Whitening" in sklearn.utils.estimator_html_repr(search)


@each_scaler
@pytest.mark.parametrize("weights", [np.arange(5.0), np.eye(5)[:, :2]])
def test_transformed_targets(make, weights):
    x = table().double().numpy()
    model = compose.TransformedTargetRegressor(linear_model.LinearRegression(), transformer=make())
    np.testing.assert_allclose(model.fit(x, x @ weights).predict(x), x @ weights, atol=1e-9)
    assert model.score(x, x @ weights) == pytest.approx(1)


@each_scaler
@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_that_ends_in_a_scaler(make, routing):
    x = table().double()
    steps = pipeline.make_pipeline(preprocessing.FunctionTransformer(), make())
    with sklearn.config_context(enable_metadata_routing=routing):
        with pytest.raises(sklearn.exceptions.NotFittedError):
            steps.transform(x.numpy())
        y = steps.fit(x.numpy()).transform(x.numpy())
        assert_near(y, textbook(make(), x))
        np.testing.assert_allclose(steps.inverse_transform(y), x, atol=1e-9)


def test_a_layer_and_its_tensors_stay_tensors():
    x = table()
    scaler = StandardScaler().fit(x)
    with sklearn.config_context(transform_output="pandas"):
        assert torch.equal(scaler.transform(x), scaler(x.numpy()))
    assert torch.is_tensor(scaler.set_output(transform="pandas")(x))
    with pytest.raises(ValueError, match="2 dimensions"):
        scaler.fit_transform(x[:, :2, None])
    assert scaler.n_features_in_ == 5
    with pytest.raises(ValueError, match="transform must be one of"):
        scaler.set_output(transform="excel")
