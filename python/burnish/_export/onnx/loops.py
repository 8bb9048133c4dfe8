"""ONNX's Scan and Loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value

Turn: TypeAlias = Callable[..., Sequence[Value]]


def scan(
    carried: Sequence[Value], sequences: Sequence[Value], turn: Turn, reverse: bool = False
) -> list[Value]:
    """Return the last carried values, and the stacks of the other results of `turn`.

    `turn` gets the carried values and a row of each sequence, and keeps the types of the former.
    """
    b, length = sequences[0].builder, sequences[0].shape[0]
    body = b.subgraph([x.type for x in carried] + [(x.dtype, x.shape[1:]) for x in sequences], turn)
    stacks = [(y.dtype, (length, *y.shape)) for y in body.outputs[len(carried) :]]
    directions = {"scan_input_directions": (1,) * len(sequences)} if reverse else {}
    if reverse and stacks:
        directions["scan_output_directions"] = (1,) * len(stacks)
    types = [x.type for x in carried] + stacks
    inputs = [*carried, *sequences]
    return b.add_many(
        "Scan", inputs, types, body=body, num_scan_inputs=len(sequences), **directions
    )


def repeat(carried: Sequence[Value], turn: Turn) -> list[Value]:
    """Apply `turn` for as long as the first of the carried values is true."""
    b, types = carried[0].builder, [x.type for x in carried]

    def body(_count: Value, _going: Value, *carried: Value) -> list[Value]:
        results = turn(*carried)
        return [views.reshape(results[0], ()), *results]

    graph = b.subgraph([("int64", ()), ("bool", ()), *types], body)
    return b.add_many("Loop", [None, views.reshape(carried[0], ()), *carried], types, body=graph)
