"""Writing through `[]`, against NumPy."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import COMPLEX64, DTYPES, FLOAT32, INTEGERS, ordinary, rng_for
from ops.compare import assert_equal, noting, raises
from ops.keys import (
    ADVANCED,
    BAD_READS,
    BASIC,
    COLUMNS,
    MASKS,
    OUT_OF_RANGE,
    ROWS,
    SHAPE,
    counting,
    parts_of,
    s_,
    written,
)
from ops.layouts import LAYOUTS, STRIDED, lay_out
from ops.modes import in_both_modes
from ops.sampling import cases, some

pytestmark = pytest.mark.usefixtures("device")

KEYS = BASIC + ADVANCED + MASKS


def values_for(shape):
    """A number, and arrays that fit exactly, by broadcasting, or once they are converted."""
    column = tuple(1 if axis else n for axis, n in enumerate(shape))
    shapes = [shape, shape[-1:], column, ()]
    return [-1, *(-1 - counting(each) for each in shapes), counting(shape, "int8")]


@in_both_modes
def test_writing(run):
    array = counting()
    for key in KEYS:
        for value in some(values_for(array[key].shape), 1):
            with noting(key, np.shape(value)):
                result = run(lambda x, v, key=key: written(x, key, v), array, value)
                assert_equal(result, written(array, key, value))


@in_both_modes
def test_tensors_as_indices(run):
    array = counting()
    keys = [*map(parts_of, ADVANCED), *((np.array([3, 0, 3], dtype),) for dtype in INTEGERS)]
    for key in keys:
        value = -1 - counting(array[key].shape)
        with noting(key):
            result = run(lambda x, v, *key: written(x, key, v), array, value, *key)
            assert_equal(result, written(array, key, value))


def test_tensors_as_masks():
    array = counting()
    for key in map(parts_of, MASKS):
        tensors = tuple(bn.asarray(part) if isinstance(part, np.ndarray) else part for part in key)
        for value in some(values_for(array[key].shape), 2):
            with noting(key, np.shape(value)):
                assert_equal(written(bn.asarray(array), tensors, value), written(array, key, value))


def test_a_traced_mask_takes_one_value_and_refuses_several():
    def fill(x, value):
        return written(x, s_[1:, x[0] % 3 == 0], value)

    array = counting()
    for value in (-1, np.array(-1, FLOAT32), np.array([-1], FLOAT32)):
        assert_equal(bn.jit(fill)(array, value), fill(array, value))
    with raises(bn.TraceError, mentions=["where"]):
        bn.jit(fill)(array, np.ones(10, FLOAT32))


def test_a_value_may_have_extra_leading_axes_of_one_element():
    array = counting()
    for key in (s_[1], s_[[2, 0]], s_[ROWS, :, COLUMNS]):
        value = -counting((1, 1, *array[key].shape))
        assert_equal(written(bn.asarray(array), key, value), written(array, key, value))


@in_both_modes
def test_an_augmented_write_counts_a_repeated_index_once(run):
    def bump(x, key):
        x = x.copy()
        x[key] += 1000
        return x

    for key in some(ADVANCED + MASKS, 8):
        with noting(key):
            assert_equal(run(lambda x, key=key: bump(x, key), counting()), bump(counting(), key))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_writing_in_place_into_each_layout(layout):
    """Nothing else holds the memory of these views, so the write goes through their strides."""
    for key, dtype in cases(KEYS, (FLOAT32, COMPLEX64), keep=8):
        rng = rng_for(key, dtype)
        array, tensor = lay_out(layout, ordinary(rng, SHAPE, dtype))
        strides = STRIDED[rng.integers(len(STRIDED))]
        values, given = lay_out(strides, ordinary(rng, array[key].shape, dtype))
        array[key], tensor[key] = values, given
        with noting(key, dtype, strides.__name__):
            assert_equal(tensor, array)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_writing_into_a_view_leaves_what_it_shares_alone(layout):
    base, view = layout(counting())
    source = bn.asarray(base)
    for key in some(KEYS, 4):
        tensor = view(bn, source).copy()
        tensor[key] = -1
        with noting(key):
            assert_equal(tensor, written(np.array(view(np, base)), key, -1))
            assert_equal(source, base)


def test_a_write_leaves_memory_that_numpy_can_see_alone():
    lent = counting()
    borrowed, exporting = bn.asarray(lent, copy=False, device="cpu"), bn.asarray(lent, device="cpu")
    exported = np.asarray(exporting)
    for key in (s_[ROWS, COLUMNS], s_[lent > 7], s_[0]):
        borrowed[key] = exporting[key] = -1
    assert (lent == counting()).all()
    assert (exported == counting()).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_writing_each_dtype_in_each_layout(dtype):
    rng = rng_for(dtype)
    keys = [s_[1:3, :, ::-2], s_[[3, 0, 3], :, ::-2], s_[:, [1, 1, 0, 4, 1]], MASKS[-2]]
    for layout, key in cases(LAYOUTS, keys, keep=4):
        array, tensor = lay_out(layout, ordinary(rng, SHAPE, dtype))
        array[key] = tensor[key] = ordinary(rng, array[key].shape[1:], dtype)
        with noting(layout.__name__, key):
            assert_equal(tensor, array)


@in_both_modes
@pytest.mark.parametrize("n", [5, 600, 70_000])
def test_writing_a_tensor_into_itself(n, run):
    def shuffle(x):
        x = x * 1
        x[1:] = x[:-1]
        x[:-2] += x[2:]
        x[::-1] = x
        x[0], x[-1] = x[-1], x[0]
        x[np.roll(np.arange(n), 2)] = x.copy()
        x[x % 3 == 0] = x[1]
        return x

    assert_equal(run(shuffle, counting((n,))), shuffle(counting((n,))))


def test_a_tensor_as_its_own_index_and_value():
    order = rng_for("order").permutation(600)
    x = bn.asarray(order)
    x[x] = x
    assert_equal(x, np.arange(600))


@in_both_modes
def test_gradients_reach_only_the_values_that_stay(run):
    weights = counting()
    for key in KEYS:
        loss = bn.grad(lambda x, v, key=key: (written(x, key, v) * weights).sum(), argnums=(0, 1))
        for value in some(values_for(weights[key].shape)[1:5], 1):
            # Each element is labelled with the place in `value` that it ends up holding, or with 0.
            sources = written(np.zeros(SHAPE, int), key, 1 + counting(np.shape(value), int))
            totals = np.bincount(sources.ravel(), weights.ravel(), 1 + np.size(value))
            with noting(key, np.shape(value)):
                old, new = run(loss, weights, np.array(value))
                assert_equal(old, written(weights, key, 0))
                assert_equal(new, totals[1:].reshape(np.shape(value)), FLOAT32)


@in_both_modes
def test_writing_under_vmap(run):
    rng = rng_for("batches")
    arrays = [counting((3, *SHAPE)), rng.integers(-4, 4, (3, 7)), -counting((3, 7, 5))]
    keys = [lambda i: s_[i, :, 2], lambda i: s_[i, :, i], lambda i: s_[i, ::-1, -1]]
    batchings = list(itertools.product((0, None), repeat=3))[:-1]
    for axes, key in cases(batchings, keys):

        def write(x, i, value, key=key):
            return written(x, key(i), value)

        given = [a[0] if axis is None else a for a, axis in zip(arrays, axes, strict=True)]
        examples = [np.broadcast_to(g, a.shape) for g, a in zip(given, arrays, strict=True)]
        with noting(axes):
            assert_equal(run(bn.vmap(write, axes), *given), np.stack([*map(write, *examples)]))


def test_a_compiled_write_takes_effect_and_is_checked_on_every_call():
    x = bn.zeros(5)
    store = bn.jit(lambda i, value: x.__setitem__(i, value))
    store(np.array([1, -1]), np.array([1, 2], FLOAT32))
    store(np.array([0, 0]), np.array([3, 4], FLOAT32))
    assert x.tolist() == [4, 1, 0, 0, 2]
    with raises(bn.IndexOutOfRange, mentions=["7", "5"]):
        store(np.array([1, 7]), np.ones(2, FLOAT32))
        bn.synchronize()


def test_a_write_leaves_earlier_slices_and_copies_alone():
    x = bn.arange(6).reshape(2, 3)
    row, transpose, copy = x[0], x.T, x.copy()
    x[0] = 9
    assert x.tolist() == [[9, 9, 9], [3, 4, 5]]
    assert row.tolist() == [0, 1, 2]
    assert transpose.T.tolist() == copy.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_write_to_a_named_slice_leaves_its_source_alone():
    x = bn.zeros((2, 2))
    row = x[0]
    row[1] = 5
    assert row.tolist() == [0, 5]
    assert x.tolist() == [[0, 0], [0, 0]]


def test_a_write_to_an_unshared_tensor_does_not_copy_it():
    x = bn.asarray(np.zeros(100_000, FLOAT32), device="cpu")
    address = np.asarray(x).ctypes.data
    x[7] = 1
    assert np.asarray(x).ctypes.data == address
    assert x.sum().item() == 1


@pytest.mark.parametrize("dtype", [FLOAT32, COMPLEX64], ids=str)
@pytest.mark.parametrize("kind", ["slice", "rows", "elements", "mixed", "mask", "masked rows"])
def test_a_write_to_an_unshared_tensor_takes_memory_for_the_value_alone(kind, dtype, device):
    few = np.arange(1024) < 2
    key, value = {
        "slice": (s_[3, ::2], 1),
        "rows": (s_[[3, 9]], 1),
        "elements": (s_[[3, 9], [0, 0]], [1, 2]),
        "mixed": (s_[5:9, [3, 9]], [1, 2]),
        "mask": (s_[few], np.ones((2, 1024), dtype)),
        "masked rows": (s_[few], 1),
    }[kind]
    array = np.zeros((1024, 1024), dtype)
    x = bn.asarray(array)
    # The peak cannot be reset, so this holds memory until any more of it makes a new peak.
    stats = bn.memory_stats(device)
    ballast = bn.asarray(np.zeros(stats["peak"] - stats["in_use"] + 1, "u1"))
    before = bn.memory_stats(device)["peak"]
    x[key] = value
    bn.synchronize()
    assert bn.memory_stats(device)["peak"] - before < array.nbytes / 16
    ballast.free()
    assert_equal(x, written(array, key, value))


def test_writes_that_would_vanish_are_refused():
    x = bn.zeros((2, 3))
    with raises(bn.ArgumentError, mentions=["x[i, j]"]):
        x[0][1] = 5
    with raises(bn.ArgumentError):
        x.T[0] = 5
    with raises(bn.ArgumentError):
        x[0][1] += 5
    with raises(bn.ArgumentError):
        x.reshape(6)[0] = 5
    with raises(bn.ArgumentError):
        x[0][[1, 2]] = 5
    with raises(bn.ArgumentError):
        x[[0, 1]][0] = 5
    assert not x.any()


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        *[(key, 1, bn.IndexOutOfRange) for key in OUT_OF_RANGE[:6]],
        *[(key, 1, (bn.IndexOutOfRange, bn.ShapeError)) for key in BAD_READS[4:]],
        (s_[[0.5]], 1, bn.IndexOutOfRange),
        (s_[[0, 1]], np.ones((3, 5, 6), "int8"), bn.ShapeError),
        (s_[np.ones(SHAPE, bool)], np.ones(7, "int8"), bn.ShapeError),
        (s_[[0, 1]], 0.5, bn.DTypeError),
        (s_[[0, 1]], 1j, bn.DTypeError),
        (s_[np.ones(4, bool)], 300, bn.DTypeError),
        (s_[0], np.ones(5, "int8"), bn.ShapeError),
        (s_[0, 0], np.ones((2, 6), "int8"), bn.ShapeError),
        (s_[0], 0.5, bn.DTypeError),
        (s_[0], np.ones(6, FLOAT32), bn.DTypeError),
        (s_[0], 300, bn.DTypeError),
    ],
)
def test_a_refused_write_changes_nothing(key, value, error):
    array = counting(dtype="int8")
    x = bn.asarray(array)
    with raises(error):
        x[key] = value
    assert_equal(x, array)


@pytest.mark.parametrize("key", BAD_READS[:4])
def test_a_write_out_of_range_changes_nothing(key, device):
    array = counting(dtype="int8")
    x = bn.asarray(array)
    with raises(bn.IndexOutOfRange):
        x[key] = -1
    assert_equal(x, array)
