"""Whether two graphs compute the same for one set of sizes, by value numbering.

A program may hold a graph of its own for a batch of 1. It mostly differs from the general one only
in its views, since an axis of size 1 needs no broadcast and no permutation. So a number stands for
a value's elements in row-major order, whatever its shape. Graphs that this cannot match are taken
to differ.
"""

import itertools
import json
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from burnish.serve._sizes import Case, operation

_Shape = tuple[int, ...]


class _Value(NamedTuple):
    number: int
    shape: _Shape = ()
    # The one number that all its elements are, as the file states it.
    fill: str | None = None


def compute_alike(a: Case, b: Case) -> bool:
    """Return whether two cases, whose symbols are all known, give the same outputs."""
    numbers: dict[Hashable, int] = {}
    first, second = (_Numbering(case, numbers).graph(case.graph, None) for case in (a, b))
    return first == second


class _Numbering:
    def __init__(self, case: Case, numbers: dict[Hashable, int]) -> None:
        self._case, self._numbers = case, numbers

    def graph(self, graph: dict[str, Any], inputs: list[_Value] | None) -> list[_Value]:
        """Return the outputs of a body, or with no `inputs`, of a graph that stands alone."""
        made: list[Any] = []
        for node in graph["nodes"]:
            name, attributes = operation(node)
            operands = [made[at] for at in node["inputs"]]
            if name in ("composite", "call"):
                made.append(self.graph(attributes["body"], operands))
            elif name == "input" and inputs is not None:
                made.append(inputs[attributes])
            elif name == "result" and isinstance(operands[0], list):
                made.append(operands[0][attributes])
            else:
                shape = tuple(map(self._stated, node["shape"]))
                made.append(self._value(name, attributes, operands, node["dtype"], shape))
        return [made[at] for at in graph["outputs"]]

    def _value(
        self, name: str, attributes: Any, operands: list[_Value], dtype: str, shape: _Shape
    ) -> _Value:
        attributes = self._stated(attributes)
        is_view = name in ("reshape", "broadcast", "permute", "slice")
        if fill := json.dumps(attributes) if name == "fill" else is_view and operands[0].fill:
            return _Value(self._number(fill, dtype, math.prod(shape)), shape, fill)
        shapes = [*(x.shape for x in operands), shape]
        if _moves_nothing(name, attributes, shapes):
            return operands[0]._replace(shape=shape)
        form = json.dumps(_form(name, attributes, shapes))
        return _Value(self._number(name, form, dtype, *(x.number for x in operands)), shape)

    def _stated(self, attribute: Any) -> Any:
        """Return it with numbers in place of its formulas and its bodies."""
        if isinstance(attribute, list):
            return list(map(self._stated, attribute))
        if not isinstance(attribute, dict):
            return attribute
        if "nodes" in attribute:
            return self.graph(attribute, None)
        if attribute.keys() == {"size"}:
            value = self._case.value(attribute)
            return value.constant if value else math.nan
        return {key: self._stated(each) for key, each in attribute.items()}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _moves_nothing(name: str, attributes: Any, shapes: list[_Shape]) -> bool:
    """Whether the result has its operand's elements, in their order."""
    if name == "permute":
        order = [axis for axis in attributes if shapes[0][axis] != 1]
        return order == sorted(order)
    if name == "slice" and min(attributes["steps"], default=1) < 0:
        return False
    is_view = name in ("reshape", "broadcast", "slice")
    return is_view and math.prod(shapes[0]) == math.prod(shapes[-1])


def _form(name: str, attributes: Any, shapes: list[_Shape]) -> Any:
    """Return all that decides a result, beside its operands' elements. Its shape comes last."""
    match name:
        case "unary" | "binary" | "select" | "cast" | "bitcast":
            return attributes
        case "broadcast":
            return _runs(shapes[1], shapes[0])
        case "reduce":
            return attributes[0], _runs(shapes[0], shapes[1])
        case "permute":
            order = [axis for axis in attributes if shapes[0][axis] != 1]
            return [(sorted(order).index(axis), shapes[0][axis]) for axis in order]
        case "matmul":
            return attributes, [(math.prod(each[:-2]), each[-2:]) for each in shapes]
        case _:
            return attributes, shapes


def _runs(large: Sequence[int], small: Sequence[int]) -> list[tuple[bool, int]]:
    """Merge the neighbouring axes of `large` that `small` keeps, and those that it does not."""
    axes = [(a == b, a) for a, b in zip(large, small, strict=True) if a != 1]
    runs = itertools.groupby(axes, key=lambda axis: axis[0])
    return [(is_kept, math.prod(size for _, size in run)) for is_kept, run in runs]
