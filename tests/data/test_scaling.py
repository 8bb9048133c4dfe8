"""`stats` and `normalize`, against NumPy and scikit-learn."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler

import burnish as bn
from burnish.data import normalize, stats

SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler, "l2": Normalizer}
WINE = load_wine().data
methods = pytest.mark.parametrize("method", SCALERS)
by_column = pytest.mark.parametrize("method", ["standard", "minmax"])


def assert_rounded(got, expected):
    """Host data is scaled in float64, so only the last rounding to float32 may show."""
    assert (got.dtype, got.shape) == (bn.float32, expected.shape)
    assert_allclose(got.numpy(), expected, rtol=2**-23, atol=1e-12)


@methods
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, pd.DataFrame, pl.DataFrame])
def test_host_data_is_scaled_as_by_scikit_learn(device, method, convert):
    scaled = normalize(convert(WINE), method)
    assert scaled.device == device
    assert_rounded(scaled, SCALERS[method]().fit_transform(WINE))


@methods
def test_a_tensor_is_scaled_on_its_device_also_under_jit(device, method):
    x = WINE.astype(np.float32)
    expected = SCALERS[method]().fit_transform(x.astype(np.float64))
    for run in (normalize, bn.jit(normalize)) if device.kind == "cpu" else (bn.jit(normalize),):
        scaled = run(bn.asarray(x), method)
        assert (scaled.device, scaled.dtype) == (device, bn.float32)
        assert_allclose(scaled.numpy(), expected, atol=1e-5)


@by_column
def test_saved_statistics_scale_other_data_as_the_first(method, tmp_path):
    train, test = WINE[:100].copy(), WINE[100:]
    train[:, 3] = 7
    bn.save(tmp_path / "stats", stats(train))
    saved, expected = bn.load(tmp_path / "stats"), SCALERS[method]().fit(train).transform(test)
    assert_rounded(normalize(test, method, stats=saved), expected)
    assert_rounded(normalize(test[:1], method, stats=saved), expected[:1])


@by_column
@pytest.mark.parametrize("library", [pd, pl])
def test_saved_statistics_match_a_frames_columns_by_name(method, library, tmp_path):
    columns = dict(zip("abc", WINE.T, strict=False))
    bn.save(tmp_path / "stats", {"scaling": stats(library.DataFrame(columns))})
    saved, expected = bn.load(tmp_path / "stats")["scaling"], SCALERS[method]().fit(WINE[:, :3])
    other = library.DataFrame({"id": ["x"] * 178, **dict(reversed(columns.items()))})
    assert_rounded(normalize(other, method, stats=saved), expected.transform(WINE[:, :3]))
    with pytest.raises(bn.ArgumentError, match=r"^normalize: data lacks the column 'b'"):
        normalize(other[["a", "id", "c"]], method, stats=saved)


def test_statistics_number_categories_as_the_first_frame_did():
    found = stats(pd.DataFrame({"size": pd.Categorical(["s", "l"], ["s", "m", "l"])}))
    for request in (pd.DataFrame({"size": ["m"]}, dtype="category"), pl.DataFrame({"size": ["m"]})):
        assert normalize(request, "minmax", stats=found).item() == 0.5
    with pytest.raises(bn.ArgumentError, match="unseen category 'xl'"):
        normalize(pd.DataFrame({"size": ["xl"]}), stats=found)


def test_statistics_from_pandas_are_matched_by_name():
    frame = pd.DataFrame(WINE[:, :3], columns=list("abc"))
    scaled = normalize(frame[list("cab")], stats={"mean": frame.mean(), "std": frame.std(ddof=0)})
    assert_rounded(scaled, StandardScaler().fit_transform(WINE[:, [2, 0, 1]]))


@by_column
def test_a_nan_is_skipped_and_stays(method):
    x = WINE.copy()
    x[::7, 2] = x[1::3, 5] = np.nan
    assert_rounded(normalize(x, method), SCALERS[method]().fit_transform(x))


@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
def test_stats_are_numpys(axis):
    x = np.random.default_rng(0).normal(size=(5, 3, 4))
    x[0, 0, 0] = np.nan
    found = stats(x, axis=axis)
    assert list(found) == ["count", "mean", "std", "min", "max"]
    assert_array_equal(found.pop("count").numpy(), (~np.isnan(x)).sum(axis), strict=True)
    for name, got in found.items():
        assert_allclose(got.numpy(), getattr(np, f"nan{name}")(x, axis), rtol=1e-12, strict=True)


def test_a_column_of_nans_has_no_statistics():
    found = {name: value.tolist() for name, value in stats([[np.nan, 1], [np.nan, 3]]).items()}
    assert found.pop("count") == [0, 2]
    assert all(np.isnan(first) for first, _ in found.values())


def test_images_are_scaled_by_channel():
    images = np.random.default_rng(0).integers(256, size=(300, 3, 32, 32), dtype=np.uint8)
    axis = (0, 2, 3)
    mean, std = images.mean(axis, keepdims=True), images.std(axis, keepdims=True)
    for given in (None, stats(images, axis=axis), {"mean": mean.ravel(), "std": std.ravel()}):
        scaled = normalize(images, axis=axis, stats=given)
        assert_allclose(scaled.numpy(), (images - mean) / std, atol=1e-5)
    assert normalize(images, stats={"mean": 0, "std": 255}).max().item() == 1


@by_column
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_column_becomes_zero(method, dtype):
    assert not normalize(np.full((1001, 3), [0.1, 1e9 / 3, 0], dtype), method).numpy().any()


@by_column
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_timestamps_keep_the_digits_that_float32_would_lose(method, dtype):
    x = np.array([[0], [1], [5]], dtype) + 1_700_000_000
    assert_rounded(normalize(x, method), SCALERS[method]().fit_transform(x - 1.7e9))


@methods
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_neither_overflow_nor_vanish(method, scale):
    x = np.array([[3.0, 4.0], [1.0, -2.0], [0.0, 0.0]])
    scaled = normalize((x * scale).astype(np.float32), method)
    assert_allclose(scaled.numpy(), SCALERS[method]().fit_transform(x), atol=1e-6)


def test_the_gradient_of_unit_length():
    x, weights = np.array([[3.0, 4.0], [0.0, 0.0]]), np.array([1.0, 2.0])
    grad = bn.grad(lambda x: (normalize(x, "l2") * weights).sum())(bn.asarray(x))
    unit = x[0] / 5
    assert_allclose(grad[0].numpy(), (weights - unit * (unit @ weights)) / 5, rtol=1e-12)
    assert np.isfinite(grad.numpy()).all()


X = np.ones((4, 3))


@pytest.mark.parametrize(
    ("data", "settings", "error", "text"),
    [
        (X, {"method": "zscore"}, bn.ArgumentError, "'standard', 'minmax', 'l2'"),
        (X, {"axis": 2}, bn.ShapeError, "axis"),
        (X, {"axis": "rows"}, bn.ArgumentError, "axis"),
        (X[:0], {}, bn.ShapeError, "empty"),
        (X * 1j, {}, bn.DTypeError, "real numbers"),
        (["a"], {}, bn.DTypeError, "real numbers"),
        ([[1, 2], [3, np.inf]], {}, bn.ArgumentError, r"inf at \(1, 1\)"),
        (bn.asarray([[1], [np.inf]]), {"method": "minmax"}, bn.ArgumentError, "an infinity"),
        (np.ma.masked_equal([1, 2], 2), {}, bn.DTypeError, "masked"),
        (X, {"stats": {"mean": 0}}, bn.ArgumentError, "lacks 'std'"),
        (X, {"stats": (0, 1)}, TypeError, "dict"),
        (X, {"stats": {"mean": [0], "std": [1]}}, bn.ShapeError, r"\(3,\), got \(1,\)"),
        (X, {"method": "l2", "stats": {}}, bn.ArgumentError, "leave out stats"),
    ],
)
def test_bad_input(data, settings, error, text):
    with pytest.raises(error, match=f"^normalize: .*{text}"):
        normalize(data, **settings)
