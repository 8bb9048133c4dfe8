"""Noticing which modules, optimizers and generators a trace uses, so that `jit` can guard them."""

import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from burnish import _core, _tree
from burnish._errors import TraceError
from burnish._fingerprint import fingerprint
from burnish._locks import lock


class Watched:
    """An object whose attributes are part of the signature of every trace that touches it."""

    _is_watched = True


def _holds_traced(value: object) -> bool:
    leaves = _tree.flatten(value)[0]
    return any(isinstance(leaf, _core.Tensor) and _core.is_traced(leaf) for leaf in leaves)


def _binding_error(watched: Watched, name: str) -> TraceError:
    return TraceError(
        "jit",
        f"cannot bind a traced tensor to {type(watched).__name__}.{name}, since a replay runs "
        "no Python; make the tensor outside the function, and write to it with `assign`",
        {"attribute": name},
    )


def _dict(watched: Watched) -> dict[str, Any]:
    return object.__getattribute__(watched, "__dict__")  # type: ignore[no-any-return]


def _fingerprints(watched: Watched) -> dict[str, Hashable]:
    return {name: fingerprint(value) for name, value in list(_dict(watched).items())}


class Guard:
    """One object's attributes, as a trace first saw them. It does not keep the object alive."""

    __slots__ = ("expected", "target")

    def __init__(self, watched: Watched) -> None:
        self.target = weakref.ref(watched)
        self.expected = _fingerprints(watched)

    def mismatch(self) -> str | None:
        """Say what has changed, if anything has."""
        watched = self.target()
        if watched is None:
            return "a module that it used is gone"
        now, then = _fingerprints(watched), self.expected
        if now == then:
            return None
        name = next(name for name in now | then if now.get(name, ...) != then.get(name, ...))
        return f"the attribute {type(watched).__name__}.{name} changed"

    def refuse_traced(self) -> None:
        """Raise if a traced tensor got into the object by some way other than `setattr`."""
        watched = self.target()
        if watched is None:
            return
        for name, value in list(_dict(watched).items()):
            if _holds_traced(value):
                if name not in self.expected:
                    # A lazily made tensor would otherwise break eager calls too.
                    delattr(watched, name)
                raise _binding_error(watched, name)


# By thread, for each that is recording: its guards, by the id of their object.
_guards: dict[int, dict[int, Guard]] = {}


def _forget_other_threads() -> None:
    for thread in _guards.keys() - {threading.get_ident()}:
        del _guards[thread]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def _note(watched: Watched) -> None:
    guards = _guards.get(threading.get_ident())
    if guards is not None and (id(watched) not in guards or guards[id(watched)].target() is None):
        guards[id(watched)] = Guard(watched)


def _noting_getattribute(self: Watched, name: str) -> Any:
    # `isinstance` reads `__class__`, also while a guard is being made.
    if name != "__class__":
        _note(self)
    return object.__getattribute__(self, name)


@contextmanager
def recording() -> Iterator[dict[int, Guard]]:
    """Collect a guard for each watched object that this thread touches.

    A trace can reach a module through any method or attribute, so every access has to be seen.
    The hook for that is in place only while some thread records, and costs nothing otherwise.
    """
    thread = threading.get_ident()
    try:
        with lock("guards"):
            _guards[thread] = {}
            Watched.__getattribute__ = _noting_getattribute  # type: ignore[method-assign,assignment]
        yield _guards[thread]
    finally:
        with lock("guards"):
            _guards.pop(thread, None)
            if not _guards and "__getattribute__" in vars(Watched):
                del Watched.__getattribute__
