"""Sizes that depend on the batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Polynomial:
    """`terms[0] + terms[1] n + ..` for a batch of `n`. It is never constant: that is an int."""

    terms: tuple[int, ...]

    def __add__(self, other: Size) -> Size:
        pairs = itertools.zip_longest(self.terms, _terms(other), fillvalue=0)
        return polynomial(a + b for a, b in pairs)

    def __mul__(self, other: Size) -> Size:
        terms = [0] * (len(self.terms) + len(_terms(other)))
        for (i, a), (j, b) in itertools.product(enumerate(self.terms), enumerate(_terms(other))):
            terms[i + j] += a * b
        return polynomial(terms)

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        parts = [
            "*".join([str(term)] * (term != 1 or power == 0) + ["batch"] * power)
            for power, term in enumerate(self.terms)
            if term
        ]
        return " + ".join(reversed(parts)).replace("+ -", "- ")


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]

BATCH = Polynomial((0, 1))


def _terms(size: Size) -> tuple[int, ...]:
    return size.terms if isinstance(size, Polynomial) else (size,)


def polynomial(terms: Iterable[int]) -> Size:
    """Return the size with these terms, lowest power first."""
    kept = list(terms)
    while kept and not kept[-1]:
        kept.pop()
    return Polynomial(tuple(kept)) if len(kept) > 1 else sum(kept)


def is_negative(size: Size) -> bool:
    """Whether it is below zero, at least for a large batch."""
    return _terms(size)[-1] < 0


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
