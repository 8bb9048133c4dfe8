"""An ONNX graph while it is built: values of known type, and the operators that make them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from burnish._export.onnx import dtypes, folding
from burnish._export.onnx.dtypes import CODES, HALVES, Array
from burnish._export.onnx.formulas import Call, Number, Polynomial, Size, atom
from burnish._export.onnx.shapes import Shape, common

Type: TypeAlias = tuple[str, Shape]
Operand: TypeAlias = "Value | float"

# A step that only gives its input another type. The file has one name for both.
ALIAS = "alias"
_PREDICATES = ("Equal", "Less", "LessOrEqual", "IsNaN", "IsInf")

# Integers that ONNX Runtime has no kernel for, and the type that carries them there and back.
_NARROW = dict.fromkeys(("int8", "int16", "uint16"), "int32") | {"uint32": "int64"}
_CARRIERS = {"Max": _NARROW, "Min": _NARROW, "Where": _NARROW | {"uint64": "int64"}}


@dataclass(eq=False)
class Step:
    """An operator. An input that is `None` is an optional one, left out."""

    op: str
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)
    name: str = ""


@dataclass(eq=False)
class Scope:
    """The main graph or a subgraph, whose steps may read the values of those around it."""

    inputs: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Only the main graph's outputs have names that matter.
    output_names: list[str] = field(default_factory=list)
    # Their shapes as the program gives them, with the text of each free size.
    output_shapes: list[list[int | str]] = field(default_factory=list)
    # The steps' results by what they compute, so that nothing is computed twice.
    made: dict[object, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Value:
    """A tensor of the graph. Its operators are ONNX's, so `/` of integers rounds towards zero."""

    builder: Builder
    dtype: str
    shape: Shape
    step: Step | None = None
    # Its elements, if they are known now.
    array: Array | None = None
    name: str = ""
    # Whether the file has to state its type.
    is_declared: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> Type:
        return self.dtype, self.shape

    def operands(self, op: str) -> list[Value]:
        """Return the inputs of its step if that is an `op`, and otherwise none."""
        if self.step is None or self.step.op != op:
            return []
        return [x for x in self.step.inputs if x is not None]

    def is_all(self, number: float) -> bool:
        """Whether every element is known to be `number`."""
        if self.array is None:
            return False
        return bool((dtypes.numbers(self.array, self.dtype) == number).all())

    def apply(self, op: str, *others: Operand, **attributes: Any) -> Value:
        """Return an elementwise operator of it and of `others`, which have its dtype."""
        work = _CARRIERS.get(op, {}).get(self.dtype, dtypes.widened(self.dtype))
        inputs = [self.like(x).cast(work) for x in (self, *others)]
        shape = common(*(x.shape for x in inputs))
        if op in _PREDICATES:
            return self.builder.add(op, inputs, "bool", shape, **attributes)
        return self.builder.add(op, inputs, work, shape, **attributes).cast(self.dtype)

    def like(self, x: Operand) -> Value:
        """Return `x`, with this value's dtype if it is a number."""
        return x if isinstance(x, Value) else self.builder.constant(x, self.dtype)

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if "float32" not in (dtype, self.dtype) and (dtype in HALVES or self.dtype in HALVES):
            return self.cast("float32").cast(dtype)
        return self.builder.add("Cast", [self], dtype, self.shape, to=CODES[dtype])

    def select(self, yes: Operand, no: Operand) -> Value:
        """Return `yes` where this is true, and `no` elsewhere. One of them is no bare number."""
        typed = next(x for x in (yes, no) if isinstance(x, Value))
        yes, no = typed.like(yes), typed.like(no)
        shape = common(self.shape, yes.shape, no.shape)
        for truth, chosen in ((True, yes), (False, no)):
            if self.is_all(truth) and chosen.shape == shape:
                return chosen
        if typed.dtype == "bool":
            return (self & yes) | (~self & no)
        work = _CARRIERS["Where"].get(typed.dtype, dtypes.widened(typed.dtype))
        inputs = [self, yes.cast(work), no.cast(work)]
        return self.builder.add("Where", inputs, work, shape).cast(typed.dtype)

    def equals(self, other: Operand) -> Value:
        return self.apply("Equal", other)

    def _bitwise(self, op: str, *others: Operand) -> Value:
        return self.apply(op if self.dtype == "bool" else f"Bitwise{op}", *others)

    def __add__(self, other: Operand) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        # ONNX Runtime rewrites `1 / a * b`, into a broken graph if it also removes what made `b`.
        if dtypes.is_float(self.dtype) and self.is_all(1):
            return (-self).apply("Div", -self.like(other))
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.like(0) - self if self.dtype.startswith("uint") else self.apply("Neg")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    def __lt__(self, other: Operand) -> Value:
        return self.apply("Less", other)

    def __le__(self, other: Operand) -> Value:
        return self.apply("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def __and__(self, other: Operand) -> Value:
        return self._bitwise("And", other)

    def __or__(self, other: Operand) -> Value:
        return self._bitwise("Or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._bitwise("Xor", other)

    def __invert__(self) -> Value:
        return self._bitwise("Not")


class Builder:
    """Adds steps to the innermost open scope. Those that nothing comes to read are not written."""

    def __init__(self) -> None:
        self.main = Scope()
        self._open = [self.main]
        # The value and the axis that each symbol is read from.
        self.symbols: dict[Polynomial, tuple[Value, int]] = {}
        self._calls: dict[Call, Value] = {}

    def constant(self, values: Any, dtype: str = "int64") -> Value:
        array = dtypes.stored(values, dtype)
        key = (dtype, array.shape, array.tobytes())
        return self.main.made.setdefault(key, Value(self, dtype, array.shape, array=array))

    def add(
        self, op: str, inputs: Sequence[Value], dtype: str, shape: Shape, **attributes: Any
    ) -> Value:
        """Return the one result of an operator."""
        key = (op, *inputs, *sorted(attributes.items()))
        for scope in self._open:
            if key in scope.made:
                return scope.made[key]
        array = folding.fold(op, inputs, dtype, shape, attributes)
        step = Step(op, inputs, attributes)
        value = Value(self, dtype, shape, step, array)
        if array is not None and (name := next((x.name for x in inputs if x.name), "")):
            value.name = f"{name}.T" if op == "Transpose" else name
        scope = self._open[-1] if array is None else self.main
        step.outputs.append(value)
        scope.steps.append(step)
        scope.made[key] = value
        return value

    def add_many(
        self, op: str, inputs: Sequence[Value | None], types: Sequence[Type], **attributes: Any
    ) -> list[Value]:
        """Return the results of an operator that has several, or that lacks an optional input."""
        step = Step(op, inputs, attributes)
        step.outputs = [Value(self, *each, step) for each in types]
        self._open[-1].steps.append(step)
        return list(step.outputs)

    def subgraph(self, types: Sequence[Type], define: Callable[..., Sequence[Value]]) -> Scope:
        """Return the graph of what `define` makes of inputs of `types`."""
        scope = Scope([Value(self, *each) for each in types])
        self._open.append(scope)
        scope.outputs = list(define(*scope.inputs))
        self._open.pop()
        return scope

    def read_symbols_from(self, inputs: Sequence[Value]) -> None:
        self.symbols, self._calls = {}, {}
        for x in inputs:
            for axis, size in enumerate(x.shape):
                if isinstance(size, Polynomial):
                    self.symbols.setdefault(size, (x, axis))

    def axis_size(self, x: Value, axis: int) -> Value:
        return self.add("Shape", [x], "int64", (1,), start=axis, end=axis + 1)

    def number(self, number: Number) -> Value:
        """Return it as a vector of one int64 or float64, which no loop works out again."""
        if isinstance(number, int | float):
            return self.constant([number], "int64" if isinstance(number, int) else "float64")
        nested, self._open = self._open, [self.main]
        value = self._call(number) if isinstance(number, Call) else self._polynomial(number)
        self._open = nested
        return value

    def _polynomial(self, size: Polynomial) -> Value:
        terms = []
        for factors, coefficient in size.terms:
            values = [
                self._call(x) if isinstance(x, Call) else self.axis_size(*self.symbols[atom(x)])
                for x in factors
            ]
            if coefficient != 1 or not values:
                values.append(self.number(coefficient))
            terms.append(functools.reduce(operator.mul, values))
        return functools.reduce(operator.add, terms)

    def _call(self, call: Call) -> Value:
        if call not in self._calls:
            self._calls[call] = self._computed(call)
        return self._calls[call]

    def _computed(self, call: Call) -> Value:
        a, b = self.number(call.a), self.number(call.b)
        match call.function:
            case "sqrt":
                return a.cast("float64").apply("Sqrt")
            case "floor":
                return a.apply("Floor").cast("int64")
            case "floor_div" | "rem":
                # A divisor is 0 only where a condition is broken, and must not stop the process.
                b = b.equals(0).select(1, b)
                rest = a.apply("Mod", b)
                return rest if call.function == "rem" else (a - rest) / b
            case "min" | "max":
                return a.apply(call.function.capitalize(), b)
        return a.cast("float64").apply(call.function.capitalize(), b.cast("float64"))

    def sizes(self, sizes: Sequence[Size]) -> Value:
        """Return `sizes` as an int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [self.number(size) for size in sizes]
        if len(parts) == 1:
            return parts[0]
        return self.add("Concat", parts, "int64", (len(parts),), axis=0)
