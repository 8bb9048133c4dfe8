"""Each row's first and second derivatives, always with random cotangents."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, FLOATS, HALVES, cast, epsilon, rng_for, widen
from ops.compare import assert_close, assert_equal, noting, read
from ops.layouts import STRIDED, lay_out
from ops.modes import compiled, eagerly, in_both_modes
from ops.sampling import cases, some, thinned
from ops.table import TABLE, each

# A central difference errs by about STEP**2 from truncation and epsilon / STEP from rounding.
# The step balances the two, and the factor allows for third derivatives and long sums.
STEP = epsilon(FLOAT64) ** (1 / 3)
DIFFERENCE_ERROR = 1e4 * STEP**2

# A gradient takes a few roundings, each of up to 4 ulps, and then short sums.
GRADIENT_ULPS = 16


class Problem:
    """One call of an op as a function of its float operands, with values drawn for them."""

    def __init__(self, op, call, dtype=FLOAT64):
        self.op, self.call, self.rng = op, call, rng_for(op.name, call)
        self.arrays = call.draw(self.rng, dtype)
        self.inputs = [array for array in self.arrays if array.dtype in FLOATS]
        shape = np.shape(self.oracle(*map(widen, self.inputs)))
        self.cotangent = cast(self.rng.standard_normal(shape), op.result_dtype(call, dtype))

    def _invoke(self, function, inputs):
        remaining = iter(inputs)
        operands = [next(remaining) if a.dtype in FLOATS else a for a in self.arrays]
        return self.call.invoke(function, operands, np.dtype(inputs[0].dtype.name))

    def oracle(self, *inputs):
        with np.errstate(all="ignore"):
            return self._invoke(self.op.oracle, [np.asarray(array) for array in inputs])

    def gradients(self, cotangent, *inputs):
        _, pull_back = bn.vjp(lambda *xs: self._invoke(self.op.function, xs), *inputs)
        return list(pull_back(cotangent))

    def in_float64(self, cotangent, *inputs):
        results = eagerly(self.gradients, *(cast(a, FLOAT64) for a in (cotangent, *inputs)))
        return [result.numpy() for result in results]


def differentiable_calls(op):
    return [
        call for call in op.calls if call.operands and op.result_dtype(call, FLOAT64) == FLOAT64
    ]


def telling_calls(op):
    """A small sample is not to be spent on calls that compute nothing."""
    return [call for call in differentiable_calls(op) if not (call.is_empty and thinned())]


DIFFERENTIABLE = [
    op for op in TABLE if op.differentiable and FLOAT64 in op.dtypes and differentiable_calls(op)
]


def assert_slopes(terms, point, gradients, rng):
    """Checks the gradients of `sum(terms(*point))` along a random direction for each argument."""
    for position, (array, gradient) in enumerate(zip(point, gradients, strict=True)):
        direction = rng.standard_normal(array.shape)
        ahead, behind = (
            terms(*point[:position], np.asarray(array + step * direction), *point[position + 1 :])
            for step in (STEP, -STEP)
        )
        products = read(gradient, array.shape, FLOAT64) * direction
        if array.size:
            scale = 1 + np.linalg.norm(np.ravel(products)) + np.linalg.norm(np.ravel(ahead))
            slope = np.sum(ahead - behind) / (2 * STEP)
            with noting(f"argument {position}"):
                assert products.sum() == pytest.approx(slope, rel=0, abs=DIFFERENCE_ERROR * scale)


def check_first_order(problem, run):
    gradients = run(problem.gradients, problem.cotangent, *problem.inputs)

    def terms(*inputs):
        return problem.cotangent * problem.oracle(*inputs)

    assert_slopes(terms, problem.inputs, gradients, problem.rng)


@in_both_modes
@each(DIFFERENTIABLE)
def test_gradients_match_differences_of_the_oracle(op, run):
    sized = [op.sized(1100)] if op.sized and op.sized(1).operands else []
    for call in some(telling_calls(op) + sized, 1):
        with noting(call):
            check_first_order(Problem(op, call), run)


def check_second_order(problem, run):
    weights = [np.asarray(problem.rng.standard_normal(a.shape)) for a in problem.inputs]
    point = [problem.cotangent, *problem.inputs]

    def contraction(*point):
        pairs = zip(problem.gradients(*point), weights, strict=True)
        return sum(bn.sum(gradient * weight) for gradient, weight in pairs)

    def terms(*point):
        pairs = zip(problem.in_float64(*point), weights, strict=True)
        return np.concatenate([np.ravel(gradient * weight) for gradient, weight in pairs])

    second = run(bn.grad(contraction, argnums=tuple(range(len(point)))), *point)
    assert_slopes(terms, point, second, problem.rng)


@in_both_modes
@each(DIFFERENTIABLE)
def test_second_order_gradients_match_differences_of_the_first(op, run):
    for call in some(telling_calls(op), 1):
        problem = Problem(op, call)
        # The mean of no elements is NaN, and so is the slope with respect to its cotangent.
        if np.isfinite(problem.oracle(*problem.inputs)).all():
            with noting(call):
                check_second_order(problem, run)


def check_against_float64(problem, gradients, cotangent, inputs):
    exact = problem.in_float64(cotangent, *inputs)
    # Terms as large as the cotangent, or as another operand's gradient, may have cancelled.
    floor = max(np.max(np.abs(widen(array)), initial=0) for array in (cotangent, *exact))
    for gradient, expected, array in zip(gradients, exact, inputs, strict=True):
        assert_close(gradient, expected, array.dtype, GRADIENT_ULPS, floor)


@each(DIFFERENTIABLE)
def test_narrow_gradients_keep_their_dtype_and_follow_float64(op):
    ways = [(FLOAT32, eagerly), (FLOAT32, compiled), *((half, eagerly) for half in HALVES)]
    for call, (dtype, run) in cases(telling_calls(op), ways, keep=1):
        problem = Problem(op, call, dtype)
        with noting(call, dtype, run.__name__):
            gradients = run(problem.gradients, problem.cotangent, *problem.inputs)
            check_against_float64(problem, gradients, problem.cotangent, problem.inputs)


@each(DIFFERENTIABLE)
def test_gradients_with_strided_inputs_and_cotangents(op):
    layouts = itertools.cycle(some(STRIDED, 1))
    for call, run in cases(telling_calls(op), (eagerly, compiled), keep=1):
        problem = Problem(op, call, FLOAT32)
        # A broadcast input would make ties, and leave `std` with no slope.
        pairs = [lay_out(next(layouts), problem.cotangent)]
        pairs += [lay_out(STRIDED[problem.rng.integers(5)], array) for array in problem.inputs]
        arrays, tensors = zip(*pairs, strict=True)
        with noting(call, run.__name__):
            check_against_float64(problem, run(problem.gradients, *tensors), arrays[0], arrays[1:])


KINKS = {
    "abs": (bn.abs, [-1, 0, 2], [-1, 0, 1]),
    "relu": (bn.relu, [-1, 0, 2], [0, 0, 1]),
    "maximum": (lambda x: bn.maximum(x, 0.0), [-1, 0, 2], [0, 0.5, 1]),
    "minimum": (lambda x: bn.minimum(0.0, x), [-1, 0, 2], [1, 0.5, 0]),
    "maximum with itself": (lambda x: bn.maximum(x, x), [-1, 0, 2], [1, 1, 1]),
    "clip": (lambda x: bn.clip(x, 0, 1), [-1, 0, 0.5, 1, 2], [0, 1, 1, 1, 0]),
    "max": (bn.max, [3, 1, 3, 3, 3], [0.25, 0, 0.25, 0.25, 0.25]),
    "min": (bn.min, [1, 3, 1], [0.5, 0, 0.5]),
    "prod with a zero": (bn.prod, [2, 0, 3], [0, 6, 0]),
    "prod with two zeros": (bn.prod, [2, 0, 0], [0, 0, 0]),
    "square at zero": (lambda x: x**2, [-3, 0, 1], [-6, 0, 2]),
    "zeroth power": (lambda x: x**0, [-3, 0, 1], [0, 0, 0]),
    "power of zero": (lambda x: 0.0**x, [1, 2], [0, 0]),
    "saturated tanh": (bn.tanh, [-200, 200], [0, 0]),
    "saturated sigmoid": (bn.sigmoid, [-200, 200], [0, 0]),
    "masked logsumexp": (bn.logsumexp, [0, -np.inf, 0], [0.5, 0, 0.5]),
    "unchosen infinity": (lambda x: bn.where(x < 9, x, 0.0), [1, np.inf], [1, 0]),
    "stop_gradient": (lambda x: x * bn.stop_gradient(x), [-1, 0, 2], [-1, 0, 2]),
    "through integers": (lambda x: x * x.astype(bn.int32), [-1.5, 0, 2.5], [-1, 0, 2]),
    "through float64": (lambda x: x.astype(bn.float64) * 3, [-1, 2], [3, 3]),
}


@in_both_modes
@pytest.mark.parametrize("name", KINKS)
def test_gradients_where_differences_cannot_tell(name, run):
    function, point, expected = KINKS[name]
    gradient = run(bn.grad(lambda x: function(x).sum()), np.array(point, FLOAT32))
    assert_equal(gradient, expected, FLOAT32)
