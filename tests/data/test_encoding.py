"""`one_hot` and `pad_sequence`, against PyTorch's."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_array_equal

import burnish as bn
from burnish.data import one_hot, pad_sequence


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, bn.asarray])
@pytest.mark.parametrize("classes", [None, 7])
@pytest.mark.parametrize("labels", [np.array(2), np.array([[4, 0], [1, 1]])])
def test_one_hot_is_pytorchs(device, convert, classes, labels):
    expected = torch.nn.functional.one_hot(torch.tensor(labels), classes or -1)
    got = one_hot(convert(labels), classes)
    assert got.device == device
    assert_array_equal(got.numpy(), expected.float().numpy(), strict=True)


def test_one_hot_of_other_labels():
    assert one_hot([False]).tolist() == [[1, 0]]
    assert one_hot(np.array([255], np.uint8)).argmax().item() == 255
    assert one_hot([], 3).shape == (0, 3)
    assert one_hot([1], dtype=bn.bool).dtype == bn.bool
    assert one_hot(pd.Categorical(["a"], ["b", "a", "c"])).tolist() == [[0, 1, 0]]


def test_one_hot_under_jit(device):
    encode = bn.jit(one_hot)
    assert encode(bn.asarray([2, 0]), 3).tolist() == [[0, 0, 1], [1, 0, 0]]
    for outside in (3, -1):
        with pytest.raises(bn.IndexOutOfRange):
            encode(bn.asarray([outside, 0]), 3).tolist()
    with pytest.raises(bn.ArgumentError, match="pass num_classes"):
        encode(bn.asarray([2, 0]))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: one_hot([0, 3], 3), bn.IndexOutOfRange, "from 0 to 2, got 3"),
        (lambda: one_hot([-1, 1]), bn.IndexOutOfRange, "got -1"),
        (lambda: one_hot(bn.asarray([-1, 1])), bn.IndexOutOfRange, "-1"),
        (lambda: one_hot([0.5]), bn.DTypeError, "integer labels"),
        (lambda: one_hot(["cat"]), bn.DTypeError, "encode it"),
        (lambda: one_hot([]), bn.ArgumentError, "pass num_classes"),
        (lambda: one_hot([0], 0), bn.ArgumentError, "num_classes"),
    ],
)
def test_bad_labels(call, error, text):
    with pytest.raises(error, match=f"^one_hot: .*{text}"):
        call()


def sequences(*features):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(steps, *features)).astype(np.float32) for steps in (2, 5, 0, 1)]


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, bn.asarray])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("side", "features"), [("right", ()), ("right", (3,)), ("left", (3,))])
def test_pad_sequence_is_pytorchs(device, convert, batch_first, side, features):
    items = sequences(*features)
    expected = torch.nn.utils.rnn.pad_sequence(
        list(map(torch.tensor, items)), batch_first, -1, side
    )
    got = pad_sequence(map(convert, items), batch_first, -1, side)
    assert got.device == device
    assert_array_equal(got.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series])
def test_tokens_stay_integers_and_fill_a_fixed_length(convert):
    tokens = convert([[2**53 + 1, 2], [], [3]])
    padded = pad_sequence(tokens, True, -100, "left", length=3)
    assert padded.dtype == bn.int64
    assert padded.tolist() == [[-100, 2**53 + 1, 2], [-100] * 3, [-100, -100, 3]]


@pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
def test_the_gradient_reaches_each_step_and_skips_the_padding(wrap):
    weights = np.arange(20, dtype=np.float32).reshape(4, 5)
    total = bn.grad(lambda items: (pad_sequence(items, True, 9) * weights).sum())
    grads = wrap(total)(list(map(bn.asarray, sequences())))
    assert [g.tolist() for g in grads] == [[0, 1], [5, 6, 7, 8, 9], [], [15]]


@pytest.mark.parametrize(
    ("items", "settings", "error", "text"),
    [
        ([], {}, bn.ArgumentError, "at least one"),
        ([1, 2], {}, bn.ShapeError, "got a scalar"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, bn.ShapeError, r"\(2, 3\).*\(2, 4\)"),
        ([["a"]], {}, bn.DTypeError, r"sequences\[0\]"),
        ([[1], [1, 2, 3]], {"length": 2}, bn.ShapeError, r"sequences\[1\] has 3 steps"),
        ([[1]], {"padding_value": 0.5}, bn.DTypeError, "int64 with 0.5"),
        ([[1]], {"padding_value": np.nan}, bn.DTypeError, "int64 with nan"),
        ([np.ones(1, np.uint8)], {"padding_value": -1}, bn.DTypeError, "uint8"),
        ([[1]], {"padding_value": "<pad>"}, TypeError, "must be a number"),
        ([[1]], {"padding_side": "both"}, bn.ArgumentError, "'right', 'left'"),
        ([[1]], {"batch_first": -100}, TypeError, "bool"),
    ],
)
def test_bad_sequences(items, settings, error, text):
    with pytest.raises(error, match=f"^pad_sequence: .*{text}"):
        pad_sequence(items, **settings)
