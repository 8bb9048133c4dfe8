"""What the op table cannot hold: inspection, dtype functions, methods, and writes to a handle."""

import itertools
import math
import re
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import burnish as bn
from burnish import _core
from counted import Counted
from ops.arrays import BFLOAT16, DTYPES, FLOAT16, INEXACT, INTEGERS
from ops.compare import assert_equal, raises
from ops.table import BY_NAME

KINDS = (
    *("bool", "signed integer", "unsigned integer", "integral"),
    *("real floating", "complex floating", "numeric"),
)
NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != BFLOAT16]
on_each_device = pytest.mark.usefixtures("device")


def grid():
    return np.array([[3, 0, 7, 1], [5, 5, -2, 0], [9, 4, 8, 6]], np.float32)


def test_the_module_is_the_namespace():
    x = bn.ones(2)
    assert x.__array_namespace__(api_version=bn.__array_api_version__) is bn
    assert x.__array_namespace__(api_version="2021.12") is bn
    with raises(bn.ArgumentError, "__array_namespace__", ["2024.12", "2030.12"]):
        x.__array_namespace__(api_version="2030.12")
    assert (bn.e, bn.pi, bn.inf, bn.newaxis) == (np.e, np.pi, np.inf, np.newaxis)
    assert math.isnan(bn.nan)


def test_names_that_numpy_gives_one_function_are_one_function():
    shared = [name for name in bn.__all__ if isinstance(getattr(np, name, None), np.ufunc)]
    for a, b in itertools.combinations([*shared, "concat", "concatenate"], 2):
        assert (getattr(bn, a) is getattr(bn, b)) == (getattr(np, a) is getattr(np, b)), (a, b)


def test_inspection_describes_the_device(device):
    info = bn.__array_namespace_info__()
    assert info.default_device() == device and device in info.devices()
    made = [bn.asarray(1.0), bn.asarray(1j), bn.asarray(1), bn.argmax([1])]
    keys = ["real floating", "complex floating", "integral", "indexing"]
    assert info.default_dtypes(device=device) == dict(
        zip(keys, (x.dtype for x in made), strict=True)
    )
    for kind in (None, *KINDS, ("bool", "complex floating")):
        standard = np.__array_namespace_info__().dtypes(kind=kind)
        assert info.dtypes(kind=kind) == {
            name: dtype for name, dtype in standard.items() if _core.supports(device, name)
        }
    for ask in (info.dtypes, info.default_dtypes):
        with raises(bn.DeviceError, ask.__name__):
            ask(device="cuda:99")


def test_the_greatest_rank_is_as_stated():
    rank = bn.__array_namespace_info__().capabilities()["max dimensions"]
    assert bn.tile(bn.ones((1,) * rank), (2,)).shape == (1,) * (rank - 1) + (2,)
    with raises(bn.ShapeError):
        bn.ones((1,) * (rank + 1))


