"""Discrete Fourier transforms of any length: the Array API's `fft` extension.

`n`, or `s` for several axes, is the length of the signal, to which the input is cut or padded with
zeros. `norm` names the direction that is divided by that length; "ortho" divides both by its root.
Integers, float16 and bfloat16 are transformed as float32. Tensors on a GPU are transformed on the
CPU and come back, which eager code announces with one `RuntimeWarning`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from burnish import _core
from burnish._array import fourier
from burnish._array.common import (
    axis_index,
    compiled,
    integers,
    natural,
    operation,
    scalar,
    site,
    tensor,
)
from burnish._array.fallback import compiled_on_cpu
from burnish._array.fourier import Norm
from burnish._array.shapes import roll
from burnish._base._sizes import is_free
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _Ints, _TensorLike

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]


@compiled_on_cpu
def fft(x: _TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along `axis`: `sum(x[j] * exp(-2j * pi * j * k / n))` for each `k` below `n`.

    >>> bn.fft.fft([1.0, 2.0]).tolist()
    [(3+0j), (-1+0j)]
    """
    return fourier.of_complex(x, fourier.one_length(n), (axis,), norm, inverse=False)


@compiled_on_cpu
def ifft(
    x: _TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `fft`.

    >>> bn.fft.ifft([3.0, -1.0]).real.tolist()
    [1.0, 2.0]
    """
    return fourier.of_complex(x, fourier.one_length(n), (axis,), norm, inverse=True)


@compiled_on_cpu
def fftn(
    x: _TensorLike, /, s: _Ints | None = None, axes: _Ints | None = None, norm: Norm = "backward"
) -> Tensor:
    """`fft` along each of `axes`, or of all axes. In `s`, -1 stands for the axis's own length.

    >>> bn.fft.fftn([[1.0, 2.0], [3.0, 4.0]]).real.tolist()
    [[10.0, -2.0], [-4.0, 0.0]]
    """
    return fourier.of_complex(x, s, axes, norm, inverse=False)


@compiled_on_cpu
def ifftn(
    x: _TensorLike, /, s: _Ints | None = None, axes: _Ints | None = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `fftn`.

    >>> bn.fft.ifftn([[10.0, -2.0], [-4.0, 0.0]]).real.tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    return fourier.of_complex(x, s, axes, norm, inverse=True)


@compiled_on_cpu
def rfft(
    x: _TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The first `n // 2 + 1` terms of the `fft` of a real signal. The rest mirror them.

    >>> bn.fft.rfft([1.0, 2.0, 3.0, 4.0]).tolist()
    [(10+0j), (-2+2j), (-2+0j)]
    """
    return fourier.of_real(x, fourier.one_length(n), (axis,), norm, inverse=False)


@compiled_on_cpu
def irfft(
    x: _TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfft`. For `m` terms `n` defaults to `2 * (m - 1)`, so give it if it is odd.

    >>> bn.fft.irfft([10, -2 + 2j, -2]).tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    return fourier.to_real(x, fourier.one_length(n), (axis,), norm, inverse=True)


@compiled_on_cpu
def rfftn(
    x: _TensorLike, /, s: _Ints | None = None, axes: _Ints | None = None, norm: Norm = "backward"
) -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others.

    >>> bn.fft.rfftn(bn.ones((4, 6))).shape
    (4, 4)
    """
    return fourier.of_real(x, s, axes, norm, inverse=False)


@compiled_on_cpu
def irfftn(
    x: _TensorLike, /, s: _Ints | None = None, axes: _Ints | None = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfftn`. Give `s` if the signal's last length is odd.

    >>> bn.fft.irfftn(bn.fft.rfftn(bn.ones((4, 5))), s=(4, 5), axes=(0, 1)).shape
    (4, 5)
    """
    return fourier.to_real(x, s, axes, norm, inverse=True)


@compiled_on_cpu
def hfft(
    x: _TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The real `fft` of a Hermitian signal, from its first `m` points. `n` is as in `irfft`.

    >>> bn.fft.hfft([1.0, 2.0, 3.0]).tolist()
    [8.0, -2.0, 0.0, -2.0]
    """
    return fourier.to_real(x, fourier.one_length(n), (axis,), norm, inverse=False)


@compiled_on_cpu
def ihfft(
    x: _TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `hfft`.

    >>> bn.fft.ihfft([8.0, -2.0, 0.0, -2.0]).real.tolist()
    [1.0, 2.0, 3.0]
    """
    return fourier.of_real(x, fourier.one_length(n), (axis,), norm, inverse=True)


@compiled
def _frequencies(place: Tensor, n: int, d: float, dtype: _DTypeLike | None, half: bool) -> Tensor:
    n = natural("n", n, low=1)
    dtype = _core.float32 if dtype is None else _core.as_dtype(dtype)
    if dtype.kind != "f":
        raise DTypeError("", f"expected a real float dtype, got {dtype.name}", {"dtype": dtype})
    if (d := scalar("fftfreq", "d", d)) == 0:
        raise ArgumentError("", "expected a spacing d other than 0, got 0", {"d": d})
    steps = _core.arange(n // 2 + 1 if half else n, device=place.device)
    work = _core.result_type(dtype, _core.float32)
    if not is_free(n) and n <= 1 << 24:
        # Floats hold these exactly, and a kernel compares them several times as fast as int64.
        steps = steps.astype(work)
    steps = steps if half else _core.where(steps < (n + 1) // 2, steps, steps - n)
    return (steps.astype(work) / (n * d)).astype(dtype)


@operation
def fftfreq(
    n: int,
    /,
    d: float = 1.0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
) -> Tensor:
    """The frequency of each term of the `fft` of `n` samples that lie `d` apart.

    >>> bn.fft.fftfreq(4, d=0.5).tolist()
    [0.0, 0.5, -1.0, -0.5]
    """
    return _frequencies(site(device), n, d, dtype, False)


@operation
def rfftfreq(
    n: int,
    /,
    d: float = 1.0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
) -> Tensor:
    """The frequency of each term of the `rfft` of `n` samples that lie `d` apart.

    >>> bn.fft.rfftfreq(4, d=0.5).tolist()
    [0.0, 0.5, 1.0]
    """
    return _frequencies(site(device), n, d, dtype, True)


def _shifted(x: Tensor, axes: _Ints | None, direction: int) -> Tensor:
    chosen = [
        axis_index(axis, x.ndim) for axis in integers(range(x.ndim) if axes is None else axes)
    ]
    return roll(x, tuple(direction * (x.shape[axis] // 2) for axis in chosen), axis=tuple(chosen))


@compiled
def fftshift(x: _TensorLike, /, axes: _Ints | None = None) -> Tensor:
    """`x` rolled along `axes`, or all axes, so that frequency 0 is in the middle.

    >>> bn.fft.fftshift([0, 1, 2, -2, -1]).tolist()
    [-2, -1, 0, 1, 2]
    """
    return _shifted(tensor(x), axes, 1)


@compiled
def ifftshift(x: _TensorLike, /, axes: _Ints | None = None) -> Tensor:
    """The inverse of `fftshift`.

    >>> bn.fft.ifftshift([-2, -1, 0, 1, 2]).tolist()
    [0, 1, 2, -2, -1]
    """
    return _shifted(tensor(x), axes, -1)
