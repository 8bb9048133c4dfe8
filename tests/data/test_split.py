"""Dividing rows into parts."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from sklearn.model_selection import train_test_split

import burnish as bn
from burnish.data import split
from data.datasets import Made, plain


@pytest.mark.parametrize(
    ("rows", "sizes", "expected"),
    [
        (10, (0.8, 0.2), [8, 2]),
        (10, (0.7, 0.2, 0.1), [7, 2, 1]),
        (100, (0.29, 0.71), [29, 71]),
        (10, (1 / 3, 1 / 3, 1 / 3), [4, 3, 3]),
        (9, (0.8, 0.2), [7, 2]),
        (10, [3, 7], [3, 7]),
    ],
)
def test_each_row_is_in_one_part(rows, sizes, expected):
    parts = split(np.arange(rows), sizes, seed=0)
    assert [len(part) for part in parts] == expected
    assert sorted(np.concatenate(parts)) == list(range(rows)) != np.concatenate(parts).tolist()


def test_without_shuffling_the_parts_are_scikit_learns():
    x = np.arange(40).reshape(20, 2)
    expected = train_test_split(x, test_size=0.25, shuffle=False)
    assert plain(split(x, (0.75, 0.25), shuffle=False)) == plain(expected)


def test_rows_stay_together_and_each_item_keeps_its_type(device):
    rows = np.arange(10)
    backwards = rows[::-1]
    data = (
        rows,
        bn.asarray(rows),
        rows.tolist(),
        pd.DataFrame({"a": rows}, index=backwards),
        pd.Series(rows, index=backwards),
        pl.DataFrame({"a": rows}),
        pl.Series(rows),
    )
    for part in split(data, seed=0):
        assert [type(item) for item in part] == [type(item) for item in data]
        assert all(np.asarray(item).ravel().tolist() == part[2] for item in part)
        assert part[1].device == device


def test_a_dataset_is_split_without_being_read():
    fetched = []
    parts = split(Made(10, lambda i: fetched.append(i) or i), seed=3)
    assert not fetched
    expected = split(np.arange(10), seed=3)
    assert [plain(bn.data.Loader(part))[0] for part in parts] == plain(expected)


@pytest.mark.parametrize("stratify", [None, np.arange(30) % 3])
def test_the_seed_or_else_the_global_stream_fixes_the_parts(stratify):
    def held_out(stream, seed=None):
        bn.random.seed(stream)
        return split(np.arange(30), stratify=stratify, seed=seed)[1].tolist()

    assert held_out(0) == held_out(0) != held_out(1)
    assert held_out(0, seed=5) == held_out(1, seed=5) != held_out(0, seed=6)


def test_stratified_counts_are_scikit_learns_where_they_are_whole():
    y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [80, 15, 5]))
    expected = train_test_split(y, test_size=0.2, stratify=y, random_state=0)
    parts = split(y, stratify=y, seed=0)
    assert plain(map(np.bincount, parts)) == plain(map(np.bincount, expected))
    assert parts[0].tolist() != sorted(parts[0])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 99), st.integers(0, 99))
def test_each_class_is_within_one_row_of_its_share(classes, first, seed):
    y = np.repeat(np.arange(len(classes)), classes)
    assume(first < len(y))
    parts = split(np.arange(len(y)), (first, len(y) - first), stratify=y, seed=seed)
    assert sorted(np.concatenate(parts)) == list(range(len(y)))
    assert len(parts[0]) == first
    shares = np.array(classes) * first / len(y)
    assert np.abs(np.bincount(y[parts[0]], minlength=len(classes)) - shares).max() < 1


def test_every_row_is_equally_likely_to_be_held_out():
    y = [0, 0, 0, 0, 1, 1, 2]
    held = [split(np.arange(7), (5, 2), stratify=y, seed=seed)[1] for seed in range(700)]
    assert stats.chisquare(np.bincount(np.concatenate(held), minlength=7)).pvalue > 1e-3


@pytest.mark.parametrize(
    "label",
    [
        bn.asarray,
        lambda y: y.astype(float),
        lambda y: np.eye(3)[y],
        lambda y: [f"class {each}" for each in y],
        lambda y: pd.Series(y.astype(str), index=np.arange(len(y))[::-1]),
        lambda y: pd.Categorical(y),
        lambda y: pd.DataFrame({"a": y > 0, "b": np.where(y > 1, "yes", "no")}),
        lambda y: pl.Series(y.astype(str)),
    ],
)
def test_labels_of_any_kind_stratify(label):
    y = np.repeat([0, 1, 2], [30, 20, 10])
    parts = split(y, (0.5, 0.3, 0.2), stratify=label(y), seed=0)
    assert plain(map(np.bincount, parts)) == [[15, 10, 5], [9, 6, 3], [6, 4, 2]]


ROWS = np.arange(4)


@pytest.mark.parametrize(
    ("data", "settings", "error", "text"),
    [
        ((ROWS, np.ones(5)), {}, bn.ShapeError, r"equally long, got \[4, 5\]"),
        (np.ones((0, 3)), {}, bn.ShapeError, "empty"),
        ({"x": ROWS}, {}, TypeError, "got dict"),
        (scipy.sparse.eye_array(4).tocsr(), {}, bn.DTypeError, "toarray"),
        (ROWS, {"sizes": 0.2}, TypeError, r"\(0\.8, 0\.2\)"),
        (ROWS, {"sizes": np.ones(4, int)}, TypeError, r"split\(\(x, y\)\)"),
        (((ROWS, ROWS), ROWS), {}, bn.ShapeError, "side by side"),
        (ROWS, {"sizes": (0.5, 0.2)}, bn.ArgumentError, "got 0.7 in all"),
        (ROWS, {"sizes": (80, 20)}, bn.ArgumentError, "the 4 rows"),
        (ROWS, {"sizes": (1.5, -0.5)}, bn.ArgumentError, "-0.5"),
        (ROWS, {"sizes": (0.99, 0.01)}, bn.ArgumentError, r"\[4, 0\]"),
        (ROWS, {"seed": -1}, bn.ArgumentError, "seed"),
        (ROWS, {"stratify": True}, TypeError, "a label for each row"),
        (ROWS, {"stratify": [0, 1]}, bn.ShapeError, "4 rows, got 2"),
        (ROWS, {"stratify": ROWS, "shuffle": False}, bn.ArgumentError, "shuffle=True"),
        (ROWS, {"stratify": ROWS / 3}, bn.ArgumentError, "continuous"),
        (ROWS, {"stratify": [0, 1, 1, np.nan]}, bn.ArgumentError, "missing"),
        (ROWS, {"stratify": pl.Series(["a", "b", None, "a"])}, bn.ArgumentError, "missing"),
    ],
)
def test_bad_input(data, settings, error, text):
    with pytest.raises(error, match=f"^split: .*{text}"):
        split(data, **settings)
