"""Tensors as Python objects: the ways in and out, the handle, and its text."""

import copy
import gc
import pickle
import sys
import threading

import numpy as np
import pytest

import burnish as bn
from ops.arrays import DTYPES, FLOAT32, FLOAT64, INT64, special_values, widen
from ops.compare import assert_equal, noting, raises
from ops.layouts import LAYOUTS, lay_out

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def sample(dtype):
    values = special_values(dtype)
    return np.stack([values, values[::-1], np.roll(values, 1)])


def on_cpu(data, **options):
    return bn.asarray(data, device="cpu", **options)


@each_dtype
def test_a_dtype_is_equal_to_its_other_spellings(dtype):
    own = getattr(bn, dtype.name)
    assert (own.name, own.itemsize) == (dtype.name, dtype.itemsize)
    assert own.kind == ("f" if "float" in dtype.name else dtype.kind)
    for spelling in (own, dtype, dtype.type, dtype.name):
        assert own == spelling
        assert bn.zeros(1, spelling).dtype == own
    assert [other for other in DTYPES if own == other] == [dtype]
    assert own != "seven"
    assert {own: 1}[pickle.loads(pickle.dumps(own))] == 1


def test_attributes():
    x = bn.ones((2, 3, 4), bn.int16)
    assert (x.shape, x.ndim, x.size, x.nbytes) == ((2, 3, 4), 3, 24, 48)
    assert x.device == bn.default_device()
    assert not x.requires_grad
    assert (x.mT.shape, x[0].T.shape) == ((2, 4, 3), (4, 3))


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (True, bool),
        (2**62 + 1, INT64),
        (0.1, FLOAT32),
        ([], FLOAT32),
        ([[], []], FLOAT32),
        ([True, False], bool),
        ([True, 2], INT64),
        ([[1, 2.5], (3, 4)], FLOAT32),
        (range(4), INT64),
        (np.array(0.1), FLOAT64),
        (memoryview(b"abc"), np.uint8),
    ],
)
def test_the_dtype_of_python_data(data, dtype):
    assert_equal(bn.asarray(data), np.array(data, dtype))
    assert_equal(bn.Tensor(data), np.array(data, dtype))


def test_python_numbers_reach_a_given_dtype_without_a_detour():
    assert bn.asarray([0.1], bn.float64).tolist() == [0.1]
    assert bn.asarray([2**64 - 1, 1], bn.uint64).tolist() == [2**64 - 1, 1]
    assert bn.asarray([1.9, -1.9], bn.int8).tolist() == [1, -1]


def test_lists_of_arrays_and_tensors():
    rows = np.arange(6, dtype=np.int16).reshape(2, 3)
    assert_equal(bn.asarray(list(rows)), rows)
    assert_equal(bn.asarray([bn.asarray(row) for row in rows]), rows)


@pytest.mark.parametrize(
    "data",
    [
        None,
        {},
        [1, "a"],
        [1, None],
        2**64,
        np.array(["a"]),
        np.zeros(1, "M8[s]"),
    ],
    ids=repr,
)
def test_data_that_is_not_numbers_is_refused(data):
    with raises(bn.DTypeError, "asarray"):
        bn.asarray(data)


@pytest.mark.parametrize("data", [300, [1, -129]])
def test_a_number_that_does_not_fit_is_refused(data):
    with raises(bn.DTypeError, "asarray", ["int8"]):
        bn.asarray(data, bn.int8)


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with raises(bn.ShapeError, "asarray"):
        bn.asarray(endless)


@each_dtype
@pytest.mark.parametrize("copy", [None, False])
def test_numpy_arrays_come_in_whatever_their_strides(dtype, copy):
    for layout in LAYOUTS:
        base, view = layout(sample(dtype))
        array = view(np, base)
        with noting(layout.__name__):
            assert_equal(bn.asarray(array, copy=copy), array, signed_zeros=True)


def test_swapped_and_misaligned_arrays_come_in():
    values = np.arange(5, dtype=np.int32)
    swapped = values.astype(values.dtype.newbyteorder())
    misaligned = np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)
    field = np.array([(0, n) for n in values], [("tag", "u1"), ("n", "i4")])["n"]
    for array in (swapped, misaligned, field):
        assert_equal(bn.asarray(array) + 0, values)


def test_any_nonzero_byte_is_true():
    x = bn.frombuffer(bytes([0, 1, 2, 255]), bn.bool)
    y = bn.asarray(np.array([0, 1, 2, 255], np.uint8).view(bool))
    for flags in (x, y):
        assert flags.sum().item() == 3
        assert (~flags).tolist() == [True, False, False, False]


