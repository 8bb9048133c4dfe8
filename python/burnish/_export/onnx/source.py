"""The graph that is translated, as linked nodes, and the error for what cannot be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from burnish._errors import TraceError
from burnish._export.onnx.formulas import Formulas, Size
from burnish._export.onnx.shapes import Shape

_BODIES = ("body", "if_true", "if_false")
# The names of the attributes that a file gives without any.
_UNNAMED = {
    "input": "index",
    "result": "index",
    "tensor": "name",
    "fill": "value",
    "unary": "function",
    "binary": "function",
    "permute": "axes",
}


@dataclass(eq=False)
class Node:
    """An operation. One with several results has no type; the `result` nodes after it do."""

    op: str
    inputs: list[Node]
    dtype: str
    shape: Shape
    keys: dict[str, Any]
    # How many nodes and outputs read it.
    uses: int = 0

    def __getitem__(self, key: str) -> Any:
        return self.keys[key]

    @property
    def name(self) -> str:
        """The function of a unary, a binary or a reduce, a composite's name, or else the op."""
        if self.op == "composite":
            return str(self["name"])
        return str(self["function"]) if self.op in ("unary", "binary", "reduce") else self.op


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    outputs: list[Node]

    def walk(self) -> Iterator[Node]:
        """Give every node, those of bodies included."""
        for node in self.nodes:
            yield node
            for key in _BODIES:
                if key in node.keys:
                    yield from node[key].walk()


def read(graph: dict[str, Any], formulas: Formulas) -> Graph:
    """Return a graph of the program's JSON."""
    nodes: list[Node] = []
    for given in graph["nodes"]:
        op, attributes = _operation(given["op"])
        keys = {
            key: read(value, formulas) if key in _BODIES else formulas.read(value)
            for key, value in attributes.items()
        }
        inputs = [nodes[at] for at in given["inputs"]]
        nodes.append(Node(op, inputs, given["dtype"], formulas.read(given["shape"]), keys))
    outputs = [nodes[at] for at in graph["outputs"]]
    for used in outputs + [operand for node in nodes for operand in node.inputs]:
        used.uses += 1
    return Graph(nodes, outputs)


def _operation(given: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return its name and its attributes."""
    if isinstance(given, str):
        return given, {}
    ((op, attributes),) = given.items()
    if op == "reduce":
        return op, dict(zip(("function", "axes"), attributes, strict=True))
    if op == "composite":
        return op, attributes["attributes"] | {key: attributes[key] for key in ("name", "body")}
    return op, {_UNNAMED[op]: attributes} if op in _UNNAMED else attributes


def refusal(operation: str, what: str, remedy: str = "") -> TraceError:
    """Return the error for `what`, which `operation` does and ONNX cannot."""
    reason = f"{what} has no ONNX form; {remedy and remedy + ', or '}export to a .burnish file"
    return TraceError("export", reason, {"operation": operation})


def fixed(node: Node, size: Size) -> int:
    """Return a setting of `node` that ONNX takes as an attribute."""
    if not isinstance(size, int):
        what = f"a {node.name} with a setting that depends on the batch or another free size"
        raise refusal(node.name, what, "leave that size fixed, as dynamic_batch=False does")
    return size
