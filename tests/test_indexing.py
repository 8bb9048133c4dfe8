"""Reading and writing through `[]`, against NumPy."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import burnish as bn
from ops.arrays import DTYPES, FLOAT32, FLOAT64, INTEGERS, ordinary, rng_for
from ops.compare import assert_equal, noting, raises
from ops.layouts import LAYOUTS, lay_out
from ops.modes import MODES, everywhere
from ops.sampling import searching

pytestmark = pytest.mark.usefixtures("device")

s_ = np.s_
SHAPE = (4, 5, 6)
ROWS, COLUMNS = np.array([[0], [3], [-1]]), np.array([4, 0, 0, -2])

BASIC = [
    *[s_[()], s_[...], s_[2], s_[-1], s_[1, 2], s_[1, -2, 3], s_[np.int64(1), np.uint8(2)]],
    *[s_[1:3], s_[:, 1:], s_[::2, ::3], s_[::-1], s_[3:0:-2, :, ::-4], s_[-2:, -99:99]],
    *[s_[2:2], s_[3:1], s_[9:], s_[:, -9::-1], s_[:: 2**62], s_[-(2**70) : 2**70]],
    *[s_[None], s_[:, None, 1], s_[..., None], s_[..., 2], s_[1, ..., ::-1], s_[1, 2, 3, ...]],
]
ADVANCED = [
    *[s_[[2, 0, 2]], s_[[]], s_[[[0, 1], [3, 2]]], s_[:, (1, 0)], s_[np.array(2)]],
    *[s_[ROWS], s_[:, COLUMNS], s_[..., COLUMNS], s_[ROWS, COLUMNS], s_[:, ROWS, COLUMNS]],
    *[s_[ROWS, :, COLUMNS], s_[ROWS, None, COLUMNS], s_[:, ROWS, ..., COLUMNS]],
    *[s_[1, :, COLUMNS], s_[:, 1, COLUMNS], s_[::-1, COLUMNS, 1:4], s_[None, ROWS, 2]],
    *[s_[ROWS, COLUMNS, COLUMNS], s_[:, np.zeros((0, 2), int)], s_[2:2, COLUMNS]],
]
MASKS = [
    *[s_[[True, False, True, True]], s_[np.zeros(4, bool)], s_[True], s_[False], s_[1, True]],
    *[s_[rng_for(rank).random(SHAPE[:rank]) < 0.5] for rank in (1, 2, 3)],
    s_[:, rng_for(0).random(SHAPE[1:]) < 0.5],
    s_[np.array([True, False, False, True]), :, [5, 1]],
    s_[1:, np.arange(5) % 2 == 0, None, -1],
]


def counting(shape=SHAPE, dtype=FLOAT32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def parts_of(key):
    return key if isinstance(key, tuple) else (key,)


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reading(layout, run):
    base, view = layout(counting())
    for key in BASIC + ADVANCED + MASKS:
        with noting(key):
            assert_equal(run(lambda x, key=key: view(bn, x)[key], base), view(np, base)[key])


@everywhere
def test_tensors_as_indices(run):
    array = counting()
    for key in map(parts_of, ADVANCED):
        with noting(key):
            assert_equal(run(lambda x, *key: x[key], array, *key), array[key])
    for dtype in INTEGERS:
        assert_equal(run(lambda x, i: x[i], array, np.array([3, 0], dtype)), array[[3, 0]])


def test_tensors_as_masks():
    array = counting()
    for key in map(parts_of, MASKS):
        tensors = tuple(bn.asarray(part) if isinstance(part, np.ndarray) else part for part in key)
        with noting(key):
            assert_equal(bn.asarray(array)[tensors], array[key])


def test_a_tensor_as_a_slice_bound():
    assert bn.arange(6)[bn.asarray(1) : bn.asarray(4)].tolist() == [1, 2, 3]


def test_a_traced_mask_is_refused():
    with raises(bn.TraceError, mentions=["where"]):
        bn.jit(lambda x: x[x > 0])(bn.ones(3))


def test_a_compiled_index_is_checked_on_every_call():
    lookup, x = bn.jit(lambda x, i: x[i]), bn.arange(5) * 10
    assert lookup(x, np.array([1, -1])).tolist() == [10, 40]
    with raises(bn.IndexOutOfRange, mentions=["7", "5"]):
        lookup(x, np.array([1, 7])).tolist()
    assert lookup(x, np.array([4, 0])).tolist() == [40, 0]


@everywhere
def test_gradients_of_reading_add_up_repeats(run):
    places = counting(dtype=int)
    for key in BASIC + ADVANCED + MASKS:
        weights = rng_for(key).integers(-9, 9, places[key].shape).astype(FLOAT64)
        expected = np.bincount(np.ravel(places[key]), weights.ravel(), places.size).reshape(SHAPE)
        gradient = bn.grad(lambda x, weights, key=key: (x[key] * weights).sum())
        with noting(key):
            assert_equal(run(gradient, counting(dtype=FLOAT64), weights), expected, FLOAT64)


@everywhere
def test_writing(run):
    array = counting()
    for key in BASIC:
        shape = array[key].shape
        for value in (-1, -counting(shape), -counting(shape[-1:]), counting(shape, "int8")):
            with noting(key, np.shape(value)):
                result = run(lambda x, v, key=key: written(x, key, v), array, np.array(value)[()])
                assert_equal(result, written(array, key, value))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_writing_each_dtype_in_each_layout(dtype):
    rng = rng_for(dtype)
    for layout in LAYOUTS:
        array, tensor = lay_out(layout, ordinary(rng, SHAPE, dtype))
        value = ordinary(rng, (5, 3), dtype)
        array[1:3, :, ::-2] = tensor[1:3, :, ::-2] = value
        with noting(layout.__name__):
            assert_equal(tensor, array)


@everywhere
@pytest.mark.parametrize("n", [5, 600, 70_000])
def test_writing_a_tensor_into_itself(n, run):
    def shuffle(x):
        x = x * 1
        x[1:] = x[:-1]
        x[:-2] += x[2:]
        x[::-1] = x
        x[0], x[-1] = x[-1], x[0]
        return x

    assert_equal(run(shuffle, counting((n,))), shuffle(counting((n,))))


@everywhere
def test_gradients_of_writing(run):
    weights = counting()
    for key in BASIC:
        loss = bn.grad(lambda x, v, key=key: (written(x, key, v) * weights).sum(), argnums=(0, 1))
        with noting(key):
            old, new = run(loss, weights, np.array(weights[key]))
            assert_equal(old, written(weights, key, 0))
            assert_equal(new, weights[key])


@searching(150, keep=40)
def test_random_basic_keys(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    array = counting(shape)
    value = np.array(-array[key])
    for run in MODES:
        assert_equal(run(lambda x: x[key], array), array[key])
        assert_equal(run(lambda x, v: written(x, key, v), array, value), written(array, key, value))


@searching(150, keep=40)
def test_random_advanced_keys(data):
    shape = data.draw(hnp.array_shapes(min_dims=1, max_dims=4, max_side=4))
    key = []
    for n in shape:
        places = st.integers(-n, n - 1)
        arrays = hnp.arrays(int, st.sampled_from([(2,), (3, 1), (1,), ()]), elements=places)
        key += data.draw(st.sampled_from([[], [], [None]]))
        key.append(data.draw(arrays | places | st.slices(n)))
    array = counting(shape)
    for run in MODES:
        assert_equal(run(lambda x, *key: x[key], array, *key), array[tuple(key)])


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
    assert not x.any()


OUT_OF_RANGE = [s_[4], s_[-5], s_[0, 5], s_[..., 6], s_[2**63], s_[0, 0, 0, 0], s_[..., 0, ...]]
BAD_READS = [
    *[s_[[0, 4]], s_[:, [-6]], s_[[0, 0], [0, 5]], s_[np.array([2**64 - 1], "u8")]],
    *[s_[[0, 1], [0, 1, 2]], s_[np.ones(3, bool)], s_[np.ones((4, 6), bool)]],
]


@everywhere
@pytest.mark.parametrize("key", OUT_OF_RANGE + BAD_READS, ids=str)
def test_keys_that_numpy_refuses_are_refused(key, run):
    with pytest.raises((bn.IndexOutOfRange, bn.ShapeError)):
        run(lambda x: x[key], counting())


@pytest.mark.parametrize("key", [1.0, "a", [0.5], np.array([1.0]), {0}], ids=str)
def test_keys_of_the_wrong_type_are_an_index_error_as_in_numpy(key):
    with raises(bn.IndexOutOfRange, "index"):
        bn.ones(3)[key]


def test_a_slice_bound_must_be_an_integer():
    with pytest.raises(TypeError):
        bn.ones(3)[0.5:]


def test_a_step_of_zero_is_refused():
    with raises(bn.ArgumentError, mentions=["step"]):
        bn.ones(3)[::0]


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        *[(key, 1, bn.IndexOutOfRange) for key in OUT_OF_RANGE[:6]],
        (s_[[0, 1]], 1, bn.ArgumentError),
        (s_[np.ones(4, bool)], 1, bn.ArgumentError),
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


def test_len_and_iteration():
    x = bn.arange(6).reshape(3, 2)
    assert len(x) == 3
    assert [row.tolist() for row in x] == [[0, 1], [2, 3], [4, 5]]
    assert list(bn.ones((0, 2))) == []
    for use in (len, iter):
        with pytest.raises(TypeError):
            use(bn.asarray(1))
