"""Learning-rate schedules: functions from the number of updates made so far to a rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import overload

from burnish import _arguments, _core
from burnish._core import Tensor
from burnish._devices import double_device
from burnish._errors import ArgumentError

Schedule = Callable[[Tensor], Tensor | float]


@dataclass(frozen=True, repr=False)
class Cosine:
    """The schedule that `cosine` returns."""

    lr: float
    steps: int
    end: float
    warmup_steps: int

    @overload
    def __call__(self, step: Tensor) -> Tensor: ...
    @overload
    def __call__(self, step: int) -> float: ...
    def __call__(self, step: Tensor | int) -> Tensor | float:
        count = _core.asarray(step, device=None if isinstance(step, Tensor) else "cpu")
        device = double_device(count.device)
        rate = evaluate(_core.asarray(pack(self), _core.float64, device=device), count.to(device))
        if isinstance(step, Tensor):
            return _core.asarray(rate, _core.float32, device=step.device)
        if count.ndim:
            return _core.asarray(rate, _core.float32, device=_core.default_device())
        return float(rate)

    def __repr__(self) -> str:
        return f"cosine({self.lr}, {self.steps}, end={self.end}, warmup_steps={self.warmup_steps})"


def cosine(lr: float, steps: int, *, end: float = 0.0, warmup_steps: int = 0) -> Cosine:
    """Return a schedule that rises from 0 to `lr`, then falls along half a cosine to `end`.

    It is called with the number of updates made so far, and gives a float for an int and a
    tensor for a tensor. `steps` includes the warm-up; after it the rate stays at `end`.

    >>> schedule = optim.cosine(0.1, 110, warmup_steps=10)
    >>> [round(schedule(step), 6) for step in (0, 5, 10, 60, 110, 500)]
    [0.0, 0.05, 0.1, 0.05, 0.0, 0.0]
    """
    schedule = Cosine(
        _arguments.real("cosine", "lr", lr),
        _arguments.integer("cosine", "steps", steps, low=1),
        _arguments.real("cosine", "end", end),
        _arguments.integer("cosine", "warmup_steps", warmup_steps, low=0),
    )
    if warmup_steps >= steps:
        raise ArgumentError(
            "cosine",
            f"steps includes the warm-up, so it must exceed {warmup_steps}, got {steps}",
            {"steps": steps, "warmup_steps": warmup_steps},
        )
    return schedule


# An optimizer holds its rate as four numbers in a tensor, and always runs the one formula below
# on them: a constant is a cosine that ends where it starts, marked by having no steps. So a
# compiled step serves every constant and every cosine.


def pack(lr: float | Cosine) -> list[float]:
    """Return the numbers from which `evaluate` computes `lr`."""
    if isinstance(lr, Cosine):
        return [lr.lr, lr.steps, lr.end, lr.warmup_steps]
    return [lr, 0, lr, 0]


def unpack(numbers: list[float]) -> float | Cosine:
    """Undo `pack`."""
    lr, steps, end, warmup_steps = numbers
    return Cosine(lr, int(steps), end, int(warmup_steps)) if steps else lr


def evaluate(numbers: Tensor, step: Tensor) -> Tensor:
    """Return the rate after `step` updates, in the dtype of `numbers`."""
    lr, steps, end, warmup = (numbers[i] for i in range(4))
    step = step.astype(numbers.dtype)
    progress = _core.minimum((step - warmup) / _core.maximum(steps - warmup, 1), 1)
    falling = end + (lr - end) * (0.5 + 0.5 * _core.cos(math.pi * progress))
    return _core.where(step < warmup, lr * step / _core.maximum(warmup, 1), falling)
