"""Making batches on other threads, a bounded number ahead, and handing them over in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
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
    outer, random._local.generator = random._local.generator, generator
    try:
        yield
    finally:
        random._local.generator = outer
        _spare_generators.append(generator)


def until(stop: threading.Event | None, items: Iterable[Any]) -> Iterator[Any]:
    """Yield `items`, but give up the batch that they are for once `stop` is set."""
    for item in items:
        if stop is not None and stop.is_set():
            raise _Abandoned
        yield item


def in_order(
    make: Callable[[int, threading.Event], Any], indices: Iterable[int], workers: int
) -> Generator[Any, None, None]:
    """Yield `make(index, stop)` for each index. An exception is raised in its batch's turn."""
    # It imports `logging`, which would slow `import burnish`.
    from concurrent import futures

    stop, waiting = threading.Event(), iter(indices)
    pending: deque[futures.Future[Any]] = deque()
    pool = futures.ThreadPoolExecutor(workers, _NAME)

    def order(count: int) -> None:
        pending.extend(pool.submit(make, index, stop) for index in itertools.islice(waiting, count))

    try:
        order(AHEAD_PER_WORKER * workers)
        while pending:
            # A wait with no end cannot be interrupted on Windows.
            while not pending[0].done():
                futures.wait([pending[0]], 0.2)
            batch = pending.popleft().result()
            order(1)
            yield batch
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
        late = futures.wait([f for f in pending if not f.cancelled()], PATIENCE_SECONDS).not_done
        # The collector may close an abandoned epoch on a worker, which cannot wait for itself.
        if not late and not threading.current_thread().name.startswith(_NAME):
            pool.shutdown()
