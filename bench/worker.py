"""A process that does the measuring, so that a crash or a hang costs only one network."""

import faulthandler
import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

from timing import Absent, Crashed, Mismatch

T = TypeVar("T")


class Worker:
    """Its process starts at the first call and again after a crash, with the variables of then."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def run(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Raise `Absent` and `Mismatch` as they are, and `Crashed` for any other failure."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_run, seconds, function, *arguments).result()
        except BrokenProcessPool:
            self.__exit__()
            raise Crashed(f"its process died, or took over {seconds:g} s") from None


def _run(seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return function(*arguments)
    except (Absent, Mismatch):
        raise
    except Exception as error:
        raise Crashed(f"{type(error).__name__}: {error}") from None
    finally:
        faulthandler.cancel_dump_traceback_later()
        # Libraries stay for good. Searching their objects after each network would take seconds.
        gc.collect()
        gc.freeze()
