"""Functions whose Python runs once, and then stands for any number of runs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from burnish._errors import TraceError
from burnish._guards.watch import Watch

_R = TypeVar("_R")


def run_once(op: str, watch: Watch, function: Callable[..., _R], args: Sequence[object]) -> _R:
    """Call `function` under `watch`, and raise if it has an effect that no graph can hold."""
    watch.look_for_all_writes()
    try:
        with watch:
            result = function(*args)
    finally:
        # A traced tensor that was left in an attribute would break every later call.
        watch.undo()
    if watch.impure:
        remedy = (
            "draw from bn.random, or pass the numbers in as a tensor"
            if watch.impure.startswith("it draws")
            else "do that outside, or keep the state in a tensor and assign to it"
        )
        reason = f"the function's Python runs only once, to be traced, but {watch.impure}"
        raise TraceError(op, f"{reason}; {remedy}", {"effect": watch.impure})
    return result
