"""Taking other libraries' arrays through DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._array.common import operation
from burnish._core import Device, Tensor
from burnish._errors import ArgumentError, DTypeError, ExchangeError

if TYPE_CHECKING:
    from burnish._core import _DeviceLike

__all__ = ["from_dlpack"]

# DLPack's numbers for kinds of device. 3 and 11 are host memory that a GPU driver has pinned.
_CPU, _PINNED = 1, (3, 11)
_GPUS = {2: "cuda", 7: "vulkan", 8: "metal"}


class _NoProtocol(DTypeError, AttributeError):
    """An object does not speak DLPack. The standard's callers catch `AttributeError`."""


def _capsule(x: Any, copy: bool | None) -> object:
    try:
        return x.__dlpack__(max_version=(1, 0), **({"copy": False} if copy is False else {}))
    except TypeError:
        # A producer from before version 1 does not know the keywords.
        return x.__dlpack__()


def _copied_capsule(x: Any) -> object:
    try:
        return x.__dlpack__(max_version=(1, 0), dl_device=(_CPU, 0), copy=True)
    except TypeError as error:
        reason = f"expected aligned host memory, and this {type(x).__name__} cannot copy itself"
        raise ExchangeError("", f"{reason}; copy it to the CPU first") from error


def _from_host(x: Any, copy: bool | None) -> Tensor:
    capsule = _capsule(x, copy)
    try:
        return _core.borrow_dlpack(capsule)
    except ArgumentError:
        if copy is False:
            reason = "only aligned memory can be borrowed; leave out copy=False"
            raise ExchangeError("", reason) from None
    return _core.borrow_dlpack(_copied_capsule(x))


def _counterpart(kind: int, index: int) -> Device | str:
    name = f"{_GPUS.get(kind)}:{index}"
    return next((device for device in _core.devices() if str(device) == name), "cpu")


@operation
def from_dlpack(
    x: Any, /, *, device: _DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor of another library's array, by default on that array's device.

    Host memory of any strides is borrowed unless `copy=True`, so the owner's later writes show.
    Burnish never writes it. An array on CUDA is copied on its device. One on another GPU is copied
    by way of the host, and stays there if Burnish lacks that GPU. With `copy=False`, the need for
    a copy raises `BufferError`.

    >>> bn.from_dlpack(np.arange(4)[::-2]).tolist()
    [3, 1]
    """
    if isinstance(x, Tensor):
        result = Tensor(x)
    elif not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        reason = f"expected an array with __dlpack__, got {type(x).__name__}; use asarray"
        raise _NoProtocol("", reason)
    else:
        kind, index = x.__dlpack_device__()
        if kind == _CPU or kind in _PINNED:
            result = _from_host(x, copy)
        elif copy is False:
            reason = "only host memory can be borrowed, got an array on a GPU"
            raise ExchangeError("", f"{reason}; leave out copy=False")
        else:
            own = _counterpart(kind, index)
            is_direct = own != "cpu" and _GPUS[kind] == "cuda"
            result = _core.borrow_dlpack(_capsule(x, None) if is_direct else _copied_capsule(x))
            return _core.asarray(result, device=own if device is None else device)
    if copy is False and device is not None and Device(device) != result.device:
        reason = f"moving from {result.device} to {device} needs a copy; leave out copy=False"
        raise ExchangeError("", reason)
    return _core.asarray(result, device=device, copy=copy or None)
