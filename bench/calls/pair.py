"""A call of ours, and the peer's way to compute the same."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from calls.operands import Array
from calls.table import X

Observer = Callable[[list[Array]], list[Array]]
_SPELLINGS = {"bn.": "torch.", "axis=": "dim=", "keepdims=": "keepdim="}


@dataclass(frozen=True)
class Pair:
    """Two statements, over the names in `operands.py` and `sizes.py`, `F` and `dtype`.

    theirs: PyTorch's, or NumPy's where PyTorch has no such call. Left out, it is ours respelled.
    observe: for results that are not unique, gives what to compare in their place.
    random: whether the results agree only in their distribution.
    elements: operands that have the shape of `x`, and these values and dtypes.
    """

    ours: str
    theirs: str = ""
    observe: Observer = list
    random: bool = False
    elements: Mapping[str, X] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.ours.replace("bn.", "")

    @property
    def peer(self) -> str:
        return "np" if "np." in self.theirs else "torch"

    @property
    def peer_statement(self) -> str:
        respelled = self.ours
        for ours, theirs in _SPELLINGS.items():
            respelled = respelled.replace(ours, theirs)
        return self.theirs or respelled

    @cached_property
    def names(self) -> list[str]:
        """The variables that our statement reads, in order."""
        code = re.sub(r"'[^']*'", "", self.ours)
        return list(dict.fromkeys(re.findall(r"(?<![\w.])[a-z]\w*\b(?!=)", code)))

    @property
    def ops(self) -> set[str]:
        """What our statement calls, by the names in the op table."""
        methods = re.findall(r"\.at\[.*\]\.(\w+)\(", self.ours)
        functions = re.findall(r"\b(?:bn|F)\.([\w.]+)\(", self.ours)
        return {*functions, *(f"at.{method}" for method in methods)}


def alike(*statements: str) -> list[Pair]:
    """Return the pairs of calls that PyTorch spells as we do."""
    return [Pair(statement) for statement in statements]


def unlike(statements: Mapping[str, str]) -> list[Pair]:
    return [Pair(ours, theirs) for ours, theirs in statements.items()]


def first(results: list[Array]) -> list[Array]:
    return results[:1]
