"""Domains of matrices that are far from singular, so that an error bound holds in every dtype."""

import numpy as np

from ops.arrays import between, cast, widen

# No domain here has a condition number, or a ratio of the spectrum's size to a gap, above this.
CONDITION = 12


def _stack_of(draw, accept):
    """The domain of stacks of those matrices from `draw` that `accept` takes."""

    def domain(rng, shape, dtype):
        stack = np.zeros(shape, dtype)
        for index in np.ndindex(shape[:-2]) if stack.size else ():
            stack[index] = draw(rng, shape[-2:], dtype)
            while not accept(widen(stack[index]) * 1.0):
                stack[index] = draw(rng, shape[-2:], dtype)
        return stack

    return domain


def _apart(spectrum):
    return np.all(CONDITION * np.diff(np.sort(spectrum)) > np.abs(spectrum).max())


def _mirrored(draw):
    def mirror(rng, shape, dtype):
        a = widen(draw(rng, shape, dtype))
        return cast(np.tril(a, -1) + np.tril(a, -1).conj().T + np.diag(a.diagonal().real), dtype)

    return mirror


def _heavy_diagonal(rng, shape, dtype):
    heavy, light = between(2, 4)(rng, shape, dtype), between(-1, 1)(rng, shape, dtype)
    return np.where(np.eye(*shape, dtype=bool), heavy, light)


def _is_positive(a):
    values = np.linalg.eigvalsh(a)
    return CONDITION * values[0] > values[-1]


def _has_distinct_real_parts(a):
    values, vectors = np.linalg.eig(a)
    return _apart(values.real) and np.linalg.cond(vectors) < 3


# Its singular values are apart from each other, and from 0.
regular = _stack_of(between(-3, 3), lambda a: _apart([0, *np.linalg.svdvals(a)]))
hermitian = _stack_of(_mirrored(between(-3, 3)), lambda a: _apart(np.linalg.eigvalsh(a)))
positive_definite = _stack_of(_mirrored(_heavy_diagonal), _is_positive)
diagonalisable = _stack_of(between(-3, 3), _has_distinct_real_parts)
regular_triangles = _stack_of(
    _heavy_diagonal, lambda a: np.linalg.cond([np.tril(a), np.triu(a)]).max() < CONDITION
)
