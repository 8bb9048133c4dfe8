"""What a row of the op table is made of."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import burnish as bn
from ops.arrays import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    COMPLEXES,
    DTYPES,
    FLOAT32,
    FLOAT64,
    HALVES,
    INEXACT,
    INT64,
    UINT64,
    UNSIGNED,
    epsilon,
    ordinary,
    real_part,
    widen,
)
from ops.compare import assert_equal, assert_within, noting, read

TESTED = "the dtype under test"


class X:
    """A tensor argument: its shape, its values' domain, and its dtype unless that is `TESTED`.

    The elements of a `structured` one depend on each other, as in an invertible matrix.
    """

    def __init__(self, *shape, values=ordinary, dtype=TESTED, structured=False):
        self.shape, self.values, self.dtype, self.structured = shape, values, dtype, structured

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
        self.operands, self.traceable = [], True
        for value in (*args, *kwargs.values()):
            items = value if isinstance(value, list) else [value]
            self.operands += [item for item in items if isinstance(item, X)]
            if value is TESTED or isinstance(value, np.dtype):
                self.result = value

    def giving(self, dtype):
        """Sets the dtype of the result, where the row's rule does not apply."""
        self.result = dtype
        return self

    def shaped_by_values(self):
        """Marks a call that `jit` and `vmap` must refuse, since values decide its shape."""
        self.traceable = False
        return self

    def operand_dtype(self, dtype):
        """`dtype`, or its real part if the call asks for a dtype that cannot hold the other."""
        asked = [a for a in (*self.args, *self.kwargs.values()) if isinstance(a, np.dtype)]
        return real_part(dtype) if set(asked) - set(COMPLEXES) else dtype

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
    """A call that must raise `error`, with each of `mentions` in its message.

    `blames` is a second name that the error may carry as its `op`.
    """

    error: type
    call: Call
    mentions: Sequence[str] = ()
    blames: str | None = None


def same(dtype):
    return dtype


def floating(dtype):
    return dtype if dtype in INEXACT else FLOAT32


def real_floating(dtype):
    return real_part(floating(dtype))


def complex_floating(dtype):
    return COMPLEX128 if real_part(dtype) == FLOAT64 else COMPLEX64


def arithmetic(dtype):
    return np.dtype("int8") if dtype == BOOL else dtype


def boolean(dtype):
    return BOOL


def accumulating(dtype):
    if dtype in INEXACT:
        return dtype
    return UINT64 if dtype in UNSIGNED else INT64


def several(result):
    """The results of an op as a list, even if there is only one."""
    return list(result) if isinstance(result, tuple | list) else [result]


