"""Timing the pairs at each size, dtype and layout."""

import itertools
import re
import time
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import burnish as bn
from calls.checks import check
from calls.pair import Pair
from calls.pairs import PAIRS
from calls.scope import DTYPES, LAYOUTS, Scope
from calls.sizes import SIZES
from calls.table import arrays
from rows import Row
from timing import Absent, Mismatch

SECONDS_PER_CASE = 0.003
# A long call is repeated, to at most this many samples, until it has had so much time.
SAMPLES, SECONDS_PER_LONG_CASE = 5, 0.02
# Some builds of PyTorch keep their idle threads spinning for 200 ms.
SETTLE_SECONDS = 0.25


@dataclass(frozen=True)
class Case:
    """One call, and the seconds that it takes on each side.

    It is `lazy` if ours gives a view or a constant where the peer writes the elements.
    """

    call: str
    size: str
    dtype: str
    layout: str
    lazy: bool
    ours: float
    peer: float

    @property
    def row(self) -> Row:
        return Row(f"{self.call}: {self.size} {self.dtype} {self.layout}", self.ours, self.peer)


@dataclass
class Results:
    cases: list[Case] = field(default_factory=list)
    # Each case whose sides disagreed or raised, and so was not timed, with the reason.
    failures: list[str] = field(default_factory=list)


def run(
    seed: int,
    pattern: str = "",
    sizes: Sequence[str] = SIZES,
    dtypes: Sequence[str] | None = None,
    layouts: Sequence[str] | None = None,
    one_in: int = 1,
) -> Results:
    """Time the calls in whose names `pattern` is found, in each of `dtypes` in each of `layouts`.

    With neither given, that is each dtype contiguous, and float32 in each layout. With `one_in`,
    the seed picks a sample of the calls.
    """
    torch.set_num_threads(bn.get_num_threads())
    pairs, results = [pair for pair in PAIRS if re.search(pattern, pair.name)], Results()
    pairs = pairs[seed % one_in :: one_in]
    for size, dtype in itertools.product(sizes, dtypes or (DTYPES[:1] if layouts else DTYPES)):
        scope = Scope(size, dtype, seed)
        for layout in layouts or (LAYOUTS[:1] if dtypes or dtype != DTYPES[0] else LAYOUTS):
            results.cases += _batch(pairs, scope, layout, results.failures)
    return results


def _batch(pairs: list[Pair], scope: Scope, layout: str, failures: list[str]) -> Iterator[Case]:
    """Time all of ours and then all of the peer's, so that neither's threads slow the other."""
    ready = []
    for pair in pairs:
        dtype = _dtype(pair, scope)
        if dtype is None or not scope.has_layout(pair, layout):
            continue
        ours, theirs = (scope.variables(pair, library, layout) for library in ("bn", pair.peer))
        try:
            lazy = check(pair, ours, theirs, scope.dtype)
        except Absent:
            continue
        except (Mismatch, bn.BurnishError) as error:
            failures.append(f"{pair.name}: {scope.size} {dtype} {layout}: {error}")
            continue
        ready.append((pair, dtype, lazy, ours, theirs))

    time.sleep(SETTLE_SECONDS)
    our_times = [_seconds(pair.ours, ours) for pair, _, _, ours, _ in ready]
    time.sleep(SETTLE_SECONDS)
    for (pair, dtype, lazy, _, theirs), seconds in zip(ready, our_times, strict=True):
        peer = _seconds(pair.peer_statement, theirs)
        yield Case(pair.name, scope.size, dtype, layout, lazy, seconds, peer)


def _dtype(pair: Pair, scope: Scope) -> str | None:
    """Return the case's dtype. A call that has no floats is timed once, along with float32."""
    drawn = [array.dtype for array in scope.drawn(pair).values()]
    if "dtype" in pair.names or scope.dtype in (arrays.real_part(each).name for each in drawn):
        return scope.dtype
    return None if scope.dtype != DTYPES[0] else "integer"


def _seconds(statement: str, variables: dict[str, Any]) -> float:
    """Return the least time that a call took, in samples that are long beside the clock's tick."""
    timer = timeit.Timer(statement, "global out", globals=variables)
    # Two, since one may be interrupted or may compile.
    samples = timer.repeat(2, 1)
    if min(samples) < SECONDS_PER_CASE / SAMPLES:
        calls = int(SECONDS_PER_CASE / SAMPLES / min(samples))
        return min(timer.repeat(SAMPLES, calls)) / calls
    while len(samples) < SAMPLES and sum(samples) < SECONDS_PER_LONG_CASE:
        samples.append(timer.timeit(1))
    return min(samples)
