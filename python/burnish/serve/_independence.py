"""Reading from a program's graph whether it answers each row as it would if the row were alone.

A value either has no batch in its shape and depends on no input, or has one axis that holds the
factors `(outer, batch, inner)`, which is how a reshape merges the batch with its neighbours. The
analysis follows `inner` through the graph. It keeps this true of every value: the elements at
position `b` of the batch are what the graph computes from row `b` alone. Whatever has no rule
here is taken to break that.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.serve._equivalence import compute_alike
from burnish.serve._sizes import ANY_BATCH, Case, Linear, Signature, operation

_ELEMENTWISE = ("unary", "binary", "select", "cast", "bitcast", "broadcast")
# Past this many elements for each row, the search for divisors would be slow.
_MAX_PER_ROW = 2**40
_MIXES = "puts elements of different rows together"

# Each `inner` for which the rule above holds. A value that is the same all along its axis, as
# zeros of `(heads * batch,)` are, has several, until it meets one that has a row's own data.
_Inners = frozenset[int]


class _Shape(NamedTuple):
    """The sizes for a batch of 1, and the axis that grows with the batch, if any does."""

    sizes: tuple[int, ...]
    axis: int | None


class _Value(NamedTuple):
    shape: _Shape
    # Empty for a value with no batch.
    inners: _Inners


class _Dependent(Exception):
    """An operation may make one row depend on the others. The message says which, and how."""


def dependence(signature: Signature, symbols: Mapping[str, Linear], max_rows: int) -> str | None:
    """Return why the rows of a batch of up to `max_rows` may affect each other, if they may.

    `symbols` has the other free sizes. Every input has the batch on axis 0 alone, and the program
    writes no state.
    """
    general = signature.with_batch(symbols, ANY_BATCH)
    case = signature.case(general, range(2, max_rows + 1))
    if not isinstance(case, Case):
        return _parted(case)
    try:
        outputs = _Analysis(case).graph(case.graph, None, None)
    except _Dependent as reason:
        return str(reason)
    if any(y.shape.axis != 0 or y.shape.sizes[0] != 1 for y in outputs):
        return "an output does not have one row for each row of the inputs"
    if isinstance(condition := signature.case(general, range(1, max_rows + 1)), Case):
        return None
    one = signature.with_batch(symbols, Linear(1))
    single = signature.case(one)
    if isinstance(single, Case) and compute_alike(case.with_symbols(one), single):
        return None
    return _parted(condition)


def _parted(condition: str | None) -> str:
    if condition is None:
        return "the model's conditions allow no batch of that size"
    return f"the model's graph holds only on the condition {condition}"


class _Analysis:
    def __init__(self, case: Case) -> None:
        self._case = case

    def graph(
        self, graph: dict[str, Any], inputs: list[_Inners] | None, composite: str | None
    ) -> list[_Value]:
        """Return the outputs of a body, or with no `inputs`, of the program's own graph."""
        # A node with several results has the `_Inners` of each, or one for them all.
        made: list[Any] = []
        for node in graph["nodes"]:
            name, attributes = operation(node)
            operands = [made[at] for at in node["inputs"]]
            if name in ("composite", "call", "cond", "scan", "while"):
                made.append(self._call(name, attributes, operands, composite))
                continue
            try:
                if name in ("attention", "attention_grad", "fourier", "linalg"):
                    made.append(_over_stacks(name, attributes, operands))
                    continue
                shape = self._shape(node["shape"])
                if name == "input":
                    inners = _any_inner(shape) if inputs is None else inputs[attributes]
                elif name == "result":
                    (results,) = operands
                    inners = results[attributes] if isinstance(results, list) else results
                else:
                    inners = self._primitive(name, attributes, operands, shape)
                if shape.axis is not None and not inners:
                    raise _Dependent(_MIXES)
                made.append(_Value(shape, inners))
            except _Dependent as reason:
                raise _Dependent(f"{_title(name, attributes, composite)} {reason}") from None
        return [made[at] for at in graph["outputs"]]

    def _call(
        self, name: str, attributes: dict[str, Any], operands: list[_Value], composite: str | None
    ) -> list[_Inners]:
        """A predicate is a scalar, so it has no batch, and all the rows go the same way."""
        given = [x.inners for x in operands]
        composite = composite or attributes.get("name")

        def results(body: str, inputs: list[_Inners]) -> list[_Inners]:
            return [y.inners for y in self.graph(attributes[body], inputs, composite)]

        if name == "cond":
            branches = results("if_true", given[1:]), results("if_false", given[1:])
            return [a & b for a, b in zip(*branches, strict=True)]
        if name in ("composite", "call"):
            return results("body", given)
        if name == "scan" and not self._is_constant(attributes["length"]):
            raise _Dependent(f"{_title(name, None, composite)} runs along the batch")
        carries = attributes.get("carries", len(attributes["body"]["outputs"]))
        while True:
            outputs = results("body", given)
            carried = [given[at] & outputs[at] for at in range(carries)]
            if carried == given[:carries]:
                return carried + outputs[carries:]
            given[:carries] = carried

    def _primitive(
        self, name: str, attributes: Any, operands: list[_Value], shape: _Shape
    ) -> _Inners:
        batched = [x for x in operands if x.shape.axis is not None]
        if name == "fill" and not self._is_constant(attributes):
            raise _Dependent("uses the size of the batch as a number")
        if name == "iota" and shape.axis is not None:
            raise _Dependent("numbers the rows of the batch")
        if name in ("slice", "update"):
            part = shape if name == "slice" else operands[1].shape
            return _common(batched, self._region(attributes, operands[0].shape, part))
        if not batched:
            if shape.axis is not None and name not in ("fill", "broadcast"):
                raise _Dependent("makes an axis whose size depends on the batch")
            return _any_inner(shape)
        if name == "reshape":
            return _reshaped(operands[0], shape)
        if name in ("permute", "concat"):
            # Joined along the batch's own axis, the parts only add up their outer factors.
            return _common(batched, _any_inner(shape))
        for position, x in enumerate(operands):
            axis = x.shape.axis
            if axis is not None and not (
                _is_parallel(name, attributes, position, axis, len(x.shape.sizes))
                and axis == shape.axis
                and x.shape.sizes[axis] == shape.sizes[axis]
            ):
                raise _Dependent("works along the batch")
        return _common(batched, _any_inner(shape))

    def _region(self, region: dict[str, Any], whole: _Shape, part: _Shape) -> _Inners:
        """Return the `inner`s for which a region takes the same elements of every row."""
        axis, starts = whole.axis, region["starts"]
        if part.axis != axis or not all(
            self._is_constant(start) for at, start in enumerate(starts) if at != axis
        ):
            raise _Dependent("takes a part that depends on the batch")
        if axis is None:
            return frozenset()
        start = self._case.value(starts[axis])
        if start is None or start.constant or region["steps"][axis] != 1:
            raise _Dependent("works along the batch")
        return _divisors(math.gcd(start.per_row, part.sizes[axis]))

    def _is_constant(self, formula: Any) -> bool:
        value = self._case.value(formula)
        return value is not None and not value.per_row

    def _shape(self, formulas: list[Any]) -> _Shape:
        sizes, axis = [], None
        for at, size in enumerate(map(self._case.value, formulas)):
            if size is None or not _is_plain(size):
                raise _Dependent("gives an axis whose size is no multiple of the batch")
            if size.per_row and axis is not None:
                raise _Dependent("pairs each row with every other")
            sizes.append(size.at(1))
            axis = at if size.per_row else axis
        return _Shape(tuple(sizes), axis)


