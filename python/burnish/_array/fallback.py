"""Announcing work that leaves a GPU for the CPU."""

import functools
import inspect
import warnings
from collections.abc import Callable

from burnish import _core
from burnish._array.common import P, R, compiled, operation
from burnish._core import Tensor
from burnish._errors import BurnishError

_announced: set[str] = set()


def on_cpu(kind: str, x: Tensor) -> Tensor:
    """Return `x` on the CPU, for a `kind` of work that no GPU does.

    Eager code warns the first time that each kind moves a tensor. Under `jit`, `explain` shows it.
    """
    if x.device.kind == "cpu":
        return x
    if kind not in _announced and not _core.is_tracing():
        _announced.add(kind)
        warnings.warn(
            f"{kind} runs on the CPU, so tensors on {x.device} are copied there and back",
            RuntimeWarning,
            stacklevel=_depth_of_caller(),
        )
    return x.to("cpu")


def compiled_on_cpu(
    function: Callable[P, R], gather: Callable[[list[Tensor]], R] | None = None
) -> Callable[P, R]:
    """As `compiled`, for a function that calls `on_cpu`. On a GPU its Python runs, and can warn."""
    program, python = compiled(function, gather), operation(function)

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            is_on_cpu = args and isinstance(x := args[0], Tensor) and x.device.kind == "cpu"
        except BurnishError:
            # The function refuses a freed tensor in its own name.
            is_on_cpu = False
        return (program if is_on_cpu else python)(*args, **kwargs)

    return run


def _depth_of_caller() -> int:
    """Return the `stacklevel` at which `on_cpu` finds the first frame outside this package."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "burnish":
        frame, depth = frame.f_back, depth + 1
    return depth
