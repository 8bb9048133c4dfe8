"""Reductions, and running sums and products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from burnish._export.onnx import dtypes, loops, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.formulas import is_positive
from burnish._export.onnx.source import Node


def over(op: str, x: Value, axes: Sequence[int]) -> Value:
    """Apply one of ONNX's reductions. The axes stay, with size 1."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    if not axes:
        return x
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x.builder.add(op, [x, x.builder.sizes(axes)], x.dtype, shape)


def any_over(flags: Value, axes: Sequence[int]) -> Value:
    return over("ReduceMax", flags.cast("uint8"), axes).cast("bool")


def _extreme(op: str, x: Value, axes: Sequence[int]) -> Value:
    if dtypes.is_float(x.dtype):
        # ONNX Runtime passes over most NaNs.
        return any_over(x.apply("IsNaN"), axes).select(math.nan, over(op, x, axes))
    if x.dtype == "uint64":
        return over(op, (x ^ (1 << 63)).cast("int64"), axes).cast(x.dtype) ^ (1 << 63)
    work = "uint8" if x.dtype == "bool" else "int64"
    return over(op, x.cast(work), axes)


def _running(function: str, x: Value, axis: int) -> Value:
    if function == "sum":
        return x.builder.add("CumSum", [x, x.builder.constant(axis)], *x.type)
    order = [axis, *(other for other in range(x.rank) if other != axis)]
    rows = views.transpose(x, order)
    ones = views.expand(x.like(1), rows.shape[1:])
    _, products = loops.scan([ones], [rows], lambda product, row: [product * row] * 2)
    return views.transpose(products, [order.index(axis) for axis in range(x.rank)])


def reduce(node: Node, x: Value) -> Value:
    source, axes = node.inputs[0], node["axes"]
    x = views.expand_axes(x, source.shape, axes).cast(dtypes.widened(x.dtype))
    if node.name in ("max", "min"):
        return _extreme(f"Reduce{node.name.capitalize()}", x, axes).cast(node.dtype)
    if dtypes.is_float(x.dtype):
        return over(f"Reduce{node.name.capitalize()}", x, axes).cast(node.dtype)
    x = x.cast("int64")
    if node.name == "sum" and source.op == "cast" and dtypes.width(source.inputs[0].dtype) == 8:
        return over("ReduceSum", x, axes).cast(node.dtype)
    # ONNX Runtime reduces integers in float64, which suits only small ones such as those.
    for axis in axes:
        if not is_positive(x.shape[axis]):
            # It may be empty.
            x = views.pad(x, axis, 1, 0, int(node.name == "prod"))
        x = views.narrow(_running(node.name, x, axis), axis, x.shape[axis] - 1, 1)
    return x.cast(node.dtype)


def cumulative(node: Node, x: Value) -> Value:
    return _running(
        node["function"], views.expand_axes(x, node.shape, [node["axis"]]), node["axis"]
    )
