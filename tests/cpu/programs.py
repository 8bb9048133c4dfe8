"""Random float32 programs of the steps that become machine code, whose bits NumPy can give too.

In `tests`, `python -m cpu.programs FIRST COUNT` checks those seeds. It prints a digest of each
one's sums, which NumPy would add in another order, and then how many bytes of code were generated.
"""

import operator
import re
import sys
import zlib
from pathlib import Path

import numpy as np

import burnish as bn
from ops.arrays import FLOAT32, cast, rng_for, whole
from ops.compare import assert_equal, noting
from ops.layouts import LAYOUTS, contiguous, cropped, lay_out
from ops.modes import jit

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, 3e38]


def larger(xp, a, b):
    """NumPy leaves open which of two zeros it takes."""
    return bn.maximum(a, b) if xp is bn else np.where((a > b) | np.isnan(a), a, b)


def smaller(xp, a, b):
    return bn.minimum(a, b) if xp is bn else np.where((a < b) | np.isnan(a), a, b)


SIMPLE = [
    lambda xp, a, b, c: a + b,
    lambda xp, a, b, c: a - b,
    lambda xp, a, b, c: a * b,
    lambda xp, a, b, c: a / b,
    lambda xp, a, b, c: a + b * 0.375,
    lambda xp, a, b, c: a - 1.7 * b,
    lambda xp, a, b, c: 0.3 - a,
    lambda xp, a, b, c: -a,
    lambda xp, a, b, c: abs(a),
    lambda xp, a, b, c: xp.sqrt(abs(a)),
    lambda xp, a, b, c: larger(xp, a, b),
    lambda xp, a, b, c: smaller(xp, a, b),
    lambda xp, a, b, c: bn.relu(a) if xp is bn else np.where(a < 0, np.float32(0), a),
]
# These stay with the interpreter, and so part the runs.
OTHERS = [
    lambda xp, a, b, c: xp.asarray(bn.tanh(a)),
    lambda xp, a, b, c: xp.floor(a),
    lambda xp, a, b, c: (a.astype(np.float64) * b).astype(FLOAT32),
    lambda xp, a, b, c: xp.where((a < b) & (b < c), a, c),
    lambda xp, a, b, c: (a < b).astype(FLOAT32),
    lambda xp, a, b, c: xp.flip(a),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_operand(rng, shape):
    shape = pick(rng, [shape] * 4 + [(), tuple(pick(rng, [1, size]) for size in shape)] * 2)
    array = np.where(rng.random(shape) < 0.2, rng.integers(-2, 3, shape), rng.normal(size=shape))
    if array.size > 8:
        array = np.where(
            rng.random(shape) < pick(rng, [0, 0, 0.02]), rng.choice(SPECIALS, shape), array
        )
    return lay_out(pick(rng, [contiguous] * 8 + [cropped] * 2 + [*LAYOUTS]), cast(array, FLOAT32))


def reduced(rng, xp, a, b):
    """A reduction that is exact in any order."""
    axis = pick(rng, [None, -1, 0]) if a.ndim else None
    if rng.random() < 0.5:
        return a.max(axis, keepdims=True) + 0.25
    return xp.where(a < b, np.float32(1), np.float32(-2)).sum(axis, keepdims=True)


def evaluate(seed, xp, operands, factors):
    """The results. Each library takes the same steps, since it makes the same draws."""
    rng, flags = rng_for("steps", seed), []
    values = [*operands, *([factors[0] @ factors[1] + 0.5] if factors else [])]
    share_of_others, reach = pick(rng, [0, 0, 0.1, 0.3]), pick(rng, [3, 8, 200])
    for _ in range(pick(rng, [1, 2, 4, 8, 16, 40, 90])):
        a, b, c, d = (pick(rng, pick(rng, [values[-reach:]] * 2 + [values])) for _ in range(4))
        if rng.random() < share_of_others:
            is_reduced = rng.random() < 0.4
            values.append(reduced(rng, xp, a, b) if is_reduced else pick(rng, OTHERS)(xp, a, b, c))
        elif rng.random() < 0.2:
            if not flags or rng.random() < 0.7:
                flags.append(pick(rng, COMPARISONS)(a, b))
            values.append(xp.where(pick(rng, flags), c, d))
        else:
            values.append(pick(rng, SIMPLE)(xp, a, b, c))
    if rng.random() < 0.3:
        # Going back through them all keeps each one live.
        total = values[-1]
        for value in values[::-1]:
            total = xp.where(value == value, smaller(xp, total, value) + total * 0.5, total)
        values.append(total)
    results = [values[-1], *(pick(rng, values) for _ in range(pick(rng, [0, 1, 3, 9])))]
    return results + [flag for flag in flags if rng.random() < 0.15]


def check(seed):
    """Gives a digest of sums."""
    rng = rng_for("operands", seed)
    width = pick(rng, [rng.integers(1, 41).item()] * 4 + [64, 131, 2053])
    shape = (*pick(rng, [(), (3,), (9,), (37,), (2, 5), (4000 // width + 1,)]), width)
    count = pick(rng, [1, 2, 3, 5, 8, 20, 75])
    arrays, tensors = map(list, zip(*(draw_operand(rng, shape) for _ in range(count)), strict=True))
    factors = []
    if len(shape) > 1 and rng.random() < 0.25:
        factors = [whole(-3, 3)(rng, it, FLOAT32) for it in [(*shape[:-1], 19), (19, width)]]
    # Some operands are state, which takes a result or another operand of its shape.
    written = [at for at in range(count) if rng.random() < pick(rng, [0, 0.6])]

    def step(xp, operands):
        results = evaluate(seed, xp, operands, [xp.asarray(it) for it in factors])
        sources, draws = [*results, *operands], rng_for("writes", seed)
        updates = []
        for at in written:
            fits = [x for x in sources if (x.shape, x.dtype) == (operands[at].shape, FLOAT32)]
            updates.append(pick(draws, fits[: 1 + len(fits) // 2]).copy())
        returned = results[: draws.integers(not written, len(results) + 1)]
        return [x.copy() for x in returned], updates

    def in_place(*operands):
        results, updates = step(bn, operands)
        for at, update in zip(written, updates, strict=True):
            operands[at].assign(update)
        return results

    program = jit(in_place)
    for call in range(2):
        with np.errstate(all="ignore"):
            expected, updates = step(np, arrays)
        results = program(*tensors)
        for at, update in zip(written, updates, strict=True):
            arrays[at] = update
        for at, pair in enumerate(zip(results + tensors, expected + arrays, strict=True)):
            with noting(f"seed {seed}, call {call}, shape {shape}, result {at}"):
                assert_equal(*pair, signed_zeros=True)

    def sums(*operands):
        y = evaluate(seed, bn, operands, [])[0] + bn.zeros(shape)
        y = bn.where(abs(y) < 1e6, y, 0.0)
        deviations = y - y.mean(pick(rng_for(seed), [None, 0, -1]), keepdims=True)
        return (deviations * deviations).sum(-1), (deviations * y).sum(0)

    return zlib.crc32(b"".join(x.tobytes() for x in jit(sums)(*tensors)))


def generated_bytes():
    """The size of the executable memory that belongs to no file."""
    spans = re.findall(r"^(\w+)-(\w+) r-xp \S+ \S+ 0 *$", Path("/proc/self/maps").read_text(), re.M)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    before = generated_bytes()
    print(*(check(seed) for seed in range(first, first + count)), generated_bytes() - before)
