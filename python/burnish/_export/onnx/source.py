"""The graph that is translated, as linked nodes, and the error for what cannot be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from burnish._errors import TraceError
from burnish._export.onnx.sizes import Shape, Size, polynomial

_BODIES = ("body", "if_true", "if_false")


@dataclass(eq=False)
class Node:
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
        """The function of a unary, a binary or a reduce, and the op of any other."""
        return str(self["function"]) if self.op in ("unary", "binary", "reduce") else self.op

    @property
    def bare(self) -> Node:
        """The node before any broadcast."""
        return self.inputs[0].bare if self.op == "broadcast" else self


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


def read(graph: dict[str, Any]) -> Graph:
    """Return a graph of the program's JSON."""
    nodes: list[Node] = []
    for given in graph["nodes"]:
        keys = {key: _setting(key, value) for key, value in given.items()}
        inputs = [nodes[at] for at in given.get("inputs", ())]
        nodes.append(Node(given["op"], inputs, keys.get("dtype", ""), keys.get("shape", ()), keys))
    outputs = [nodes[at] for at in graph["outputs"]]
    for used in outputs + [operand for node in nodes for operand in node.inputs]:
        used.uses += 1
    return Graph(nodes, outputs)


def _setting(key: str, value: Any) -> Any:
    if key in _BODIES:
        return read(value)
    # A fill's terms need not be whole, so it is no size.
    return value if key == "value" else with_sizes(value)


def with_sizes(value: Any) -> Any:
    """Return JSON with tuples for its lists, and polynomials for what depends on the batch."""
    if isinstance(value, list):
        return tuple(map(with_sizes, value))
    if not isinstance(value, dict):
        return value
    if "batch" in value:
        return polynomial(value["batch"])
    return {key: with_sizes(each) for key, each in value.items()}


def refusal(operation: str, what: str, remedy: str = "") -> TraceError:
    """Return the error for `what`, which `operation` does and ONNX cannot."""
    reason = f"{what} has no ONNX form; {remedy and remedy + ', or '}export to a .burnish file"
    return TraceError("export", reason, {"operation": operation})


def fixed(node: Node, size: Size) -> int:
    """Return a setting of `node` that ONNX takes as an attribute."""
    if not isinstance(size, int):
        what = f"a {node.op} with a setting that depends on the batch size"
        raise refusal(node.op, what, "pass dynamic_batch=False")
    return size
