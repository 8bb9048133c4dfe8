"""Each row under `vmap`, against the oracle one example at a time."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT64, rng_for, widen
from ops.compare import noting, read
from ops.derivatives import DIFFERENTIABLE, Problem, assert_slopes, telling_calls
from ops.modes import MODES, eagerly
from ops.row import one_each, several
from ops.sampling import cases, some, thinned
from ops.table import TABLE, each

pytestmark = [pytest.mark.no_cover, pytest.mark.sampled(4)]

SIZE = 3


def batchable_calls(op):
    calls = [call for call in op.traceable_calls if call.operands]
    return [call for call in calls if not (call.is_empty and thinned())]


BATCHABLE = [op for op in TABLE if any(call.operands for call in op.traceable_calls)]
WITH_GRADIENTS = [op for op in DIFFERENTIABLE if op in BATCHABLE]


def subsets(count):
    """Which of `count` operands to batch: every choice, or a few if there are many operands."""
    if count > 4:
        return [[i % every == 0 for i in range(count)] for every in (1, 2, count)]
    return list(itertools.product((True, False), repeat=count))[:-1]


class Batch:
    """Examples stacked along random axes. Those not `chosen` share the first one's operand."""

    def __init__(self, rng, drawn, chosen):
        self.examples = [
            [
                own if mapped else first
                for own, first, mapped in zip(x, drawn[0], chosen, strict=True)
            ]
            for x in drawn
        ]
        self.axes = tuple(
            int(rng.integers(-array.ndim - 1, array.ndim + 1)) if mapped else None
            for array, mapped in zip(drawn[0], chosen, strict=True)
        )
        self.arrays = [
            column[0] if axis is None else np.stack(column, axis)
            for column, axis in zip(zip(*self.examples, strict=True), self.axes, strict=True)
        ]

    def example(self, arrays, i):
        pairs = zip(arrays, self.axes, strict=True)
        return [array if axis is None else np.take(array, i, axis) for array, axis in pairs]


def example_of(results, *place):
    """Cut out on the host, where no kernel has to be compiled for it."""
    return [bn.asarray(np.asarray(result.numpy()[place]), device="cpu") for result in results]


def check_batched(op, call, dtype, chosen, run):
    dtype, rng = call.operand_dtype(dtype), rng_for(op.name, call, chosen, run.__name__)
    batch = Batch(rng, [call.draw(rng, dtype) for _ in range(SIZE)], chosen)
    with noting(call, dtype, f"in_axes={batch.axes}", run.__name__):
        results = several(run(bn.vmap(op.bind(call, dtype), batch.axes), *batch.arrays))
        assert all(result.shape[0] == SIZE for result in results)
        for i, arrays in enumerate(batch.examples):
            op.check(example_of(results, i), call, arrays, dtype)


@each(BATCHABLE)
def test_each_subset_of_operands_batched(op):
    calls = batchable_calls(op)
    choices = [(call, chosen) for call in calls for chosen in subsets(len(call.operands))]
    for (call, chosen), run in cases(choices, MODES, keep=1):
        check_batched(op, call, op.usual_dtype, chosen, run)
    fullest = max(calls, key=lambda call: sum(np.prod(x.shape) for x in call.operands))
    for dtype in some(op.dtypes, 1):
        check_batched(op, fullest, dtype, [True] * len(fullest.operands), eagerly)


@each(BATCHABLE)
def test_nested_batches(op):
    """The first operand varies with the inner batch, and the last with the outer one."""
    dtype = op.usual_dtype
    for call in some(batchable_calls(op), 1):
        rng, last = rng_for(op.name, call), len(call.operands) - 1
        drawn = [[call.draw(rng, dtype) for _ in range(SIZE)] for _ in range(2)]
        inner, outer = ([k == varied for k in range(last + 1)] for varied in (0, last))
        rows = [Batch(rng_for(op.name), examples, inner) for examples in drawn]
        whole = Batch(rng, [row.arrays for row in rows], outer)
        with noting(call, f"in_axes={rows[0].axes} within {whole.axes}"):
            nested = bn.vmap(bn.vmap(op.bind(call, dtype), rows[0].axes), whole.axes)
            results = several(eagerly(nested, *whole.arrays))
            for i, j in itertools.product(range(2), range(SIZE)):
                arrays = [np.asarray(a) for a in rows[0].example(whole.examples[i], j)]
                op.check(example_of(results, i, j), call, arrays, dtype)


@each(BATCHABLE)
def test_a_batch_of_no_examples(op):
    dtype = op.usual_dtype
    for call in some(batchable_calls(op), 1):
        arrays = call.draw(rng_for(op.name, call), dtype)
        with noting(call):
            results = several(
                eagerly(bn.vmap(op.bind(call, dtype)), *(a[None][:0] for a in arrays))
            )
            dtypes = one_each(op.result_dtype(call, dtype), len(results))
            expected = op.expect(call, [widen(a) for a in arrays] if op.widens else arrays, dtype)
            for result, exact, result_dtype in zip(results, expected, dtypes, strict=True):
                read(result, (0, *exact.shape), result_dtype)


def gradient_cases(op):
    """A problem, a batch of its inputs, a cotangent for each example, and a mode."""
    calls = [call for call in telling_calls(op) if call.traceable]
    for call in some(calls, 1):
        problems = [Problem(op, call, FLOAT64, i) for i in range(SIZE)]
        problem = problems[0]
        for chosen in some(subsets(len(problem.inputs)), 1):
            batch = Batch(problem.rng, [p.inputs for p in problems], chosen)
            cotangents = np.stack([p.cotangent for p in problems])
            yield problem, batch, cotangents, MODES[problem.rng.integers(2)]


@each(WITH_GRADIENTS)
def test_vmap_of_the_gradient(op):
    for problem, batch, cotangents, run in gradient_cases(op):
        with noting(problem.call, f"in_axes={batch.axes}", run.__name__):
            gradients = run(bn.vmap(problem.gradients, (0, *batch.axes)), cotangents, *batch.arrays)
            for i, inputs in enumerate(batch.examples):

                def terms(*inputs, cotangent=cotangents[i], oracle=problem.oracle):
                    return cotangent * oracle(*inputs)

                assert_slopes(terms, inputs, example_of(gradients, i), problem.rng)


def check_gradient_of_vmap(problem, batch, cotangents, run):
    def gradients(cotangents, *inputs):
        return list(bn.vjp(bn.vmap(problem.function, batch.axes), *inputs)[1](cotangents))

    def terms(*inputs):
        return cotangents * [problem.oracle(*batch.example(inputs, i)) for i in range(SIZE)]

    assert_slopes(terms, batch.arrays, run(gradients, cotangents, *batch.arrays), problem.rng)


@each(WITH_GRADIENTS)
def test_the_gradient_of_vmap(op):
    for problem, batch, cotangents, run in gradient_cases(op):
        with noting(problem.call, f"in_axes={batch.axes}", run.__name__):
            check_gradient_of_vmap(problem, batch, cotangents, run)
