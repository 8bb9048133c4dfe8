"""The bounded queue of requests, and the thread that takes batches from it."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from burnish._errors import Overloaded
from burnish.serve._future import Answer, Stopped
from burnish.serve._runner import log


class Request(Protocol):
    """Some rows of work. Only those of one `kind` can be joined."""

    kind: Hashable
    rows: int


class Runner(Protocol):
    """What does the work, on the scheduler's thread."""

    def capacity(self, kind: Hashable) -> int:
        """Return how many rows a batch may have."""

    def run(self, batch: list[Any]) -> Iterable[Any]:
        """Yield each request's outputs, or else its exception."""


class _Group:
    """The waiting requests of one kind, oldest first, with the time at which each came."""

    __slots__ = ("arrivals", "rows")

    def __init__(self) -> None:
        self.arrivals: dict[Answer, float] = {}
        self.rows = 0


class Scheduler:
    """Gathers requests by size and by waiting time. An answer is `finish` of its outputs."""

    def __init__(
        self,
        op: str,
        runner: Runner,
        max_wait_ms: float,
        max_queue_size: int,
        finish: Callable[[Any], Any],
    ) -> None:
        self._op, self._runner, self._finish = op, runner, finish
        self._wait, self._bound = max_wait_ms / 1000, max_queue_size
        self._closed = False
        self._reset()
        _schedulers[self] = None

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._requests: dict[Answer, Request] = {}
        self._groups: dict[Hashable, _Group] = {}
        self._thread: threading.Thread | None = None

    def count_waiting(self) -> int:
        """Return how many requests are in the queue, which those that are running have left."""
        return len(self._requests)

    def check_room(self) -> None:
        """Raise if a request would be refused now."""
        if self._closed:
            raise Stopped(self._op, "the batcher is closed; make a new one")
        if len(self._requests) >= self._bound:
            reason = f"the queue is full, with {self._bound} requests waiting; try again later"
            raise Overloaded(self._op, reason, {"max_queue_size": self._bound})

    def submit(self, request: Request, *, is_sequel: bool = False) -> Answer:
        """Queue a request, without ever waiting for room. There is always room for a sequel."""
        answer = Answer(self._withdraw)
        with self._changed:
            if not is_sequel:
                self.check_room()
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="burnish-batcher", daemon=True)
                thread.start()
                self._thread = thread
            group = self._groups.setdefault(request.kind, _Group())
            self._requests[answer] = request
            group.arrivals[answer] = time.monotonic()
            group.rows += request.rows
            if len(group.arrivals) == 1 or self._is_urgent() or self._is_full(request.kind):
                self._changed.notify()
        return answer

    def hurry(self) -> None:
        """From now on, let no request wait for others."""
        with self._changed:
            self._wait = 0
            self._changed.notify()

    def stop(self) -> None:
        """Refuse new requests. The thread ends once it has answered the others."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def close(self) -> None:
        """Stop, and wait for the thread, unless this is a callback on that very thread."""
        self.stop()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _is_urgent(self) -> bool:
        """Whether no more can come, so that waiting gains nothing."""
        return self._closed or len(self._requests) >= self._bound

    def _is_full(self, kind: Hashable) -> bool:
        return self._groups[kind].rows >= self._runner.capacity(kind)

    def _withdraw(self, answer: Answer) -> None:
        with self._changed:
            if answer in self._requests:
                self._remove(answer)

    def _remove(self, answer: Answer) -> Request | None:
        """Take a request out of the queue, and return it unless it was cancelled."""
        request = self._requests.pop(answer)
        group = self._groups[request.kind]
        del group.arrivals[answer]
        group.rows -= request.rows
        if not group.arrivals:
            del self._groups[request.kind]
        return request if answer.set_running_or_notify_cancel() else None

    def _work(self) -> None:
        while (batch := self._next_batch()) is not None:
            if batch:
                self._answer(batch)
            # Or an idle batcher would hold its last inputs and results.
            del batch

    def _next_batch(self) -> dict[Answer, Request] | None:
        """Wait until a batch is due and return it, or `None` once there will be no more."""
        with self._changed:
            while self._groups or not self._closed:
                if not self._groups:
                    self._changed.wait()
                    continue
                answer, oldest = next(iter(self._requests.items()))
                left = self._groups[oldest.kind].arrivals[answer] + self._wait - time.monotonic()
                # An overdue request goes before a full batch, so a rare shape is never starved.
                if left <= 0 or self._is_urgent() or self._is_full(oldest.kind):
                    return self._take(oldest.kind)
                if full := list(filter(self._is_full, self._groups)):
                    return self._take(full[0])
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
        return None

    def _take(self, kind: Hashable) -> dict[Answer, Request]:
        batch: dict[Answer, Request] = {}
        room = self._runner.capacity(kind)
        while kind in self._groups:
            answer = next(iter(self._groups[kind].arrivals))
            if batch and self._requests[answer].rows > room:
                break
            if request := self._remove(answer):
                batch[answer] = request
                room -= request.rows
        return batch

    def _answer(self, batch: dict[Answer, Request]) -> None:
        for answer, outcome in zip(batch, self._runner.run(list(batch.values())), strict=True):
            try:
                if isinstance(outcome, BaseException):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(self._finish(outcome))
            except BaseException as error:
                # A future lets `SystemExit` and its like out of a callback.
                if answer.done():
                    log.exception("a callback of a request raised")
                else:
                    answer.set_exception(error)


# Oldest first.
_schedulers: weakref.WeakKeyDictionary[Scheduler, None] = weakref.WeakKeyDictionary()


@atexit.register
def _close_all() -> None:
    # The threads are daemons, since Python waits for any other before it calls this.
    schedulers = list(_schedulers)
    for scheduler in schedulers:
        scheduler.hurry()
    # A batcher's function may submit to one that was made before it.
    for scheduler in reversed(schedulers):
        scheduler.close()


def _reset_all() -> None:
    # A child has none of the threads, and the parent answers what was waiting.
    for scheduler in _schedulers:
        scheduler._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
