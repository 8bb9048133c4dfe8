"""Collectives between CUDA devices, through NVIDIA's NCCL, on the stream that our kernels use."""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_void_p
from typing import TypeVar

from burnish import _core
from burnish._core import Device, Tensor
from burnish._errors import BurnishError, DeviceError, MissingExtra
from burnish.distributed._link import Link
from burnish.distributed._notes import Note

_T = TypeVar("_T")

_LIBRARY = "libnccl.so.2"
# Values of ncclDataType_t and ncclRedOp_t.
_TYPES = {"int64": 4, "uint64": 5, "float32": 7, "float64": 8}
_BYTE, _SUM = 1, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * 128),)


_SIGNATURES: dict[str, list[type]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclCommDestroy": [c_void_p],
    # From, to, count and type; an operation or a root; the communicator and the stream.
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclGetErrorString": [c_int],
    "ncclGetLastError": [c_void_p],
}


class Nccl:
    """A communicator of all the ranks, each with one card."""

    def __init__(self, link: Link, device: Device) -> None:
        self._device, self._size, self._comm = device, link.size, c_void_p()
        # NCCL would wait for ever for a rank that failed here, so the ranks first compare.
        first = _on_all(link, lambda: self._prepare(link.rank))[0]
        identity = _UniqueId.from_buffer_copy(first)
        arguments = ctypes.byref(self._comm), link.size, identity, link.rank
        _on_all(link, lambda: self._on_device("ncclCommInitRank", *arguments))

    def carries(self, x: Tensor, kind: str) -> bool:
        """NCCL promises nothing of NaN in a minimum or a maximum, so those go through the host."""
        is_known = x.dtype.name in _TYPES if kind == "sum" else kind in ("broadcast", "gather")
        return is_known and x.device == self._device

    def run(self, op: str, kind: str, root: int, x: Tensor) -> Tensor:
        """Queue a collective behind the work that makes `x`, and return without waiting for it."""
        name, *arguments = {
            "sum": ("ncclAllReduce", x.size, _TYPES.get(x.dtype.name), _SUM),
            "broadcast": ("ncclBroadcast", x.nbytes, _BYTE, root),
            "gather": ("ncclAllGather", x.nbytes, _BYTE),
        }[kind]

        def queue(stream: int, sources: list[int], targets: list[int]) -> None:
            self._call(op, str(name), sources[0], targets[0], *arguments, self._comm, stream)

        like = _core.broadcast_to(x, (self._size, x.size)) if kind == "gather" else x
        return _core.on_cuda_stream(queue, [x], [like])[0]

    def close(self) -> None:
        """Finish what is queued, and free the communicator."""
        _core.synchronize(self._device)
        self._on_device("ncclCommDestroy", self._comm)

    def _prepare(self, rank: int) -> bytes:
        if self._device.kind != "cuda":
            reason = f"nccl=True needs a CUDA device, but the default device is {self._device}"
            raise DeviceError("init", f"{reason}; leave nccl out, or see burnish info")
        self._library = _load()
        identity = _UniqueId()
        if rank == 0:
            self._on_device("ncclGetUniqueId", ctypes.byref(identity))
        return bytes(identity)

    def _on_device(self, name: str, *arguments: object) -> None:
        """NCCL finds the card by the context that is current."""
        here = _core.zeros(1, _core.float32, device=self._device)
        _core.on_cuda_stream(lambda *_: self._call("init", name, *arguments), [here], [])

    def _call(self, op: str, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            texts = self._library.ncclGetErrorString(status), self._library.ncclGetLastError(None)
            said = ": ".join(text.decode(errors="replace") for text in texts if text)
            raise DeviceError(
                op,
                f"{name} failed ({said}); each rank needs a card of its own. NCCL_DEBUG=INFO says "
                "more, and without nccl=True tensors travel through host memory",
                {"status": status},
            )


def _load() -> ctypes.CDLL:
    """Load pip's NCCL, or else the system's."""
    folders = (os.path.join(os.path.abspath(entry), "nvidia", "nccl", "lib") for entry in sys.path)
    files = (os.path.join(folder, _LIBRARY) for folder in folders)
    try:
        library = ctypes.CDLL(next(filter(os.path.isfile, files), _LIBRARY))
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        reason = f"cannot load NCCL ({error}); run pip install nvidia-nccl-cu13"
        raise MissingExtra("init", reason, {"extra": "nccl"}) from error
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    return library


def _on_all(link: Link, action: Callable[[], _T]) -> list[_T]:
    """Return what `action` gives on each rank. If it fails on any, raise on all."""
    outcome: _T | BurnishError
    try:
        outcome = action()
    except BurnishError as error:
        outcome = error
    results = []
    for rank, each in enumerate(link.collect(Note("init", "is starting NCCL"), outcome)):
        if isinstance(each, BurnishError):
            raise type(each)(each.op, f"on rank {rank}, {each.reason}", each.details)
        results.append(each)
    return results
