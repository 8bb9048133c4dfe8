"""Training in several processes, which `mpirun` or `srun` starts on one machine or on many."""

from burnish.distributed._collectives import all_gather, all_reduce, barrier, broadcast
from burnish.distributed._world import init, local_rank, rank, world_size

__all__ = [
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "init",
    "local_rank",
    "rank",
    "world_size",
]
