"""Holding Ctrl-C and SIGTERM back until the run is in a state that can be saved."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupts:
    """While `held`, either signal raises `KeyboardInterrupt`, but only inside `allowing`.

    A second Ctrl-C raises at once. A second SIGTERM does not, since a scheduler and a launcher
    may each send one.
    """

    def __init__(self) -> None:
        self.ctrl_c_count = 0
        self._is_terminated = self._is_allowed = False

    @property
    def is_pending(self) -> bool:
        return self._is_terminated or self.ctrl_c_count > 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take over from the default handlers. A handler of the user's stays in charge."""
        is_main = threading.current_thread() is threading.main_thread()
        taken = [n for n, usual in _DEFAULTS.items() if is_main and signal.getsignal(n) is usual]
        try:
            for number in taken:
                signal.signal(number, self)
            yield
        except KeyboardInterrupt:
            if not self._is_terminated:
                raise
        finally:
            _hand_back(taken)
        if self._is_terminated:
            _terminate()
        if self.ctrl_c_count:
            raise KeyboardInterrupt

    def allowing(self, action: Callable[[], _T]) -> _T:
        """Do something that may take long, and that the caller can undo."""
        try:
            self._is_allowed = True
            if self.is_pending:
                raise KeyboardInterrupt
            return action()
        finally:
            self._is_allowed = False

    def __call__(self, number: int, frame: object) -> None:
        was_pending = self.is_pending
        self._is_terminated |= number == signal.SIGTERM
        self.ctrl_c_count += number == signal.SIGINT
        if self.ctrl_c_count > 1 or (self._is_allowed and not was_pending):
            raise KeyboardInterrupt


def _hand_back(numbers: list[signal.Signals]) -> None:
    for number in numbers:
        if isinstance(signal.getsignal(number), Interrupts):
            signal.signal(number, _DEFAULTS[number])


def _terminate() -> NoReturn:
    """End the process as SIGTERM would have, so that whoever sent it sees the usual status."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    signal.raise_signal(signal.SIGTERM)
    # The first process of a container is immune to that.
    raise SystemExit(128 + signal.SIGTERM)


# A worker that a run forks has no run to save, and has to end when its pool terminates it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _hand_back(list(_DEFAULTS)))
