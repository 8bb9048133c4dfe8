"""Collectives on host arrays, through MPI. Nothing here touches a tensor, so any thread may run it.

MPI leaves the outcome of mismatched calls undefined. So each collective begins with `meet`, whose
message has one size whatever the call, and data moves only once the ranks are known to agree.
"""

import functools
import operator
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from burnish._errors import DeviceError
from burnish.distributed._notes import FAREWELL, Note, disagreement

Array = npt.NDArray[Any]
_T = TypeVar("_T")

# The most that one call of MPI takes from a rank. Counts fit an int, and scratch memory is bounded.
PIECE_BYTES = 16 << 20
# Up to this many bytes from all ranks, one round trip fewer is worth sending everything to all.
GATHERED_BYTES = 32 << 10
# How long a rank polls at full speed for a late one, before it leaves its core to others.
SPIN_SECONDS = 0.02
# The pause between polls while the rank's own thread is computing, and needs the cores.
NAP_SECONDS = 0.0003

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


class Link:
    """This rank's connection to the others. A wait of over `timeout` seconds raises."""

    def __init__(self, mpi: Any, timeout: float | None) -> None:
        self._mpi, self._timeout = mpi, timeout
        # A communicator of our own, so that the user's messages never mix with ours.
        self._comm = mpi.COMM_WORLD.Dup()
        self.rank: int = self._comm.Get_rank()
        self.size: int = self._comm.Get_size()
        self._pid = os.getpid()
        self._op = "init"
        self._lock = threading.RLock()
        may_thread = mpi.Query_thread() >= mpi.THREAD_SERIALIZED
        self._thread = ThreadPoolExecutor(1, "burnish-collectives") if may_thread else None
        self._latest: Future[Any] | None = None
        self._is_computing = False
        self._scratch = np.empty(0, np.uint8)
        # A request that was given up. MPI may still write to its buffers, which this keeps alive.
        self._abandoned: Any = None
        # Every rank gets a refusal at the same point. After any other error they are out of step.
        self._refusal: Exception | None = None
        self._is_broken = self._has_left = False

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def start(self, job: Callable[[], _T]) -> "Future[_T]":
        """Have the link's thread run `job`, after all earlier ones."""
        if self._thread is None or self.is_forked:
            done: Future[_T] = Future()
            done.set_result(self.run(job))
            return done
        self._is_computing = True
        self._latest = future = self._thread.submit(self._locked, job)
        return future

    def run(self, job: Callable[[], _T]) -> _T:
        """Run `job` on this thread, after all earlier ones."""
        if self.is_forked:
            raise DeviceError(
                "distributed", "a forked process is not a rank; call it in the parent"
            )
        self._is_computing = False
        if self._latest is not None:
            wait([self._latest])
            self._latest = None
        return self._locked(job)

    def vote(self, note: Note, flags: int = 0) -> int:
        """Meet the other ranks, and return the flags that any of them has raised."""
        return self.run(lambda: self.meet(note, flags=flags))

    def collect(self, note: Note, value: _T) -> list[_T]:
        """Return each rank's `value`, which is small."""
        return self.run(lambda: (self.meet(note), self._gather_objects(value))[1])

    def share(self, note: Note, value: _T) -> _T:
        """Return rank 0's `value`."""

        def job() -> _T:
            data = np.frombuffer(pickle.dumps(value) if self.rank == 0 else b"", np.uint8)
            size = self.meet(note, flags=len(data))
            received = self.broadcast(data if self.rank == 0 else np.empty(size, np.uint8), 0)
            return value if self.rank == 0 else pickle.loads(received.data)

        return self.run(job)

    def leave(self) -> bool:
        """Wait for all the ranks to end, and fail each collective that they try until then.

        Return False if the link is broken, in which case only an abort can end the job.
        """
        self._timeout = None
        while not (self._has_left or self._is_broken):
            try:
                self.vote(FAREWELL)
            except DeviceError:
                continue
            self._has_left = True
        return self._has_left

    # The methods below are for jobs.

    def meet(self, note: Note, part: int = 0, flags: int = 0) -> int:
        """Raise on every rank unless all are in this part of this call. Return their flags' OR."""
        self._op = note.op
        if self._has_left or self._is_broken:
            cause = "MPI has ended" if self._has_left else "an earlier collective was cut short"
            raise DeviceError(note.op, f"{cause}, so no more can run; start the job again")
        headers = np.empty((self.size, 3), np.int64)
        own = np.array([note.digest, part, flags], np.int64)
        self._finish(self._comm.Iallgather(own, headers), may_sleep=True)
        digests, parts, votes = zip(*headers.tolist(), strict=True)
        if len(set(digests)) > 1 or len(set(parts)) > 1:
            self._refusal = disagreement(note.op, self._gather_objects(note))
            raise self._refusal
        return functools.reduce(operator.or_, votes)  # type: ignore[no-any-return]

    def reduce(self, data: Array, op: str) -> Array:
        """Return the sum, minimum or maximum of the ranks' flat arrays.

        MPI's own reduction may order a sum by the hosts and the size, and differently on each rank.
        Here the terms are always taken in the order of the ranks, so the bits never vary.
        """
        result = np.empty_like(data)
        if data.nbytes * self.size <= GATHERED_BYTES:
            _fold(op, list(self.gather(data)), result)
            return result
        for piece in _pieces(data):
            self._reduce_by_slices(data[piece], op, result[piece])
        return result

    def broadcast(self, data: Array, root: int) -> Array:
        """Return the flat array of the rank `root`."""
        result = data.copy() if self.rank == root else np.empty_like(data)
        for piece in _pieces(data):
            self._finish(self._comm.Ibcast(_bytes(result[piece]), root))
        return result

    def gather(self, data: Array) -> Array:
        """Return the ranks' flat arrays as rows."""
        result = np.empty((self.size, len(data)), data.dtype)
        for piece in _pieces(data):
            rows = result[:, piece]
            landing = rows if rows.flags.c_contiguous else np.empty_like(rows)
            self._finish(self._comm.Iallgather(_bytes(data[piece]), _bytes(landing)))
            if landing is not rows:
                rows[...] = landing
        return result

    def _reduce_by_slices(self, data: Array, op: str, result: Array) -> None:
        """Each rank receives one slice from all, reduces it, and sends the outcome to all."""
        rank, ranks, byte = self.rank, range(self.size), self._mpi.BYTE
        starts = [len(data) * each // self.size * data.itemsize for each in range(self.size + 1)]
        sizes = [starts[each + 1] - starts[each] for each in ranks]
        own = slice(starts[rank] // data.itemsize, starts[rank + 1] // data.itemsize)
        if len(self._scratch) < (needed := sizes[rank] * self.size):
            self._scratch = np.empty(needed, np.uint8)
        landing = self._scratch[:needed]

        sent = [sizes[each] * (each != rank) for each in ranks]
        received = [sizes[rank] * (each != rank) for each in ranks]
        places = [sizes[rank] * each for each in ranks]
        outgoing = [_bytes(data), (sent, starts[:-1]), byte]
        self._finish(self._comm.Ialltoallv(outgoing, [landing, (received, places), byte]))
        terms = list(landing.view(data.dtype).reshape(self.size, -1))
        terms[rank] = data[own]
        _fold(op, terms, result[own])
        whole = [_bytes(result), (sizes, starts[:-1]), byte]
        self._finish(self._comm.Iallgatherv(self._mpi.IN_PLACE, whole))

    def _gather_objects(self, value: _T) -> list[_T]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        padded = np.zeros(self.gather(np.array([len(data)], np.int64)).max(), np.uint8)
        padded[: len(data)] = data
        return [pickle.loads(row.data) for row in self.gather(padded)]

    def _locked(self, job: Callable[[], _T]) -> _T:
        with self._lock:
            try:
                return job()
            except BaseException as error:
                self._is_broken |= error is not self._refusal
                raise

    def _finish(self, request: Any, *, may_sleep: bool = False) -> None:
        """Poll, since MPI's own wait has no end, hides Ctrl-C, and keeps its core from others."""
        self._abandoned, began = request, time.monotonic()
        while not request.Test():
            waited = time.monotonic() - began
            if self._timeout is not None and waited > self._timeout:
                raise DeviceError(
                    self._op,
                    f"rank {self.rank} has waited {self._timeout:g} seconds for the others; one is "
                    "stuck or cut off, or else needs a larger timeout in init",
                    {"timeout": self._timeout},
                )
            if may_sleep and waited > SPIN_SECONDS:
                time.sleep(min(waited / 100, 0.005))
            elif self._is_computing:
                time.sleep(NAP_SECONDS)
            else:
                _give_way()
        self._abandoned = None


def _pieces(data: Array) -> Iterator[slice]:
    length = PIECE_BYTES // data.itemsize
    return (slice(start, start + length) for start in range(0, len(data), length))


def _bytes(data: Array) -> Array:
    return data.reshape(-1).view(np.uint8)


def _fold(op: str, terms: list[Array], result: Array) -> None:
    with np.errstate(all="ignore"):
        _FOLDS[op](terms[0], terms[1], out=result)
        for term in terms[2:]:
            _FOLDS[op](result, term, out=result)
