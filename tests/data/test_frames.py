"""pandas and Polars frames and series, as they come from files and from filtering."""

import datetime
import decimal
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import burnish as bn
from burnish.data import Loader

NAN = float("nan")
SIZES = ["small", "medium", "large"]
libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def whole(data):
    [batch] = Loader(data, 1000)
    return batch


def test_a_shuffled_index_is_ignored():
    x = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [4, 5, 6]}, index=[2, 0, 1])
    y = pd.Series([10, 20, 30], index=[7, 7, 0])
    assert [part.tolist() for part in whole((x, y))] == [[[1, 4], [2, 5], [3, 6]], [10, 20, 30]]
    for a, b in Loader((x, y), 2, shuffle=True, seed=0):
        assert (a[:, 0] * 10).tolist() == b.tolist()
    [rows] = Loader((x, y), collate_fn=lambda rows: [(a[0], b) for a, b in rows])
    assert rows == [(1, 10), (2, 20), (3, 30)]


@pytest.mark.parametrize(
    "read",
    [
        pd.read_csv,
        lambda file: pd.read_csv(file, dtype_backend="numpy_nullable"),
        lambda file: pd.read_csv(file, dtype_backend="pyarrow"),
        lambda file: pd.read_csv(file).astype(object),
        pl.read_csv,
    ],
    ids=["pandas", "nullable", "pyarrow", "object", "polars"],
)
def test_a_csv_file_gives_the_same_batch_however_it_is_read(read):
    text = "\ufeffsize,rooms,new,label\r\n1.5,3,true,1\r\n,4,false,0\r\n2.5,5,true,2\r\n"
    frame = read(io.BytesIO(text.encode()))
    x, y = whole((frame[["size", "rooms", "new"]], frame["label"]))
    assert (x.dtype, y.dtype, y.tolist()) == (bn.float32, bn.int64, [1, 0, 2])
    assert_array_equal(x.numpy(), [[1.5, 3, 1], [NAN, 4, 0], [2.5, 5, 1]])


@pytest.mark.parametrize(
    ("series", "dtype", "expected"),
    [
        (pd.Series([1, 2], dtype="Int16"), "int16", [1, 2]),
        (pd.Series([2**53 + 1, 2], dtype="int64[pyarrow]"), "int64", [2**53 + 1, 2]),
        (pd.Series([0.5, None], dtype="Float32"), "float32", [0.5, NAN]),
        (pd.Series([0.5, None, pd.NA], dtype=object), "float32", [0.5, NAN, NAN]),
        (pd.Series([True, False]), "bool", [True, False]),
        (pd.Series([True, False], dtype="boolean"), "bool", [True, False]),
        (pd.Series([0.0, 2.0], dtype="Sparse[float64]"), "float32", [0, 2]),
        (pd.Series([decimal.Decimal("0.25")]), "float32", [0.25]),
        (pd.Series(["b", "c", "a"], dtype="category"), "int64", [1, 2, 0]),
        (pd.Categorical(["large", "medium"], SIZES), "int64", [2, 1]),
        (pd.Series([30, 10], dtype="category"), "int64", [30, 10]),
        (pd.cut(pd.Series([7, 1]), [0, 5, 10]), "int64", [1, 0]),
        (pd.Series([np.ones(2), np.zeros(2)]), "float32", [[1, 1], [0, 0]]),
        (pd.RangeIndex(2), "int64", [0, 1]),
        (pl.Series([1, 2], dtype=pl.UInt8), "uint8", [1, 2]),
        (pl.Series([1, 2], dtype=pl.Int128), "int64", [1, 2]),
        (pl.Series([0.5, None]), "float32", [0.5, NAN]),
        (pl.Series([True, False]), "bool", [True, False]),
        (pl.Series([decimal.Decimal("0.25"), None]), "float32", [0.25, NAN]),
        (pl.Series(["large", "medium"], dtype=pl.Enum(SIZES)), "int64", [2, 1]),
        (pl.Series([[1, 2], [3, 4]]), "int64", [[1, 2], [3, 4]]),
        (pl.Series([[0.5, 2]], dtype=pl.Array(pl.Float32, 2)), "float32", [[0.5, 2]]),
        (pl.concat([pl.Series([1]), pl.Series([2])], rechunk=False), "int64", [1, 2]),
    ],
)
def test_each_kind_of_column(series, dtype, expected):
    batch = whole(series)
    assert batch.dtype.name == dtype
    assert_array_equal(batch.numpy(), expected)


def test_a_polars_categorical_has_no_numbers_of_its_own():
    with pytest.raises(bn.DTypeError, match=r"column 'pet' of data.*pl\.Enum"):
        whole(pl.Series("pet", ["dog", "cat"], pl.Categorical))


