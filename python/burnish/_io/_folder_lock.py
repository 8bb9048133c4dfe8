"""A lock on a folder, which leaves no file and ends with its process, however that ends."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The descriptors that hold locks. A forked child closes its copies, or it could outlive a killed
# parent and keep them locked.
_held: set[int] = set()


def _let_go() -> None:
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_let_go)


@contextmanager
def folder_lock(path: str | os.PathLike[str]) -> Iterator[bool]:
    """Lock a folder, or raise `BlockingIOError` if any thread or process has it locked.

    It gives false where folders cannot be locked, as on Windows and on some clusters' file systems.
    """
    if sys.platform == "win32":
        yield False
        return
    process, descriptor = os.getpid(), os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    _held.add(descriptor)
    try:
        yield _acquire(descriptor)
    finally:
        if os.getpid() == process:
            # Closing would not unlock it while a child that has only just forked has a copy.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