@each_dtype
def test_every_way_out(dtype):
    for layout in LAYOUTS:
        array, tensor = lay_out(layout, sample(dtype))
        with noting(layout.__name__):
            for out in (np.asarray(tensor), np.array(tensor), tensor.numpy()):
                assert (out.dtype, out.shape) == (dtype, array.shape)
                assert out.tobytes() == array.tobytes()
            assert tensor.tobytes() == array.tobytes()
            assert repr(tensor.tolist()) == repr(widen(array).tolist())
            assert repr(tensor[1, 1].item()) == repr(widen(array)[1, 1].item())
            assert_equal(bn.frombuffer(tensor.tobytes(), dtype), array.ravel())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 1)])
def test_scalars_and_empty_tensors_go_in_and_out(shape):
    array = np.ones(shape, FLOAT32)
    x = bn.asarray(array)
    assert np.asarray(x).shape == x.numpy().shape == shape
    assert (x.tolist(), x.tobytes()) == (array.tolist(), array.tobytes())
    assert_equal(pickle.loads(pickle.dumps(x)), array)


def test_conversion_to_python_numbers():
    assert (int(bn.asarray(-2.7)), float(bn.asarray(3)), bool(bn.asarray(0.5))) == (-2, 3.0, True)
    assert "abc"[bn.asarray(1)] == "b"
    assert bn.asarray([[7]]).item() == 7
    assert f"{bn.asarray(0.125):.2e}" == "1.25e-01"
    with raises(bn.DTypeError):
        "abc"[bn.asarray(1.0)]
    for convert in (bool, int, float, bn.Tensor.item):
        for shape in [(2,), (0,)]:
            with raises(bn.ShapeError, mentions=[str(shape)]):
                convert(bn.ones(shape))


def test_host_data_is_copied_in():
    array, buffer = np.zeros(3, np.uint8), bytearray(3)
    tensors = [bn.asarray(array), bn.frombuffer(buffer, bn.uint8), bn.reshape(array, 3)]
    tensors += [bn.positive(array), bn.jit(lambda x: x)(array), bn.ones(3, bn.uint8)]
    tensors[-1].assign(array)
    array[0] = buffer[0] = 9
    assert [x.tolist() for x in tensors] == [[0, 0, 0]] * len(tensors)


def test_borrowed_memory_is_shared_and_kept_alive():
    array = np.arange(100_000.0)
    x = on_cpu(array, copy=False)
    assert np.shares_memory(np.asarray(x), array)
    del array
    gc.collect()
    assert_equal(x, np.arange(100_000.0))


def test_borrowed_memory_is_let_go():
    array = np.zeros(8)
    holders = sys.getrefcount(array)
    x = on_cpu(array, copy=False)
    assert sys.getrefcount(array) > holders
    x.free()
    assert sys.getrefcount(array) == holders


def add_one(x):
    x += 1


def set_all(x):
    x[:] = 1


def assign_one(x):
    x.assign(x + 1)


