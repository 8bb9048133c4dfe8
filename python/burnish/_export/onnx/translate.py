"""Translating a program node by node, with its loops and branches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._export.onnx import (
    attention,
    bits,
    dtypes,
    elementwise,
    epilogues,
    indexing,
    loops,
    patterns,
    products,
    recurrent,
    reductions,
    source,
    views,
    windows,
)
from burnish._export.onnx.builder import Builder, Scope, Value
from burnish._export.onnx.source import Graph, Node, refusal

_SOURCES = ("tensor", "fill", "iota")
# Each takes the node and its inputs' values, and gives a compact value.
_RULES: dict[str, Callable[..., Value]] = {
    "unary": elementwise.function,
    "binary": elementwise.function,
    "select": lambda _, condition, a, b: condition.select(a, b),
    "cast": elementwise.cast,
    "bitcast": bits.bitcast,
    "reduce": reductions.reduce,
    "cumulative": reductions.cumulative,
    "argsort": indexing.argsort,
    "reshape": views.reshape_rule,
    "broadcast": lambda _, x: x,
    "permute": views.permute_rule,
    "slice": views.slice_rule,
    "update": views.update_rule,
    "concat": views.concat_rule,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "matmul": products.matmul,
    "dequantize": products.dequantize,
    "quantized_matmul": products.quantized_matmul,
    "conv": windows.conv,
    "pool": windows.pool,
    "attention": attention.attention,
}


def program(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Scope:
    """Return the main graph, with the program's names on its inputs and outputs."""
    graph, b = source.read(description["graph"]), Builder()
    _check(description, graph)
    b.main.inputs = [
        Value(b, each["dtype"], source.with_sizes(each["shape"]), name=each["name"])
        for each in description["inputs"]
    ]
    b.main.outputs = _Translator(b, tensors).graph(graph, b.main.inputs)
    b.main.output_names = [each["name"] for each in description["outputs"]]
    return b.main


def _check(description: Mapping[str, Any], graph: Graph) -> None:
    if any(node.name == "philox" for node in graph.walk()):
        remedy = "use evaluation mode or pass the numbers as an input"
        raise refusal("philox", "drawing random numbers (philox)", remedy)
    if writes := description["writes"]:
        some = ", ".join(writes[:3]) + (f" and {len(writes) - 3} more" if writes[3:] else "")
        remedy = "use evaluation mode or return the new values"
        raise refusal("assign", f"writing state ({some})", remedy)
    ends = [*description["inputs"], *description["outputs"]]
    for each in ends:
        if each["dtype"].startswith("complex"):
            what = f"{each['name']!r}, a complex input or output,"
            raise refusal("complex", what, "use its real and imaginary parts")
    names = [each["name"] for each in ends]
    if repeated := [name for name in names if names.count(name) > 1]:
        reason = (
            f"ONNX needs a name of its own for each input and output, got {repeated[0]!r} twice"
        )
        raise ArgumentError("export", reason, {"name": repeated[0]})


def _outputs(graph: Graph, values: Mapping[Node, Value]) -> list[Value]:
    return [views.expand(values[node], node.shape) for node in graph.outputs]


class _Translator:
    def __init__(self, builder: Builder, tensors: Mapping[str, Tensor]) -> None:
        self._builder, self._tensors = builder, tensors

    def graph(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Return the whole outputs of a graph, given its compact inputs."""
        return _outputs(graph, self._values(graph, inputs))

    def _values(self, graph: Graph, inputs: Sequence[Value]) -> dict[Node, Value]:
        values: dict[Node, Value] = {}
        results: dict[Node, list[Value]] = {}
        for node in graph.nodes:
            if node.op == "input":
                values[node] = inputs[node["index"]]
            elif node.op == "result":
                values[node] = results[node.inputs[0]][node["index"]]
            elif node.op in _RULES or node.op in _SOURCES:
                values[node] = patterns.recognise(node, values) or self._primitive(node, values)
            else:
                results[node] = self._routine(node, values)
        return values

    def _primitive(self, node: Node, values: Mapping[Node, Value]) -> Value:
        inputs = [values[x] for x in node.inputs]
        match node.op:
            case "tensor":
                return self._tensor(node)
            case "fill":
                return elementwise.fill(self._builder, node)
            case "iota":
                return views.positions(self._builder, node.shape[0])
            case "binary" if absorbed := epilogues.absorb(node, *inputs):
                return absorbed
        return _RULES[node.op](node, *inputs)

    def _routine(self, node: Node, values: Mapping[Node, Value]) -> list[Value]:
        inputs = [values[x] for x in node.inputs]
        match node.op:
            case "scan":
                return self._scan(node, values)
            case "while":
                return self._while(node, *inputs)
            case "cond":
                return self._cond(node, *inputs)
            case "call":
                return self.graph(node["body"], inputs)
            case "fourier":
                return products.fourier(node, *inputs)
            case "linalg":
                raise refusal("linalg", f"the linalg routine {node['routine']}")
        raise refusal(node.op, f"the operation {node.op}")

    def _tensor(self, node: Node) -> Value:
        tensor = self._tensors[node["name"]].to("cpu")
        if node.dtype == "bfloat16":
            tensor = _core.bitcast(tensor, _core.uint16)
        array = np.asarray(tensor, dtypes.storage(node.dtype))
        return Value(self._builder, node.dtype, array.shape, array=array, name=node["name"])

    def _scan(self, node: Node, outer: Mapping[Node, Value]) -> list[Value]:
        inputs = [outer[x] for x in node.inputs]
        body, carries, length = node["body"], node["carries"], node["length"]
        count = carries + node["sequences"]
        given, constants = views.whole(node, inputs[:count]), inputs[count:]
        if length == 0:
            outputs = [
                (self._builder.constant(0, y.dtype), y.shape) for y in body.outputs[carries:]
            ]
            return given[:carries] + [views.expand(zero, (0, *row)) for zero, row in outputs]
        # Scan needs a sequence to count the turns by.
        sequences = given[carries:] or [views.positions(self._builder, length)]
        inner: dict[Node, Value] = {}

        def turn(*values: Value) -> list[Value]:
            inner.update(self._values(body, [*values[:count], *constants]))
            return _outputs(body, inner)

        results = loops.scan(given[:carries], sequences, turn, node["reverse"])
        return recurrent.recognise(node, outer, inner) or results

    def _while(self, node: Node, *inputs: Value) -> list[Value]:
        count = len(node["body"].outputs)

        def turn(*carried: Value) -> list[Value]:
            return self.graph(node["body"], [*carried, *inputs[count:]])

        return loops.repeat(views.whole(node, inputs[:count]), turn)

    def _cond(self, node: Node, condition: Value, *inputs: Value) -> list[Value]:
        yes, no = (
            self._builder.subgraph([], functools.partial(self.graph, node[key], inputs))
            for key in ("if_true", "if_false")
        )
        types = [y.type for y in yes.outputs]
        return self._builder.add_many("If", [condition], types, then_branch=yes, else_branch=no)
