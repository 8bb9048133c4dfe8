"""Mapping a safetensors file, so that a weight is read only when it is used."""

import itertools
import json
import math
import mmap
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._devices import use_device

# NumPy has no bfloat16, so its bits travel as integers.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "U8": "u1"}
_MAX_HEADER = 100_000_000


def read(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a file's tensors, on the CPU, and its metadata. Nothing ever writes to the file."""
    try:
        return _mapped(path)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        # The core says what is wrong with a damaged file, and copies one that is only unusual.
        pass
    with use_device("cpu"):
        return _core.read_safetensors(path)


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
