"""The composites that ONNX has an operator for, by name. Any other is translated as its body."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from burnish._export.onnx import (
    attention,
    dtypes,
    floats,
    products,
    recurrent,
    reductions,
    views,
    windows,
)
from burnish._export.onnx.builder import Value
from burnish._export.onnx.formulas import is_positive
from burnish._export.onnx.shapes import ranked
from burnish._export.onnx.source import Node


def _softmax(node: Node, x: Value) -> Value | None:
    op = "Softmax" if node.name == "softmax" else "LogSoftmax"
    (x,) = views.whole(node, [x])
    return x.apply(op, axis=node["axes"][0]) if x.rank else None


def _mean(node: Node, x: Value) -> Value | None:
    (x,), axes = views.whole(node, [x]), node["axes"]
    # ONNX Runtime's mean of nothing is 0.
    if not all(is_positive(x.shape[axis]) for axis in axes):
        return None
    if x.rank == 4 and axes == (2, 3):
        y = x.builder.add("GlobalAveragePool", [x], x.dtype, (*x.shape[:2], 1, 1))
    else:
        y = reductions.over("ReduceMean", x, axes)
    return views.reshape(y, node["body"].outputs[0].shape)


def _normalize(node: Node, x: Value, *terms: Value) -> Value | None:
    """A layer norm, an RMS norm, or the like over other axes or with other terms."""
    (x,), axes, eps = views.whole(node, [x]), node["axes"], node["eps"]
    first = min(axes, default=x.rank)
    row = x.shape[first:]
    if not axes or len(axes) != len(row) or not all(map(is_positive, row)):
        return None
    weight, biases = (terms[0], terms[1:]) if node["weighted"] else (None, terms)
    if node["centre"]:
        inputs = [views.expand(x.like(1), row)]
        if weight is not None and all(
            ranked(t.shape, x.rank) == ranked(row, x.rank) for t in terms
        ):
            inputs, weight, biases = [views.reshape(term, row) for term in terms], None, ()
        y = x.builder.add(
            "LayerNormalization", [x, *inputs], *x.type, axis=-len(row), epsilon=float(eps)
        )
    else:
        # ONNX Runtime makes one kernel of this spelling.
        inputs = [x.apply("Pow", 2), x.builder.sizes(range(-len(row), 0))]
        mean = x.builder.add("ReduceMean", inputs, x.dtype, (*x.shape[:first], *[1] * len(row)))
        y = x / (mean + float(eps)).apply("Sqrt")
    if weight is not None:
        y = y * (views.along(weight, x.shape, x.rank - 1) or weight)
    return sum(biases, y)


def _group_norm(node: Node, x: Value, *terms: Value) -> Value | None:
    x, *vectors = views.whole(node, [x, *terms])
    (batch, channels, *space), groups = x.shape, node["groups"]
    if not (isinstance(channels, int) and isinstance(groups, int) and all(map(is_positive, space))):
        return None
    row = (channels // groups, *space)
    inputs = [views.reshape(x, (batch, groups, *row)), views.expand(x.like(1), row)]
    eps = float(node["eps"])
    y = x.builder.add("LayerNormalization", inputs, *inputs[0].type, axis=2, epsilon=eps)
    y, each = views.reshape(y, x.shape), (channels, *[1] * len(space))
    others = [views.reshape(vector, each) for vector in vectors]
    return sum(others[1:], y * others[0]) if node["weighted"] else sum(others, y)


def _clip(_: Node, x: Value, *bounds: Value) -> Value | None:
    numbers = [each.array.item() for each in bounds if each.array is not None and not each.shape]
    return x.apply("Clip", *numbers) if len(numbers) == 2 and numbers[0] <= numbers[1] else None


def _leaky_relu(node: Node, x: Value) -> Value | None:
    slope = float(node["slope"])
    return x.apply("LeakyRelu", alpha=slope) if math.isfinite(slope) else None


def _position(node: Node, x: Value) -> Value | None:
    """The first NaN beats everything, which ArgMax and ArgMin leave open."""
    if len(node["axes"]) != 1:
        return None
    (x,), (axis,) = views.whole(node, [x]), node["axes"]
    b, is_nan = x.builder, x.apply("IsNaN")
    has_nan = reductions.any_over(is_nan, [axis])
    first_nan = b.add("ArgMax", [is_nan.cast("uint8")], "int64", has_nan.shape, axis=axis)
    op = "ArgMax" if node.name == "argmax" else "ArgMin"
    found = has_nan.select(first_nan, b.add(op, [x], *first_nan.type, axis=axis))
    return views.reshape(found, node["body"].outputs[0].shape)


def _argsort(node: Node, x: Value) -> Value:
    """TopK gives NaN no place. In float64, there is room for it above the infinity of float32."""
    (x,), axis = views.whole(node, [x]), node["axis"]
    keys = x.apply("IsNaN").select(math.inf, x.cast("float64").apply("Min", np.finfo(float).max))
    inputs, types = [keys, x.builder.sizes([x.shape[axis]])], [keys.type, ("int64", x.shape)]
    return x.builder.add_many("TopK", inputs, types, axis=axis, largest=int(node["descending"]))[1]


# Each takes the node and its inputs' compact values. It gives the results, or `None` to decline.
_RULES: dict[str, Callable[..., Value | Sequence[Value] | None]] = {
    "softmax": _softmax,
    "log_softmax": _softmax,
    "mean": _mean,
    "normalize": _normalize,
    "group_norm": _group_norm,
    "gelu": lambda _, x: x.apply("Gelu"),
    "gelu_tanh": lambda _, x: x.apply("Gelu", approximate="tanh"),
    "silu": lambda _, x: x * x.apply("Sigmoid"),
    "clip": _clip,
    "clamp": lambda node, x: x.apply("Clip", float(node["low"]), float(node["high"])),
    "leaky_relu": _leaky_relu,
    "copysign": lambda _, a, b: abs(a) * floats.signbit(b).select(a.like(-1), 1),
    "argmax": _position,
    "argmin": _position,
    "argsort": _argsort,
    "linear": products.linear,
    "conv": windows.conv_layer,
    "max_pool": windows.max_pool,
    "avg_pool": windows.avg_pool,
    "avg_pool_without_padding": windows.avg_pool,
    "attention": attention.layer,
    "lstm": recurrent.layer,
    "gru": recurrent.layer,
}


def claim(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    """Return the results of a composite, if a rule takes it.

    The rules work in float32, as Burnish does for halves too. The rules for primitives serve
    float64, whose every digit they keep, and tensors that are always empty.
    """
    outputs = node["body"].outputs
    ends = [*node.inputs, *outputs]
    if (
        node.name not in _RULES
        or not dtypes.is_float(inputs[0].dtype)
        or any(x.dtype == "float64" or 0 in x.shape for x in ends)
        or node.keys.get("dtype", "float32") not in ("float32", *dtypes.HALVES)
    ):
        return None
    found = _RULES[node.name](node, *(x.cast(dtypes.widened(x.dtype)) for x in inputs))
    if found is None:
        return None
    results = [found] if isinstance(found, Value) else found
    return [y.cast(output.dtype) for y, output in zip(results, outputs, strict=True)]
