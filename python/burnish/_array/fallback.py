"""Announcing work that leaves a GPU for the CPU."""

import inspect
import warnings

from burnish import _core
from burnish._core import Tensor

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


def _depth_of_caller() -> int:
    """Return the `stacklevel` at which `on_cpu` finds the first frame outside this package."""
    frame, depth = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] == "burnish":
        frame, depth = frame.f_back, depth + 1
    return depth
