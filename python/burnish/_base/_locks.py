"""Locks for the whole process, which a forked child starts afresh.

A child has none of its parent's other threads, so a lock that one of them held would stay locked.
"""

import os
import threading
from contextlib import AbstractContextManager

_locks: dict[str, AbstractContextManager[bool]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def lock(name: str) -> AbstractContextManager[bool]:
    """Return the reentrant lock of that name. Look it up for each use, and never keep it."""
    return _locks.setdefault(name, threading.RLock())
