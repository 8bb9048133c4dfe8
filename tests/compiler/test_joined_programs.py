"""Seeded programs whose launches the compiler joins, compared with NumPy over three calls.

For a longer search, set `BURNISH_TEST_PROGRAMS` to the number of programs.
"""

import os

import pytest

import burnish as bn
from ops.arrays import rng_for
from ops.compare import assert_equal, noting
from ops.interpreters import Burnish, NumPy
from ops.layouts import channels_last, contiguous, cropped, flipped, lay_out, transposed
from ops.neighbours import neighbours
from ops.sampling import thinned
from plans import Plan

pytestmark = [pytest.mark.slow, pytest.mark.no_cover]

LAYOUTS = [contiguous] * 6 + [transposed, channels_last, flipped, cropped]


def check(program):
    """Returns the kinds of launch that it has."""
    function, rng = program.function(), rng_for(program.source)
    arrays = program.draw_leaves(rng)
    state = [lay_out(LAYOUTS[rng.integers(len(LAYOUTS))], x.copy())[1] for x in arrays]

    def step():
        return function(Burnish(), *state)[0]

    compiled, plan, results, expected = bn.jit(step), Plan(step), [], []
    for call in range(3):
        outputs, arrays = function(NumPy(), *arrays)
        results += compiled()
        expected += outputs
        # The first call's state is free to be updated in place. The others' have snapshots.
        if call:
            results += [x.copy() for x in state]
            expected += arrays
    with noting(program, plan):
        for result, array in zip(results, expected, strict=True):
            assert_equal(result, array)
    return plan.kinds


def test_random_programs(device):
    count = int(os.environ.get("BURNISH_TEST_PROGRAMS") or (8 if thinned() else 250))
    kinds = {kind for seed in range(count) for kind in check(neighbours(seed))}
    assert {"horizontal", "matmul+fused"} <= kinds