def _is_parallel(name: str, attributes: Any, position: int, axis: int, rank: int) -> bool:
    """Whether a primitive works on each index of an operand's `axis` alone."""
    match name:
        case "reduce":
            return axis not in attributes[1]
        case "cumulative" | "scatter":
            return bool(axis != attributes["axis"])
        case "gather":
            return position == 1 or bool(axis != attributes["axis"])
        case "argsort" | "dequantize":
            return axis != rank - 1
        case "matmul":
            return axis != rank - 1 - position
        case "quantized_matmul":
            return (position, axis) == (0, 0)
        case "conv":
            return (position, axis) == (0, 0) and attributes["kind"] in ("forward", "input_grad")
        case "pool":
            return axis < 2
        case _:
            return name in _ELEMENTWISE


def _over_stacks(name: str, attributes: Any, operands: list[_Value]) -> _Inners:
    """The rule for kernels that work on the last axes of their operands, as one for all results."""
    axis = operands[0].shape.axis
    # A complex tensor has one more axis, for its two parts.
    worked = 3 if name == "linalg" and attributes["complex"] else 2
    for sizes, own in (x.shape for x in operands):
        if own != axis or (
            axis is not None
            and (axis >= len(sizes) - worked or sizes[axis] != operands[0].shape.sizes[axis])
        ):
            raise _Dependent("works along the batch")
    inners = _common(operands, operands[0].inners)
    if axis is not None and not inners:
        raise _Dependent(_MIXES)
    return inners


def _reshaped(x: _Value, shape: _Shape) -> _Inners:
    """A reshape keeps the distance between two rows, counted in elements in row-major order."""
    if x.shape.axis is None or shape.axis is None:
        raise _Dependent("drops the batch")
    before, after = (
        math.prod(x.shape.sizes[x.shape.axis + 1 :]),
        math.prod(shape.sizes[shape.axis + 1 :]),
    )
    distances = {inner * before for inner in x.inners}
    return frozenset(inner for inner in _any_inner(shape) if inner * after in distances)


def _is_plain(size: Linear) -> bool:
    """Whether it is a constant, or a multiple of the batch."""
    return not size.per_row or (not size.constant and 0 < size.per_row <= _MAX_PER_ROW)


def _common(values: list[_Value], inners: _Inners) -> _Inners:
    return inners.intersection(*(x.inners for x in values))


def _any_inner(shape: _Shape) -> _Inners:
    return frozenset() if shape.axis is None else _divisors(shape.sizes[shape.axis])


@functools.lru_cache(1024)
def _divisors(number: int) -> _Inners:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return frozenset([*small, *(number // each for each in small)])


def _title(name: str, attributes: Any, composite: str | None) -> str:
    """Name an operation, or the outermost composite round it, which is what the user called."""
    match name:
        case "unary" | "binary":
            name = attributes
        case "reduce":
            name = attributes[0]
        case "cumulative":
            name = f"cumulative_{attributes['function']}"
        case "iota":
            name = "arange"
        case "result" | "input":
            name = "scan, cond or while_loop"
    # A composite's name may come from a file, and goes into a log.
    return f"the operation {composite or name!r}"