def one_each(value, count=None):
    """A field that may be a tuple, with an entry for each result that an op can give."""
    return (
        list(value[:count])
        if isinstance(value, tuple)
        else [value] * (1 if count is None else count)
    )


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

    name: its name in `burnish`, or else in `burnish.nn.functional`. It may be dotted: `fft.fft`.
    oracle: takes the same arguments as NumPy arrays, widened to float64 or complex128. For an op
        with several results it gives a tuple or a list.
    calls: sample calls. Include rank 0 and empty inputs where the op takes them.
    bad: calls that must raise. Freed tensors and dtypes outside `dtypes` need no entry.
    sized: makes a call on about `n` elements, to run on each side of the kernels' thresholds.
    dtypes: those it takes. Any other must raise `DTypeError`.
    result: maps the dtype under test to the dtype of every result, or to a tuple of dtypes.
    ulps: the error allowed, in epsilons of `scale`. With 0 the result must be correctly rounded.
    complex_ulps: the same for complex operands, if it differs. It bounds the error's modulus.
    scale: takes one result of the oracle and the arguments, and gives what errors are relative to.
    sums: whether it adds up many terms. It then gets the log2(n) epsilons of a pairwise sum.
    differentiable: whether its gradient is the oracle's slope.
    complex_gradients: whether it also has one with respect to the parts of complex operands.
    signed_zeros: whether the sign of an exact zero is specified.
    defined_for: for an elementwise op, masks the special values that it must take.
    initialises: false if the result's values are unspecified.
    widens: false if the oracle needs the operands in their own dtype.
    observe: for results that are not unique, such as eigenvectors. It takes NumPy or Burnish and
        the op's result, and gives the results to compare and to differentiate in their place.
    symmetric: whether it reads one triangle of a symmetric matrix, and has a symmetric gradient.
    spelling: for a method, or an op that writes to its argument, a function that gives its result.
    """

    name: str
    oracle: Callable
    calls: Sequence[Call]
    bad: Sequence[Bad] = ()
    sized: Callable[[int], Call] | None = None
    dtypes: Sequence[np.dtype] = DTYPES
    result: Callable = same
    ulps: float = 0
    complex_ulps: float | None = None
    scale: Callable = of_result
    sums: bool = False
    differentiable: bool = True
    complex_gradients: bool = True
    signed_zeros: bool = True
    defined_for: Callable | None = None
    initialises: bool = True
    widens: bool = True
    observe: Callable = lambda xp, result: result
    symmetric: bool = False
    spelling: Callable | None = None

    def __str__(self):
        return self.name

    @property
    def function(self):
        if self.spelling:
            return self.spelling
        path = self.name.split(".")
        return functools.reduce(getattr, path, bn if path[0] in bn.__all__ else bn.nn.functional)

    @property
    def error_name(self):
        """The `op` of its errors."""
        return self.name.partition(".")[0] if self.spelling else self.name.rpartition(".")[2]

    @property
    def usual_dtype(self):
        return next((d for d in (FLOAT32, COMPLEX64) if d in self.dtypes), self.dtypes[-1])

    @property
    def traceable_calls(self):
        return [call for call in self.calls if call.traceable]

    def result_dtype(self, call, dtype):
        if call.result is None:
            return self.result(dtype)
        return dtype if call.result is TESTED else call.result

    def bind(self, call, dtype):
        """The call as a function of its tensors alone."""
        return lambda *tensors: self.observe(bn, call.invoke(self.function, tensors, dtype))

    def expect(self, call, arrays, dtype):
        """The oracle's results, as a list."""
        with np.errstate(all="ignore"):
            results = self.observe(np, call.invoke(self.oracle, arrays, dtype))
        return [np.asarray(result) for result in several(results)]

    def check(self, outcome, call, arrays, dtype):
        """Asserts that `outcome` is what the call gives for `arrays`."""
        __tracebackhide__ = True
        tensors = several(outcome)
        results = one_each(self.result_dtype(call, dtype), len(tensors))
        if dtype not in INEXACT and results and results[0] in INEXACT:
            arrays = [
                array.astype(real_part(results[0])) if operand.dtype is TESTED else array
                for array, operand in zip(arrays, call.operands, strict=True)
            ]
        arrays = [widen(array) for array in arrays] if self.widens else arrays
        expected = self.expect(call, arrays, dtype)
        for i, triple in enumerate(zip(tensors, expected, results, strict=True)):
            with noting(f"result {i}"), np.errstate(all="ignore"):
                self._check_one(*triple, call, arrays, dtype)

    def _check_one(self, tensor, exact, result, call, arrays, dtype):
        __tracebackhide__ = True
        ulps = self.complex_ulps if dtype in COMPLEXES and self.complex_ulps else self.ulps
        if not self.initialises:
            read(tensor, exact.shape, result)
        elif result not in INEXACT or not ulps:
            assert_equal(tensor, exact, result, signed_zeros=self.signed_zeros)
        else:
            scale = call.invoke(lambda *a, **k: self.scale(exact, *a, **k), arrays, dtype)
            ulps += math.log2(max([2, *(array.size for array in arrays)])) if self.sums else 0
            assert_within(tensor, exact, result, error_bound(exact, result, ulps, np.abs(scale)))


def spacing(dtype, scale):
    """An upper bound on the gap between neighbouring values of `dtype` near `scale`."""
    smallest = float(ml_dtypes.finfo(real_part(dtype)).smallest_subnormal)
    return np.maximum(epsilon(dtype) * scale, smallest)


def error_bound(exact, dtype, ulps, scale):
    """Halves are computed in float32 and then rounded once."""
    if dtype in HALVES:
        return ulps * spacing(FLOAT32, scale) + spacing(dtype, np.abs(exact)) / 2
    return ulps * spacing(dtype, scale)
