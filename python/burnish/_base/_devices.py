"""Choosing a device and a precision for a block of code, and giving back a device's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from burnish import _core

__all__ = ["autocast", "empty_cache", "precision", "use_device"]

_Precision = Literal["highest", "tf32"]

# Each drops tensors that a part of Burnish keeps only to save time.
CACHE_CLEARERS: list[Callable[[], None]] = []


def empty_cache() -> None:
    """Return the memory that is kept for reuse to the system, on every device.

    That includes the keys and values that language models keep from one call to the next.

    >>> bn.empty_cache()
    """
    for clear in CACHE_CLEARERS:
        clear()
    _core.empty_cache()


@contextmanager
def use_device(device: _core.Device | str) -> Iterator[_core.Device]:
    """Make `device` the default inside a `with` block, for this thread only.

    >>> with bn.use_device("cpu"):
    ...     str(bn.ones(3).device)
    'cpu'
    """
    device = _core.Device(device)
    previous = _core.swap_thread_device(device)
    try:
        yield device
    finally:
        _core.swap_thread_device(previous)


@contextmanager
def precision(
    *,
    matmul: _Precision = "highest",
    conv: _Precision = "tf32",
    quantized: Literal["int8", "exact"] | None = None,
) -> Iterator[None]:
    """Say how exact float32 matmul and convolution must be in a `with` block, for this thread.

    `"tf32"` lets an NVIDIA card round the factors to 11 significant bits and use its tensor cores.
    It lets the CPU convolve by Winograd's method, whose error is a few times larger. Other
    devices always use full float32. The defaults are PyTorch's, and hold outside any block.

    With `quantized="int8"`, which holds outside any block, a quantized layer on the CPU rounds its
    input to 8 bits. With `"exact"` it does not. `None` leaves that as it is.

    >>> with bn.precision(matmul="tf32"):
    ...     (bn.ones((2, 3)) @ bn.ones(3)).tolist()
    [3.0, 3.0]
    """
    previous = _core.swap_precision(matmul, conv, quantized)
    try:
        yield
    finally:
        _core.swap_precision(*previous)


@contextmanager
def autocast(dtype: _core.DType | str | None) -> Iterator[None]:
    """Run matmul, convolution and attention in `dtype` inside a `with` block, for this thread only.

    `dtype` is `float16` or `bfloat16`; `None` turns an outer block off. Parameters and gradients
    keep their dtype, and float64 is left alone. Sums, norms and losses work in at least float32.

    >>> layer = nn.Linear(3, 2)
    >>> with bn.autocast(bn.bfloat16):
    ...     layer(bn.ones(3)).dtype.name, layer.weight.dtype.name
    ('bfloat16', 'float32')
    """
    previous = _core.swap_autocast(dtype)
    try:
        yield
    finally:
        _core.swap_autocast(previous)


def float64_device(device: _core.Device) -> _core.Device:
    """Return `device`, or the CPU if it has no float64."""
    return device if _core.supports(device, _core.float64) else _core.Device("cpu")
