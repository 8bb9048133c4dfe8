"""How long the wide benchmark measures, and the timing of one of its rows."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rows import Row
from timing import Side, take_turns


@dataclass(frozen=True)
class Effort:
    rounds: int = 7
    # Of one side in one round.
    seconds: float = 0.15
    # Of a run whose sizes change.
    batches: int = 200
    # Of the eager calls in other dtypes and layouts, one in so many is timed.
    one_in: int = 1
    # Without one, results are not compared, and the peer's times are NaN.
    with_peer: bool = True

    def row(self, name: str, ours: Side, theirs: Side | None) -> Row:
        """The row's ratio is the median of the rounds', so that a drift in speed cancels."""
        own, *others = take_turns([ours, theirs] if theirs else [ours], self.rounds, self.seconds)
        ratio = float(np.median(np.divide(others[0], own))) if theirs else math.nan
        return Row(name, statistics.median(own), ratio * statistics.median(own))


QUICK = Effort(rounds=3, seconds=0.04, batches=20, one_in=5)


def on_cpu(call: Callable[[], Any]) -> Side:
    return Side(call, lambda _: None, np.asarray)
