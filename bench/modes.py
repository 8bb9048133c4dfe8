"""The modes of the wide benchmark, and the tables that each fills."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import inference
import training
from effort import Effort
from report import show_bytes, show_seconds
from rows import Row
from timing import Side


class Table(NamedTuple):
    title: str
    peer: str
    show: Callable[[float], str] = show_seconds
    # It is not just a closer look at another table, so it is in the plot.
    is_main: bool = True


class Mode(NamedTuple):
    tables: tuple[Table, ...]
    # Given a network's name, a seed and an effort, gives the rows of each table.
    measure: Callable[[str, int, Effort], list[list[Row]]]
    # Given a network's name and a seed, gives the calls to profile.
    ours: Callable[[str, int], dict[str, Side]] | None = None


def _steps(title: str, compiled: bool) -> Mode:
    functions = (partial(f, compiled=compiled) for f in (training.steps, training.our_side))
    return Mode((Table(title, "PyTorch"),), *functions)


def _inference(title: str, way: inference.Way) -> Mode:
    functions = (partial(f, way=way) for f in (inference.calls, inference.our_sides))
    return Mode((Table(title, "ONNX Runtime"),), *functions)


def _calls(_: str, seed: int, effort: Effort) -> list[list[Row]]:
    import calls

    return [list(calls.measure(seed))]


CALLS = "calls"
MODES = {
    "compiled": _steps("Compiled steps", compiled=True),
    "eager": _steps("Eager steps", compiled=False),
    "sizes": Mode(
        (
            Table("Steps of changing sizes", "PyTorch"),
            Table("Steps of changing sizes, later half", "PyTorch", is_main=False),
        ),
        training.changing_sizes,
    ),
    "jit": _inference("Inference under jit", inference.under_jit),
    "program": _inference("Inference of a program", inference.from_a_program),
    "c": _inference("Inference from C", inference.through_c),
    CALLS: Mode((Table("Eager calls", "PyTorch"),), _calls),
    "memory": Mode(
        (
            Table("Peak memory", "PyTorch", show_bytes, is_main=False),
            Table("First call's extra", "The limit", is_main=False),
        ),
        training.footprints,
    ),
}
TABLES = {table.title: table for mode in MODES.values() for table in mode.tables}
