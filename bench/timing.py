"""Comparing and timing the sides of a workload."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

SECONDS_PER_ROUND = 0.15
# Idle threads spin for a while, in some libraries for 0.2 s. They count as asleep once the process
# has done nearly nothing for this long, which is more than a tick of the scheduler.
SETTLE_SECONDS = 0.012
# As a share of the largest result. Two right answers in bfloat16 may differ in their last bit.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-7}


class Mismatch(Exception):
    """Two sides did not compute the same numbers."""


class SomeDiffer(Mismatch):
    """Its arguments are what differed, and the results of the rest of the work."""


class Absent(Exception):
    """A side cannot run here, for the reason that is given."""


class Crashed(Exception):
    """A new process failed."""


@dataclass(frozen=True)
class Side:
    """A workload, ready to run in one library on one device."""

    call: Callable[[], Any]
    # Given the latest result, waits for all the work that has been queued.
    wait: Callable[[Any], object]
    read: Callable[[Any], npt.NDArray[np.float32]]

    def result(self) -> npt.NDArray[np.float32]:
        return self.read(self.call())

    def time(self, calls: int) -> float:
        """Return the seconds that a call takes, on a device that was idle and is idle again."""
        call, start = self.call, time.perf_counter()
        for _ in range(calls - 1):
            call()
        self.wait(call())
        return (time.perf_counter() - start) / calls


def compare(ours: npt.ArrayLike, theirs: npt.ArrayLike, dtype: str) -> None:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise Mismatch(f"the results have shapes {ours.shape} and {theirs.shape}")
    error, allowed = np.abs(ours - theirs).max(), TOLERANCES[dtype] * np.abs(theirs).max()
    # Written so that NaN and infinity fail.
    if not error <= allowed < np.inf:
        raise Mismatch(f"the results differ by {error:.3g}, and {allowed:.3g} is allowed")


def in_new_process(script: str, arguments: list[str], variables: dict[str, str]) -> Any:
    """Run a script with more environment variables, and return its last line, which is JSON."""
    command = [sys.executable, script, *arguments]
    child = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE)
    if child.returncode:
        raise Crashed(f"its process ended with status {child.returncode}")
    return json.loads(child.stdout.splitlines()[-1])


def settle() -> None:
    """Wait until this process's other threads sleep, or for half a second if they never do."""
    for _ in range(40):
        start = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - start < 1e-3:
            return


def take_turns(
    sides: Sequence[Side], rounds: int, seconds: float | None = None
) -> list[list[float]]:
    """Return, for each side, the seconds that a call took in each round of about `seconds`."""
    calls = [_calls_per_round(side, seconds or SECONDS_PER_ROUND) for side in sides]
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, count, own in zip(sides, calls, times, strict=True):
            settle()
            # This wakes the threads and fills the caches, which a long call does not notice.
            if count > 1:
                side.time(1)
            own.append(side.time(count))
    return times


def _calls_per_round(side: Side, seconds: float) -> int:
    settle()
    calls = 1
    while (taken := side.time(calls) * calls) < seconds / 2:
        calls = min(8 * calls, math.ceil(0.7 * calls * seconds / taken))
    return calls
