"""What the ranks tell each other between steps."""

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from burnish._core import Tensor
from burnish._errors import BurnishError
from burnish.distributed import _world
from burnish.distributed._notes import Facts, Note
from burnish.train._team import Team

_T = TypeVar("_T")


class Ranks(Team):
    """All the ranks of the job."""

    def __init__(self) -> None:
        world = _world.joined()
        assert world is not None
        self._link = world.link
        self.rank, self.size = world.link.rank, world.link.size

    def collect(self, doing: str, value: _T) -> list[_T]:
        return self._link.collect(_note(doing), value)

    def on_first(self, doing: str, action: Callable[[], _T]) -> _T:
        outcome: _T | BurnishError | None = None
        if self.rank == 0:
            try:
                outcome = action()
            except BurnishError as error:
                outcome = error
        outcome = self.share(doing, outcome)
        if isinstance(outcome, BurnishError):
            raise outcome
        return cast(_T, outcome)

    def share(self, doing: str, value: _T) -> _T:
        """Return rank 0's `value`."""
        return self._link.share(_note(doing), value)

    def any(self, doing: str, *flags: bool) -> list[bool]:
        """Tell, for each flag, whether any rank has raised it."""
        bits = self._link.vote(_note(doing), sum(flag << i for i, flag in enumerate(flags)))
        return [bool(bits >> i & 1) for i in range(len(flags))]

    def require_same(self, doing: str, facts: Facts) -> None:
        """Raise on every rank, and name the difference, unless all have these facts."""
        self._link.vote(Note("fit", doing, facts))


@functools.lru_cache(maxsize=64)
def _note(doing: str) -> Note:
    return Note("fit", doing)


def checksum(arrays: Iterable[Any]) -> int:
    """Return a number that differs, all but surely, if a bit of these arrays or texts does."""
    total = 0
    for x in arrays:
        total = zlib.crc32((x if isinstance(x, Tensor) else np.asarray(x)).tobytes(), total)
    return total
