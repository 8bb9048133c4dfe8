"""Moving a bias or a batch norm into the convolution or the product before it."""

from __future__ import annotations

import numpy as np

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.sizes import resized
from burnish._export.onnx.source import Node


def absorb(node: Node, y: Value, term: Value) -> Value | None:
    """Return the binary `node` of `y` and `term` as the operator that made `y`, if it can be."""
    source = node.inputs[0]
    # Otherwise it would be computed twice, or in every turn of a loop.
    chain = [source, *source.inputs] if source.op == "reshape" else [source]
    if any(each.uses > 1 or each.op == "input" for each in chain) or y.shape != node.shape:
        return None
    if y.step is not None and y.step.op in ("Conv", "ConvTranspose"):
        return _into_convolution(node.name, y, term)
    if node.name == "add":
        return _into_product(y, term)
    return _into_mean(y, term) if node.name == "div" else None


def _into_convolution(function: str, y: Value, term: Value) -> Value | None:
    assert y.step is not None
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


def _into_product(y: Value, term: Value) -> Value | None:
    product = views.unreshaped(y)
    factors = product.operands("Gemm") or product.operands("MatMul")
    if len(factors) != 2 or product.shape[-1:] != y.shape[-1:]:
        return None
    if (bias := views.along(term, y.shape, y.rank - 1)) is None:
        return None
    if not product.operands("Gemm"):
        # Runtimes look for a plain vector there.
        return y + bias
    return views.reshape(y.builder.add("Gemm", [*factors, bias], *product.type, transB=1), y.shape)


def _into_mean(y: Value, count: Value) -> Value | None:
    """A pool's sum is its mean times the size of the window, which average pooling divides by."""
    match y.operands("Mul"):
        case [mean, Value(array=np.ndarray() as size, shape=())] if mean.operands("AveragePool"):
            return mean if size >= 1 and count.is_all(size.item()) else None
    return None
