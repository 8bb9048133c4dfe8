"""Choosing a device for a block of code."""

from collections.abc import Iterator
from contextlib import contextmanager

from burnish import _core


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
