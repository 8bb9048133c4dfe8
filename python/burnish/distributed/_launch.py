"""Starting MPI under a launcher, and a rank's share of its host."""

import atexit
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import takewhile
from typing import Any

from burnish import _core
from burnish._base._extras import import_extra
from burnish._errors import DeviceError, MissingExtra

# The nearest launcher comes first: `mpirun -n 1` may run inside a Slurm job of many tasks.
_TASK_COUNTS = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
    "WORLD_SIZE",
)

# MPI holds the GIL while it starts, so only another process can time that.
_WATCHDOG = """
import os, select, signal, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
"""


def several_tasks() -> str | None:
    """Return the launcher's variable, as `NAME=value`, if it shows more than one task."""
    for name in _TASK_COUNTS:
        if (value := os.environ.get(name, "")).isdecimal():
            return f"{name}={value}" if int(value) > 1 else None
    return None


def start_mpi(seconds: float) -> Any:
    """Return the module `mpi4py.MPI`, with MPI running."""
    with _deadline(seconds):
        try:
            mpi = import_extra("init", "mpi4py.MPI", "distributed")
        except (MissingExtra, RuntimeError) as error:
            # With no MPI library to load, mpi4py raises RuntimeError.
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise MissingExtra(
                "init",
                f"cannot start MPI ({cause}); run pip install mpi4py, which is what the extra "
                "[distributed] holds, and load your cluster's MPI or else pip install mpich",
                {"extra": "distributed"},
            ) from error
        if mpi.Is_finalized():
            raise DeviceError("init", "MPI has been finalized, and cannot start again")
        if not mpi.Is_initialized():
            # The user has turned off mpi4py's own start, and with it its end.
            mpi.Init_thread()
            atexit.register(lambda: mpi.Is_finalized() or mpi.Finalize())
    if mpi.COMM_WORLD.Get_size() == 1 and (variable := several_tasks()):
        library = " ".join(mpi.Get_library_version().splitlines()[0].split())
        raise DeviceError(
            "init",
            f"the launcher shows several tasks ({variable}), but MPI ({library}) reports one, so "
            "each would train alone; start the script with that library's own mpirun, or with an "
            "srun --mpi=... that it supports. On a cluster, the package mpich may be hiding the "
            "cluster's MPI. To run one process on purpose, use mpirun -n 1",
            {"variable": variable, "library": library},
        )
    return mpi


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """MPICH's launcher overlooks a rank that ends before MPI starts, and the rest wait for ever."""
    if "MPI_LOCALNRANKS" not in os.environ or not several_tasks() or os.name != "posix":
        yield
        return
    message = (
        f"init: not every rank called init within {seconds:g} seconds, so the job ends. Look above "
        "for a rank that failed; if one is only slow, call init earlier or raise start_timeout"
    )
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(seconds), message]
    # Leaving the block closes the pipe, which ends it.
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


def allowed_cores() -> frozenset[int]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def thread_share(threads: int, own: frozenset[int], on_host: Sequence[frozenset[int]]) -> int:
    """Divide `threads` among the ranks that may use each of the cores in `own`."""
    share = sum(Fraction(1, sum(core in cores for cores in on_host)) for core in own)
    return max(int(threads * share / len(own)), 1)


def take_card(local_rank: int) -> None:
    """Move the default device to this rank's card, unless the user has chosen a certain one."""
    named = os.environ.get("BURNISH_DEVICE", "")
    if named == "cpu" or ":" in named:
        return
    # GPUs in software come after the CPU.
    hardware = list(takewhile(lambda device: device.kind != "cpu", _core.devices()))
    cards = [device for device in hardware if device.kind == (named or hardware[0].kind)]
    if not cards:
        return
    own = cards[local_rank % len(cards)]
    # Finding the first default would otherwise give every rank a context on the first card.
    os.environ["BURNISH_DEVICE"] = str(own)
    try:
        default = _core.default_device()
    finally:
        os.environ["BURNISH_DEVICE"] = named
    if default == cards[0]:
        _core.set_default_device(own)
