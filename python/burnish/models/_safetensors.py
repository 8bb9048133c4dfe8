"""Reading a safetensors file, or mapping it so that a weight is read only when it is used."""

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from burnish import _core
from burnish._base._devices import use_device
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, FormatError
from burnish._io import _safetensors

# In the metadata of weights that Burnish wrote: the version of what it adds to the layout.
VERSION_KEY, VERSION = "burnish.model", "1"
# It adds int8 weights. A file without any keeps the first version, which more releases read.
INT8_VERSION = "2"


def read(op: str, path: str, *, mapped: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors, on the CPU, and its metadata. Only what is read is checksummed."""
    found = None
    if mapped:
        # A file is copied if it has booleans, or tensors at odd addresses, or cannot be mapped.
        with contextlib.suppress(ArgumentError, DTypeError, OSError):
            found = _mapped(path)
    with use_device("cpu"):
        tensors, metadata = found or _core.read_safetensors(path)
    if (version := metadata.get(VERSION_KEY, VERSION)) not in (VERSION, INT8_VERSION):
        reason = f"{path} has format version {version}, and this release reads up to {INT8_VERSION}"
        raise FormatError(op, f"{reason}; upgrade Burnish", {"path": path, "version": version})
    if not found:
        _safetensors.verify(op, path, tensors, metadata)
    return tensors, metadata


def writer(op: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Callable[[str], None]:
    """Return a function that writes the tensors to a path."""

    def write(path: str) -> None:
        _safetensors.write(op, path, tensors, {"format": "pt", VERSION_KEY: VERSION, **metadata})

    return write


def _mapped(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    entries, metadata = _core.read_safetensors_header(path)
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = {}
    for name, (dtype, shape, offset) in entries.items():
        # NumPy has no bfloat16, so the bits travel as integers.
        bits = np.frombuffer(memory, f"<u{dtype.itemsize}", math.prod(shape), offset).reshape(shape)
        tensors[name] = _core.bitcast(_core.asarray(bits, device="cpu", copy=False), dtype)
    return tensors, metadata
