"""Making batches on other threads, a bounded number ahead, and handing them over in order."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from burnish import random

_NAME = "burnish-loader"
AHEAD_PER_WORKER = 2
# How long leaving a loop waits for the samples that are being fetched. One that hangs must not
# hold up Ctrl-C.
PATIENCE_SECONDS = 1.0


class _Abandoned(BaseException):
    """Nobody wants the batch any more."""


# A compiled function is traced once for each generator that it draws from, so they are used again.
_spare_generators: list[random.Generator] = []


@contextmanager
def own_stream(seed: int) -> Iterator[None]:
    """Make `bn.random` a stream that starts from `seed`, for this thread and this block."""
    try:
        generator = _spare_generators.pop()
    except IndexError:
        generator = random.Generator()
    generator.seed(seed)
    try:
        with random._using(generator):
            yield
    finally:
        _spare_generators.append(generator)


def until(stop: threading.Event | None, items: Iterable[Any]) -> Iterator[Any]:
    """Yield `items`, but give up the batch that they are for once `stop` is set."""
    for item in items:
        if stop is not None and stop.is_set():
            raise _Abandoned
        yield item


def in_order(
    make: Callable[[int, threading.Event], Any], indices: Sequence[int], workers: int
) -> Generator[Any, None, None]:
    """Yield `make(index, stop)` for each index. An exception is raised in its batch's turn."""
    while indices:
        # A forked child has none of the workers, so it starts its own for what is left.
        indices = indices[(yield from _until_fork(make, indices, workers)) :]


def _until_fork(
    make: Callable[[int, threading.Event], Any], indices: Sequence[int], workers: int
) -> Generator[Any, None, int]:
    """Do `in_order` for as long as this is the same process, and return how many were yielded."""
    # It imports `logging`, which would slow `import burnish`.
    from concurrent import futures

    stop, waiting, process, done = threading.Event(), iter(indices), os.getpid(), 0
    pending: deque[futures.Future[Any]] = deque()
    pool = futures.ThreadPoolExecutor(workers, _NAME)

    def order(count: int) -> None:
        pending.extend(pool.submit(make, index, stop) for index in itertools.islice(waiting, count))

    try:
        order(AHEAD_PER_WORKER * workers)
        while pending and os.getpid() == process:
            # A wait with no end cannot be interrupted on Windows.
            while not pending[0].done():
                futures.wait([pending[0]], 0.2)
            batch = pending.popleft().result()
            order(1)
            yield batch
            done += 1
    finally:
        # In a child, the pool's locks may be held by threads that are gone.
        if os.getpid() == process:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)
            running = [future for future in pending if not future.cancelled()]
            late = futures.wait(running, PATIENCE_SECONDS).not_done
            # The collector may close an abandoned epoch on a worker, which cannot wait for itself.
            if not late and not threading.current_thread().name.startswith(_NAME):
                pool.shutdown()
    return done
