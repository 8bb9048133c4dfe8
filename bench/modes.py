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
    # It is not just a closer look at another table, so it is in the plot and the summary.
    is_main: bool = True


class Mode(NamedTuple):
    tables: tuple[Table, ...]
    # Given a network's name, a seed and an effort, gives the rows of each table.
    measure: Callable[[str, int, Effort], list[list[Row]]]
    # Given a network's name and a seed, gives the calls to profile.
    ours: Callable[[str, int], dict[str, Side]] | None = None
    # Otherwise it is measured once.
    by_network: bool = True


def _steps(title: str, compiled: bool) -> Mode:
    functions = (partial(f, compiled=compiled) for f in (training.steps, training.our_side))
    return Mode((Table(title, "PyTorch"),), *functions)


def _inference(title: str, way: inference.Way) -> Mode:
    functions = (partial(f, way=way) for f in (inference.calls, inference.our_sides))
    return Mode((Table(title, "ONNX Runtime"),), *functions)


def _measure_calls(varied: str | None, _: str, seed: int, effort: Effort) -> list[list[Row]]:
    import calls

    others = {"dtypes": calls.DTYPES[1:], "layouts": calls.LAYOUTS[1:]}
    return calls.measure(
        seed, **{varied: others[varied], "one_in": effort.one_in} if varied else {}
    )


def _calls(title: str, varied: str | None = None) -> Mode:
    return Mode((Table(title, "PyTorch"),), partial(_measure_calls, varied), by_network=False)


FIRST_CALL = Table("First call's extra", "The limit", is_main=False)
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
    "calls": _calls("Eager calls"),
    "dtypes": _calls("Eager calls in other float dtypes", "dtypes"),
    "layouts": _calls("Eager calls on strided tensors", "layouts"),
    "memory": Mode(
        (Table("Peak memory of compiled steps", "PyTorch", show_bytes), FIRST_CALL),
        training.footprints,
    ),
}
# ONNX Runtime cannot be held to AVX2, and memory does not depend on it.
WITH_AVX2 = "compiled", "eager", "sizes", "calls"
TABLES = {table.title: table for mode in MODES.values() for table in mode.tables}
