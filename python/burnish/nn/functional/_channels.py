"""Resampling with the channels last, so that each step moves whole vectors of them."""

from __future__ import annotations

import math
from collections.abc import Callable

from burnish import _core
from burnish._array.common import resized
from burnish._base._sizes import example
from burnish._core import Tensor


def are_many(channels: int) -> bool:
    """Whether so many channels make a vector that is worth moving them to the end for."""
    return example(channels) >= 8


def resampled(x: Tensor, order: list[int], step: Callable[[Tensor, int, int], Tensor]) -> Tensor:
    """Apply `step` for each spatial axis in `order`, which has them all and counts them from 0.

    It gets the tensor so far, the spatial axis, and that axis's position in the tensor.
    """
    channels = x.ndim - len(order) - 1
    is_moved = are_many(x.shape[channels])
    y = _core.moveaxis(x, channels, -1) if is_moved else x
    for at in order:
        y = step(y, at, channels + at + (not is_moved))
    return _core.moveaxis(y, -1, channels) if is_moved else y


def take_rows(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `take`, with the later axes as one. So an `x` whose rows are scattered is copied first."""
    rows = x.reshape((*x.shape[: axis + 1], math.prod(x.shape[axis + 1 :])))
    return rows.take(indices, axis).reshape(resized(x.shape, axis, *indices.shape))
