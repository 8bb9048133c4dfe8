"""The three transforms behind `burnish.fft`: of complex signals, of real ones, and to real ones."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import (
    along,
    axis_index,
    check_choice,
    integers,
    natural,
    tensor,
    widened,
)
from burnish._array.fallback import on_cpu
from burnish._array.padding import padded
from burnish._base._sizes import is_always, is_free
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _Ints

Norm = Literal["backward", "ortho", "forward"] | None
# An axis, and the length of the signal along it.
Step = tuple[int, int]


def one_length(n: int | None) -> tuple[int] | None:
    """Return the `s` that stands for the `n` of a transform along one axis."""
    return None if n is None else (natural("n", n, low=1),)


def _steps(x: Tensor, s: _Ints | None, axes: _Ints | None, halved: bool = False) -> list[Step]:
    """Return the steps for `s` and `axes`. If `halved`, the last axis holds half a spectrum."""
    lengths = None if s is None else integers(s)
    if axes is None:
        axes = range(x.ndim) if lengths is None else range(-len(lengths), 0)
    places = [axis_index(axis, x.ndim) for axis in integers(axes)]
    if lengths is None:
        steps = [(axis, x.shape[axis]) for axis in places]
        if halved and steps:
            steps[-1] = (places[-1], 2 * (x.shape[places[-1]] - 1))
    elif len(lengths) != len(places) or any(n < 1 and n != -1 for n in lengths):
        reason = (
            f"s must have a positive length or -1 for each of {len(places)} axes, got {lengths}"
        )
        raise ArgumentError("", reason, {"s": lengths})
    else:
        steps = [(a, x.shape[a] if n == -1 else n) for a, n in zip(places, lengths, strict=True)]
    for axis, n in steps:
        if n < 1:
            reason = (
                f"expected a signal of at least 1 point, got none along axis {axis} of {x.shape}"
            )
            raise ShapeError("", f"{reason}; give its length", {"shape": x.shape, "axis": axis})
    return steps


def _last(x: Tensor, steps: list[Step]) -> Step:
    if not steps:
        reason = f"expected an axis to transform, got none of shape {x.shape}"
        raise ShapeError("", reason, {"shape": x.shape})
    return steps[-1]


def _factor(steps: list[Step], norm: Norm, inverse: bool) -> float:
    norm = "backward" if norm is None else norm
    check_choice("norm", norm, ("backward", "ortho", "forward"))
    factor = 1 / math.prod(n for _, n in steps)
    if norm == "ortho":
        return math.sqrt(factor)
    return factor if inverse == (norm == "backward") else 1


def _fitted(x: Tensor, axis: int, n: int) -> Tensor:
    """Return `x` cut or padded with zeros to length `n`."""
    if is_free(missing := n - x.shape[axis]) or missing <= 0:
        x = x[along(axis, slice(n))]
        if is_always(missing := n - x.shape[axis], 0):
            return x
    return padded(x, axis, (0, missing), "constant")


def _transformed(x: Tensor, steps: list[Step], inverse: bool) -> Tensor:
    for axis, n in steps:
        x = _core.fourier(_fitted(x, axis, n).swapaxes(axis, -1), inverse).swapaxes(axis, -1)
    return x


def _scaled(x: Tensor, factor: float) -> Tensor:
    if is_always(factor, 1):
        return x
    # A complex product would turn an infinity in one part into NaN in the other.
    return _core.complex(x.real * factor, x.imag * factor) if x.dtype.kind == "c" else x * factor


def of_complex(
    given: object, s: _Ints | None, axes: _Ints | None, norm: Norm, *, inverse: bool
) -> Tensor:
    """Return the whole spectrum of any signal."""
    x = tensor(given)
    steps = _steps(x, s, axes)
    factor = _factor(steps, norm, inverse)
    if not steps:
        return x.astype(_core.result_type(widened(x), _core.complex64))
    spectrum = _transformed(widened(on_cpu("fft", x)), steps[::-1], inverse)
    return _scaled(spectrum, factor).to(x.device)


def of_real(
    given: object, s: _Ints | None, axes: _Ints | None, norm: Norm, *, inverse: bool
) -> Tensor:
    """Return the spectrum of a real signal, less the mirrored half of the last axis."""
    x = tensor(given)
    if x.dtype.kind == "c":
        reason = f"expected a real signal, got {x.dtype.name}; use fft, or pass x.real"
        raise DTypeError("", reason, {"dtype": x.dtype})
    steps = _steps(x, s, axes)
    (axis, n), factor = _last(x, steps), _factor(steps, norm, inverse)
    signal = widened(on_cpu("fft", x))
    # The kernel for real signals is made for one length.
    if is_free(n):
        half = _fitted(_transformed(signal, [(axis, n)], inverse), axis, n // 2 + 1)
    else:
        half = _core.fourier(_fitted(signal, axis, n).swapaxes(axis, -1), False, n)
        half = (half.conj() if inverse else half).swapaxes(axis, -1)
    return _scaled(_transformed(half, steps[-2::-1], inverse), factor).to(x.device)


def to_real(
    given: object, s: _Ints | None, axes: _Ints | None, norm: Norm, *, inverse: bool
) -> Tensor:
    """Return the real signal of which `given` is half the spectrum, along the last of `axes`."""
    x = tensor(given)
    steps = _steps(x, s, axes, halved=True)
    (axis, n), factor = _last(x, steps), _factor(steps, norm, inverse)
    half = _fitted(_transformed(widened(on_cpu("fft", x)), steps[:-1], inverse), axis, n // 2 + 1)
    if not is_free(n):
        signal = _core.fourier((half if inverse else half.conj()).swapaxes(axis, -1), True, n)
        return _scaled(signal.swapaxes(axis, -1), factor).to(x.device)
    # A term and its mirror image add up to twice its real part, so zeros can stand for the images.
    # The first term, and the middle one of an even length, are their own, so count half.
    terms = _core.arange(n // 2 + 1, device=half.device).reshape(-1, *[1] * (x.ndim - axis - 1))
    whole = _core.where(2 * terms % n == 0, half.real / 2, half)
    return (_transformed(whole, [(axis, n)], inverse).real * (2 * factor)).to(x.device)
