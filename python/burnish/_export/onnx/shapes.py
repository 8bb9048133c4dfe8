"""Shapes, whose sizes may be free."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from burnish._export.onnx.formulas import Size

Shape: TypeAlias = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ranked(shape: Shape, rank: int) -> Shape:
    """Return `shape` with as many ones before it as give it `rank`."""
    return (1,) * (rank - len(shape)) + shape


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Return `shape` with `sizes` in the place of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common(*shapes: Shape) -> Shape:
    """Return what `shapes` broadcast to."""
    rank = max(map(len, shapes))
    axes = zip(*(ranked(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)
