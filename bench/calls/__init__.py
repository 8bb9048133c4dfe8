"""Eager calls, each timed beside PyTorch's: every row of the op table, and common forms of them.

In `bench`, `python -m calls --help` lists the options. A new op needs a pair in `pairs/`, unless
it is elementwise and PyTorch has it by the same name.
"""

from collections.abc import Sequence

from calls.grid import run
from calls.scope import DTYPES, LAYOUTS
from calls.sizes import SIZES
from rows import Row
from timing import SomeDiffer


def measure(
    seed: int,
    sizes: Sequence[str] = SIZES,
    dtypes: Sequence[str] = DTYPES[:1],
    layouts: Sequence[str] = LAYOUTS[:1],
    one_in: int = 1,
) -> list[list[Row]]:
    """Return one table, of the rows that count towards a mean, which the lazy ones do not."""
    results = run(seed, "", sizes, dtypes, layouts, one_in)
    tables = [[case.row for case in results.cases if not case.lazy]]
    if results.failures:
        raise SomeDiffer("\n".join(results.failures), tables)
    return tables