@pytest.mark.parametrize("dtype", INEXACT, ids=str)
def test_finfo(dtype):
    expected = ml_dtypes.finfo(dtype)
    for info in (bn.finfo(dtype), bn.finfo(bn.zeros(1, dtype)), bn.finfo(np.zeros(1, dtype))):
        assert (info.bits, info.dtype) == (expected.bits, expected.dtype)
        for name in ("eps", "max", "min", "smallest_normal", "tiny"):
            assert type(getattr(info, name)) is float
            assert getattr(info, name) == float(getattr(expected, name))
    with raises(bn.DTypeError, "iinfo", ["finfo"]):
        bn.iinfo(dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_iinfo(dtype):
    info, expected = bn.iinfo(bn.zeros(1, dtype)), np.iinfo(dtype)
    assert (info.bits, info.min, info.max) == (expected.bits, expected.min, expected.max)
    assert info.dtype == dtype
    with raises(bn.DTypeError, "finfo", ["iinfo"]):
        bn.finfo(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_isdtype_and_can_cast(dtype):
    like = FLOAT16 if dtype == BFLOAT16 else dtype
    for kind in (*KINDS, ("bool", "unsigned integer"), ()):
        assert bn.isdtype(dtype, kind) is np.isdtype(like, kind)
    for other in DTYPES:
        assert bn.isdtype(dtype, bn.zeros(1, other).dtype) is (dtype == other)
        assert bn.can_cast(bn.zeros(1, dtype), other) is np.can_cast(dtype, other), other
    with raises(bn.ArgumentError, "isdtype", ["integral", "'integer'"]):
        bn.isdtype(dtype, ("numeric", "integer"))


@pytest.mark.parametrize(
    "shapes", [(), (3,), ((2, 1), (3,), ()), ((0, 1), (1, 5)), ((1,), (2**40,))], ids=str
)
def test_broadcast_shapes(shapes):
    assert bn.broadcast_shapes(*shapes) == np.broadcast_shapes(*shapes)


@pytest.mark.parametrize("shapes", [((2,), (3,)), ((0,), (2,)), ((-1,),)], ids=str)
def test_shapes_that_do_not_broadcast(shapes):
    with raises(bn.ShapeError, "broadcast_shapes"):
        bn.broadcast_shapes(*shapes)


METHODS = {
    "cumsum": lambda x: x.cumsum(),
    "cumsum as int8": lambda x: x.cumsum(1, np.int8),
    "cumprod": lambda x: x.cumprod(axis=0),
    "argsort": lambda x: x.argsort(kind="stable"),
    "nonzero": lambda x: x.nonzero(),
    "repeat": lambda x: x.repeat([2, 0, 1], axis=0),
    "dot": lambda x: x.dot(x.T),
    "trace": lambda x: x.trace(1),
    "diagonal": lambda x: x.diagonal(-1, axis1=1, axis2=0),
    "searchsorted": lambda x: x[2, 1:3].searchsorted(x, side="right"),
    "round": lambda x: (x / 4).round(),
    "round to tens": lambda x: (x * 5).round(-1),
    "conjugate": lambda x: (x * 1j).conjugate(),
    "divmod": lambda x: divmod(x, -2),
    "reflected divmod": lambda x: divmod(7, x[2]),
    "np.cumsum": lambda x: np.cumsum(x, axis=1),
    "np.round": lambda x: np.round(x * 5, -1),
    "np.repeat": lambda x: np.repeat(x, 2),
}


@on_each_device
@pytest.mark.parametrize("call", METHODS.values(), ids=METHODS)
def test_methods_are_numpys(call):
    got, expected = call(bn.asarray(grid())), call(grid())
    assert isinstance(got, tuple) == isinstance(expected, tuple)
    for ours, theirs in zip(
        *(r if isinstance(r, tuple) else [r] for r in (got, expected)), strict=True
    ):
        assert_equal(ours, np.asarray(theirs))


@on_each_device
@pytest.mark.parametrize("source", NUMPY_DTYPES, ids=str)
def test_view_reads_the_same_bytes(source):
    array = np.random.default_rng(0).integers(
        0, 2 if source.kind == "b" else 100, (2, 32), np.uint8
    )
    x = bn.asarray(array.view(source))
    assert x.itemsize == source.itemsize
    for target in NUMPY_DTYPES:
        expected = array != 0 if target.kind == "b" else array.view(target)
        got = x.view(target)
        assert (got.shape, got.dtype, got.tobytes()) == (expected.shape, target, expected.tobytes())
        assert x[:0].view(target).shape == expected[:0].shape


def test_to_device(device):
    x = bn.asarray(grid(), device="cpu").to_device(device)
    assert x.device == device and x.to_device(str(device)) is x
    assert_equal(x, grid())


def test_divmod_declines_what_is_not_a_number():
    for pair in itertools.permutations([bn.ones(2), "text"]):
        with pytest.raises(TypeError, match="divmod"):
            divmod(*pair)


WRITES = {
    "sort": lambda xp, x: x.sort(),
    "sort columns": lambda xp, x: x.sort(axis=0),
    "fill": lambda xp, x: x.fill(2.5),
    "fill from a tensor": lambda xp, x: x.fill(x.max()),
    "put a number": lambda xp, x: xp.put(x, [0, -1, -12, 7], 20),
    "put twice": lambda xp, x: xp.put(x, [[5, 5], [6, 5]], [20, 21, 22, 23]),
    "put too few": lambda xp, x: xp.put(x, [1, 2, 3, 11, 4], [20, 21]),
    "put too many": lambda xp, x: xp.put(x, 9, x[0]),
    "put nowhere": lambda xp, x: xp.put(x, [], 1),
    "put nothing": lambda xp, x: xp.put(x, [1], []),
    "along rows": lambda xp, x: xp.put_along_axis(x, xp.argmax(x, 1, keepdims=True), 20, 1),
    "along columns": lambda xp, x: xp.put_along_axis(x, np.array([[2], [-3]]), x[:2] + 20, axis=0),
    "along no axis": lambda xp, x: xp.put_along_axis(x, np.array([7, -1]), 20, axis=None),
}


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_change_the_handle_alone(write, compiled):
    x, expected = bn.asarray(grid()), grid()
    earlier = x[...]

    def step():
        return write(bn, x)

    step = bn.jit(step) if compiled else step
    for _ in range(3):
        assert step() is None
        write(np, expected)
        assert_equal(x, expected)
    assert_equal(earlier, grid())


def test_put_keeps_pythons_numbers_exact():
    floats, scalar, small = bn.zeros(2, bn.float64), bn.zeros(()), bn.zeros(2, bn.uint8)
    bn.put(floats, [0, 1], [0.1, 0.2])
    bn.put(scalar, [0, -1], [4, 5])
    assert (floats.tolist(), scalar.item()) == ([0.1, 0.2], 5)
    with raises(bn.DTypeError, "put", ["300"]):
        bn.put(small, [0], [300])


@pytest.mark.parametrize(
    ("op", "write"),
    [
        ("sort", lambda x: x[0].sort()),
        ("sort", lambda x: x.T.sort(axis=0)),
        ("fill", lambda x: x[1:].fill(0)),
        ("put", lambda x: bn.put(x[0], 0, 1)),
        ("put_along_axis", lambda x: bn.put_along_axis(x.T, [[0]], 1, axis=0)),
    ],
)
def test_a_write_that_would_vanish_raises(op, write):
    with raises(bn.ArgumentError, op, ["vanish"]):
        write(bn.asarray(grid()))


def test_a_write_to_a_tensor_with_one_owner_does_not():
    local, held = bn.asarray([2, 1]), [bn.asarray([2, 1])]
    local.sort()
    held[0].sort()
    assert local.tolist() == held[0].tolist() == [1, 2]


KEYS = {
    "element": (1, -1),
    "slices": np.s_[::-1, 1:3],
    "new axis": np.s_[None, ..., 0],
    "repeated rows": np.array([2, 0, 2, 2]),
    "repeated elements": (np.array([0, 1, 0]), np.array([3, -1, 3])),
    "slice and array": np.s_[1:, np.array([[0, 0], [2, 1]])],
    "mask": grid() > 4,
    "nothing": np.array([], np.int64),
}


@on_each_device
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_at_reads_puts_and_adds(key):
    x, picked = bn.asarray(grid()), np.asarray(grid()[key])
    assert_equal(x.at[key].get(), picked)
    for values in (20, np.arange(picked.size, dtype=np.float32).reshape(picked.shape)):
        put, added = grid(), grid()
        put[key] = values
        np.add.at(added, key, values)
        assert_equal(x.at[key].set(values), put)
        assert_equal(x.at[key].add(values), added)
    assert_equal(x, grid())


@on_each_device
@pytest.mark.parametrize("method", ["set", "add"])
def test_at_under_transforms_is_jaxs(method):
    def loss(x, index, values):
        return (getattr(x.at[index], method)(values) ** 2 * grid()[0]).sum()

    indices = np.array([[0, 3], [2, 1], [-1, 0]] if method == "set" else [[0, 0], [2, 1], [-1, 3]])
    arguments = grid(), indices, grid()[:, 1:3]
    got, expected = (xp.jit(xp.vmap(xp.grad(loss, (0, 2))))(*arguments) for xp in (bn, jax))
    for ours, theirs in zip(got, expected, strict=True):
        assert_equal(ours, np.asarray(theirs))


@on_each_device
def test_a_moving_window_does_not_retrace():
    x = bn.asarray(grid())

    @Counted
    def shift(starts):
        return bn.dynamic_update_slice(x, -bn.dynamic_slice(x, starts, (2, 2)), starts)

    for row, column in [(0, 0), (1, 2), (-2, -3)]:
        expected = grid()
        expected[row % 3 :, column % 4 :][:2, :2] *= -1
        assert_equal(shift(np.array([row, column])), expected)
    for starts in [(2, 0), (0, -1), (-4, 0), (0, -5), (2**63 - 1, 0), (0, -(2**63))]:
        with raises(bn.IndexOutOfRange):
            shift(np.array(starts)).tolist()
    assert shift.runs == 1


@pytest.mark.parametrize(
    ("error", "op", "call"),
    [
        (bn.IndexOutOfRange, "at", lambda x: x.at[3].get()),
        (bn.IndexOutOfRange, "at", lambda x: x.at[[0, 3]].add(1)),
        (bn.ShapeError, "at", lambda x: x.at[0].set([1, 2])),
        (bn.DTypeError, "at", lambda x: x.at[0].add(1j)),
        (bn.IndexOutOfRange, "put", lambda x: bn.put(x, [0, 12], 1)),
        (bn.IndexOutOfRange, "put", lambda x: bn.put(x, -13, 1)),
        (bn.IndexOutOfRange, "put", lambda x: bn.put(x, np.uint64([2**64 - 1]), 1)),
        (bn.DTypeError, "put", lambda x: bn.put(x, [0.5], 1)),
        (bn.IndexOutOfRange, "put_along_axis", lambda x: bn.put_along_axis(x, [[0, 4]], 1, 1)),
        (bn.ShapeError, "put_along_axis", lambda x: bn.put_along_axis(x, [0], 1, 1)),
        (IndexError, "put_along_axis", lambda x: bn.put_along_axis(x, [[0], [0]], 1, 1)),
        (IndexError, "put_along_axis", lambda x: bn.put_along_axis(x, [[0]], 1, 2)),
        (IndexError, "sort", lambda x: x.sort(2)),
        (bn.ShapeError, "fill", lambda x: x.fill([1, 2, 3, 4])),
        (bn.DTypeError, "view", lambda x: x.view(4, 3)),
        (bn.ShapeError, "view", lambda x: x.T.view(bn.float64)),
        (bn.ShapeError, "view", lambda x: x[0, 0].view(bn.uint8)),
        (bn.ArgumentError, "cumsum", lambda x: x.cumsum(out=x)),
        (bn.ArgumentError, "to_device", lambda x: x.to_device("cpu", stream=1)),
        (bn.DeviceError, "to_device", lambda x: x.to_device("cuda:99")),
        (bn.ShapeError, "divmod", lambda x: divmod(x, x.T)),
    ],
)
def test_bad_input_raises_and_changes_nothing(error, op, call):
    x = bn.asarray(grid())
    with raises(error, op) as caught:
        call(x)
    assert caught.value.args == (str(caught.value),)
    assert_equal(x, grid())


@on_each_device
@pytest.mark.parametrize(
    ("op", "write"),
    [
        ("put", lambda x, i: bn.put(x, i, 1)),
        ("put_along_axis", lambda x, i: bn.put_along_axis(x, i[None], 1, 1)),
    ],
)
def test_a_bad_index_that_is_found_late_names_the_function(op, write):
    x = bn.asarray(grid())
    with raises(bn.IndexOutOfRange, op, ["-13"]):
        bn.jit(write)(x, np.array([-13]))
        bn.synchronize()


@on_each_device
@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0), (0, 0)], ids=str)
def test_an_empty_mask_fits_any_axis(shape):
    x, mask = bn.asarray(grid()), np.zeros(shape, bool)
    assert_equal(x[mask], grid()[mask])
    x[mask] = 1
    assert_equal(x, grid())
    with raises(bn.IndexOutOfRange, mentions=["(0, 5)"]):
        x[np.zeros((0, 5), bool)]


@on_each_device
def test_a_traced_quantile_is_checked():
    with raises(bn.ArgumentError, "quantile", ["from 0 to 1"]):
        bn.jit(bn.quantile)(grid(), np.array(50, np.float32)).tolist()


def test_no_differences_leave_out_what_would_be_joined_on():
    assert_equal(bn.diff(grid(), 0, prepend=1), np.diff(grid(), 0, prepend=1))


def test_the_manual_lists_every_function():
    page = (Path(__file__).parents[2] / "docs" / "tensors.md").read_text("utf-8")
    names = {*bn.linalg.__all__, *bn.fft.__all__, *bn.random.__all__}
    names |= {*BY_NAME} & {*bn.__all__} - {"stop_gradient"}
    assert not names - set(re.findall(r"`(\w+)[`(]", page))


def test_tensors_on_two_devices_are_refused(gpu):
    here, there = bn.ones(2), bn.ones(2, device="cpu")
    for function in (bn.outer, bn.isin, bn.meshgrid, bn.broadcast_arrays, bn.searchsorted):
        with raises(bn.DeviceError, function.__name__, [str(gpu), "cpu"]):
            function(here, there)
