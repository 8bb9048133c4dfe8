"""The search for the 16 evenly spaced values that best stand for a group of weights."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import Tensor
from burnish._jit import Jitted

_Array = npt.NDArray[Any]

_TOP = 15
# How many steps the range of a group is cut into, in one try after another. More than `_TOP` clips
# the extremes for the sake of the rest.
_TRIES = [_TOP + tenths / 10 for tenths in range(-10, 11)]
# Every call has this many groups, so that the search is traced once.
_GROUPS = 1024


def fit_grids(groups: _Array) -> tuple[_Array, _Array]:
    """For each row, return the `step` and `drop >= 0` that fit it as `step * level - drop`."""
    # With a group in each column, its sums are additions of whole vectors.
    columns = np.zeros((groups.shape[1], len(groups) + -len(groups) % _GROUPS), np.float32)
    columns[:, : len(groups)] = groups.T
    fitted = [
        np.asarray(_search(_core.asarray(columns[:, start : start + _GROUPS], device="cpu")))
        for start in range(0, columns.shape[1], _GROUPS)
    ]
    step, drop = np.concatenate(fitted, axis=1)[:, : len(groups)]
    return step, drop


@functools.partial(Jitted, warns=False)
def _search(x: Tensor) -> Tensor:
    """Round to a grid, refit the grid to those levels by least squares, and keep the best."""
    # As in llama.cpp, an error counts for more in a larger weight.
    importance = abs(x) + _core.sqrt((x * x).mean(axis=0))
    importance = importance / importance.sum(axis=0)

    def mean(values: Tensor) -> Tensor:
        return (importance * values).sum(axis=0)

    def levels_for(low: Tensor, steps: float) -> Tensor:
        return _core.round((x - low) * (steps / (high - low))).clip(0, _TOP)

    high, low = x.max(axis=0), _core.minimum(x.min(axis=0), 0)
    step = (high - low) / _TOP
    least = mean((step * levels_for(low, _TOP) + low - x) ** 2)
    centre = mean(x)
    deviations = x - centre
    spread = mean(deviations * deviations)
    for steps in _TRIES:
        levels = levels_for(low, steps)
        average, square, joint = mean(levels), mean(levels * levels), mean(levels * deviations)
        variance = square - average * average
        slope = joint / variance
        start = centre - slope * average
        # The format cannot start a grid above zero.
        slope = _core.where(start > 0, (joint + centre * average) / square, slope)
        start = _core.minimum(start, 0)
        bias = start + slope * average - centre
        error = spread + slope * (slope * variance - 2 * joint) + bias * bias
        # A group of equal weights gives NaN, which is never better.
        better = error < least
        least = _core.where(better, error, least)
        step, low = _core.where(better, slope, step), _core.where(better, start, low)
    return _core.stack([step, -low])
