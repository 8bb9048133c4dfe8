"""One direction of one layer of an LSTM or a GRU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from burnish._export.onnx import dtypes, loops, reductions, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.formulas import is_positive
from burnish._export.onnx.shapes import product
from burnish._export.onnx.source import Node, fixed

# Where each of ONNX's gates is among ours.
_ORDERS = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}


def layer(node: Node, *inputs: Value) -> list[Value] | None:
    """Return the last state and the outputs, from the input, the first state and the weights."""
    count = len(node["body"].outputs) - 1
    x, *rest = views.whole(node, inputs)
    states, weights = rest[:count], rest[count:]
    # ONNX Runtime's kernels would neither round halves at each step, nor pass a weight's NaN on.
    has_halves = any(each.dtype in dtypes.HALVES for each in node["body"].walk())
    if has_halves or not all(w.array is not None and np.isfinite(w.array).all() for w in weights):
        return None
    steps, outputs = product(x.shape[:-1]), node["body"].outputs[-1]
    operator = functools.partial(_operator, node, x, inputs[1 : 1 + count], weights)
    if is_positive(steps):
        return operator()
    # They also end the process for an empty batch.
    nothing = [*states, views.expand(x.like(0), outputs.shape)]
    return loops.branch(x.builder.number(steps) > 0, operator, lambda: nothing)


def _operator(node: Node, x: Value, states: Sequence[Value], weights: list[Value]) -> list[Value]:
    """The states are compact, so that zeros are known to hold no NaN."""
    b, size = x.builder, fixed(node, node.inputs[1].shape[-1])
    length, batch = x.shape[0], x.shape[1] if x.rank == 3 else 1
    x = views.reshape(x, (length, batch, x.shape[-1]))
    order = _ORDERS[node.name]
    places = b.constant(np.arange(len(order) * size).reshape(-1, size)[order].reshape(1, -1))
    w, r, *biases = (
        b.add("Gather", [each, places], each.dtype, (1, *each.shape), axis=0) for each in weights
    )
    starts = [views.expand(each, (1, batch, size)) for each in states]
    outputs, *ends = b.add_many(
        node.name.upper(),
        [x, w, r, views.concat(biases, 1) if biases else None, None, *starts],
        [(x.dtype, (length, 1, batch, size)), *(start.type for start in starts)],
        hidden_size=size,
        direction="reverse" if node["reverse"] else "forward",
        **({"linear_before_reset": 1} if node.name == "gru" else {}),
    )

    # ONNX Runtime's kernels turn a NaN into a number. It has to reach every later step instead.
    spoiled = _nans(x)
    for state in states:
        if state.array is None or np.isnan(state.array).any():
            spoiled = spoiled + _nans(views.with_rank(state, 2))
    so_far = b.add("CumSum", [spoiled, b.constant(0)], *spoiled.type, reverse=int(node["reverse"]))
    results = [end + reductions.over("ReduceSum", spoiled, [0]) for end in ends]
    results.append(views.reshape(outputs, (length, batch, size)) + so_far)
    return [
        views.reshape(y, like.shape) for y, like in zip(results, node["body"].outputs, strict=True)
    ]


def _nans(x: Value) -> Value:
    """Return NaN for each row that has one, and 0 for the others."""
    return reductions.over("ReduceSum", x.apply("IsNaN").select(x, 0), [x.rank - 1])
