"""Rearranging elements.

A node's value is *compact*: it has any shape that broadcasts to the node's. So a fill is a scalar,
a broadcast is nothing, and only an operator that needs every element has it expanded.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from burnish._export.onnx.builder import ALIAS, Builder, Value
from burnish._export.onnx.formulas import Size, is_positive
from burnish._export.onnx.shapes import Shape, product, ranked, resized
from burnish._export.onnx.source import Node

_BEFORE_THE_FIRST = int(np.iinfo(np.int64).min)


def unreshaped(x: Value) -> Value:
    """Return what `x` is a reshape of, or else `x`."""
    return next(iter(x.operands("Reshape")), x)


def reshape(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    x, b = unreshaped(x), x.builder
    if x.shape == shape:
        return x
    # 0 copies the input's size, which lets a runtime see that it is the same, and -1 is the rest.
    target = [
        size if isinstance(size, int) else 0 if x.shape[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    given = [size for size, stated in zip(shape, target, strict=True) if stated != -1]
    if target.count(-1) > 1 or 0 in shape or (-1 in target and not all(map(is_positive, given))):
        return b.add("Reshape", [x, b.sizes(shape)], x.dtype, shape, allowzero=1)
    return b.add("Reshape", [x, b.sizes(target)], x.dtype, shape)


def conformed(x: Value, shape: Shape) -> Value:
    """Return a compact value with the formulas that `shape` has for its sizes."""
    ends = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    sizes = tuple(1 if own == 1 else size for own, size in ends)
    return x if sizes == x.shape else x.builder.add_many(ALIAS, [x], [(x.dtype, sizes)])[0]


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, ranked(x.shape, rank))


def along(term: Value, shape: Shape, axis: int) -> Value | None:
    """Return `term` as a vector, if it has one element for each place on that axis of `shape`."""
    fits = ranked(term.shape, len(shape)) == resized((1,) * len(shape), axis, shape[axis])
    return reshape(term, (shape[axis],)) if fits else None


def expand(x: Value, shape: Shape) -> Value:
    """Return all the elements of a compact value."""
    own = ranked(x.shape, len(shape))
    if own == shape:
        return reshape(x, shape)
    work = x.cast("float32") if x.dtype == "bfloat16" else x
    grown = [size if size != had else 1 for size, had in zip(shape, own, strict=True)]
    return x.builder.add("Expand", [work, x.builder.sizes(grown)], work.dtype, shape).cast(x.dtype)


def expand_axes(x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Return a compact value with the rank of `shape`, and with its sizes on `axes`."""
    own = ranked(x.shape, len(shape))
    return expand(x, tuple((shape if axis in axes else own)[axis] for axis in range(len(shape))))


def transpose(x: Value, axes: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.step is not None and x.step.op == "Transpose":
        earlier = x.step.attributes["perm"]
        return transpose(x.operands("Transpose")[0], [earlier[axis] for axis in axes])
    return x.builder.add("Transpose", [x], x.dtype, shape, perm=tuple(axes))


def swap_last(x: Value) -> Value:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def scalar(b: Builder, size: Size) -> Value:
    return b.constant(size) if isinstance(size, int) else reshape(b.sizes([size]), ())


def positions(b: Builder, count: Size, start: Size = 0, step: int = 1) -> Value:
    """Return `start, start + step, ..` as an int64 vector."""
    bounds = [scalar(b, size) for size in (start, start + count * step, step)]
    return b.add("Range", bounds, "int64", (count,))


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """Return `count` elements along `axis`."""
    b, shape, end = x.builder, resized(x.shape, axis, count), start + count * step
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    if step < 0 and not (isinstance(start, int) and isinstance(end, int)):
        # Slice would count an end that some size makes negative from the back.
        whole_axis = [b.sizes([size]) for size in (-1, _BEFORE_THE_FIRST, axis, -1)]
        flipped = b.add("Slice", [x, *whole_axis], *x.type)
        return narrow(flipped, axis, x.shape[axis] - 1 - start, count, -step)
    if isinstance(end, int) and end < 0 and count != 0:
        end = _BEFORE_THE_FIRST
    bounds = [b.sizes([size]) for size in (start, end, axis, step)]
    return b.add("Slice", [x, *bounds], x.dtype, shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = resized(first.shape, axis, sum(x.shape[axis] for x in parts))
    return first.builder.add("Concat", parts, first.dtype, shape, axis=axis)


def pad(x: Value, axis: int, before: int, after: int, number: float) -> Value:
    """Pad by joining, since ONNX Runtime merges a Pad of zeros into a MaxPool after it."""

    def end(count: int) -> list[Value]:
        return [expand(x.like(number), resized(x.shape, axis, count))] if count else []

    return concat([*end(before), x, *end(after)], axis)


def whole(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """Return the first inputs of `node` with all their elements."""
    return [expand(x, source.shape) for x, source in zip(inputs, node.inputs, strict=False)]


def reshape_rule(node: Node, x: Value) -> Value:
    before = node.inputs[0].shape
    if product(x.shape) == 1:
        return reshape(x, ())
    if [size for size in before if size != 1] != [size for size in node.shape if size != 1]:
        return reshape(expand(x, before), node.shape)
    # Only axes of size 1 come and go, so it can stay compact.
    pairs = zip(ranked(x.shape, len(before)), before, strict=True)
    own = iter([size for size, full in pairs if full != 1])
    return reshape(x, tuple(1 if size == 1 else next(own) for size in node.shape))


def permute_rule(node: Node, x: Value) -> Value:
    return transpose(with_rank(x, len(node.shape)), node["axes"])


def slice_rule(node: Node, x: Value) -> Value:
    x = with_rank(x, len(node.shape))
    for axis, span in enumerate(zip(node["starts"], node.shape, node["steps"], strict=True)):
        x = x if x.shape[axis] == 1 else narrow(x, axis, *span)
    return x


def concat_rule(node: Node, *parts: Value) -> Value:
    return concat(whole(node, parts), node["axis"])


def update_rule(node: Node, *inputs: Value) -> Value:
    x, values = whole(node, inputs)

    def updated(x: Value, axis: int) -> Value:
        """Return `x`, which has the region's sizes before `axis`, with the region replaced."""
        if axis == x.rank:
            return values
        start, count, step = node["starts"][axis], values.shape[axis], node["steps"][axis]
        inner = updated(narrow(x, axis, start, count, step), axis + 1)
        if step == 1:
            end = start + count
            rest = narrow(x, axis, end, x.shape[axis] - end)
            return conformed(concat([narrow(x, axis, 0, start), inner, rest], axis), x.shape)
        places = positions(x.builder, count, start, step)
        index = expand(reshape(places, resized((1,) * x.rank, axis, count)), inner.shape)
        return x.builder.add("ScatterElements", [x, index, inner], *x.type, axis=axis)

    return updated(x, 0)
