"""Reading and writing at positions that a tensor gives, and sorting."""

from __future__ import annotations

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.shapes import common, ranked, resized
from burnish._export.onnx.source import Node

# The core makes these indices itself, and a bad one is far outside the axis.
_MADE_BY_THE_CORE = ("sort", "index")


def _checked(node: Node, index: Value) -> Value:
    """Put an index that must not be negative past the end, since ONNX counts it from the back."""
    rule = node["rule"]
    if rule["wraps"] or rule["refusal"] or rule["op"] in _MADE_BY_THE_CORE:
        return index
    size = node.inputs[0].shape[node["axis"]]
    return (index < 0).select(views.scalar(index.builder, size), index)


def gather(node: Node, x: Value, index: Value) -> Value:
    b, axis, rank = x.builder, node["axis"], len(node.shape)
    x, own = views.expand_axes(x, node.inputs[0].shape, [axis]), ranked(index.shape, rank)
    if all(size == 1 for size in resized(own, axis)):
        # It takes whole slices, and Gather does that for indices in the shape that they came in.
        given = _checked(node, views.unreshaped(index))
        taken = b.add(
            "Gather", [x, given], x.dtype, resized(x.shape, axis, *given.shape), axis=axis
        )
        return views.reshape(taken, resized(x.shape, axis, own[axis]))
    shape = common(resized(x.shape, axis, 1), own)
    x = views.expand(x, resized(shape, axis, x.shape[axis]))
    index = views.expand(_checked(node, index), shape)
    return b.add("GatherElements", [x, index], x.dtype, shape, axis=axis)


def scatter(node: Node, x: Value, index: Value, values: Value) -> Value:
    inputs = views.whole(node, [x, _checked(node, index), values])
    how = {"axis": node["axis"], "reduction": "add" if node["adds"] else "none"}
    return x.builder.add("ScatterElements", inputs, node.dtype, node.shape, **how)


def argsort(node: Node, keys: Value) -> Value:
    """TopK gives the earlier of two equal keys first, and takes no wide unsigned integers."""
    signed = (keys ^ (1 << 63) if keys.dtype == "uint64" else keys).cast("int64")
    inputs = [views.expand(signed, node.shape), keys.builder.sizes(node.shape[-1:])]
    return keys.builder.add_many("TopK", inputs, [("int64", node.shape)] * 2, largest=0)[1]
