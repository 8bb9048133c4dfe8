"""Learning-rate schedules: functions from the number of updates made so far to a rate."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any, overload

from burnish import _core
from burnish._base import _arguments
from burnish._base._devices import float64_device
from burnish._core import Tensor
from burnish._errors import ArgumentError

__all__ = ["cosine", "exponential", "step_decay"]

Schedule = Callable[[Tensor], Tensor | float]

# The arguments of each function below. "constant" stands for a plain number.
_ARGUMENTS = {
    "constant": ("lr",),
    "cosine": ("lr", "steps", "end", "warmup_steps"),
    "step_decay": ("lr", "step_size", "gamma", "warmup_steps"),
    "exponential": ("lr", "gamma", "warmup_steps"),
}


@dataclass(frozen=True, repr=False)
class Curve:
    """A schedule that `cosine`, `step_decay` or `exponential` returns.

    All are one formula: a warm-up, then half a cosine from `lr` to `end` times a power of `gamma`.
    An optimizer holds its numbers in a tensor, so one compiled step serves every curve.
    """

    _kind: str
    _lr: float
    _end: float
    _gamma: float = 1.0
    _steps: int = 1
    _step_size: int = 1
    _warmup_steps: int = 0

    @overload
    def __call__(self, step: Tensor) -> Tensor: ...
    @overload
    def __call__(self, step: int) -> float: ...
    def __call__(self, step: Tensor | int) -> Tensor | float:
        count = _core.asarray(step, device=None if isinstance(step, Tensor) else "cpu")
        device = float64_device(count.device)
        rate = evaluate(_core.asarray(pack(self), _core.float64, device=device), count.to(device))
        if isinstance(step, Tensor):
            return _core.asarray(rate, _core.float32, device=step.device)
        if count.ndim:
            return _core.asarray(rate, _core.float32, device=_core.default_device())
        return float(rate)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value}" for name, value in arguments(self).items())
        return f"{self._kind}({shown})"


def cosine(lr: float, steps: int, *, end: float = 0.0, warmup_steps: int = 0) -> Curve:
    """Return a schedule that rises from 0 to `lr`, then falls along half a cosine to `end`.

    It is called with the number of updates made so far, and gives a float for an int and a
    tensor for a tensor. `steps` includes the warm-up; after it the rate stays at `end`.

    >>> schedule = optim.cosine(0.1, 110, warmup_steps=10)
    >>> [round(schedule(step), 6) for step in (0, 5, 10, 60, 110, 500)]
    [0.0, 0.05, 0.1, 0.05, 0.0, 0.0]
    """
    schedule = replace(
        _flat("cosine", lr, warmup_steps),
        _steps=_count("cosine", "steps", steps, low=1),
        _end=_arguments.real("cosine", "end", end),
    )
    if warmup_steps >= steps:
        raise ArgumentError(
            "cosine",
            f"steps includes the warm-up, so it must exceed {warmup_steps}, got {steps}",
            {"steps": steps, "warmup_steps": warmup_steps},
        )
    return schedule


def step_decay(lr: float, step_size: int, gamma: float = 0.1, *, warmup_steps: int = 0) -> Curve:
    """Return a schedule that rises from 0 to `lr`, then shrinks by `gamma` every `step_size`.

    It counts updates, not epochs. The first `step_size` of them begin after the warm-up.

    >>> schedule = optim.step_decay(1.0, 2, 0.5)
    >>> [schedule(step) for step in range(6)]
    [1.0, 1.0, 0.5, 0.5, 0.25, 0.25]
    """
    return replace(
        _flat("step_decay", lr, warmup_steps),
        _step_size=_count("step_decay", "step_size", step_size, low=1),
        _gamma=_arguments.real("step_decay", "gamma", gamma),
    )


def exponential(lr: float, gamma: float, *, warmup_steps: int = 0) -> Curve:
    """Return a schedule that rises from 0 to `lr`, then is multiplied by `gamma` at each update.

    With `gamma=1` it is a warm-up to a constant rate.

    >>> schedule = optim.exponential(1.0, 0.5, warmup_steps=2)
    >>> [schedule(step) for step in range(5)]
    [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    gamma = _arguments.real("exponential", "gamma", gamma)
    return replace(_flat("exponential", lr, warmup_steps), _gamma=gamma)


BY_NAME: dict[str, Callable[..., Curve]] = {
    function.__name__: function for function in (cosine, step_decay, exponential)
}


def _flat(kind: str, lr: float, warmup_steps: int) -> Curve:
    lr = _arguments.real(kind, "lr", lr)
    return Curve(kind, lr, lr, _warmup_steps=_count(kind, "warmup_steps", warmup_steps, low=0))


def _count(op: str, name: str, value: int, *, low: int) -> int:
    count = _arguments.integer(op, name, value, low=low)
    if count >= 2**63:
        raise ArgumentError(op, f"{name} must be below 2**63, got {count}", {name: count})
    return count


def arguments(curve: Curve) -> dict[str, Any]:
    """Return what `BY_NAME[curve._kind]` makes `curve` from."""
    return {name: getattr(curve, f"_{name}") for name in _ARGUMENTS[curve._kind]}


def scaled(lr: float | Curve, factor: float) -> float | Curve:
    """Return the rate that is `factor` times `lr` at every step."""
    if isinstance(lr, Curve):
        return replace(lr, _lr=lr._lr * factor, _end=lr._end * factor)
    return lr * factor


def pack(lr: float | Curve) -> list[float]:
    """Return the numbers from which `evaluate` computes `lr`."""
    kind, *numbers = astuple(lr if isinstance(lr, Curve) else Curve("constant", lr, lr))
    return [list(_ARGUMENTS).index(kind), *numbers]


def unpack(numbers: list[float]) -> float | Curve:
    """Undo `pack`."""
    kind, lr, end, gamma, *counts = numbers
    return Curve(list(_ARGUMENTS)[int(kind)], lr, end, gamma, *map(int, counts)) if kind else lr


def evaluate(numbers: Tensor, step: Tensor) -> Tensor:
    """Return the rate after `step` updates, in the dtype of `numbers`."""
    lr, end, gamma, steps, step_size, warmup = (numbers[i] for i in range(1, 7))
    step = step.astype(numbers.dtype)
    since = _core.maximum(step - warmup, 0)
    progress = _core.minimum(since / _core.maximum(steps - warmup, 1), 1)
    falling = end + (lr - end) * (0.5 + 0.5 * _core.cos(math.pi * progress))
    decayed = falling * gamma ** _core.floor(since / step_size)
    return _core.where(step < warmup, lr * step / _core.maximum(warmup, 1), decayed)
