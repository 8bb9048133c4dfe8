"""Ending the job, so that no rank is left waiting for one that has gone."""

import atexit
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

from burnish.distributed._link import Link

# An abort kills at once. This lets the launcher pass on what the ranks have printed.
GRACE_SECONDS = 0.5


def abort_on_exception(mpi: Any, link: Link) -> None:
    """Make an exception that ends this script end every rank."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if link.is_forked or mpi.Is_finalized():
            earlier(kind, error, trace)
            return
        try:
            text = f"Rank {link.rank} of {link.size} failed, which ends the job.\n"
            if earlier is sys.__excepthook__:
                # In one piece, or the ranks' tracebacks would mingle.
                sys.stderr.write(text + "".join(traceback.format_exception(error)))
            else:
                sys.stderr.write(text)
                earlier(kind, error, trace)
        finally:
            _abort(mpi, 128 + signal.SIGINT if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = hook


def leave_at_exit(mpi: Any, link: Link, clean_up: Callable[[], None]) -> None:
    """Have this rank tell the others when its script ends, or when the user finalizes MPI."""

    def leave(*_: object) -> None:
        try:
            if link.leave():
                clean_up()
                return
            print(f"Rank {link.rank} left a collective, which ends the job.", file=sys.stderr)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        _abort(mpi, 1)

    # Finalizing begins by deleting this communicator's attributes, while MPI still works.
    key = mpi.Comm.Create_keyval(delete_fn=leave)
    mpi.COMM_SELF.Set_attr(key, True)

    @atexit.register
    def finish() -> None:
        if not link.is_forked and not mpi.Is_finalized():
            mpi.COMM_SELF.Delete_attr(key)


def _abort(mpi: Any, status: int) -> None:
    try:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        time.sleep(GRACE_SECONDS)
    finally:
        mpi.COMM_WORLD.Abort(status)
