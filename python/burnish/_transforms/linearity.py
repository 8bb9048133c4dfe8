"""Checking that a `custom_vjp` rule is linear, as forward mode needs in order to transpose it."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from burnish import _core
from burnish._array.common import widened
from burnish._core import Tensor

# Multiplying by a power of two is exact, so rounding cannot make a linear rule fail on it.
_GAIN = -1024.0
_TOLERANCE = 1 / 32
# What a rule that works in float16 may lose of a small result.
_UNDERFLOW = 2.0**-20
_REASON = (
    "the backward function of a custom_vjp is not linear in its cotangent, so it has no forward "
    "mode; use vjp, grad or jacrev"
)


class _Transposing(threading.local):
    is_on = False


_transposing = _Transposing()


@contextmanager
def transposing() -> Iterator[None]:
    """Have the rules that run inside checked."""
    before, _transposing.is_on = _transposing.is_on, True
    try:
        yield
    finally:
        _transposing.is_on = before


def pulled(rule: Callable[[list[Tensor]], list[Any]], cotangents: list[Tensor]) -> list[Any]:
    """Return `rule(cotangents)`, whose entries may be `None`. If need be, check the rule too."""
    gradients = rule(cotangents)
    if not _transposing.is_on:
        return gradients
    first, second = ([_probe(c, phase) for c in cotangents] for phase in (1.0, 4.0))
    scaled = [x * _GAIN if x.dtype.kind == "f" else x for x in first]
    summed = [x + y if x.dtype.kind == "f" else x for x, y in zip(first, second, strict=True)]
    rows = zip(gradients, *map(rule, (first, second, scaled, summed)), strict=True)
    # The transposed program keeps a check only if a tangent's way leads through it.
    anchor = sum(c.sum().to(cotangents[0].device) for c in cotangents if c.dtype.kind == "f")
    return [None if given is None else _checked(given, anchor, *rest) for given, *rest in rows]


def _probe(like: Tensor, phase: float) -> Tensor:
    """Return a cotangent of both signs and many sizes, without a draw from the random stream."""
    if like.dtype.kind != "f":
        return like
    steps = _core.arange(like.size, dtype=_core.float32, device=like.device)
    return _core.sin(steps * math.sqrt(5 + phase) + phase).reshape(like.shape).astype(like.dtype)


def _checked(given: Any, anchor: Any, *results: Any) -> Tensor:
    gradient = _core.asarray(given)
    first, second, scaled, summed = (
        widened(_core.stop_gradient(_core.asarray(x, device=gradient.device))) for x in results
    )
    if not first.size:
        return gradient
    sizes = abs(first) + abs(second)
    slack = _TOLERANCE * _core.where(_core.isfinite(sizes), sizes, 0).max()
    # A sum may cancel to nothing but its rounding errors, so it gets an absolute allowance too.
    is_off = _exceeds(scaled / _GAIN - first, slack + _UNDERFLOW)
    is_off = is_off | _exceeds(summed - first - second, slack + _TOLERANCE)
    never = _core.require("jvp", ~is_off, _REASON) != 0
    return _core.where(
        never, _core.asarray(anchor, gradient.dtype, device=gradient.device), gradient
    )


def _exceeds(error: Tensor, slack: Tensor) -> Tensor:
    """Overflow says nothing about linearity."""
    return (_core.isfinite(error) & (abs(error) > slack)).any()
