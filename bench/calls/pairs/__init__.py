"""Every call that is timed, in one file for each family."""

import burnish as bn
from calls.pairs import algebra, arranging, elementwise, layers, making, reducing
from calls.table import TABLE

PAIRS = [
    pair
    for family in (elementwise, making, reducing, arranging, algebra, layers)
    for pair in family.PAIRS
]


def untimed() -> set[str]:
    """Return the rows of the op table, the layers' functions and the draws that no pair calls."""
    draws = {name for name in bn.random.__all__ if hasattr(bn.random.Generator, name)}
    draws -= {"seed", "get_state", "set_state"}
    ops = {*(op.name for op in TABLE), *bn.nn.functional.__all__, *(f"random.{n}" for n in draws)}
    return ops.difference(*(pair.ops for pair in PAIRS))
