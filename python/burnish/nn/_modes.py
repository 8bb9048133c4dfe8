"""Training and evaluation mode, for calls that overlap in time on one model.

Calls that want different modes take turns, a batch at a time, and the last call to end puts the
flags back. A loop of the user's own takes no turns, so a call that runs the model on its own
thread alone switches the flags for that thread alone.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

from burnish.nn import _training_flag
from burnish.nn._module import Module

_changed = threading.Condition()
_claims: list["Mode"] = []
# The claims that have a turn or wait for one, in the order in which they asked.
_queue: list["Mode"] = []


class Mode:
    """A claim on the mode of `modules`, for a `with` block. It is sure to hold within each `turn`.

    The modules in `kept` stay in the modes that they had before any call. With `private`, no other
    thread sees the mode. With `lends` too, one that `forward` hands work to does.
    """

    def __init__(
        self,
        modules: Iterable[Module],
        *,
        training: bool,
        kept: Iterable[Module] = (),
        private: bool = False,
        lends: bool = False,
    ) -> None:
        self._lends = private and lends
        self._is_private, self._privacy = private, ExitStack()
        self._roots, self._training = list(modules), training
        self._modules = {id(m): m for root in (*self._roots, *kept) for _, m in root._walk()}
        self._thread = threading.get_ident()
        self._is_running = self._is_set = False
        # The flags from before any call, and this one's own while another has displaced them.
        self._before: dict[int, bool] = {}
        self._displaced: dict[int, bool] | None = None

    def __enter__(self) -> Self:
        if self._is_private:
            with ExitStack() as stack:
                stack.enter_context(_training_flag.private(self._modules.values()))
                for root in self._roots:
                    root.train(self._training)
                self._privacy = stack.pop_all()
            return self
        with _changed:
            self._before = self._flags()
            for other in self._rivals(_claims):
                self._before |= {k: on for k, on in other._before.items() if k in self._modules}
            _claims.append(self)
        try:
            with self.turn():
                return self
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._privacy.close()
        with _changed:
            if self not in _claims:
                return
            _claims.remove(self)
            rivals = self._rivals(_claims)
            claimed = {key for other in rivals for key in other._modules}
            self._assign({key: on for key, on in self._before.items() if key not in claimed})
            for other in rivals:
                if other._is_set and not any(each._is_running for each in other._opponents(_queue)):
                    other._take_over()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other thread runs these modules in the other mode, and keep them out."""
        try:
            with _changed:
                _queue.append(self)
                while self._has_to_wait():
                    # A wait with no end cannot be interrupted on Windows.
                    _changed.wait(0.2)
                self._is_running = True
                self._take_over()
            with _training_flag.lent(self._roots) if self._lends else nullcontext():
                yield
        finally:
            with _changed:
                self._is_running = False
                if self in _queue:
                    _queue.remove(self)
                _changed.notify_all()

    def _has_to_wait(self) -> bool:
        if len(_queue) == 1:
            return False
        # Those who are queued may be waiting for an outer turn of this very thread.
        is_nested = any(other._is_running and other._thread == self._thread for other in _queue)
        ahead = [] if is_nested else _queue[: _queue.index(self)]
        return any(
            other._thread != self._thread and (other._is_running or other in ahead)
            for other in self._opponents(_queue)
        )

    def _take_over(self) -> None:
        if self._is_private or (self._is_set and self._displaced is None):
            return
        for other in self._rivals(_claims):
            if other._is_set and other._displaced is None:
                other._displaced = other._flags()
        flags, self._displaced = self._displaced, None
        if flags is None:
            switched = {id(module) for root in self._roots for _, module in root._walk()}
            self._assign({key: on for key, on in self._before.items() if key not in switched})
            for root in self._roots:
                root.train(self._training)
            self._is_set = True
        else:
            self._assign(flags)

    def _rivals(self, claims: list["Mode"]) -> list["Mode"]:
        keys = self._modules.keys()
        return [other for other in claims if other is not self and keys & other._modules.keys()]

    def _opponents(self, claims: list["Mode"]) -> list["Mode"]:
        return self._rivals([other for other in claims if other._training != self._training])

    def _flags(self) -> dict[int, bool]:
        return {key: module.training for key, module in self._modules.items()}

    def _assign(self, flags: dict[int, bool]) -> None:
        for key, on in flags.items():
            if self._modules[key].training != on:
                self._modules[key].training = on


@contextmanager
def in_mode(model: Module, *, training: bool, private: bool = False) -> Iterator[None]:
    """Hold the model in a mode, and afterwards give each module in it the one that it had."""
    with Mode([model], training=training, private=private) as mode, mode.turn():
        yield


def _forget_other_threads() -> None:
    global _changed
    _changed, thread = threading.Condition(), threading.get_ident()
    _training_flag.end_others_loans()
    _queue[:] = [claim for claim in _queue if claim._thread == thread]
    for claim in [claim for claim in _claims if claim._thread != thread]:
        claim.__exit__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
