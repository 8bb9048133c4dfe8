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


def as_rows(x: Tensor, axis: int) -> Tensor:
    """Return `x` with the axes after `axis` as one, which copies it if its rows are scattered."""
    return x.reshape((*x.shape[: axis + 1], math.prod(x.shape[axis + 1 :])))


def take_rows(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `take`, on `as_rows`."""
    return as_rows(x, axis).take(indices, axis).reshape(resized(x.shape, axis, *indices.shape))
