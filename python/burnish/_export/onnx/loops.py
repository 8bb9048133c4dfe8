"""ONNX's Scan, Loop and If."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from burnish._export.onnx import views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.formulas import UNKNOWN, is_positive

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
    keys: dict[str, Any] = {"body": body, "num_scan_inputs": len(sequences)}
    if reverse:
        keys["scan_input_directions"] = (1,) * len(sequences)
    if reverse and stacks:
        keys["scan_output_directions"] = (1,) * len(stacks)

    def some_turns() -> list[Value]:
        return b.add_many(
            "Scan", [*carried, *sequences], [x.type for x in carried] + stacks, **keys
        )

    def no_turns() -> list[Value]:
        return [*carried, *(views.expand(b.constant(0, dtype), shape) for dtype, shape in stacks)]

    # ONNX Runtime's Scan fails for a length of 0.
    if isinstance(length, int):
        return some_turns() if length else no_turns()
    return (
        some_turns() if is_positive(length) else branch(b.number(length) > 0, some_turns, no_turns)
    )


def branch(condition: Value, if_true: Turn, if_false: Turn) -> list[Value]:
    b = condition.builder
    yes, no = b.subgraph([], if_true), b.subgraph([], if_false)
    types = []
    for one, other in zip(yes.outputs, no.outputs, strict=True):
        # A size on which the two disagree is only known to be free. A runtime trusts a fixed one.
        sizes = zip(one.shape, other.shape, strict=True)
        types.append((one.dtype, tuple(m if m == n else UNKNOWN for m, n in sizes)))
    return b.add_many("If", [condition], types, then_branch=yes, else_branch=no)


def repeat(carried: Sequence[Value], turn: Turn) -> list[Value]:
    """Apply `turn` for as long as the first of the carried values is true."""
    b, types = carried[0].builder, [x.type for x in carried]

    def body(_count: Value, _going: Value, *carried: Value) -> list[Value]:
        results = turn(*carried)
        return [views.reshape(results[0], ()), *results]

    graph = b.subgraph([("int64", ()), ("bool", ()), *types], body)
    return b.add_many("Loop", [None, views.reshape(carried[0], ()), *carried], types, body=graph)
