"""Writing a GGUF file of version 3, atomically and a tensor at a time."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import BurnishError, FileError
from burnish._io._files import replacing
from burnish.models._gguf import layout

_NUMBER_CODES = {np.dtype(code): kind for kind, code in layout.NUMBERS.items()}
_TENSOR_CODES = {name: code for code, name in layout.TENSOR_TYPES.items()}
# llama.cpp insists on these widths for nearly every setting.
_SCALARS = {bool: "<?", int: "<I", float: "<f"}


class Stored(NamedTuple):
    """A tensor to write. `data` gives its blocks or its floats, when their turn comes."""

    kind: str
    shape: tuple[int, ...]
    data: Callable[[], Tensor]


def write(path: str, metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
    """Write the file. Metadata are numbers, strings, lists of strings and NumPy vectors."""
    parts = [layout.MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), _value(value)]
    offset = 0
    for name, (kind, shape, _) in tensors.items():
        numbers = len(shape), *reversed(shape), _TENSOR_CODES[kind], offset
        parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", *numbers)]
        offset += layout.byte_count(kind, shape)
        offset += -offset % layout.ALIGNMENT
    with _replacing(path) as file:
        _write_aligned(file, b"".join(parts), 0)
        checksum = 0
        for stored in tensors.values():
            data = stored.data().to("cpu")
            plain = data.view(_core.uint16) if data.dtype == _core.bfloat16 else data
            checksum = _write_aligned(file, np.ascontiguousarray(plain).data, checksum)
        file.write(layout.CHECKSUM + struct.pack("<I", checksum))


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", layout.STRING) + _string(value)
    if isinstance(value, list):
        start = struct.pack("<IIQ", layout.ARRAY, layout.STRING, len(value))
        return start + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        start = struct.pack("<IIQ", layout.ARRAY, _NUMBER_CODES[value.dtype], len(value))
        return start + value.tobytes()
    code = _SCALARS[type(value)]
    return struct.pack("<I", _NUMBER_CODES[np.dtype(code)]) + struct.pack(code, value)


def _write_aligned(file: BinaryIO, data: bytes | memoryview, checksum: int) -> int:
    """Write `data` and its padding, and return `checksum` carried on over both."""
    file.write(data)
    file.write(padding := bytes(-file.tell() % layout.ALIGNMENT))
    return zlib.crc32(padding, zlib.crc32(data, checksum))


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """Give a new file, which takes the place of `path` once it is whole."""
    target = os.path.realpath(path)
    try:
        old = os.stat(target) if os.path.exists(target) else None
        if old is not None and not stat.S_ISREG(old.st_mode):
            raise OSError(None, "not a regular file")
        with replacing(target, old) as file:
            yield file
    except BurnishError:
        raise
    except OSError as error:
        details = {"path": path, "errno": error.errno}
        raise FileError("save", f"cannot write {path}: {error.strerror}", details) from error
