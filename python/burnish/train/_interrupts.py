"""Holding Ctrl-C back until the run is in a state that can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")


class Interrupts:
    """While `held`, the first Ctrl-C is raised only inside `allowing`, and a second at once."""

    def __init__(self) -> None:
        self.count = 0
        self._is_allowed = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take over from Python's own handler. A handler of the user's stays in charge."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.count:
            raise KeyboardInterrupt

    def allowing(self, action: Callable[[], _T]) -> _T:
        """Do something that may take long, and that the caller can undo."""
        try:
            self._is_allowed = True
            if self.count:
                raise KeyboardInterrupt
            return action()
        finally:
            self._is_allowed = False

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        if self.count > 1 or self._is_allowed:
            raise KeyboardInterrupt
