"""Moving a bias or a batch norm into the convolution before it."""

from __future__ import annotations

import numpy as np

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.shapes import resized
from burnish._export.onnx.source import Node


def absorb(node: Node, y: Value, term: Value) -> Value | None:
    """Return the binary `node` of `y` and `term` as the operator that made `y`, if it can be."""
    source = node.inputs[0]
    # Otherwise it would be computed twice, or in every turn of a loop.
    if source.uses > 1 or source.op == "input" or y.shape != node.shape:
        return None
    if y.step is None or y.step.op not in ("Conv", "ConvTranspose"):
        return None
    function = node.name
    op, keys, vector = y.step.op, y.step.attributes, views.along(term, y.shape, 1)
    x, weight, *bias = y.operands(op)
    if vector is None or vector.array is None or not np.isfinite(vector.array).all():
        return None
    if function == "add":
        bias = [bias[0] + vector if bias else vector]
    elif function == "sub":
        bias = [bias[0] - vector if bias else -vector]
    elif function == "mul" and weight.array is not None and (op == "Conv" or keys["group"] == 1):
        outputs = resized((1,) * y.rank, 0 if op == "Conv" else 1, y.shape[1])
        weight, bias = weight * views.reshape(vector, outputs), [each * vector for each in bias]
    else:
        return None
    return y.builder.add(op, [x, weight, *bias], *y.type, **keys)
