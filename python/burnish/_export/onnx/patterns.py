"""Recognising the formulas that ONNX has an operator for, or that runtimes have a kernel for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from burnish._export.onnx import dtypes, floats, reductions, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.sizes import product, ranked
from burnish._export.onnx.source import Node

# A name stands for any node, and for the same one each time. A number stands for a fill of it, and
# a tuple for a function and its operands. Broadcasts between them are passed over.
Pattern: TypeAlias = str | float | tuple[Any, ...]


class Match:
    """The nodes that a pattern's names stand for, and its reductions."""

    def __init__(self, root: Node, values: Mapping[Node, Value]) -> None:
        self.root, self._values = root, values
        self.nodes: dict[str, Node] = {}
        self._reductions: list[Node] = []

    def fits(self, pattern: Pattern, node: Node) -> bool:
        node = node.bare
        if isinstance(pattern, str):
            return self.nodes.setdefault(pattern, node) is node
        if not isinstance(pattern, tuple):
            is_single = node.dtype == "float32"
            return self._number(node) == (float(np.float32(pattern)) if is_single else pattern)
        name, *operands = pattern
        if node.name != name or len(node.inputs) != len(operands):
            return False
        if node.op == "reduce":
            self._reductions.append(node)
        return all(map(self.fits, operands, node.inputs))

    def __getitem__(self, name: str) -> Value:
        return self._values[self.nodes[name]]

    def _number(self, node: Node) -> float | None:
        if node.op != "fill" or node.dtype in dtypes.HALVES:
            return None
        array = self._values[node].array
        return None if array is None else array.item()

    def number(self, name: str) -> float | None:
        """Return the one number that a name stands for, if it does."""
        return self._number(self.nodes[name])

    def rows(self, reduced: bool = False) -> tuple[Value, tuple[int, ...]] | None:
        """Return all of `x` and the axes, if every reduction is of that shape and over those.

        The formula's result must have that shape too, or if it is `reduced`, the reductions'.
        """
        kinds = {(node.inputs[0].shape, node["axes"]) for node in self._reductions}
        shape, axes = kinds.pop()
        if kinds or self.root.shape != (self._reductions[0].shape if reduced else shape):
            return None
        return views.expand(self["x"], shape), axes

    def averaged(self, reduced: bool = False) -> tuple[Value, tuple[int, ...]] | None:
        """Return what `rows` does, if `count` is the length of a row."""
        found = self.rows(reduced)
        if found and self.number("count") == product(found[0].shape[axis] for axis in found[1]):
            return found
        return None


def _softmax(op: str) -> Callable[[Match], Value | None]:
    def make(match: Match) -> Value | None:
        found = match.rows()
        if not found or len(found[1]) != 1:
            return None
        return found[0].apply(op, axis=found[1][0])

    return make


def _mean(match: Match) -> Value | None:
    if not (found := match.averaged(reduced=True)):
        return None
    x, axes = found
    if x.rank == 4 and axes == (2, 3):
        return x.builder.add("GlobalAveragePool", [x], x.dtype, (*x.shape[:2], 1, 1))
    return reductions.over("ReduceMean", x, axes)


def _layer_norm(match: Match) -> Value | None:
    found, eps = match.averaged(), match.number("eps")
    if not found or eps is None:
        return None
    x, axes = found
    first, row = min(axes), x.shape[min(axes) :]
    if product(row) != match.number("count"):
        return None
    terms = [match[name] for name in ("weight", "bias") if name in match.nodes]
    if any(ranked(term.shape, x.rank) != ranked(row, x.rank) for term in terms):
        return None
    terms = [views.reshape(term, row) for term in terms] or [views.expand(x.like(1), row)]
    return x.builder.add(
        "LayerNormalization", [x, *terms], *x.type, axis=first - x.rank, epsilon=eps
    )


def _rms_norm(match: Match) -> Value | None:
    """ONNX Runtime makes one kernel of this spelling."""
    found, eps = match.averaged(), match.number("eps")
    if not found or eps is None:
        return None
    x, axes = found
    weight = views.along(match["weight"], x.shape, x.rank - 1)
    if axes != (x.rank - 1,) or weight is None:
        return None
    inputs = [x.apply("Pow", 2), x.builder.sizes([-1])]
    mean = x.builder.add("ReduceMean", inputs, x.dtype, (*x.shape[:-1], 1))
    return x / (mean + eps).apply("Sqrt") * weight


