"""Eager calls, each timed beside PyTorch's: every row of the op table, and common forms of them.

In `bench`, `python -m calls --help` lists the options. A new op needs a pair in `pairs/`, unless
it is elementwise and PyTorch has it by the same name.
"""

from collections.abc import Sequence

from calls.grid import run
from calls.sizes import SIZES
from rows import Row
from timing import Mismatch


def measure(
    seed: int,
    pattern: str = "",
    sizes: Sequence[str] = SIZES,
    dtypes: Sequence[str] | None = ("float32",),
    layouts: Sequence[str] | None = None,
) -> list[Row]:
    """Return the rows of `grid.run` that count towards a mean, which the lazy ones do not."""
    results = run(seed, pattern, sizes, dtypes, layouts)
    if results.failures:
        raise Mismatch("\n".join(results.failures))
    return [case.row for case in results.cases if not case.lazy]
