"""Translating a program node by node, with its loops and branches."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._export.onnx import (
    attention,
    bits,
    composites,
    dtypes,
    elementwise,
    epilogues,
    guards,
    indexing,
    limits,
    loops,
    products,
    reductions,
    source,
    views,
    windows,
)
from burnish._export.onnx.builder import Builder, Scope, Value
from burnish._export.onnx.formulas import Condition, Formulas, atom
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
}
# These give a list of compact values.
_SEVERAL: dict[str, Callable[..., list[Value]]] = {
    "attention": attention.forward,
    "attention_grad": attention.gradients,
    "fourier": products.fourier,
}

_Case: TypeAlias = tuple[list[Condition], Graph]


def program(given: _core.Program) -> Scope:
    """Return the main graph, with the program's names on its inputs and outputs."""
    description, b = json.loads(given.description()), Builder()
    cases: list[_Case] = []
    for case, texts in zip(description["cases"], given.conditions(), strict=True):
        formulas = Formulas(case["sizes"], texts)
        graph = source.read(case["graph"], formulas)
        cases.append(([*formulas.conditions, *limits.conditions(formulas, graph)], graph))
        _check(description, graph)
    for each in description["inputs"]:
        shape = tuple(size if isinstance(size, int) else atom(size) for size in each["shape"])
        b.main.inputs.append(Value(b, each["dtype"], shape, name=each["name"]))
    b.read_symbols_from(inputs := b.main.inputs)

    zero = guards.verdict(b, [conditions for conditions, _ in cases])
    if zero is not None:
        # Nothing may run before the checks, since it could fail with a message that says less.
        is_free = [not all(isinstance(size, int) for size in x.shape) for x in inputs]
        inputs = [guards.after(zero, x) if it else x for x, it in zip(inputs, is_free, strict=True)]
        b.read_symbols_from(inputs)
    outputs = _Translator(b, dict(given.snapshot())).cases(cases, inputs)
    if zero is not None:
        outputs = [y if guards.waits_for(zero, y) else guards.after(zero, y) for y in outputs]
    b.main.outputs = outputs
    b.main.output_names = [each["name"] for each in description["outputs"]]
    b.main.output_shapes = [each["shape"] for each in description["outputs"]]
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


class _Translator:
    def __init__(self, builder: Builder, tensors: Mapping[str, Tensor]) -> None:
        self._builder, self._tensors = builder, tensors
        # The cases share them, so that each is stored once.
        self._weights: dict[str, Value] = {}

    def cases(self, cases: Sequence[_Case], inputs: Sequence[Value]) -> list[Value]:
        """Return the outputs of the first case that holds, given that some case does."""
        (conditions, graph), *rest = cases
        if not rest:
            return self.graph(graph, inputs)
        branches = (lambda: self.graph(graph, inputs)), (lambda: self.cases(rest, inputs))
        return loops.branch(guards.holds(self._builder, conditions), *branches)

    def graph(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Return the whole outputs of a graph, given its compact inputs."""
        pairs = zip(self._compact(graph, inputs), graph.outputs, strict=True)
        return [views.expand(y, node.shape) for y, node in pairs]

    def _compact(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        values: dict[Node, Value] = {}
        results: dict[Node, list[Value]] = {}
        for node in graph.nodes:
            if node.op == "input":
                value = inputs[node["index"]]
            elif node.op == "result":
                value = results[node.inputs[0]][node["index"]]
            elif node.op in _RULES or node.op in _SOURCES:
                value = self._primitive(node, [values[x] for x in node.inputs])
            else:
                results[node] = self._several(node, [values[x] for x in node.inputs])
                continue
            values[node] = views.conformed(value, node.shape)
        return [values[node] for node in graph.outputs]

    def _primitive(self, node: Node, inputs: list[Value]) -> Value:
        match node.op:
            case "tensor":
                if node["name"] not in self._weights:
                    self._weights[node["name"]] = self._tensor(node)
                return self._weights[node["name"]]
            case "fill":
                return elementwise.fill(self._builder, node)
            case "iota":
                return views.positions(self._builder, node.shape[0])
            case "binary" if absorbed := epilogues.absorb(node, *inputs):
                return absorbed
        return _RULES[node.op](node, *inputs)

    def _several(self, node: Node, inputs: list[Value]) -> list[Value]:
        match node.op:
            case "composite":
                return composites.claim(node, inputs) or self._compact(node["body"], inputs)
            case "call":
                return self._compact(node["body"], inputs)
            case "scan":
                return self._scan(node, *inputs)
            case "while":
                return self._while(node, *inputs)
            case "cond":
                yes, no = (
                    functools.partial(self.graph, node[key], inputs[1:])
                    for key in ("if_true", "if_false")
                )
                return loops.branch(inputs[0], yes, no)
            case "linalg":
                routine = node["routine"]
                name = routine if isinstance(routine, str) else next(iter(routine))
                raise refusal("linalg", f"the linalg routine {name}")
        if node.op not in _SEVERAL:
            raise refusal(node.op, f"the operation {node.op}")
        return _SEVERAL[node.op](node, *inputs)

    def _tensor(self, node: Node) -> Value:
        tensor = self._tensors[node["name"]].to("cpu")
        if node.dtype == "bfloat16":
            tensor = _core.bitcast(tensor, _core.uint16)
        array = np.asarray(tensor, dtypes.storage(node.dtype))
        return Value(self._builder, node.dtype, array.shape, array=array, name=node["name"])

    def _scan(self, node: Node, *inputs: Value) -> list[Value]:
        body, carries, length = node["body"], node["carries"], node["length"]
        count = carries + node["sequences"]
        given, constants = views.whole(node, inputs[:count]), inputs[count:]
        # Scan needs a sequence to count the turns by.
        sequences = given[carries:] or [views.positions(self._builder, length)]

        def turn(*values: Value) -> list[Value]:
            return self.graph(body, [*values[:count], *constants])

        return loops.scan(given[:carries], sequences, turn, node["reverse"])

    def _while(self, node: Node, *inputs: Value) -> list[Value]:
        count = len(node["body"].outputs)

        def turn(*carried: Value) -> list[Value]:
            return self.graph(node["body"], [*carried, *inputs[count:]])

        return loops.repeat(views.whole(node, inputs[:count]), turn)
