"""The future that a request is answered through."""

import os
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from burnish._errors import ArgumentError


class Stopped(ArgumentError, RuntimeError):
    """No thread will do the work. An executor's callers catch `RuntimeError`."""


class Answer(Future[Any]):
    """A `Future` that can be awaited, and that gives up its place in the queue when cancelled."""

    def __init__(self, withdraw: Callable[["Answer"], None]) -> None:
        super().__init__()
        self._withdraw = withdraw
        self._process = os.getpid()

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled:
            self._withdraw(self)
        return cancelled

    def result(self, timeout: float | None = None) -> Any:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._awaited().__await__()

    async def _awaited(self) -> Any:
        # Not `asyncio.wrap_future`, which never wakes if the model raises `StopIteration`.
        import asyncio

        self._check_process()
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            # The loop may have been closed meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(done.set)

        self.add_done_callback(wake)
        try:
            await done.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def _check_process(self) -> None:
        if self._process != os.getpid() and not self.done():
            reason = "a request from before a fork is answered only in the parent; submit it again"
            raise Stopped("Batcher", reason)
