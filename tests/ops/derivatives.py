"""Calls of the table as real functions, and their slopes from differences of the oracle."""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import (
    COMPLEXES,
    FLOAT64,
    FLOATS,
    INEXACT,
    cast,
    epsilon,
    from_parts,
    real_part,
    rng_for,
    widen,
    widest,
)
from ops.compare import noting, read
from ops.modes import eagerly
from ops.row import TESTED, one_each, several
from ops.sampling import thinned
from ops.table import TABLE

# A central difference errs by about STEP**2 from truncation and epsilon / STEP from rounding.
# The step balances the two, and the factor allows for third derivatives and long sums.
STEP = epsilon(FLOAT64) ** (1 / 3)
DIFFERENCE_ERROR = 1e4 * STEP**2


def parts(x, dtype):
    """The real arrays or tensors that carry a slope."""
    return [x.real, x.imag] if dtype in COMPLEXES else [x] if dtype in FLOATS else []


class Problem:
    """One call of an op as a real function of its inexact operands, with values drawn for them.

    A complex operand is two inputs. Several results, or a complex one, are joined into a vector.
    """

    def __init__(self, op, call, dtype=FLOAT64, *labels):
        self.op, self.call, self.dtype = op, call, dtype
        self.rng = rng_for(op.name, call, *labels)
        self.arrays = call.draw(self.rng, dtype)
        self.inputs = [np.array(part) for a in self.arrays for part in parts(a, a.dtype)]
        shape = np.shape(self.oracle(*map(widen, self.inputs)))
        result = next(d for d in one_each(op.result_dtype(call, dtype)) if d in INEXACT)
        self.cotangent = cast(self.rng.standard_normal(shape), real_part(result))

    def mode(self, run):
        return run if self.call.traceable else eagerly

    def _operands(self, inputs, join):
        remaining, operands = iter(inputs), []
        for array in self.arrays:
            if array.dtype in COMPLEXES:
                operands.append(join(next(remaining), next(remaining)))
            else:
                operands.append(next(remaining) if array.dtype in FLOATS else array)
        return operands

    def _joined(self, xp, results):
        dtypes = one_each(self.op.result_dtype(self.call, self.dtype), len(results))
        found = [part for pair in zip(results, dtypes, strict=True) for part in parts(*pair)]
        return found[0] if len(found) == 1 else xp.concat([xp.reshape(x, (-1,)) for x in found])

    def _admissible(self, inputs):
        """The nearest symmetric matrix, if a step has led away from one."""
        return [(x + x.mT) / 2 for x in inputs] if self.op.symmetric else inputs

    def oracle(self, *inputs):
        dtype, inputs = widest(self.dtype), self._admissible(inputs)
        operands = self._operands(map(np.asarray, inputs), lambda *two: from_parts(*two, dtype))
        return self._joined(np, self.op.expect(self.call, operands, dtype))

    def function(self, *inputs):
        dtype = widest(self.dtype) if inputs[0].dtype == FLOAT64 else self.dtype
        operands = self._operands(inputs, bn.complex)
        return self._joined(bn, several(self.op.bind(self.call, dtype)(*operands)))

    def gradients(self, cotangent, *inputs):
        _, pull_back = bn.vjp(self.function, *inputs)
        return list(pull_back(cotangent))

    def in_float64(self, cotangent, *inputs):
        cotangent, *inputs = (cast(a, FLOAT64) for a in (cotangent, *inputs))
        results = eagerly(self.gradients, cotangent, *self._admissible(inputs))
        return [result.numpy() for result in results]


def differentiable_calls(op, dtype=FLOAT64):
    return [
        call
        for call in op.calls
        if any(operand.dtype is TESTED for operand in call.operands)
        and call.operand_dtype(dtype) == dtype
        and FLOAT64 in map(real_part, one_each(op.result_dtype(call, dtype)))
    ]


def telling_calls(op, dtype=FLOAT64):
    """A small sample is not to be spent on calls that compute nothing."""
    return [call for call in differentiable_calls(op, dtype) if not (call.is_empty and thinned())]


def differentiable_in(dtype):
    return [
        op
        for op in TABLE
        if op.differentiable and dtype in op.dtypes and differentiable_calls(op, dtype)
        if op.complex_gradients or dtype not in COMPLEXES
    ]


DIFFERENTIABLE = differentiable_in(FLOAT64)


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