def _clip(match: Match) -> Value | None:
    low, high = match.number("low"), match.number("high")
    if low is None or high is None or not low <= high:
        return None
    return match["x"].apply("Clip", low, high)


def _leaky_relu(match: Match) -> Value | None:
    slope = match.number("slope")
    if slope is None or not math.isfinite(slope):
        return None
    return match["x"].apply("LeakyRelu", alpha=slope)


def _position(op: str) -> Callable[[Match], Value | None]:
    def make(match: Match) -> Value | None:
        found, places = match.rows(reduced=True), match["places"]
        if not found or len(found[1]) != 1 or found[0].dtype != "float32" or places.array is None:
            return None
        x, (axis,) = found
        counts_up = np.array_equal(places.array.ravel(), np.arange(places.array.size))
        if not counts_up or views.along(places, x.shape, axis) is None:
            return None
        is_nan, result = x.apply("IsNaN"), ("int64", match.root.shape)
        first_nan = x.builder.add("ArgMax", [is_nan.cast("uint8")], *result, axis=axis)
        extreme = x.builder.add(op, [x], *result, axis=axis)
        return reductions.any_over(is_nan, [axis]).select(first_nan, extreme)

    return make


def _signbit(match: Match) -> Value | None:
    x, bits = match["x"], match.root.inputs[1].dtype
    if not dtypes.is_float(x.dtype) or match.number("top") != 1 << dtypes.width(bits) - 1:
        return None
    return floats.signbit(x.cast(dtypes.widened(x.dtype)))


def _first_of(function: str) -> Pattern:
    wins = ("or", ("eq", "x", (function, "x")), ("ne", "x", "x"))
    return ("min", ("select", wins, "places", 2**63 - 1))


def _scaled(y: Pattern) -> Pattern:
    mean_square = ("div", ("sum", ("mul", y, y)), "count")
    return ("mul", y, ("div", 1, ("sqrt", ("add", mean_square, "eps"))))


_SHIFTED = ("sub", "x", ("max", "x"))
_TOTAL = ("sum", ("exp", _SHIFTED))
_MEAN = ("div", ("sum", "x"), "count")
_STANDARD = _scaled(("sub", "x", _MEAN))
_NORMAL = ("mul", ("add", ("erf", ("mul", "x", math.sqrt(0.5))), 1), 0.5)
_ROOT = 2 * math.sqrt(2 / math.pi)
_ROUGH = ("mul", ("add", ("mul", ("mul", "x", "x"), _ROOT * 0.044715), _ROOT), "x")
_CAPPED = ("select", ("le", "high", "x"), "high", "x")

# For each dtype of a result. The rules for primitives serve float64, whose every digit they keep.
_PATTERNS: dict[str, list[tuple[Pattern, Callable[[Match], Value | None]]]] = {
    "float32": [
        (("mul", ("exp", _SHIFTED), ("div", 1, _TOTAL)), _softmax("Softmax")),
        (("sub", _SHIFTED, ("log", _TOTAL)), _softmax("LogSoftmax")),
        (_MEAN, _mean),
        (_STANDARD, _layer_norm),
        (("mul", _STANDARD, "weight"), _layer_norm),
        (("add", ("mul", _STANDARD, "weight"), "bias"), _layer_norm),
        (("mul", _scaled("x"), "weight"), _rms_norm),
        (("mul", "x", _NORMAL), lambda m: m["x"].apply("Gelu")),
        (("mul", "x", ("sigmoid", _ROUGH)), lambda m: m["x"].apply("Gelu", approximate="tanh")),
        (("mul", "x", ("sigmoid", "x")), lambda m: m["x"] * m["x"].apply("Sigmoid")),
        (("select", ("le", "x", "low"), "low", _CAPPED), _clip),
        (("select", ("lt", 0, "x"), "x", ("mul", "slope", "x")), _leaky_relu),
    ],
    "int64": [(_first_of("max"), _position("ArgMax")), (_first_of("min"), _position("ArgMin"))],
    "bool": [(("le", "top", ("bitcast", "x")), _signbit)],
}


def recognise(node: Node, values: Mapping[Node, Value]) -> Value | None:
    """Return the value of `node` if it ends a known formula. `values` has the earlier nodes'."""
    if node.op not in ("binary", "select", "reduce"):
        return None
    for pattern, make in _PATTERNS.get(node.dtype, ()):
        match = Match(node, values)
        if match.fits(pattern, node) and (value := make(match)) is not None:
            return value
    return None
