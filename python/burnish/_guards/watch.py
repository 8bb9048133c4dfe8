"""Watching one run of a function, through the profiler's hook."""

import gc
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Self

import numpy as np

from burnish._core import Tensor
from burnish._guards import known, threads
from burnish._guards.checks import GuardPlan, Guards
from burnish._guards.effects import Effect, advances, effects, rewrite, undo
from burnish._guards.reach import Reach
from burnish._guards.reads import NAMED
from burnish._guards.scopes import Scopes

_Hook = Callable[[FrameType, Any, Any], object]

_ENTROPY = "it draws from the operating system's randomness"

# The ids of the watches that have paused the garbage collector, whose finalizers would look like
# a part of the function.
_pausing: set[int] = set()


def _resume_in_child() -> None:
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)


class Watch:
    """Round one call of `function`, finds out whether a replay could stand for the next.

    `leaves` are the objects that the call is passed. Without `is_proving`, it looks only for
    effects, which is quicker, and gives no guards.
    """

    def __init__(
        self, function: object, leaves: Sequence[object], *, is_proving: bool = True
    ) -> None:
        # Why a replay would not be safe, and the same if the run certainly had an effect.
        self.unproved: str | None = None if is_proving else "no proof was asked for"
        self.impure: str | None = None
        self._roots = [function, *leaves]
        self._reach = Reach(is_proving=is_proving)
        self._scopes = Scopes(self._reach)
        self.workers = threads.Workers(self._reach)
        self._effects: list[Effect] = []
        self._plan: GuardPlan | None = None
        # The hook refers to the watch, and a cycle would keep all that was reached alive.
        self._hook: weakref.ref[_Hook] | None = None
        self._previous: Any = None
        self._saw_exit = False

    def __enter__(self) -> Self:
        self._previous = previous = sys.getprofile()
        # Before Python 3.12, cProfile's hook is native, and only its own method can put it back.
        if not (previous is None or callable(previous) or hasattr(previous, "enable")):
            self.unproved = "another profiler is running"
            return self
        sys.setprofile(None)
        try:
            if gc.isenabled():
                _pausing.add(id(self))
                gc.disable()
            self._safely(self._add_roots)
            hook = self._make_hook(previous if callable(previous) else None)
            self._hook = weakref.ref(hook)
            sys.setprofile(hook)
        except BaseException:
            self._restore()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._hook is None:
            return
        try:
            current = sys.getprofile()
            sys.setprofile(None)
            self._scopes.take_back()
            is_replaced = current is not None and current is not self._hook()
            if current is None or is_replaced or not self._saw_exit:
                self._reach.doubt("a debugger or a profiler hid a part of the call")
                self._previous = current if is_replaced else self._previous
            # The hook holds this frame, and a cycle would keep its callers' tensors alive.
            self._hook = current = None
            self._safely(self._conclude)
            self.unproved = self.impure or self.unproved or self._reach.unproved
        finally:
            self._restore()

    def reached(self, value: object) -> bool:
        """Return whether the guards pin this very object."""
        if self.unproved:
            return id(value) in self._reach.nodes
        return id(value) in self._planned().pinned

    def objects(self) -> list[Any]:
        """Return the objects that the function could get at, in the order that they were found."""
        return [node.target for node in self._reach.nodes.values()]

    def arrays(self) -> list[Any]:
        """Return the NumPy arrays that the function could read or write."""
        named = (node.target for node in self._reach.nodes.values() if node.use & NAMED)
        return [each for each in named if issubclass(type(each), np.ndarray)]

    def stored(self) -> list[Any]:
        """Return the values that the run has put outside itself."""
        places = (effect.place for effect in self._effects if effect.place is not None)
        return [value for node, read in places for value in read.added(node.target)]

    def replace_stored(self, replace: Callable[[Any], Any]) -> None:
        """Apply `replace` to each value in the places that the run has changed."""
        for effect in self._effects:
            if effect.place is not None:
                rewrite(*effect.place, replace)

    def look_for_all_writes(self) -> None:
        """Have it read even the largest arrays, before the run and after it."""
        self._reach.has_checksums = True

    def is_outdated(self) -> bool:
        """Return whether a Python value that the run could read has changed since."""
        nodes = (*self._scopes.namespaces.values(), *self._reach.nodes.values())
        return any(r.difference(n.target) is not None for n in nodes for r in n.reads.values())

    def undo(self) -> None:
        """Put back the Python values that the run has changed. Draws and iterators stay."""
        for effect in self._effects:
            if effect.place is not None:
                undo(*effect.place)

    def guards(self) -> Guards:
        assert self.unproved is None
        return Guards(self._planned())

    def _planned(self) -> GuardPlan:
        if self._plan is None:
            constants = [Tensor, *self._scopes.constants]
            self._plan = GuardPlan(self._roots, constants, self._reach, self._scopes)
        return self._plan

    def _resume_collector(self) -> None:
        if id(self) in _pausing:
            gc.enable()
            _pausing.discard(id(self))

    # Ctrl-C inside the hook removes the hook, and can keep `__exit__` from starting.
    __del__ = _resume_collector

    def _restore(self) -> None:
        self._resume_collector()
        previous, self._previous = self._previous, None
        if previous is None or callable(previous):
            sys.setprofile(previous)
        else:
            previous.enable()

    def _safely(self, step: Callable[..., None], *args: Any) -> None:
        """Take a step of the proof. Its failure, as when the stack is full, is not the call's."""
        try:
            step(*args)
        except Exception as error:
            self._reach.doubt(f"what it reads could not be followed ({error!r})")

    def _add_roots(self) -> None:
        # Methods can be put on `Tensor`, whose instances come from anywhere.
        if self._reach.is_proving:
            self._reach.add(Tensor, "Tensor")
        for at, root in enumerate(self._roots):
            self._reach.add(root, "an argument" if at else "the function")
        self._scopes.settle()

    def _conclude(self) -> None:
        for effect in effects(self._reach, self._scopes.namespaces.values()):
            self._effects.append(effect)
            self._reach.doubt(effect.words)
            if effect.is_certain:
                self.impure = self.impure or effect.words

    def _make_hook(self, previous: _Hook | None) -> _Hook:
        reach, suspended, calls = self._reach, self._reach.suspended, known.noted_calls()
        subjects = self._scopes.subjects
        # The globals that each code has run with, by its id. `Reach` keeps the code alive.
        seen: dict[int, dict[str, Any]] = {}
        # While something prints or imports: the frame, and the events of it that end that.
        quiet: FrameType | None = None
        endings: tuple[str, ...] = ()

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal quiet, endings
            if previous is not None:
                previous(frame, event, argument)
            if quiet is not None:
                if frame is quiet and event in endings:
                    quiet = None
            elif event == "call":
                if seen.get(id(frame.f_code)) is not frame.f_globals:
                    if self._is_quiet(frame):
                        quiet, endings = frame, ("return",)
                    else:
                        seen[id(frame.f_code)] = frame.f_globals
                if frame.f_code.co_name in threads.NAMES:
                    self._safely(self.workers.note, frame)
                if suspended and frame in suspended and not suspended[frame].is_foreign:
                    self.impure = self.impure or advances(suspended[frame])
            elif event == "c_call" and (call := calls.get(id(argument))):
                if call == "prints":
                    quiet, endings = frame, ("c_return", "c_exception")
                elif call == "draws":
                    self.impure = self.impure or _ENTROPY
                elif call == "keeps state":
                    name = f"{argument.__module__}.{argument.__name__}"
                    reach.doubt(f"it calls {name}, which keeps state")
                elif call == "reflects":
                    if id(frame.f_code) in subjects:
                        self._safely(self._scopes.reflect, frame, argument.__name__)
                elif reach.cycles and known.trust_in(known.module_name(frame.f_globals)) == "none":
                    # A `cycle` does not tell its position.
                    self.impure = self.impure or advances(reach.cycles[0])

        return hook

    def _is_quiet(self, frame: FrameType) -> bool:
        """Return whether to ignore all that a frame does. If not, snapshot what it may use."""
        code, module = frame.f_code, known.module_name(frame.f_globals)
        # An inner watch's own work is no part of the function, but what it watches is.
        if module.startswith(__package__) and code.co_name != "run_once":
            self._saw_exit |= code is Watch.__exit__.__code__
            if code is Guards.mismatch.__code__ or code is Guards.hold.__code__:
                self._reach.doubt("it replays another compiled function")
            return True
        if (module, code.co_name) == ("random", "seed") and frame.f_locals.get("a") is None:
            self.impure = self.impure or _ENTROPY
        trust = known.trust_in(module, code.co_name)
        if trust != "quiet":
            self._safely(self._scopes.enter, frame, module, trust)
        return trust == "quiet"
