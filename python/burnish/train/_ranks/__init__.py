"""The parts of `fit` that differ when several ranks train one model. Only they import this."""

from burnish.train._ranks.checkpoint import SharedCheckpoint
from burnish.train._ranks.loop import SharedLoop
from burnish.train._ranks.shards import Shards
from burnish.train._ranks.step import SharedStep

__all__ = ["Shards", "SharedCheckpoint", "SharedLoop", "SharedStep"]
