"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.formulas import Call, Size, atom, quotient
from burnish._export.onnx.shapes import Shape, product, resized
from burnish._export.onnx.source import Node, fixed, refusal


@dataclass(frozen=True)
class _Window:
    """Only the window of a weight's gradient, or a weight that is an input, has a free size."""

    size: Shape
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    # The padding after each axis that fits exactly the right windows in, if that is known.
    after: tuple[int, ...] | None = None

    @property
    def reach(self) -> list[Size]:
        return [(size - 1) * step + 1 for size, step in zip(self.size, self.dilation, strict=True)]

    def overhangs(self, wide: Shape, narrow: Shape) -> list[Size]:
        """Return how far past the end of `wide` the last window of `narrow` reaches."""
        each = zip(wide[2:], narrow[2:], self.reach, self.stride, self.padding, strict=True)
        return [
            (count - 1) * step + reach - pad - length for length, count, reach, step, pad in each
        ]

    def ends(
        self, wide: Shape, narrow: Shape, most: Sequence[int]
    ) -> tuple[tuple[int, ...], Shape]:
        """Return the padding after each axis, and the shape of the windows that then fit.

        It is the padding before the axis wherever that will do. Where the overhang is free, it is
        `most`, which no overhang exceeds, and the caller cuts off the windows that are spare.
        """
        ends, shape = [], list(narrow)
        for axis, over in enumerate(self.overhangs(wide, narrow)):
            pad, step = self.padding[axis], self.stride[axis]
            if isinstance(over, int) and over > -step:
                ends.append(pad if 0 <= pad - over < step else max(over, 0))
            elif self.after is not None:
                ends.append(self.after[axis])
            else:
                ends.append(most[axis])
                shape[2 + axis] += atom(Call("floor_div", most[axis] - over, step))
        return tuple(ends), tuple(shape)

    def attributes(self, ends: tuple[int, ...]) -> dict[str, Any]:
        keys: dict[str, Any] = {"strides": self.stride, "pads": self.padding + ends}
        if all(isinstance(size, int) for size in self.size):
            keys["kernel_shape"] = self.size
        return keys | ({"dilations": self.dilation} if set(self.dilation) != {1} else {})

    def ceil_ends(self) -> tuple[int, ...]:
        """Return the padding after each axis of a pooling that has the effect of `ceil_mode`."""
        each = zip(self.padding, self.stride, self.reach, strict=True)
        return tuple(min(pad + step, cast(int, reach)) - 1 for pad, step, reach in each)


def _cut(x: Value, shape: Shape) -> Value:
    for axis, size in enumerate(shape):
        x = views.narrow(x, axis, 0, size)
    return x


def _check_dtype(node: Node) -> None:
    if node.dtype == "float64":
        what = f"a {node.op} in float64, which ONNX Runtime cannot run,"
        raise refusal(node.op, what, "convert the model to float32")


def _convolve(window: _Window, x: Value, w: Value, groups: int, shape: Shape) -> Value:
    # Padding "same" has at most one zero more after an axis than before it.
    ends, made = window.ends(x.shape, shape, [pad + 1 for pad in window.padding])
    y = x.builder.add("Conv", [x, w], x.dtype, made, group=groups, **window.attributes(ends))
    return _cut(y, shape)


def _spread(window: _Window, g: Value, w: Value, groups: int, shape: Shape) -> Value:
    """Return the transposed convolution."""
    ends, extra, zeros, made = [], [], [], list(shape)
    for axis, over in enumerate(window.overhangs(shape, g.shape)):
        pad, step = window.padding[axis], window.stride[axis]
        # Where it is free, the result is made as long as it can be, and then cut.
        least = over if isinstance(over, int) else 1 - max(step, window.dilation[axis])
        ends.append(pad if 0 <= pad - least < step else max(least, 0))
        # ONNX Runtime takes an output padding only below the stride. No window reaches any more.
        extra.append(min(ends[-1] - least, step - 1))
        zeros.append(ends[-1] - least - extra[-1])
        made[2 + axis] += over - least - zeros[-1]
    keys = window.attributes(tuple(ends)) | {"output_padding": tuple(extra), "group": groups}
    y = g.builder.add("ConvTranspose", [g, w], g.dtype, tuple(made), **keys)
    for axis, count in enumerate(zeros, 2):
        y = views.pad(y, axis, 0, count, 0)
    return _cut(y, shape)


def _weight_gradient(window: _Window, x: Value, g: Value, groups: int, shape: Shape) -> Value:
    """It is a convolution of `x` by `g`, in which the examples are the channels."""
    (batch, _, *space), each = x.shape, shape[1]
    rest = range(2, x.rank)
    grouped = views.reshape(x, (batch, groups, each, *space))
    grouped = views.transpose(grouped, [2, 1, 0, *(axis + 1 for axis in rest)])
    y = _convolve(
        replace(window, size=g.shape[2:], stride=window.dilation, dilation=window.stride),
        views.reshape(grouped, (each, groups * batch, *space)),
        views.transpose(g, [1, 0, *rest]),
        groups,
        (each, shape[0], *shape[2:]),
    )
    return views.transpose(y, [1, 0, *rest])


