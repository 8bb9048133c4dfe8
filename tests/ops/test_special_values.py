"""NaN, infinities, signed zeros, denormals and the ends of each integer range."""

from dataclasses import replace

import numpy as np
import pytest

import burnish as bn
from ops.arrays import (
    BOOL,
    COMPLEXES,
    DTYPES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INTEGERS,
    REALS,
    cast,
    real_part,
    rng_for,
    special_values,
    widen,
)
from ops.compare import assert_equal, noting, raises
from ops.modes import MODES, in_both_modes
from ops.row import TESTED, Call, X
from ops.sampling import cases, some
from ops.subnormals import check_or_flushed
from ops.table import BY_NAME, ELEMENTWISE, each, reductions

OF_TWO = [op for op in ELEMENTWISE if len(op.sized(1).operands) == 2]


def defined(op, arrays):
    if op.defined_for is None:
        return arrays
    with np.errstate(invalid="ignore"):
        keep = op.defined_for(*arrays)
    return [array[keep] for array in arrays]


def check_elementwise(op, tensor, call, arrays, dtype):
    def check(arrays, finish):
        def oracle(*args, **kwargs):
            return finish(op.oracle(*args, **kwargs), op.result_dtype(call, dtype))

        replace(op, oracle=oracle).check(tensor, call, arrays, dtype)

    check_or_flushed(check, arrays)


@each(ELEMENTWISE)
def test_every_combination_of_special_values(op):
    call = op.sized(1)
    for dtype in [dtype for dtype in op.dtypes if dtype in REALS]:
        axes = [special_values(dtype if x.dtype is TESTED else x.dtype) for x in call.operands]
        if len(axes) == 3:
            axes = [axis[:: 1 + len(axis) // 16] for axis in axes]
        arrays = defined(op, [grid.ravel() for grid in np.meshgrid(*axes)])
        for run in some(MODES, 1):
            with noting(dtype, run.__name__):
                check_elementwise(op, run(op.bind(call, dtype), *arrays), call, arrays, dtype)


@each(OF_TWO)
def test_special_python_numbers_on_either_side(op):
    """A known constant invites shortcuts, such as x * 0 = 0, that special values break."""
    call = op.sized(1)
    numbers = {
        FLOAT32: [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, np.inf, np.nan],
        INT32: [0, 1, -1, 2, 3, 32, -(2**31)],
    }
    for dtype in [dtype for dtype in numbers if dtype in op.dtypes]:
        values = special_values(dtype)
        for number, side, run in cases(numbers[dtype], (1, -1), MODES, keep=4):
            arrays = defined(op, [values, np.full_like(values, number)][::side])
            if arrays[0].size == 0:
                continue

            def function(x, number=number, side=side):
                return op.function(*[x, number][::side])

            with noting(number, "on the right" if side == 1 else "on the left", run.__name__):
                check_elementwise(op, run(function, arrays[::side][0]), call, arrays, dtype)


@each([*reductions.ROWS, BY_NAME["softmax"], BY_NAME["log_softmax"]])
@pytest.mark.parametrize("needle", [np.nan, np.inf, -np.inf])
def test_one_special_value_anywhere_in_a_row(op, needle):
    keyword = "axis" if op in reductions.ROWS else "dim"
    for dtype, n, axis in cases(FLOATS, (3, 70), (0, 1), keep=2):
        array = X(n + 1, n + 1, values=op.sized(1).operands[0].values).draw(rng_for(n), dtype)
        array[range(n), range(n)] = needle
        call = Call(X(), **{keyword: axis})
        for run in some(MODES, 1):
            with noting(dtype, n, call, run.__name__):
                op.check(run(op.bind(call, dtype), array), call, [array], dtype)


@each(reductions.ROWS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0.0])
def test_rows_of_one_special_value(op, value):
    for dtype, n, axis in cases(FLOATS, (1, 70), (0, 1), keep=2):
        array, call = np.full((n, n), value, dtype), Call(X(), axis=axis)
        with noting(dtype, n, call):
            op.check(op.function(array, axis=axis), call, [array], dtype)


@each([BY_NAME[name] for name in ("sum", "prod", "max", "min", "argmax", "argmin", "any", "all")])
def test_reductions_of_extreme_integers(op):
    for dtype, axis in cases(INTEGERS, (None, 0, 1)):
        limits, call = np.iinfo(dtype), Call(X(), axis=axis)
        mixed = rng_for(dtype).choice(special_values(dtype), (5, 70))
        for array in mixed, np.full_like(mixed, limits.min), np.full_like(mixed, limits.max):
            with noting(dtype, call):
                op.check(op.function(array, axis=axis), call, [array], dtype)


def check_cast(tensor, values, target):
    def check(arrays, finish):
        exact = arrays[0] != 0 if target == BOOL else finish(widen(arrays[0]), target)
        assert_equal(tensor, exact, target, signed_zeros=True)

    # Halves are converted by integer arithmetic, so only the way to or from float64 can flush.
    if FLOAT64 in (real_part(values.dtype), real_part(target)):
        check_or_flushed(check, [values])
    else:
        check([values], lambda exact, dtype: exact)


@in_both_modes
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_between_every_two_dtypes(source, run):
    for target in DTYPES:
        values = np.tile(special_values(source), 3)
        if source in COMPLEXES and target not in (BOOL, *COMPLEXES):
            with raises(bn.DTypeError, "astype", [source.name, target.name]):
                run(lambda x, target=target: bn.astype(x, target), values)
            continue
        if source in FLOATS and target in INTEGERS:
            # NumPy leaves the result undefined outside the integer's range.
            limits, wide = np.iinfo(target), widen(values)
            values = values[(wide > limits.min - 1) & (wide < limits.max + 1)]
        with noting(target):
            result = run(lambda x, target=target: bn.astype(x, target), values)
            check_cast(result, values, target)


@pytest.mark.parametrize("name", ["trunc", "floor", "ceil", "round"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_rounding_beside_every_power_of_two(name, dtype):
    sizes = 2.0 ** np.arange(66)[:, None] + np.arange(-6, 7) / 4
    values = np.stack([sizes, -sizes]).astype(dtype)
    assert_equal(getattr(bn, name)(values), getattr(np, name)(values), signed_zeros=True)


@in_both_modes
@pytest.mark.parametrize("half", FLOATS[:2], ids=str)
def test_every_half_converts_exactly_and_ties_round_to_even(half, run):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    singles = cast(halves, FLOAT32)
    assert_equal(run(lambda x: x.astype(FLOAT32), halves), singles, signed_zeros=True)
    with np.errstate(invalid="ignore"):
        ties = singles[:-1] / 2 + singles[1:] / 2
        near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_equal(run(lambda x: x.astype(half), near), near, half, signed_zeros=True)


@in_both_modes
@pytest.mark.parametrize("half", FLOATS[:2], ids=str)
def test_a_float64_beside_a_tie_rounds_to_the_nearer_half(half, run):
    halves = np.arange(2**15, dtype=np.uint16).view(half)
    exact = cast(halves, FLOAT64)
    exact = exact[np.isfinite(exact)]
    ties = exact[:-1] / 2 + exact[1:] / 2
    near = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    nearer = np.concatenate([exact[:-1], exact[1:]])
    near, nearer = (np.concatenate([x, -x]) for x in (near, nearer))
    found = run(lambda x: x.astype(half), near)

    def check(_, finish):
        kept = finish(near, half)
        assert_equal(found, np.where(kept == 0, kept, nearer), half, signed_zeros=True)

    check_or_flushed(check, [])
    assert_equal(bn.asarray(near[::97].tolist(), dtype=half), nearer[::97], half)
