"""Sizes and numbers that are formulas of a program's symbols.

Sums and products are multiplied out, so that the rules can see when terms cancel. Two sizes that
compare as equal are equal. Two that do not may still be, as `n` and `min(n, 2 * n)` are.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

_OF_REALS = ("div", "pow", "sqrt")


@dataclass(frozen=True)
class Call:
    """One of the file's functions of two numbers. Those of one ignore the second."""

    function: str = field(compare=False, repr=False)
    a: Number = field(compare=False, repr=False)
    b: Number = field(compare=False, repr=False)
    # It stands for the three in comparisons, since their tree can double with each call.
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        text = repr((self.function, self.a, self.b))
        object.__setattr__(self, "digest", hashlib.sha256(text.encode()).digest())


# The factors of a term, each a symbol or a call that gives an integer, in the order of their text.
Factors: TypeAlias = tuple[str | Call, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of terms, each with its coefficient. It is never constant: that is an int."""

    terms: tuple[tuple[Factors, int], ...]

    def __add__(self, other: Size) -> Size:
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms, _terms(other))
        return _collected((tuple(sorted(f + g, key=repr)), a * b) for (f, a), (g, b) in pairs)

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Polynomial
# A call that is outside any polynomial gives a float.
Number: TypeAlias = Size | float | Call


def _terms(size: Size) -> tuple[tuple[Factors, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _collected(terms: Iterable[tuple[Factors, int]]) -> Size:
    totals = Counter[Factors]()
    for factors, coefficient in terms:
        totals[factors] += coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=repr)
    return Polynomial(tuple(kept)) if any(factors for factors, _ in kept) else totals[()]


def atom(factor: str | Call) -> Polynomial:
    return Polynomial((((factor,), 1),))


# A size that has no formula, and that nothing may be computed from.
UNKNOWN = atom(Call("unknown", 0, 0))


def quotient(a: Size, b: Size) -> Size:
    """Return `a / b`, which is known to be whole."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    return 1 if a == b else a if b == 1 else atom(Call("floor_div", a, b))


def is_positive(size: Size) -> bool:
    """Whether its form shows that it is at least 1, given that each symbol is."""
    terms = _terms(size)
    return all(count > 0 and all(type(x) is str for x in factors) for factors, count in terms)


def _applied(function: str, a: Number, b: Number) -> Number:
    if function == "floor":
        return a if isinstance(a, int | Polynomial) else atom(Call(function, a, 0))
    if function in _OF_REALS or isinstance(a, float | Call) or isinstance(b, float | Call):
        return Call(function, a, b)
    match function:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul":
            return a * b
    return atom(Call(function, a, b))


@dataclass(frozen=True)
class Condition:
    a: Number
    relation: str
    b: Number
    text: str


class Formulas:
    """The `sizes` of one case of a program, whose conditions read as `texts`."""

    def __init__(self, sizes: Mapping[str, Any], texts: Iterable[str]) -> None:
        self.symbols: dict[str, Polynomial] = {name: atom(name) for name in sizes["symbols"]}
        self._named: list[Number] = [*map(atom, sizes["symbols"])]
        # Each is a function, its two operands, and its result.
        self.steps: list[tuple[str, Number, Number, Number]] = []
        for function, *operands in sizes["steps"]:
            a, b = map(self.read, operands)
            self._named.append(_applied(function, a, b))
            self.steps.append((function, a, b, self._named[-1]))
        self.conditions = [
            Condition(self.read(a), relation, self.read(b), text)
            for (a, relation, b), text in zip(sizes["conditions"], texts, strict=True)
        ]

    def read(self, value: Any) -> Any:
        """Return JSON with tuples for its lists, and formulas for its references to them."""
        if isinstance(value, list):
            return tuple(map(self.read, value))
        if not isinstance(value, dict):
            return value
        if value.keys() == {"size"}:
            return self._named[value["size"]]
        return {key: self.read(each) for key, each in value.items()}