@pytest.mark.parametrize("categories", [[30, 10, 20], [0.5, 1.5, 2.5], [0, 1, 2]])
def test_one_hot_has_a_column_for_each_numbered_category(categories):
    labels = pd.Series(pd.Categorical([categories[1], categories[0]], categories))
    assert_array_equal(bn.data.one_hot(labels).numpy(), pd.get_dummies(labels))


@pytest.mark.parametrize("use", [Loader, bn.data.split])
def test_the_same_index_in_another_order_is_refused(use):
    frame = pd.DataFrame({"x": [3.0, 1, 2, 4, 5], "y": range(5)})
    with pytest.raises(bn.ArgumentError, match=r"data\[0\] and data\[1\] have the same index"):
        use((frame.sort_values("x"), frame["y"]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"pet": pd.Categorical(["dog", "cat", "eel"])}),
        pl.DataFrame({"pet": pl.Series(["dog", "cat", "eel"], dtype=pl.Categorical)}),
    ],
    ids=["pandas", "polars"],
)
def test_categories_keep_their_numbers_in_each_part_of_a_split(frame):
    parts = bn.data.split((frame, frame["pet"]), (1, 1, 1), shuffle=False)
    assert [whole(x).item() for x, _ in parts] == [1, 0, 2]
    assert [bn.data.one_hot(y).tolist()[0] for _, y in parts] == np.eye(3)[[1, 0, 2]].tolist()


def test_the_object_array_that_mixed_columns_give_is_read():
    frame = pd.get_dummies(pd.DataFrame({"age": [0.5, None], "pet": ["cat", "dog"]}))
    assert frame.to_numpy().dtype == object
    assert_array_equal(whole(frame.to_numpy()).numpy(), [[0.5, 1, 0], [NAN, 0, 1]])


def test_columns_may_share_a_name():
    assert whole(pd.DataFrame([[1, 2]], columns=["a", "a"])).tolist() == [[1, 2]]


@libraries
def test_text_reaches_a_collate_fn(library):
    frame = library.DataFrame({"text": ["to be", "or"], "label": [1, 0]})
    [batch] = Loader((frame["text"], frame["label"]), collate_fn=list)
    assert batch == [("to be", 1), ("or", 0)]


@libraries
@pytest.mark.parametrize(
    "use", [Loader, bn.data.stats, bn.data.normalize], ids=lambda f: f.__name__
)
@pytest.mark.parametrize(
    ("column", "error", "text"),
    [
        (["Oslo", "Rome"], bn.DTypeError, "must hold real numbers.*drop it, or encode it"),
        (["1", "2"], bn.DTypeError, "must hold real numbers"),
        ([datetime.datetime(2020, 1, 1)] * 2, bn.DTypeError, "a date as a number"),
        ([[1], [2]], bn.ShapeError, "holds a list in each row"),
    ],
)
def test_a_column_that_is_not_numbers_is_named(library, use, column, error, text):
    with pytest.raises(error, match=f"^{use.__name__}: column 'bad' of data .*{text}"):
        use(library.DataFrame({"good": [1, 2], "bad": column}))


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([1, None, None], dtype="Int64"),
        pd.Series([1, None, None], dtype="int64[pyarrow]"),
        pd.Series([True, None, None], dtype="boolean"),
        pd.Series([True, None, None]),
        pd.Series(["a", None, None], dtype="category"),
        pl.Series([1, None, None]),
        pl.Series([True, None, None]),
        pl.Series(["small", None, None], dtype=pl.Enum(SIZES)),
    ],
)
def test_a_missing_value_that_no_nan_can_stand_for_is_refused(labels):
    with pytest.raises(bn.DTypeError, match=r"data\[1\] .*2 of them are, first at position 1"):
        Loader((np.ones(3), labels))


@libraries
def test_unequal_lengths_and_empty_frames_are_refused(library):
    frame = library.DataFrame({"a": [1.0, 2.0, 3.0]})
    with pytest.raises(bn.ShapeError, match=r"equally long, got \[3, 2\]"):
        Loader((frame, frame["a"].head(2)))
    with pytest.raises(bn.ShapeError, match="the data is empty"):
        Loader(frame.head(0))
    with pytest.raises(bn.ShapeError, match="at least one column"):
        Loader(library.DataFrame())


def test_neither_library_is_imported_for_arrays():
    code = (
        "import sys, burnish as bn; list(bn.data.Loader(([1.0], [2])));"
        "sys.exit(bool({'pandas', 'polars'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
