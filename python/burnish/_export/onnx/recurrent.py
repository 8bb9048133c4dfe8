"""Recognising a scan that is one direction of an LSTM or a GRU, which ONNX has operators for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from burnish._export.onnx import reductions, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.patterns import Match, Pattern
from burnish._export.onnx.source import Node


@dataclass(frozen=True)
class _Cell:
    op: str
    # The names of the carried values, and the pattern of the next value of each.
    states: dict[str, Pattern]
    # The names of the slices that each of these is cut into, from left to right.
    gates: dict[Pattern, tuple[str, ...]]
    # Where each of ONNX's gates is among ours.
    order: tuple[int, ...]
    attributes: dict[str, int]


_MEMORY = (
    "add",
    ("mul", ("sigmoid", "forget"), "c"),
    ("mul", ("sigmoid", "admit"), ("tanh", "new")),
)
_LSTM = _Cell(
    "LSTM",
    {"h": ("mul", ("sigmoid", "show"), ("tanh", _MEMORY)), "c": _MEMORY},
    {("add", "from input", "from state"): ("admit", "forget", "new", "show")},
    (0, 3, 1, 2),
    {},
)
_NEW = ("tanh", ("add", "new x", ("mul", ("sigmoid", ("add", "reset x", "reset h")), "new h")))
_GRU = _Cell(
    "GRU",
    {"h": ("add", _NEW, ("mul", ("sigmoid", ("add", "keep x", "keep h")), ("sub", "h", _NEW)))},
    {"from input": ("reset x", "keep x", "new x"), "from state": ("reset h", "keep h", "new h")},
    (1, 0, 2),
    {"linear_before_reset": 1},
)


def recognise(
    node: Node, outer: Mapping[Node, Value], inner: Mapping[Node, Value]
) -> list[Value] | None:
    """Return the results of the scan `node`, given the values around it and those of its body."""
    cell = {2: _LSTM, 1: _GRU}.get(node["carries"])
    if cell is None or node["sequences"] != 1 or not (turn := _turn(cell, node, inner)):
        return None
    sequence, (batch, size) = node.inputs[node["carries"]], node.inputs[0].shape
    assert isinstance(size, int)
    length, rows = node["length"], len(cell.order) * size
    on_input = _linear(("reshape", ("matmul", "x", "weight")), sequence, outer, rows)
    on_state = _linear(("matmul", "x", "weight"), turn.nodes["from state"], inner, rows)
    if not on_input or not on_state or not turn.fits("h", on_state[0]):
        return None
    for index, given in enumerate(turn.nodes[name] for name in (*cell.states, "from input")):
        if given.op != "input" or given["index"] != index:
            return None
    x = outer[on_input[0]]
    if x.shape != (length * batch, on_input[1].shape[1]) or on_state[1].shape[1] != size:
        return None
    states = [outer[each] for each in node.inputs[: node["carries"]]]
    x = views.reshape(x, (length, batch, x.shape[1]))
    return _operator(cell, node, x, states, [*on_input[1:], *on_state[1:]])


def _operator(
    cell: _Cell, node: Node, x: Value, states: list[Value], weights: list[Value]
) -> list[Value]:
    """`weights` are the weight and the bias for the input, and then those for the state."""
    b, (length, batch, _), (rows, size) = x.builder, x.shape, weights[2].shape
    assert isinstance(rows, int) and isinstance(size, int)
    places = b.constant(np.arange(rows).reshape(-1, size)[list(cell.order)].reshape(1, rows))
    w, w_bias, r, r_bias = (
        b.add("Gather", [each, places], each.dtype, (1, *each.shape), axis=0) for each in weights
    )
    starts = [views.reshape(each, (1, batch, size)) for each in views.whole(node, states)]
    outputs, *ends = b.add_many(
        cell.op,
        [x, w, r, views.concat([w_bias, r_bias], 1), None, *starts],
        [(x.dtype, (length, 1, batch, size)), *(start.type for start in starts)],
        hidden_size=size,
        direction="reverse" if node["reverse"] else "forward",
        **cell.attributes,
    )

    # ONNX Runtime's kernels turn a NaN into a number. It has to reach every later step instead.
    spoiled = _nans(x)
    for state in states:
        if state.array is None or np.isnan(state.array).any():
            spoiled = spoiled + _nans(views.with_rank(state, 2))
    so_far = b.add("CumSum", [spoiled, b.constant(0)], *spoiled.type, reverse=int(node["reverse"]))
    ends = [
        views.reshape(end + reductions.over("ReduceSum", spoiled, [0]), (batch, size))
        for end in ends
    ]
    return [*ends, views.reshape(outputs, (length, batch, size)) + so_far]


def _nans(x: Value) -> Value:
    """Return NaN for each row that has one, and 0 for the others."""
    return reductions.over("ReduceSum", x.apply("IsNaN").select(x, 0), [x.rank - 1])


def _turn(cell: _Cell, node: Node, values: Mapping[Node, Value]) -> Match | None:
    """Match the body, as far as the two linear layers that its gates are made of."""
    outputs, first = node["body"].outputs, node.inputs[0]
    if (
        first.dtype != "float32"
        or len(first.shape) != 2
        or outputs[node["carries"] :] != outputs[:1]
    ):
        return None
    match, (batch, size) = Match(outputs[0], values), first.shape
    if not isinstance(size, int) or not all(map(match.fits, cell.states.values(), outputs)):
        return None
    for whole, names in cell.gates.items():
        for place, gate in enumerate(match.nodes[name] for name in names):
            if gate.op != "slice" or not match.fits(whole, gate.inputs[0]):
                return None
            cut = (gate["starts"], gate["steps"], gate.shape, gate.inputs[0].shape)
            if cut != ((0, place * size), (1, 1), first.shape, (batch, len(names) * size)):
                return None
    return match


def _linear(
    product: Pattern, y: Node, values: Mapping[Node, Value], rows: int
) -> tuple[Node, Value, Value] | None:
    """Return the input, the weight and the bias of the layer that made `y`, if they are finite."""
    for pattern in (("add", product, "bias"), product):
        if (match := Match(y, values)).fits(pattern, y):
            break
    else:
        return None
    weight, bias = match["weight"], None
    if not _is_finite(weight) or weight.shape[1:] != (rows,) or y.shape[-1] != rows:
        return None
    if "bias" not in match.nodes:
        bias = views.expand(weight.like(0), (rows,))
    elif _is_finite(match["bias"]):
        bias = views.along(match["bias"], y.shape, len(y.shape) - 1)
    return None if bias is None else (match.nodes["x"], views.swap_last(weight), bias)


def _is_finite(x: Value) -> bool:
    return x.array is not None and bool(np.isfinite(x.array).all())
