"""Reading through `[]`, and random keys for writing too, against NumPy."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import burnish as bn
from ops.arrays import FLOAT64, INTEGERS, rng_for
from ops.compare import assert_equal, noting, raises
from ops.keys import (
    ADVANCED,
    BAD_READS,
    BASIC,
    MASKS,
    OUT_OF_RANGE,
    SHAPE,
    counting,
    parts_of,
    written,
)
from ops.layouts import LAYOUTS
from ops.modes import MODES, in_both_modes
from ops.sampling import searching

pytestmark = pytest.mark.usefixtures("device")


@in_both_modes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reading(layout, run):
    base, view = layout(counting())
    for key in BASIC + ADVANCED + MASKS:
        with noting(key):
            assert_equal(run(lambda x, key=key: view(bn, x)[key], base), view(np, base)[key])


@in_both_modes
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


@in_both_modes
def test_gradients_of_reading_add_up_repeats(run):
    places = counting(dtype=int)
    for key in BASIC + ADVANCED + MASKS:
        weights = rng_for(key).integers(-9, 9, places[key].shape).astype(FLOAT64)
        expected = np.bincount(np.ravel(places[key]), weights.ravel(), places.size).reshape(SHAPE)
        gradient = bn.grad(lambda x, weights, key=key: (x[key] * weights).sum())
        with noting(key):
            assert_equal(run(gradient, counting(dtype=FLOAT64), weights), expected, FLOAT64)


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
    value = -1 - counting(array[tuple(key)].shape)
    for run in MODES:
        result = run(lambda x, v, *key: written(x, key, v), array, value, *key)
        assert_equal(result, written(array, tuple(key), value))


@in_both_modes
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


def test_len_and_iteration():
    x = bn.arange(6).reshape(3, 2)
    assert len(x) == 3
    assert [row.tolist() for row in x] == [[0, 1], [2, 3], [4, 5]]
    assert list(bn.ones((0, 2))) == []
    for use in (len, iter):
        with pytest.raises(TypeError):
            use(bn.asarray(1))
