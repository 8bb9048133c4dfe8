"""Each row's first and second derivatives, always with random cotangents."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import COMPLEX128, FLOAT32, FLOAT64, HALVES, widen
from ops.compare import assert_close, assert_equal, assert_within, noting
from ops.derivatives import (
    DIFFERENCE_ERROR,
    DIFFERENTIABLE,
    STEP,
    Problem,
    assert_slopes,
    differentiable_in,
    telling_calls,
)
from ops.layouts import STRIDED, lay_out
from ops.modes import MODES, compiled, eagerly, in_both_modes
from ops.sampling import cases, some
from ops.table import each

# A gradient takes a few roundings, each of up to 4 ulps, and then short sums.
GRADIENT_ULPS = 16


def check_first_order(problem, run):
    run = problem.mode(run)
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


@pytest.mark.sampled(4)
@pytest.mark.no_cover
@each(differentiable_in(COMPLEX128))
def test_gradients_pass_through_complex_operands(op):
    for call, run in cases(telling_calls(op, COMPLEX128), MODES, keep=1):
        with noting(call, run.__name__):
            check_first_order(Problem(op, call, COMPLEX128), run)


@pytest.mark.sampled(4)
@pytest.mark.no_cover
@each(DIFFERENTIABLE)
def test_jvp_matches_differences_of_the_oracle(op):
    for call, run in cases(telling_calls(op), MODES, keep=1):
        problem = Problem(op, call)
        point = tuple(problem.inputs)
        tangents = tuple(np.asarray(problem.rng.standard_normal(a.shape)) for a in point)
        ahead, behind = (
            problem.oracle(*(a + step * t for a, t in zip(point, tangents, strict=True)))
            for step in (STEP, -STEP)
        )
        if not np.isfinite(ahead).all():
            continue

        def push(*both, function=problem.function):
            return bn.jvp(function, both[: len(both) // 2], both[len(both) // 2 :])[1]

        with noting(call, run.__name__):
            slope = (ahead - behind) / (2 * STEP)
            bound = DIFFERENCE_ERROR * (1 + np.linalg.norm([ahead.ravel(), slope.ravel()]))
            assert_within(problem.mode(run)(push, *point, *tangents), slope, FLOAT64, bound)


def check_second_order(problem, run):
    run = problem.mode(run)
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


@pytest.mark.sampled(4)
@pytest.mark.no_cover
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
    ulps = max(GRADIENT_ULPS, 2 * problem.op.ulps)
    for gradient, expected, array in zip(gradients, exact, inputs, strict=True):
        assert_close(gradient, expected, array.dtype, ulps, floor)


@pytest.mark.sampled(4)
@pytest.mark.no_cover
@each(DIFFERENTIABLE)
def test_narrow_gradients_keep_their_dtype_and_follow_float64(op):
    ways = [
        (FLOAT32, eagerly),
        (FLOAT32, compiled),
        *((h, eagerly) for h in HALVES if h in op.dtypes),
    ]
    for call, (dtype, run) in cases(telling_calls(op), ways, keep=1):
        problem = Problem(op, call, dtype)
        with noting(call, dtype, run.__name__):
            gradients = problem.mode(run)(problem.gradients, problem.cotangent, *problem.inputs)
            check_against_float64(problem, gradients, problem.cotangent, problem.inputs)


@pytest.mark.sampled(4)
@pytest.mark.no_cover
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
            gradients = problem.mode(run)(problem.gradients, *tensors)
            check_against_float64(problem, gradients, arrays[0], arrays[1:])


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
