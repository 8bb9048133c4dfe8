"""The array routines that are timed beside NumPy."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from work import Routine, normal


def routines(n: int) -> dict[str, Routine]:
    """Return each routine on `n` elements. Reductions take them in rows of 1000."""

    def indexed() -> list[npt.NDArray[Any]]:
        return [normal(n), np.random.default_rng(0).integers(n, size=n)]

    found = {
        "sort": Routine(_sort, lambda: [normal(n)]),
        "cumulative-sum": Routine(lambda xp, a: xp.cumulative_sum(a), lambda: [_counts(n)]),
        "gather": Routine(lambda _, a, indices: a[indices], indexed),
        "scatter-add": Routine(_scatter_add, lambda: [*indexed(), _counts(n)]),
    }
    for name, axis in itertools.product(("sum", "max"), (0, 1)):
        reduce = partial(_reduce, name, axis)
        found[f"{name}-axis{axis}"] = Routine(reduce, lambda: [normal(n // 1000, 1000)])
    return found


def _counts(*shape: int) -> npt.NDArray[np.float32]:
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32)


def _sort(xp: Any, a: Any) -> Any:
    return np.sort(a, kind="stable") if xp is np else xp.sort(a, stable=True)


def _scatter_add(xp: Any, a: Any, indices: Any, values: Any) -> Any:
    if xp is not np:
        return a.at[indices].add(values)
    # Neither side changes its operand.
    result = a.copy()
    np.add.at(result, indices, values)
    return result


def _reduce(name: str, axis: int, xp: Any, a: Any) -> Any:
    return getattr(xp, name)(a, axis=axis)