def _groups(node: Node, x: Shape, w: Shape) -> int:
    return fixed(node, quotient(x[1], w[1]))


def conv(node: Node, *inputs: Value) -> Value:
    _check_dtype(node)
    a, b = views.whole(node, inputs)
    if any(0 in shape for shape in (a.shape, b.shape, node.shape)):
        return a.like(0)
    rule, x, w = {
        "forward": (_convolve, a.shape, b.shape),
        "input_grad": (_spread, node.shape, b.shape),
        "weight_grad": (_weight_gradient, a.shape, node.shape),
    }[node["kind"]]
    return rule(_Window(**node["window"]), a, b, _groups(node, x, w), node.shape)


def conv_layer(node: Node, *inputs: Value) -> Value:
    """Unequal padding comes only with a stride of 1, whose overhang is never free."""
    x, w, *bias = views.whole(node, inputs)
    window, groups = _Window(**node["window"]), _groups(node, x.shape, w.shape)
    ends, shape = replace(window, after=window.padding).ends(x.shape, node["shape"], ())
    keys = window.attributes(ends)
    return x.builder.add("Conv", [x, w, *bias], x.dtype, shape, group=groups, **keys)


def _padded(
    window: _Window, x: Value, narrow: Shape, number: float
) -> tuple[Value, dict[str, Any], Shape]:
    """Return the input, the attributes and the shape of a pooling, which may have spare windows."""
    most = [max(pair) for pair in zip(window.padding, window.ceil_ends(), strict=True)]
    ends, made = window.ends(x.shape, narrow, most)
    # A pooling's own pads must be below its size.
    if all(end < cast(int, size) for end, size in zip(ends, window.size, strict=True)):
        return x, window.attributes(ends), made
    for axis, end in enumerate(ends, 2):
        x = views.pad(x, axis, 0, end, number)
    return x, window.attributes((0,) * len(ends)), made


def _winners(window: _Window, x: Value, narrow: Shape) -> tuple[Value, Shape]:
    """Return the flat position of each window's first maximum, and the shape that it counts in."""
    x, keys, made = _padded(window, x, narrow, -math.inf)
    _, places = x.builder.add_many("MaxPool", [x], [(x.dtype, made), ("int64", made)], **keys)
    return views.reshape(_cut(places, narrow), (product(narrow),)), x.shape


def _pick(window: _Window, v: Value, x: Value, shape: Shape) -> Value:
    if v is x:
        x, keys, made = _padded(window, x, shape, -math.inf)
        return _cut(x.builder.add("MaxPool", [x], x.dtype, made, **keys), shape)
    places, _ = _winners(window, x, shape)
    v, _, _ = _padded(window, v, shape, 0)
    flat = views.reshape(v, (product(v.shape),))
    return views.reshape(
        v.builder.add("Gather", [flat, places], v.dtype, places.shape, axis=0), shape
    )


def _unpick(window: _Window, g: Value, x: Value, shape: Shape) -> Value:
    places, padded = _winners(window, x, g.shape)
    zeros = views.expand(g.like(0), (product(padded),))
    inputs = [zeros, places, views.reshape(g, places.shape)]
    y = g.builder.add("ScatterElements", inputs, *zeros.type, reduction="add")
    return _cut(views.reshape(y, padded), shape)


def _average(window: _Window, x: Value, shape: Shape, counts_padding: bool = True) -> Value:
    x, keys, made = _padded(window, x, shape, 0)
    keys["count_include_pad"] = int(counts_padding)
    return _cut(x.builder.add("AveragePool", [x], x.dtype, made, **keys), shape)


def _sum(window: _Window, x: Value, shape: Shape) -> Value:
    return _average(window, x, shape) * cast(int, product(window.size))


def _unsum(window: _Window, g: Value, shape: Shape) -> Value:
    planes: Size = product(shape[:2])
    ones = g.builder.constant(np.ones(cast(tuple[int, ...], (1, 1, *window.size))), g.dtype)
    g = views.reshape(g, resized(g.shape[1:], 0, planes, 1))
    return views.reshape(_spread(window, g, ones, 1, (planes, 1, *shape[2:])), shape)


def pool(node: Node, *inputs: Value) -> Value:
    window, (first, *rest) = _Window(**node["window"]), views.whole(node, inputs)
    if rest:
        return (_pick if node["kind"] == "max" else _unpick)(window, first, rest[0], node.shape)
    _check_dtype(node)
    return (_sum if node["kind"] == "sum" else _unsum)(window, first, node.shape)


def max_pool(node: Node, x: Value) -> Value:
    window, (x,) = _Window(**node["window"]), views.whole(node, [x])
    after = window.ceil_ends() if node["ceil_mode"] else window.padding
    return _pick(replace(window, after=after), x, x, node["body"].outputs[0].shape)


def avg_pool(node: Node, x: Value) -> Value | None:
    """What a window that hangs over the padding divides by, runtimes do not agree on."""
    if node["ceil_mode"]:
        return None
    window, (x,) = _Window(**node["window"]), views.whole(node, [x])
    shape = node["body"].outputs[0].shape
    return _average(replace(window, after=window.padding), x, shape, node.name == "avg_pool")
