"""Rules for fills, casts, and functions of one or two elements."""

from __future__ import annotations

import operator
from collections.abc import Callable

from burnish._export.onnx import dtypes, floats, integers, views
from burnish._export.onnx.builder import Builder, Value
from burnish._export.onnx.formulas import Call, Polynomial
from burnish._export.onnx.source import Node

_Function = Callable[..., Value]


def _named(op: str) -> _Function:
    return lambda x, *others: x.apply(op, *others)


_PLAIN = ("abs", "sign", "sqrt", "exp", "log", "sin", "cos", "tanh", "floor", "ceil", "round")
_ANY: dict[str, _Function] = {
    "max": _named("Max"),
    "min": _named("Min"),
    "neg": Value.__neg__,
    "not": Value.__invert__,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
}
_ANY |= {name: _named(name.capitalize()) for name in _PLAIN}
_FLOATS: dict[str, _Function] = _ANY | {
    "relu": _named("Relu"),
    "expm1": floats.expm1,
    "log1p": floats.log1p,
    "erf": floats.erf,
    "sigmoid": floats.sigmoid,
    "trunc": floats.trunc,
    "div": operator.truediv,
    "floor_div": floats.floor_divide,
    "rem": floats.remainder,
    "pow": _named("Pow"),
    "ne": lambda a, b: a.apply("IsNaN") if a is b else ~a.equals(b),
}
_INTEGERS: dict[str, _Function] = _ANY | {
    "relu": lambda x: x.apply("Max", 0),
    "floor_div": integers.floor_divide,
    "rem": integers.remainder,
    "pow": integers.power,
    "shl": integers.shift_left,
    "shr": integers.shift_right,
}
_BOOLS: dict[str, _Function] = _ANY | {
    "max": operator.or_,
    "min": operator.and_,
    "lt": lambda a, b: ~a & b,
    "le": lambda a, b: ~a | b,
}


def function(node: Node, *inputs: Value) -> Value:
    """Halves are worked out in float32 and rounded once, as they are in Burnish."""
    dtype = inputs[0].dtype
    table = _FLOATS if dtypes.is_float(dtype) else _BOOLS if dtype == "bool" else _INTEGERS
    return table[node.name](*(x.cast(dtypes.widened(dtype)) for x in inputs)).cast(node.dtype)


def cast(node: Node, x: Value) -> Value:
    if dtypes.is_float(x.dtype) and "int" in node.dtype and node.dtype != "uint64":
        # By way of int64, a float wraps into a narrower integer.
        x = x.cast("int64")
    return x.cast(node.dtype)


def fill(b: Builder, node: Node) -> Value:
    value = node["value"]
    if isinstance(value, Polynomial | Call):
        return views.reshape(b.number(value).cast(node.dtype), ())
    return b.constant(float(value) if isinstance(value, str) else value, node.dtype)
