"""A module's `training` flag, of which a thread may have a value of its own for a while."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class _Local(threading.local):
    # By the id of a module: its flag, as this thread reads and writes it.
    flags: dict[int, bool] | None = None


_local = _Local()


def _get(module: Any) -> Any:
    flags = _local.flags
    if flags is not None and id(module) in flags:
        return flags[id(module)]
    return vars(module).get("training", True)


def _set(module: Any, on: Any) -> None:
    flags = _local.flags
    if flags is not None and id(module) in flags:
        flags[id(module)] = on
    else:
        vars(module)["training"] = on


flag: Any = property(_get, _set, doc="Whether the module is in training mode.")


def is_private(module: object) -> bool:
    """Tell whether this thread has a flag of its own for `module`."""
    return id(module) in (_local.flags or ())


@contextmanager
def private(modules: Iterable[Any]) -> Iterator[None]:
    """Inside, what this thread does to these modules' flags is seen by no other, and then ends."""
    before, outer = [(module, module.training) for module in modules], _local.flags
    _local.flags = (outer or {}) | {id(module): on for module, on in before}
    try:
        yield
    finally:
        _local.flags = outer
        for module, on in before:
            # A class that defines `training` itself has one flag for all threads.
            if type(module).training is not flag and module.training != on:
                module.training = on
