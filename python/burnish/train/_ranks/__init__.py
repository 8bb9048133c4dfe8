"""The parts of `fit` that differ when several ranks train one model. Only they import this."""

from burnish.train._ranks.checkpoint import SharedCheckpoint
from burnish.train._ranks.loop import SharedLoop
from burnish.train._ranks.shards import Shards
from burnish.train._ranks.step import SharedStep
from burnish.train._ranks.team import Ranks

__all__ = ["Ranks", "Shards", "SharedCheckpoint", "SharedLoop", "SharedStep"]
