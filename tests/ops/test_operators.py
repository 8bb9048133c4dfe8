"""Operators and NumPy's method forms, against the same spelling on NumPy arrays."""

import operator

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT64, INT32, between, rng_for
from ops.compare import assert_close, assert_equal, noting, raises
from ops.modes import in_both_modes
from ops.sampling import cases

ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def operands(name):
    dtype = FLOAT64 if name == "truediv" else INT32
    return [between(1, 5)(rng_for(name, side), (3, 3), dtype) for side in range(2)]


@in_both_modes
@pytest.mark.parametrize("name", [*ARITHMETIC, "truediv", "matmul", *COMPARISONS])
def test_binary_operators_take_arrays_and_numbers_on_either_side(name, run):
    apply, (a, b) = getattr(operator, f"__{name}__"), operands(name)
    assert_equal(run(apply, a, b), apply(a, b))
    others = [b] if name == "matmul" else [b, b[0], 3, b.dtype.type(3)]
    for other, side in cases(others, (1, -1), keep=2):

        def function(x, other=other, side=side):
            return apply(*[x, other][::side])

        with noting(repr(other), side):
            assert_equal(run(function, a), function(a))


@pytest.mark.parametrize("apply", [operator.neg, operator.pos, operator.invert, abs])
def test_unary_operators(apply):
    array = np.array([-2, 0, 3], INT32)
    assert_equal(apply(bn.asarray(array)), apply(array))


@pytest.mark.parametrize("name", [*ARITHMETIC, "truediv", "matmul"])
def test_in_place_operators_update_the_handle_and_no_other(name):
    a, b = operands(name)
    x = bn.asarray(a)
    earlier = x[:]
    assert getattr(operator, f"__i{name}__")(x, b) is x
    assert_equal(x, getattr(operator, f"__{name}__")(a, b))
    assert_equal(earlier, a)


@pytest.mark.parametrize("n", [3, 300])
def test_in_place_operators_read_their_own_target_first(n):
    array = np.arange(n * n).reshape(n, n)
    x = bn.asarray(array)
    x += x.T
    x *= x
    x -= x[0]
    expected = (array + array.T) ** 2
    assert_equal(x, expected - expected[0])


def test_in_place_operators_keep_shape_and_dtype():
    x, n = bn.ones(2), bn.asarray([1, 2])
    x += np.array([0.5, 1.5])
    with raises(bn.ShapeError):
        x += bn.ones((3, 2))
    with raises(bn.DTypeError):
        n += 0.5
    with raises(bn.DTypeError):
        n /= 2
    assert_equal(x, [1.5, 2.5], "float32")
    assert_equal(n, [1, 2], "int64")


def test_operators_defer_to_types_that_they_do_not_know():
    class Other:
        def __radd__(self, tensor):
            return "deferred"

    x = bn.ones(2)
    assert x + Other() == "deferred"
    assert (x == None) is False  # noqa: E711
    assert (x != "text") is True
    for attempt in (lambda: x + "text", lambda: None * x, lambda: x < None, lambda: pow(x, 2, 3)):
        with pytest.raises(TypeError):
            attempt()


SPELLINGS = [
    *["x.reshape(4, -1)", "x.reshape((6, 4))", "x.reshape([24])", "x.reshape(-1)"],
    *["x.transpose()", "x.transpose(None)", "x.transpose(1, 2, 0)", "x.transpose((2, 0, 1))"],
    *["x[0].T", "x[0].transpose(1, 0)", "x[0].transpose((0, 1))", "x.swapaxes(0, -1)"],
    *["x[:1, :, :1].squeeze()", "x[:1, :, :1].squeeze(2)", "x.flatten()", "x[:, ::-1].ravel()"],
    *["x.take([5, 0])", "x.take([2, 0], axis=1)", "x.clip(-1, 1)", "x.clip(max=0)", "x.round()"],
    *["x.astype('int8')", "x.astype(np.float32)", "x.copy()", "x.sum(1, np.float64)"],
    *["x.var(ddof=1)", "x.std(1, ddof=1)", "np.var(x, axis=1, ddof=1)"],
    *["np.reshape(x, (4, 6))", "np.transpose(x)", "np.squeeze(x[:1])", "np.swapaxes(x, 0, 1)"],
]
REDUCTIONS = ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"]
for reduction in REDUCTIONS:
    SPELLINGS += [f"x.{reduction}({given})" for given in ("", "1", "axis=-1, keepdims=True")]
    SPELLINGS += [f"np.{reduction}(x, axis=0)"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_method_forms(spelling):
    array = between(-3, 3)(rng_for("methods"), (2, 3, 4), FLOAT64)
    expected = np.asarray(eval(spelling, {"np": np, "x": array}))
    result = bn.asarray(eval(spelling, {"np": np, "x": bn.asarray(array)}))
    if expected.dtype == FLOAT64:
        # One rounding for each element, on terms of up to 3.
        assert_close(result, expected, FLOAT64, array.size, floor=3)
    else:
        assert_equal(result, expected)


def test_transpose_refuses_the_spelling_that_pytorch_reads_the_other_way():
    with raises(bn.ArgumentError, "transpose", ["swapaxes"]):
        bn.ones((2, 3)).transpose(0, 1)
