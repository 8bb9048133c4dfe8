"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.sizes import Shape, Size, product, resized
from burnish._export.onnx.source import Node, fixed, refusal


@dataclass(frozen=True)
class _Window:
    node: Node
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]

    @staticmethod
    def of(node: Node) -> _Window:
        given = node["window"].items()
        return _Window(node, **{key: tuple(fixed(node, n) for n in sizes) for key, sizes in given})

    def overhangs(self, wide: Shape, narrow: Shape) -> list[int]:
        """Return how far past the end of `wide` the last window of `narrow` reaches."""
        return [
            fixed(self.node, (count - 1) * stride + (size - 1) * dilation + 1 - padding - length)
            for length, count, size, stride, dilation, padding in zip(
                wide[2:],
                narrow[2:],
                self.size,
                self.stride,
                self.dilation,
                self.padding,
                strict=True,
            )
        ]

    def ends(self, wide: Shape, narrow: Shape) -> tuple[int, ...]:
        """Return the padding after each axis, which is that before it wherever that will do."""
        each = zip(self.overhangs(wide, narrow), self.padding, self.stride, strict=True)
        return tuple(pad if 0 <= pad - over < step else max(over, 0) for over, pad, step in each)

    def attributes(self, ends: tuple[int, ...]) -> dict[str, Any]:
        keys = {"kernel_shape": self.size, "strides": self.stride, "pads": self.padding + ends}
        return keys | ({"dilations": self.dilation} if set(self.dilation) != {1} else {})


def _check_dtype(node: Node) -> None:
    if node.dtype == "float64":
        what = f"a {node.op} in float64, which ONNX Runtime cannot run,"
        raise refusal(node.op, what, "convert the model to float32")


def _convolve(window: _Window, x: Value, w: Value, groups: int, shape: Shape) -> Value:
    # What no window reaches is cut off, if Conv would fit one more in.
    for axis, over in enumerate(window.overhangs(x.shape, shape)):
        if over <= -window.stride[axis]:
            x = views.narrow(x, 2 + axis, 0, x.shape[2 + axis] + over)
    keys = window.attributes(window.ends(x.shape, shape))
    return x.builder.add("Conv", [x, w], x.dtype, shape, group=groups, **keys)


def _spread(window: _Window, g: Value, w: Value, groups: int, shape: Shape) -> Value:
    """Return the transposed convolution."""
    overhangs, ends = window.overhangs(shape, g.shape), window.ends(shape, g.shape)
    extra = [end - over for end, over in zip(ends, overhangs, strict=True)]
    # ONNX Runtime takes an output padding only below the stride. No window reaches any more.
    zeros = [0 if count < step else count for count, step in zip(extra, window.stride, strict=True)]
    keys = window.attributes(ends)
    keys["output_padding"] = tuple(a - b for a, b in zip(extra, zeros, strict=True))
    made = (*shape[:2], *(size - count for size, count in zip(shape[2:], zeros, strict=True)))
    y = g.builder.add("ConvTranspose", [g, w], g.dtype, made, group=groups, **keys)
    for axis, count in enumerate(zeros, 2):
        y = views.pad(y, axis, 0, count, 0)
    return y


def _weight_gradient(window: _Window, x: Value, g: Value, groups: int, shape: Shape) -> Value:
    """It is a convolution of `x` by `g`, in which the examples are the channels."""
    (batch, _, *space), each = x.shape, shape[1]
    rest = range(2, x.rank)
    grouped = views.reshape(x, (batch, groups, each, *space))
    grouped = views.transpose(grouped, [2, 1, 0, *(axis + 1 for axis in rest)])
    size = tuple(fixed(window.node, count) for count in g.shape[2:])
    y = _convolve(
        replace(window, size=size, stride=window.dilation, dilation=window.stride),
        views.reshape(grouped, (each, groups * batch, *space)),
        views.transpose(g, [1, 0, *rest]),
        groups,
        (each, shape[0], *shape[2:]),
    )
    return views.transpose(y, [1, 0, *rest])


def conv(node: Node, *inputs: Value) -> Value:
    _check_dtype(node)
    kinds = {"forward": _convolve, "input_grad": _spread, "weight_grad": _weight_gradient}
    a, b = views.whole(node, inputs)
    return kinds[node["kind"]](_Window.of(node), a, b, fixed(node, node["groups"]), node.shape)


def _padded(
    window: _Window, x: Value, narrow: Shape, number: float
) -> tuple[Value, dict[str, Any]]:
    """Return the input and the attributes of a pooling, whose own pads must be below its size."""
    ends = window.ends(x.shape, narrow)
    if all(end < size for end, size in zip(ends, window.size, strict=True)):
        return x, window.attributes(ends)
    for axis, end in enumerate(ends, 2):
        x = views.pad(x, axis, 0, end, number)
    return x, window.attributes((0,) * len(ends))


def _winners(window: _Window, x: Value, narrow: Shape) -> tuple[Value, Shape]:
    """Return the flat position of each window's first maximum, and the shape that it counts in."""
    x, keys = _padded(window, x, narrow, -math.inf)
    types = [(x.dtype, narrow), ("int64", narrow)]
    _, places = x.builder.add_many("MaxPool", [x], types, **keys)
    return views.reshape(places, (product(narrow),)), x.shape


def _pick(window: _Window, v: Value, x: Value, shape: Shape) -> Value:
    if v is x:
        x, keys = _padded(window, x, shape, -math.inf)
        return x.builder.add("MaxPool", [x], x.dtype, shape, **keys)
    places, _ = _winners(window, x, shape)
    v, _ = _padded(window, v, shape, 0)
    flat = views.reshape(v, (product(v.shape),))
    return views.reshape(
        v.builder.add("Gather", [flat, places], v.dtype, places.shape, axis=0), shape
    )


def _unpick(window: _Window, g: Value, x: Value, shape: Shape) -> Value:
    places, padded = _winners(window, x, g.shape)
    zeros = views.expand(g.like(0), (product(padded),))
    inputs = [zeros, places, views.reshape(g, places.shape)]
    y = views.reshape(
        g.builder.add("ScatterElements", inputs, *zeros.type, reduction="add"), padded
    )
    for axis, size in enumerate(shape):
        y = views.narrow(y, axis, 0, size)
    return y


def _sum(window: _Window, x: Value, shape: Shape) -> Value:
    x, keys = _padded(window, x, shape, 0)
    mean = x.builder.add("AveragePool", [x], x.dtype, shape, count_include_pad=1, **keys)
    return mean * math.prod(window.size)


def _unsum(window: _Window, g: Value, shape: Shape) -> Value:
    planes: Size = product(shape[:2])
    ones = g.builder.constant(np.ones((1, 1, *window.size)), g.dtype)
    g = views.reshape(g, resized(g.shape[1:], 0, planes, 1))
    return views.reshape(_spread(window, g, ones, 1, (planes, 1, *shape[2:])), shape)


def pool(node: Node, *inputs: Value) -> Value:
    window, (first, *rest) = _Window.of(node), views.whole(node, inputs)
    if rest:
        return (_pick if node["kind"] == "pick" else _unpick)(window, first, rest[0], node.shape)
    _check_dtype(node)
    return (_sum if node["kind"] == "sum" else _unsum)(window, first, node.shape)
