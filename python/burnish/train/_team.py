"""The processes that take part in a call of `fit`, as the parts that they all share see them."""

import sys
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


class Team:
    """One process alone. In `burnish.train._ranks`, each method is a call that all ranks make.

    `doing` ends the sentence "rank 1 ...", for when the ranks turn out to be at different places.
    """

    rank, size = 0, 1

    def collect(self, doing: str, value: _T) -> list[_T]:
        """Return each rank's `value`."""
        return [value]

    def on_first(self, doing: str, action: Callable[[], _T]) -> _T:
        """Have rank 0 alone do `action`. Its result or its `BurnishError` is every rank's."""
        return action()


ALONE = Team()


def has_others() -> bool:
    """Tell whether `bn.distributed.init` has found other ranks, without importing it."""
    world = sys.modules.get("burnish.distributed._world")
    return world is not None and world.joined() is not None
