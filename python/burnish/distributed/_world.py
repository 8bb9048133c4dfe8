"""`init`, and this process's place among the ranks."""

from dataclasses import dataclass
from typing import Any

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, DeviceError, TraceError
from burnish.distributed import _ending, _launch
from burnish.distributed._link import Link
from burnish.distributed._nccl import Nccl
from burnish.distributed._notes import Note

__all__ = ["init", "local_rank", "rank", "world_size"]


class Place:
    """`jit` guards it, so a function that was compiled before `init` is traced again."""

    def __init__(self) -> None:
        self.rank, self.size, self.local_rank = 0, 1, 0
        self.is_started = False


@dataclass
class World:
    """What a rank needs to reach the others, if there are any."""

    link: Link
    has_several_hosts: bool
    # Every collective reads and assigns it, which makes the compiler keep each, and in order.
    token: Tensor
    nccl: Nccl | None = None

    def close(self) -> None:
        if self.nccl is not None:
            self.nccl.close()


_place = Place()
_world: World | None = None


def init(*, nccl: bool = False, timeout: float | None = 1800, start_timeout: float = 25) -> None:
    """Join the processes that `mpirun` or `srun` has started. With no launcher, there is one.

    Call it on every rank, before making a model. It starts MPI unless that is running, makes this
    rank's card the default device, and divides the host's threads among its ranks. From then on
    `fit` shards its data, and an uncaught exception ends the whole job. Later calls do nothing.

    With `nccl`, CUDA tensors travel through NCCL and not through host memory. A collective raises
    after waiting `timeout` seconds for another rank, or never with `None`. Under MPICH's `mpirun`,
    the job ends unless every rank has come here within `start_timeout` seconds of the first.
    """
    if not isinstance(nccl, bool):
        raise TypeError(f"init: nccl must be a bool, got {type(nccl).__name__}")
    timeout = None if timeout is None else _seconds("timeout", timeout)
    start_timeout = _seconds("start_timeout", start_timeout)
    if _core.in_transform():
        raise TraceError("init", "call it outside jit and grad, at the start of the script")
    if _place.is_started:
        return
    mpi = _launch.start_mpi(start_timeout)
    if mpi.COMM_WORLD.Get_size() > 1:
        _join(mpi, nccl, timeout)
    _place.is_started = True


def _seconds(name: str, value: float) -> float:
    if _arguments.real("init", name, value) == 0:
        raise ArgumentError("init", f"{name} must be above 0 seconds", {name: value})
    return float(value)


def _join(mpi: Any, nccl: bool, timeout: float | None) -> None:
    global _world
    link = Link(mpi, timeout)
    _ending.abort_on_exception(mpi, link)
    host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED, key=link.rank)
    own = _launch.allowed_cores()
    local, on_host = host.Get_rank(), host.allgather(own)
    host.Free()
    world = World(link, len(on_host) < link.size, _core.zeros((), _core.int32, device="cpu"))
    _ending.leave_at_exit(mpi, link, world.close)

    link.vote(Note("init", "is in init", {"Burnish": _core.__version__, "nccl": str(nccl)}))
    _launch.take_card(local)
    if nccl:
        world.nccl = Nccl(link, _core.default_device())
    _core.set_num_threads(_launch.thread_share(_core.get_num_threads(), own, on_host))
    _place.rank, _place.size, _place.local_rank = link.rank, link.size, local
    _world = world


def place(op: str) -> Place:
    """Return where this process stands. Before `init` it is alone, unless a launcher says not."""
    if not _place.is_started and (variable := _launch.several_tasks()):
        reason = f"the launcher has started several tasks ({variable})"
        raise DeviceError(op, f"{reason}; call bn.distributed.init() first", {"variable": variable})
    return _place


def joined() -> World | None:
    """Return the world, if `init` has found more than one rank."""
    return _world


def rank() -> int:
    """Return this process's number, from 0.

    >>> bn.distributed.rank()
    0
    """
    return place("rank").rank


def world_size() -> int:
    """Return the number of ranks.

    >>> bn.distributed.world_size()
    1
    """
    return place("world_size").size


def local_rank() -> int:
    """Return this process's number among the ranks on its host, from 0.

    >>> bn.distributed.local_rank()
    0
    """
    return place("local_rank").local_rank
