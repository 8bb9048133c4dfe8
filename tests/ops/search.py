"""A long search of random programs, between NumPy, eager code and `jit`, on the default device.

In `tests`, run `python -m ops.search FIRST COUNT`. A program's number is its seed. Without
Hypothesis, which shrinks a failure, it goes through many times as many.
"""

import random
import sys

import numpy as np

import burnish as bn
from burnish import _core
from ops.interpreters import Burnish, NumPy
from ops.modes import jit
from ops.programs import EXTENTS, build

KINDS = [
    *({"dtype": dtype} for dtype in ("float32", "int64", "int16")),
    *({"dtype": dtype, "writes": True} for dtype in ("float32", "int64")),
    {"dtype": "float64", "exact": False},
]
# A program of large tensors takes as long as dozens of the others.
WEIGHTED = EXTENTS[:5] * 30 + EXTENTS[5:8] * 5 + EXTENTS[8:]
# Half of float64's digits are left for errors to grow in. A misplaced element costs all of them.
SMOOTH_ERROR = 2.0**-26


def agree(tensor, array, exact):
    got, array = np.asarray(tensor), np.asarray(array)
    if (got.shape, got.dtype) != (array.shape, array.dtype):
        return False
    return (got == array if exact else abs(got - array) <= SMOOTH_ERROR * (1 + abs(array))).all()


def check(number):
    """Return what is wrong with that program's results, if anything."""
    program = build(random.Random(number).randrange, **KINDS[number % len(KINDS)], extents=WEIGHTED)
    function, leaves = program.function(), program.draw_leaves(np.random.default_rng(number))
    outputs, left = function(NumPy(), *leaves)

    def step(*tensors):
        return function(Burnish(), *tensors)[0]

    for mode, run in (("eagerly", step), ("under jit", jit(step))):
        tensors = [bn.asarray(leaf) for leaf in leaves]
        pairs = zip([*run(*tensors), *tensors], [*outputs, *left], strict=True)
        if not all(agree(*pair, program.exact) for pair in pairs):
            return f"wrong {mode}: {program}"
    return None


def main(first, count):
    # The programs are small, and several searches can then run side by side.
    bn.set_num_threads(1)
    failures = 0
    for number in range(first, first + count):
        try:
            with np.errstate(over="ignore"):
                fault = check(number)
        except bn.BurnishError as error:
            fault = f"raises {error}"
        if fault:
            failures += 1
            print(f"program {number} {fault}", flush=True)
        if (done := number + 1 - first) % 50_000 == 0 or done == count:
            print(f"{done} programs, {failures} failures, {_core.panic_count()} panics", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
