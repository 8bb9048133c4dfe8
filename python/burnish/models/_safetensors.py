"""Reading a safetensors file, or mapping it so that a weight is read only when it is used."""

import contextlib
import itertools
import json
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from burnish import _core, _safetensors
from burnish._core import Tensor
from burnish._devices import use_device
from burnish._errors import FormatError

# NumPy has no bfloat16, so its bits travel as integers.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "U8": "u1"}
_MAX_HEADER = 100_000_000
_UNMAPPABLE = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError)

# In the metadata of weights that Burnish wrote: the version of what it adds to the layout.
VERSION_KEY, VERSION = "burnish.model", "1"


def read(op: str, path: str, *, mapped: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors, on the CPU, and its metadata. Only what is read is checksummed."""
    found = None
    if mapped:
        # The core says what is wrong with a damaged file, and copies one that is only unusual.
        with contextlib.suppress(*_UNMAPPABLE):
            found = _mapped(path)
    with use_device("cpu"):
        tensors, metadata = found or _core.read_safetensors(path)
    if (version := metadata.get(VERSION_KEY, VERSION)) != VERSION:
        reason = f"{path} has format version {version}, and this release reads {VERSION}"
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
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    length = int.from_bytes(memory[:8], "little")
    if length > min(_MAX_HEADER, len(memory) - 8):
        raise ValueError("the header is longer than the file")
    header = json.loads(memory[8 : 8 + length])
    metadata = dict(header.pop("__metadata__", None) or {})
    data = np.frombuffer(memory, np.uint8, offset=8 + length)
    spans = sorted(entry["data_offsets"] for entry in header.values())
    edges = itertools.pairwise([[0, 0], *spans, [len(data)]])
    if any(before[-1] != after[0] or before[0] > after[0] for before, after in edges):
        raise ValueError("the tensors do not fill the file")

    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        array = data[start:end].view(_DTYPES[entry["dtype"]])
        if array.size != math.prod(entry["shape"]):
            raise ValueError("a tensor has the wrong size")
        # An old writer's tensors may lie at odd addresses, and then this raises.
        tensor = _core.asarray(array.reshape(entry["shape"]), device="cpu", copy=False)
        is_brain = entry["dtype"] == "BF16"
        tensors[name] = _core.bitcast(tensor, _core.bfloat16) if is_brain else tensor
    return tensors, metadata
