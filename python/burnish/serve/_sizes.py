"""The free sizes of a program: which is the batch, and what its formulas come to for a request."""

import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from burnish import _core
from burnish._export.axes import BATCH

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": operator.floordiv,
    "rem": operator.mod,
    "min": min,
    "max": max,
    "div": operator.truediv,
    "pow": math.pow,
    "sqrt": lambda a, _: math.sqrt(a),
    "floor": lambda a, _: math.floor(a),
}
_RELATIONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}


class Linear(NamedTuple):
    """The number `constant + per_row * batch`. Both are integers, unless `per_row` is 0."""

    constant: Any
    per_row: int = 0

    def at(self, rows: int) -> Any:
        return self.constant + self.per_row * rows


ANY_BATCH = Linear(0, 1)


class Case:
    """One of a program's graphs, with a value for each of its symbols."""

    def __init__(self, case: dict[str, Any], symbols: Mapping[str, Linear]) -> None:
        self._stored = case
        self.graph, formulas = case["graph"], case["sizes"]
        self._conditions = formulas["conditions"]
        self._values: list[Linear | None] = [symbols[name] for name in formulas["symbols"]]
        for function, a, b in formulas["steps"]:
            self._values.append(_apply(function, self.value(a), self.value(b)))

    def with_symbols(self, symbols: Mapping[str, Linear]) -> "Case":
        """Return the same graph for other sizes."""
        return Case(self._stored, symbols)

    def value(self, formula: Any) -> Linear | None:
        """Return what a formula comes to, or `None` if that is undefined, or not linear."""
        return self._values[formula["size"]] if isinstance(formula, dict) else Linear(formula)

    def output_shapes(self) -> list[list[Linear | None]]:
        """Return the shapes of the outputs, and then of the state that it writes."""
        nodes = self.graph["nodes"]
        return [list(map(self.value, nodes[at]["shape"])) for at in self.graph["outputs"]]

    def verdicts(self, rows: range) -> list[bool | None]:
        """Return whether each condition holds for each of these batch sizes, or for none."""
        return [
            _holds(self.value(a), relation, self.value(b), rows)
            for a, relation, b in self._conditions
        ]


class Signature:
    """A program's description, and the free sizes of its inputs."""

    def __init__(self, program: "_core.Program") -> None:
        description = json.loads(program.description())
        self._cases, self._conditions = description["cases"], program.conditions()
        # By each port's name: its fixed sizes, and the names of its free ones.
        self.inputs, self.outputs = (
            {port["name"]: port["shape"] for port in description[key]}
            for key in ("inputs", "outputs")
        )
        self._itemsizes = [dtype.itemsize for _, dtype, _ in program.outputs()]
        self.symbols: list[str] = self._cases[0]["sizes"]["symbols"]
        self.batch = self._batch_symbols()

    def has_batch(self, shape: list[int | str]) -> bool:
        """Whether the first axis of an input or an output is the batch."""
        return bool(shape) and shape[0] in self.batch

    def outputs_of_rows(self) -> list[bool]:
        """Return, for each output, whether the size of its first axis depends on the batch."""
        stored = self._cases[0]
        example = dict(zip(self.symbols, map(Linear, stored["example"]), strict=True))
        case = Case(stored, self.with_batch(example, ANY_BATCH))
        shapes = case.output_shapes()[: len(self.outputs)]
        return [bool(shape) and (shape[0] is None or shape[0].per_row != 0) for shape in shapes]

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Linear] | None:
        """Return each symbol's size in inputs of these shapes, if they have the right ranks."""
        if any(len(shapes.get(name, ())) != len(own) for name, own in self.inputs.items()):
            return None
        return {
            symbol: Linear(shapes[name][axis])
            for name, own in self.inputs.items()
            for axis, symbol in enumerate(own)
            if isinstance(symbol, str)
        }

    def with_batch(self, symbols: Mapping[str, Linear], batch: Linear) -> dict[str, Linear]:
        """Return `symbols` with another batch."""
        return {**symbols, **dict.fromkeys(self.batch, batch)}

    def case(self, symbols: Mapping[str, Linear], rows: range = range(1, 2)) -> Case | str | None:
        """Return the case that each of these batch sizes takes, or `None` if all are refused.

        If they may not all go one way, it returns the text of the condition that parts them.
        """
        for stored, texts in zip(self._cases, self._conditions, strict=True):
            case = Case(stored, symbols)
            verdicts = case.verdicts(rows)
            if False not in verdicts:
                return texts[verdicts.index(None)] if None in verdicts else case
        return None

    def output_bytes(self, symbols: Mapping[str, Linear]) -> int:
        """Return the size of all the outputs, which is 0 for sizes that the program refuses."""
        if not isinstance(case := self.case(symbols), Case):
            return 0
        return sum(
            itemsize * math.prod(max(size.constant, 0) if size else 0 for size in shape)
            for itemsize, shape in zip(self._itemsizes, case.output_shapes(), strict=False)
        )

    def _batch_symbols(self) -> set[str]:
        """The symbol named so, or else the first on an axis 0, and any that has to equal it."""
        leading = [own[0] for own in self.inputs.values() if own and isinstance(own[0], str)]
        found = {BATCH} & {*leading} if BATCH in self.symbols else {*leading[:1]}
        names = {at: name for at, name in enumerate(self.symbols) if name in leading}
        equal = [
            {names[a["size"]], names[b["size"]]}
            for a, relation, b in self._cases[0]["sizes"]["conditions"]
            if relation == "eq" and all(isinstance(x, dict) and x["size"] in names for x in (a, b))
        ]
        for _ in equal:
            found.update(*[pair for pair in equal if pair & found])
        return found


def operation(node: dict[str, Any]) -> tuple[str, Any]:
    """Return the name of a node's operation, and its attributes."""
    op = node["op"]
    return (op, None) if isinstance(op, str) else next(iter(op.items()))


def _apply(function: str, a: Linear | None, b: Linear | None) -> Linear | None:
    if a is None or b is None:
        return None
    compute, per_row = _FUNCTIONS[function], 0
    if a.per_row or b.per_row:
        if not isinstance(a.constant + b.constant, int):
            return None
        if function in ("add", "sub"):
            per_row = compute(a.per_row, b.per_row)
        elif function == "mul" and not (a.per_row and b.per_row):
            per_row = a.per_row * b.constant + b.per_row * a.constant
        elif function in ("floor_div", "rem") and _divides(b, a.per_row):
            per_row = compute(a.per_row, b.constant)
        else:
            return None
    try:
        constant = compute(a.constant, b.constant)
    except (ArithmeticError, ValueError):
        return None
    # A file's formula may square a number at each step.
    is_huge = isinstance(constant, int) and abs(constant) + abs(per_row) >= 2**63
    return None if is_huge else Linear(constant, per_row)


def _divides(divisor: Linear, number: int) -> bool:
    return not divisor.per_row and divisor.constant != 0 and number % divisor.constant == 0


def _holds(a: Linear | None, relation: str, b: Linear | None, rows: range) -> bool | None:
    if a is None or b is None:
        return None
    # The sides are lines, so their order changes at most once between the two ends.
    ends = [(a.at(end), b.at(end)) for end in (rows[0], rows[-1])]
    verdicts = {_RELATIONS[relation](x, y) for x, y in ends}
    do_cross = {(x > y) - (x < y) for x, y in ends} == {-1, 1}
    return None if do_cross or len(verdicts) > 1 else bool(verdicts.pop())
