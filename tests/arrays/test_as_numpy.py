"""The read-only array that shows a tensor's memory."""

import gc

import numpy as np
import pytest

import burnish as bn
from ops.arrays import DTYPES, FLOAT32, ordinary, rng_for
from ops.layouts import LAYOUTS, lay_out


@pytest.mark.parametrize("show", [bn.Tensor.numpy, np.asarray], ids=["numpy", "asarray"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_shape_and_layout(dtype, show):
    for shape in (), (0,), (3, 0, 2), (1,), (2, 3, 5):
        for layout in LAYOUTS:
            expected, tensor = lay_out(layout, np.asarray(ordinary(rng_for(), shape, dtype)))
            array = show(tensor)
            assert type(array) is np.ndarray and array.flags.aligned
            assert (array.dtype, array.shape) == (dtype, shape)
            assert array.tobytes() == expected.tobytes()


def test_neither_it_nor_a_view_of_it_can_be_made_writable():
    array = np.asarray(bn.ones((2, 3)) * 2)
    for each in array, array[0], array.view(np.int32):
        with pytest.raises(ValueError, match="read-only"):
            each[...] = 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.setflags(write=True)
    assert memoryview(array).readonly


def test_it_keeps_the_memory_for_as_long_as_a_view_of_it_lives(no_old_garbage):
    before = bn.memory_stats()["in_use"]
    tensor = bn.asarray(np.arange(50_000, dtype=FLOAT32))
    assert np.shares_memory(np.asarray(tensor), np.asarray(tensor))
    view = np.asarray(tensor)[::-2]
    tensor += 1
    del tensor
    gc.collect()
    bn.asarray(np.zeros(50_000, FLOAT32))
    np.testing.assert_array_equal(view, np.arange(50_000)[::-2])
    del view
    assert bn.memory_stats()["in_use"] == before
