"""Noticing which modules, optimizers and generators a trace uses, so that `jit` can guard them."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from burnish import _core, _tree
from burnish._errors import TraceError
from burnish._fingerprint import fingerprint


class Watched:
    """An object whose attributes are part of the signature of every trace that touches it."""

    _is_watched = True

    def __setattr__(self, name: str, value: Any) -> None:
        if _core.is_tracing():
            _note(self)
            leaves = _tree.flatten(value)[0]
            if any(isinstance(leaf, _core.Tensor) and _core.is_traced(leaf) for leaf in leaves):
                raise TraceError(
                    "jit",
                    f"cannot bind a traced tensor to {type(self).__name__}.{name}, since a replay "
                    "runs no Python; make the tensor outside the function, and write to it with "
                    f"`self.{name}.assign(value)`",
                    {"attribute": name},
                )
        super().__setattr__(name, value)


def _attributes(watched: Watched) -> dict[str, Hashable]:
    attributes = object.__getattribute__(watched, "__dict__")
    return {name: fingerprint(value) for name, value in list(attributes.items())}


class Guard:
    """One object's attributes, as a trace first saw them. It does not keep the object alive."""

    __slots__ = ("_expected", "target")

    def __init__(self, watched: Watched, on_death: Callable[[Any], None]) -> None:
        self.target = weakref.ref(watched, on_death)
        self._expected = _attributes(watched)

    def mismatch(self) -> str | None:
        """Say what has changed, if anything has."""
        watched = self.target()
        if watched is None:
            return "a module that it used is gone"
        now, then = _attributes(watched), self._expected
        if now == then:
            return None
        name = next(name for name in now | then if now.get(name, ...) != then.get(name, ...))
        return f"the attribute {type(watched).__name__}.{name} changed"


class _Recording(threading.local):
    guards: dict[int, Guard] | None = None
    on_death: Callable[[Any], None]


_recording = _Recording()
_lock = threading.Lock()
_recordings = 0


def _note(watched: Watched) -> None:
    guards = _recording.guards
    if guards is not None and (id(watched) not in guards or guards[id(watched)].target() is None):
        guards[id(watched)] = Guard(watched, _recording.on_death)


def _noting_getattribute(self: Watched, name: str) -> Any:
    # `isinstance` reads `__class__`, also while a guard is being made.
    if name != "__class__":
        _note(self)
    return object.__getattribute__(self, name)


@contextmanager
def recording(on_death: Callable[[Any], None]) -> Iterator[dict[int, Guard]]:
    """Collect a guard for each watched object that this thread touches, by its id.

    A trace can reach a module through any method or attribute, so every access has to be seen.
    The hook for that is in place only while some thread records, and costs nothing otherwise.
    """
    global _recordings
    outer = dict(vars(_recording))
    _recording.guards, _recording.on_death = {}, on_death
    with _lock:
        _recordings += 1
        Watched.__getattribute__ = _noting_getattribute  # type: ignore[method-assign,assignment]
    try:
        yield _recording.guards
    finally:
        vars(_recording).clear()
        vars(_recording).update(outer)
        with _lock:
            _recordings -= 1
            if not _recordings:
                del Watched.__getattribute__