WRITES = [add_one, set_all, assign_one]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("transform", [lambda f: f, bn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("n", [4, 100_000])
def test_borrowed_and_exported_memory_is_never_written(n, transform, write):
    lent, owner = np.zeros(n, FLOAT32), on_cpu(np.zeros(n, FLOAT32))
    exported = np.asarray(owner)
    for x in (on_cpu(lent, copy=False), owner):
        transform(write)(x)
        assert_equal(x, np.ones(n, FLOAT32))
    assert not lent.any()
    assert not exported.any()


def test_numpy_sees_the_tensors_own_memory_and_cannot_write_it():
    x = on_cpu(np.arange(6.0).reshape(2, 3))
    view = np.asarray(x)
    assert np.shares_memory(view, np.asarray(x.T))
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 9
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    for own in (x.numpy(), np.array(x), np.asarray(x, FLOAT32)):
        own[0] = 9
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_an_export_outlives_its_tensor():
    x = on_cpu(np.full(100_000, 7, FLOAT32))
    view = np.asarray(x)
    x.free()
    others = [bn.arange(100_000.0, device="cpu") for _ in range(4)]
    assert (view == 7).all()
    assert not any(np.shares_memory(view, np.asarray(other)) for other in others)


def test_a_tensor_is_returned_as_it_is_when_nothing_changes():
    x = bn.ones(3)
    assert bn.asarray(x) is x
    assert bn.asarray(x, bn.float32, device=x.device) is x
    assert x.astype(bn.float32, copy=False) is x
    assert_equal(x.to(bn.int8), np.ones(3, np.int8))
    assert x.to("cpu").device == bn.Device("cpu")


@pytest.mark.parametrize(
    "duplicate",
    [
        bn.Tensor.copy,
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: bn.asarray(x, copy=True),
        lambda x: x.astype(x.dtype),
        lambda x: x.reshape(x.shape),
        lambda x: x[...],
        lambda x: +x,
    ],
)
@pytest.mark.parametrize("write", WRITES)
def test_a_duplicate_is_a_handle_of_its_own(duplicate, write):
    for written in (0, 1):
        pair = [bn.asarray([0, 0])]
        pair.append(duplicate(pair[0]))
        write(pair[written])
        assert (pair[written].tolist(), pair[1 - written].tolist()) == ([1, 1], [0, 0])


@each_dtype
def test_pickling_and_deep_copying_keep_values_and_sharing(dtype):
    array = sample(dtype)
    x = bn.asarray(array).T
    for first, second in (pickle.loads(pickle.dumps([x, x])), copy.deepcopy([x, x])):
        assert first is second
        assert first.device == x.device
        assert_equal(first, array.T, signed_zeros=True)


def test_a_pickled_slice_leaves_the_rest_behind():
    assert len(pickle.dumps(bn.arange(100_000)[:3])) < 1000


def test_assign_keeps_the_handles_shape_and_dtype():
    x = bn.zeros((2, 2))
    for value in (bn.eye(2), np.arange(4.0).reshape(2, 2), np.eye(2, dtype=int), 3, 0.5):
        x.assign(value)
        assert_equal(x, np.broadcast_to(np.asarray(value), (2, 2)), FLOAT32)


def test_a_refused_assign_changes_nothing():
    x = bn.asarray([1, 2])
    with raises(bn.ShapeError, "assign", ["(2,)", "(1,)"]):
        x.assign(bn.asarray([3]))
    with raises(bn.DTypeError, "assign", ["float32", "int64"]):
        x.assign(bn.ones(2))
    assert x.tolist() == [1, 2]


def test_free_returns_the_memory_once_no_other_handle_shares_it():
    gc.collect()
    before = bn.memory_stats()["in_use"]
    x = bn.asarray(np.ones(100_000, FLOAT32))
    view = x[1:3]
    x.free()
    assert view.tolist() == [1, 1]
    assert bn.memory_stats()["in_use"] >= before + 400_000
    view.free()
    assert bn.memory_stats()["in_use"] == before


@pytest.mark.parametrize(
    "use",
    [np.asarray, float, pickle.dumps, bn.Tensor.tolist, lambda x: x[0], bn.jit(bn.abs), *WRITES],
)
def test_a_freed_tensor_cannot_be_used(use):
    x = bn.ones(1)
    x.free()
    x.free()
    with raises(bn.ArgumentError, mentions=["freed"]):
        use(x)
    assert "freed" in repr(x)


def test_tensors_hash_by_identity():
    x, y = bn.ones(2), bn.ones(2)
    names = {x: "x", y: "y"}
    x += 1
    assert (names[x], names[y]) == ("x", "y")


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.array([1, 2], FLOAT32), "Tensor([1., 2.], dtype=float32)"),
        (np.array(3), "Tensor(3, dtype=int64)"),
        (np.array([True, False]), "Tensor([ True, False], dtype=bool)"),
        (np.array([0.5, np.nan], "bfloat16"), "Tensor([0.5, nan], dtype=bfloat16)"),
        (np.eye(2, dtype="int8"), "Tensor([[1, 0],\n        [0, 1]], dtype=int8)"),
    ],
)
def test_repr(array, text):
    assert repr(on_cpu(array)) == text


def test_repr_abridges_and_gives_the_shape_of_nothing():
    text = repr(bn.arange(1_000_000))
    assert len(text) < 200
    assert "999999" in text
    assert "(2, 0)" in repr(bn.ones((2, 0)))


LONG_CALLS = {
    "elementwise": bn.sin,
    "reduction": lambda x: x.var(axis=0),
    "matmul": lambda x: x @ x,
    "conv2d": lambda x: bn.nn.functional.conv2d(x.reshape(4, 16, 128, 128), np.ones((8, 16, 3, 3))),
    "replay": bn.jit(lambda x: bn.tanh(x) * x),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_long_calls_let_other_threads_run(name):
    """With the interpreter never switching threads itself, only a call can let the other one in."""
    x = on_cpu(np.ones((1024, 1024)))
    LONG_CALLS[name](x)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(200):
            if not ran:
                LONG_CALLS[name](x)
        progressed = bool(ran)
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert progressed
