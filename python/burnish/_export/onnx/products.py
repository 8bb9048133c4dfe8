"""Matrix products, and the Fourier transform."""

from __future__ import annotations

from burnish._export.onnx import dtypes, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.shapes import common, product
from burnish._export.onnx.source import Node, refusal


def multiply(a: Value, b: Value) -> Value:
    """Return the product of two stacks of matrices, which broadcast."""
    shape = (*common(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    stack = views.unreshaped(a)
    if a.rank == b.rank == 2 and stack.rank > 2 and stack.shape[-1] == a.shape[-1]:
        # The core made one tall matrix of a stack, and the next reshape cancels this one.
        return views.reshape(multiply(stack, b), shape)
    if a.rank == b.rank == 2 and (weight := b.operands("Transpose")):
        return a.builder.add("Gemm", [a, *weight], a.dtype, shape, transB=1)
    return a.builder.add("MatMul", [a, b], a.dtype, shape)


def matmul(node: Node, *inputs: Value) -> Value:
    rank = len(node.shape)
    a, b = (
        views.expand_axes(x, source.shape, [rank - 2, rank - 1]).cast(dtypes.widened(x.dtype))
        for x, source in zip(inputs, node.inputs, strict=True)
    )
    return multiply(a, b).cast(node.dtype)


def linear(node: Node, *inputs: Value) -> Value:
    x, weight, *bias = views.whole(node, inputs)
    shape = (*x.shape[:-1], weight.shape[0])
    if x.rank == 2:
        return x.builder.add("Gemm", [x, weight, *bias], x.dtype, shape, transB=1)
    return sum(bias, x.builder.add("MatMul", [x, views.swap_last(weight)], x.dtype, shape))


def _values(node: Node, blocks: Value) -> Value:
    if node["scheme"] not in dtypes.HALVES:
        what = f"a weight in {node['scheme']} blocks"
        raise refusal(node.op, what, "export the model before it is quantized")
    return blocks.cast("float32")


def dequantize(node: Node, blocks: Value) -> Value:
    return _values(node, blocks)


def quantized_matmul(node: Node, *inputs: Value) -> Value:
    x, blocks = views.whole(node, inputs)
    return multiply(x, views.swap_last(_values(node, blocks)))


def fourier(node: Node, *inputs: Value) -> list[Value]:
    """In float64, since ONNX Runtime's float32 keeps only four digits at a length such as 1000."""

    def swapped(pairs: Value) -> Value:
        # Swapping the parts before and after reverses the direction. DFT's own inverse would
        # divide by the length, and ONNX Runtime does that in float32.
        return views.narrow(pairs, 2, 1, 2, -1) if node["inverse"] else pairs

    (x,) = views.whole(node, inputs)
    rows, n = views.reshape(x, (product(x.shape[:-2]), *x.shape[-2:])).cast("float64"), node["real"]
    if n is not None and node["inverse"]:
        # Zeros stand for the mirrored terms, and the others count twice.
        weights = [[1.0, 0.0] if 2 * k % n == 0 else [2.0, 2.0] for k in range(n // 2 + 1)]
        rows = rows.builder.add(
            "Mul", [rows, rows.builder.constant(weights, rows.dtype)], *rows.type
        )
        rows = views.pad(rows, 1, 0, n - len(weights), 0.0)
    elif n is not None:
        rows = views.pad(rows, 2, 0, 1, 0.0)
    (y,) = x.builder.add_many("DFT", [swapped(rows), None, x.builder.constant(1)], [rows.type])
    y = swapped(y.cast(x.dtype))
    if n is not None:
        y = views.narrow(y, 2, 0, 1) if node["inverse"] else views.narrow(y, 1, 0, n // 2 + 1)
    return [views.reshape(y, (*x.shape[:-2], *y.shape[1:]))]
