"""A module's `training` flag, of which a thread may have a value of its own for a while."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar


class _Local(threading.local):
    # By the id of a module: its flag, as this thread reads and writes it.
    flags: dict[int, bool] | None = None
    # One list for all threads: the flags that they lend, each with the models that are called.
    loans: ClassVar[list[tuple[dict[int, bool], list[Any]]]] = []


_local = _Local()


def _flags_for(module: object) -> dict[int, bool] | None:
    """Return the private flags in which this thread finds that of `module`, if there are any."""
    flags = _local.flags
    if flags is not None and id(module) in flags:
        return flags
    for flags, models in tuple(_local.loans):
        if id(module) in flags and not _is_own_work(models):
            return flags
    return None


def _is_own_work(models: list[Any]) -> bool:
    """Tell whether this thread is no helper: it is the main one, or calls a model or `grad`."""
    if threading.current_thread() is threading.main_thread():
        return True
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == "burnish._transforms.gradients":
            return True
        is_call = frame.f_code.co_name == "__call__"
        if is_call and any(frame.f_locals.get("self") is model for model in models):
            return True
    return False


def _get(module: Any) -> Any:
    flags = _flags_for(module) if _local.flags or _local.loans else None
    return vars(module).get("training", True) if flags is None else flags[id(module)]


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


@contextmanager
def lent(models: list[Any]) -> Iterator[None]:
    """Inside, threads that run parts of these models for this one read its private flags."""
    _local.loans.append(loan := (_local.flags or {}, models))
    try:
        yield
    finally:
        _local.loans.remove(loan)


def end_others_loans() -> None:
    """After `fork`, forget what the threads that are gone have lent."""
    _local.loans[:] = [loan for loan in _local.loans if loan[0] is _local.flags]
