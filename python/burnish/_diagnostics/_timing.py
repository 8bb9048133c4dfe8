"""`benchmark`: timing a whole call."""

import time
from collections.abc import Callable
from typing import NamedTuple

from burnish import _core
from burnish._base import _arguments
from burnish._errors import TraceError

__all__ = ["benchmark"]

# Calls are timed in runs of at least this long, so that a GPU's queue stays full.
_SHORTEST_ROUND = 0.01


def show_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


class Timing(NamedTuple):
    """Seconds for one call: the median, the quartiles around it, and the very first call."""

    median: float
    low: float
    high: float
    first: float
    calls: int

    def __str__(self) -> str:
        median, low, high, first = map(show_seconds, self[:4])
        return f"{median} a call (quartiles {low} to {high}, {self.calls} calls); first {first}"


def benchmark(
    f: Callable[..., object], /, *args: object, warmup: int = 3, rounds: int = 15
) -> Timing:
    """Time `f(*args)`, such as a model's forward pass or a training step, and its queued work.

    After a first call and `warmup` more, it times `rounds` runs of calls, each of 10 ms or more.
    The calls are real: a training step trains.

    >>> timing = bn.benchmark(bn.jit(nn.Linear(4, 2)), bn.ones((8, 4)), rounds=3)
    >>> 0 < timing.low <= timing.median <= timing.high
    True
    """
    import statistics

    warmup = _arguments.integer("benchmark", "warmup", warmup, low=0)
    rounds = _arguments.integer("benchmark", "rounds", rounds, low=2)
    if _core.is_tracing():
        raise TraceError("benchmark", "nothing runs while tracing; call it outside jit")

    def seconds(calls: int) -> float:
        _core.synchronize_all()
        start = time.perf_counter()
        for _ in range(calls):
            f(*args)
        _core.synchronize_all()
        return time.perf_counter() - start

    first = seconds(1)
    seconds(warmup)
    calls = 1
    while (taken := seconds(calls)) < _SHORTEST_ROUND:
        calls *= 2
    times = [taken / calls, *(seconds(calls) / calls for _ in range(rounds - 1))]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, low, high, first, rounds * calls)
