"""The conditions that a program file leaves unsaid: each formula has a value, and that value fits.

Burnish finds those out as it works out the formulas. ONNX would go on with a NaN, or wrap around.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from burnish._export.onnx.formulas import Call, Condition, Formulas, Number, Polynomial, is_positive
from burnish._export.onnx.source import Graph

# No check is made of what fits 62 bits while any one size is up to this, and the others are small.
_LONG, _SHORT = 2.0**24, 2.0
_INTEGER_BITS = 62
# No power up to this of a positive integer overflows.
_SAFE_EXPONENT = 16
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_div": "//", "rem": "%"}
_MAX_TEXT = 200


def conditions(formulas: Formulas, graph: Graph) -> Iterator[Condition]:
    """Give those of one case, but for what the form of a formula shows."""
    reach, texts = _reaches(formulas), _texts(formulas)
    for function, a, b, result in formulas.steps:
        if function in ("pow", "sqrt") and not _is_defined(function, a, b):
            gap = Call("sub", result, result)
            yield Condition(gap, "eq", 0.0, f"{texts[result]} to be real and finite")
        can_grow = function in ("add", "sub", "mul", "floor") and isinstance(result, Polynomial)
        if can_grow and not reach[result] < 2.0**_INTEGER_BITS:
            # Outside a polynomial, a call is worked out in floats.
            real = a if function == "floor" else Call(function, a, b)
            text = f"abs({texts[result]}) < 2**{_INTEGER_BITS}"
            yield Condition(Call("mul", real, real), "lt", 4.0**_INTEGER_BITS, text)
    fills = (node for node in graph.walk() if node.op == "fill" and "int" in node.dtype)
    for value, dtype in dict.fromkeys((node["value"], node.dtype) for node in fills):
        if not isinstance(value, Polynomial) or dtype == "int64":
            continue
        low, high, text = np.iinfo(dtype).min, np.iinfo(dtype).max, texts[value]
        if not is_positive(value):
            yield Condition(low, "le", value, f"{text} >= {low}, to be {dtype}")
        if dtype != "uint64":
            yield Condition(value, "le", high, f"{text} <= {high}, to be {dtype}")


def _is_defined(function: str, a: Number, b: Number) -> bool:
    is_mild = function == "sqrt" or (isinstance(b, int | float) and abs(b) <= _SAFE_EXPONENT)
    return is_mild and isinstance(a, Polynomial) and is_positive(a)


def _reaches(formulas: Formulas) -> dict[Number, float]:
    """Return a bound on the magnitude of each formula, where one size at a time is long."""
    greatest: dict[Number, float] = {}
    for long in formulas.symbols.values():
        reach: dict[Number, float] = dict.fromkeys(formulas.symbols.values(), _SHORT)
        reach[long] = _LONG
        for function, a, b, result in formulas.steps:
            first, second = (abs(x) if isinstance(x, int | float) else reach[x] for x in (a, b))
            reach.setdefault(result, _reach(function, first, second, b))
        greatest = {x: max(bound, greatest.get(x, 0)) for x, bound in reach.items()}
    return greatest


def _reach(function: str, first: float, second: float, b: Number) -> float:
    """Return a bound on a step, from those on its operands. The second of them is `b`."""
    is_constant = isinstance(b, int | float)
    match function:
        case "add" | "sub":
            return first + second
        case "mul":
            return first * second
        case "min" | "max":
            return max(first, second)
        case "rem":
            return second
        case "floor":
            return first + 1
        case "sqrt":
            return math.sqrt(first)
        case "div" | "floor_div" if not isinstance(b, Call):
            return (first / second if is_constant and second else first) + 1
        case "pow" if is_constant and b == second <= _SAFE_EXPONENT and first < 2.0**_INTEGER_BITS:
            return math.pow(first, second)
    return math.inf


def _texts(formulas: Formulas) -> dict[Number, str]:
    texts: dict[Number, str] = {size: name for name, size in formulas.symbols.items()}
    for function, a, b, result in formulas.steps:
        first, second = (repr(x) if isinstance(x, int | float) else texts[x] for x in (a, b))
        if function in _SIGNS:
            text = f"({first} {_SIGNS[function]} {second})"
        else:
            operands = first if function in ("sqrt", "floor") else f"{first}, {second}"
            text = f"{function}({operands})"
        texts.setdefault(result, text if len(text) <= _MAX_TEXT else "…")
    return texts
