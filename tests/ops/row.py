"""What a row of the op table is made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import burnish as bn
from ops.arrays import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOATS,
    HALVES,
    INT64,
    UINT64,
    UNSIGNED,
    epsilon,
    ordinary,
    widen,
)
from ops.compare import assert_equal, assert_within, read

TESTED = "the dtype under test"


class X:
    """A tensor argument: its shape, its values' domain, and its dtype unless that is `TESTED`."""

    def __init__(self, *shape, values=ordinary, dtype=TESTED):
        self.shape, self.values, self.dtype = shape, values, dtype

    def draw(self, rng, dtype):
        return self.values(rng, self.shape, dtype if self.dtype is TESTED else self.dtype)

    def __repr__(self):
        return f"X({', '.join(map(str, self.shape))})"


class Call:
    """The arguments of one call, with an `X` in place of each tensor.

    A dtype among the arguments, or `TESTED`, is taken to be the dtype of the result.
    """

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs, self.result = args, kwargs, None
        self.operands = []
        for value in (*args, *kwargs.values()):
            items = value if isinstance(value, list) else [value]
            self.operands += [item for item in items if isinstance(item, X)]
            if value is TESTED or isinstance(value, np.dtype):
                self.result = value

    def giving(self, dtype):
        """Sets the dtype of the result, where the row's rule does not apply."""
        self.result = dtype
        return self

    @property
    def is_empty(self):
        return any(0 in operand.shape for operand in self.operands)

    def draw(self, rng, dtype):
        return [operand.draw(rng, dtype) for operand in self.operands]

    def invoke(self, function, operands, dtype):
        remaining = iter(operands)

        def fill(value):
            if isinstance(value, list):
                return [fill(item) for item in value]
            if isinstance(value, X):
                return next(remaining)
            return dtype if value is TESTED else value

        args = [fill(value) for value in self.args]
        return function(*args, **{k: fill(v) for k, v in self.kwargs.items()})

    def __repr__(self):
        parts = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"Call({', '.join(parts)})"


@dataclass(frozen=True)
class Bad:
    """A call that must raise `error`, with each of `mentions` in its message."""

    error: type
    call: Call
    mentions: Sequence[str] = ()


def same(dtype):
    return dtype


def floating(dtype):
    return dtype if dtype in FLOATS else FLOAT32


def arithmetic(dtype):
    return np.dtype("int8") if dtype == BOOL else dtype


def boolean(dtype):
    return BOOL


def accumulating(dtype):
    if dtype in FLOATS:
        return dtype
    return UINT64 if dtype in UNSIGNED else INT64


def of_result(result, *args, **kwargs):
    return np.abs(result)


def of_terms(oracle):
    """The scale of a sum that may cancel: what it comes to when no term is negative."""

    def magnitude(value):
        return np.abs(value) if isinstance(value, np.ndarray) else value

    def scale(result, *args, **kwargs):
        return oracle(*map(magnitude, args), **{k: magnitude(v) for k, v in kwargs.items()})

    return scale


@dataclass(frozen=True)
class Op:
    """One public op.

    name: its name in `burnish`, or else in `burnish.nn.functional`.
    oracle: takes the same arguments as NumPy arrays, with floats widened to float64.
    calls: sample calls. Include rank 0 and empty inputs where the op takes them.
    bad: calls that must raise. Freed tensors and dtypes outside `dtypes` need no entry.
    sized: makes a call on about `n` elements, to run on each side of the kernels' thresholds.
    dtypes: those it takes. Any other must raise `DTypeError`.
    result: maps the dtype under test to the dtype of the result.
    ulps: the error allowed, in epsilons of `scale`. With 0 the result must be correctly rounded.
    scale: takes the oracle's result and the arguments, and gives what errors are relative to.
    sums: whether it adds up many terms. It then gets the log2(n) epsilons of a pairwise sum.
    differentiable: whether its gradient is the oracle's slope.
    signed_zeros: whether the sign of an exact zero is specified.
    defined_for: for an elementwise op, masks the special values that it must take.
    initialises: false if the result's values are unspecified.
    """

    name: str
    oracle: Callable
    calls: Sequence[Call]
    bad: Sequence[Bad] = ()
    sized: Callable[[int], Call] | None = None
    dtypes: Sequence[np.dtype] = DTYPES
    result: Callable = same
    ulps: float = 0
    scale: Callable = of_result
    sums: bool = False
    differentiable: bool = True
    signed_zeros: bool = True
    defined_for: Callable | None = None
    initialises: bool = True

    def __str__(self):
        return self.name

    @property
    def function(self):
        return getattr(bn if self.name in bn.__all__ else bn.nn.functional, self.name)

    @property
    def usual_dtype(self):
        return FLOAT32 if FLOAT32 in self.dtypes else self.dtypes[-1]

    def result_dtype(self, call, dtype):
        if call.result is None:
            return self.result(dtype)
        return dtype if call.result is TESTED else call.result

    def bind(self, call, dtype):
        """The call as a function of its tensors alone."""
        return lambda *tensors: call.invoke(self.function, tensors, dtype)

    def check(self, tensor, call, arrays, dtype):
        """Asserts that `tensor` is what the call gives for `arrays`."""
        __tracebackhide__ = True
        result = self.result_dtype(call, dtype)
        converts = result in FLOATS and dtype not in FLOATS
        arrays = [
            widen(array.astype(result) if converts and operand.dtype is TESTED else array)
            for array, operand in zip(arrays, call.operands, strict=True)
        ]
        with np.errstate(all="ignore"):
            exact = np.asarray(call.invoke(self.oracle, arrays, dtype))
            if not self.initialises:
                read(tensor, exact.shape, result)
            elif result not in FLOATS or not self.ulps:
                assert_equal(tensor, exact, result, signed_zeros=self.signed_zeros)
            else:
                scale = call.invoke(lambda *a, **k: self.scale(exact, *a, **k), arrays, dtype)
                terms = max([2, *(array.size for array in arrays)])
                ulps = self.ulps + (math.log2(terms) if self.sums else 0)
                assert_within(tensor, exact, result, error_bound(exact, result, ulps, scale))


def spacing(dtype, scale):
    """An upper bound on the gap between neighbouring values of `dtype` near `scale`."""
    return np.maximum(epsilon(dtype) * scale, float(ml_dtypes.finfo(dtype).smallest_subnormal))


def error_bound(exact, dtype, ulps, scale):
    """Halves are computed in float32 and then rounded once."""
    if dtype in HALVES:
        return ulps * spacing(FLOAT32, scale) + spacing(dtype, np.abs(exact)) / 2
    return ulps * spacing(dtype, scale)
