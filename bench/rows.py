"""A measurement beside a peer's, and the mean and the worst of many."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from report import Report, show_seconds


class Row(NamedTuple):
    """What one piece of work costs each side: seconds, unless its table says otherwise."""

    name: str
    ours: float
    peer: float

    @property
    def ratio(self) -> float:
        """Above 1, Burnish costs less."""
        return self.peer / self.ours


def mean(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows)


def worst_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.ratio)


def table(
    rows: Sequence[Row],
    peer: str,
    worst: int | None = None,
    show: Callable[[float], str] = show_seconds,
) -> None:
    """Print the `worst` rows, or all of them, and the geometric mean of all."""
    report = Report()
    report.table("Work", "Burnish", peer, "Ratio")
    for row in worst_first(rows)[:worst]:
        report.row(f"`{row.name}`", show(row.ours), show(row.peer), f"{row.ratio:.2f}")
    behind = sum(row.ratio < 1 for row in rows)
    print(f"\nMean of {len(rows)}: {mean(rows):.2f}, with {behind} under 1", flush=True)
