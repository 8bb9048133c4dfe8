"""Reading a GGUF file: its header is checked against its size before any tensor is touched."""

from __future__ import annotations

import math
import mmap
import os
import stat
import struct
import sys
import zlib
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import FormatError
from burnish._io._files import unreadable
from burnish._quantize.packed import BLOCKS, Packed
from burnish.models._gguf import layout

_T = TypeVar("_T")

_MAX_NESTING = 8
_MAX_AXES = 4
_LENGTH = struct.Struct("<Q")
# The fewest bytes that an entry of metadata, and the description of a tensor, can take.
_SMALLEST_ENTRY, _SMALLEST_TENSOR = 13, 24


class Entry(NamedTuple):
    """Where a tensor lies. `shape` has the axis of the rows' elements last, unlike the file."""

    kind: str
    shape: tuple[int, ...]
    offset: int


class File:
    """An open GGUF file. Its tensors borrow its pages if it is `mapped`, and else copy them."""

    def __init__(self, path: str, *, mapped: bool = False) -> None:
        self.path, self._copies = path, not mapped
        self._map = self._open()
        self._at = len(layout.MAGIC)
        self._check_version(self._number("<I", "the version"))
        tensors = self._count(_SMALLEST_TENSOR, "the list of tensors")
        self.metadata: dict[str, Any] = {}
        for _ in range(self._count(_SMALLEST_ENTRY, "the metadata")):
            key = self._new_name(self.metadata, "a metadata key")
            self.metadata[key] = self._value(self._number("<I", repr(key)), repr(key), 0)
        self.entries: dict[str, Entry] = {}
        for _ in range(tensors):
            name = self._new_name(self.entries, "a tensor's name")
            self.entries[name] = self._entry(name)
        self._start, self._end = self._check_places()

    def error(self, reason: str, **details: object) -> FormatError:
        """Return an error whose `reason` goes on from the file's name."""
        return FormatError("load", f"{self.path} {reason}", {"path": self.path, **details})

    def setting(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """Return the metadata `key`, which has to be there unless it has a default."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"lacks the metadata {key!r}; convert the model again", key=key)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            got = "an array" if isinstance(value, list | np.ndarray) else repr(value)[:60]
            raise self.error(f"should have a {kind.__name__} as {key!r}, and has {got}", key=key)
        return value

    def positive(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """As `setting`, for a number that has to be finite and above zero."""
        value = self.setting(key, kind, default)
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise self.error(f"should have a positive {key!r}, and has {value}", key=key)
        return value

    def strings(self, key: str) -> list[str]:
        """Return the metadata `key`, which has to be an array of strings."""
        value = self.metadata.get(key)
        if not isinstance(value, list) or (value and not isinstance(value[0], str)):
            raise self.error(f"should have an array of strings as {key!r}", key=key)
        return value

    def numbers(self, key: str, count: int) -> npt.NDArray[Any]:
        """Return the metadata `key`, which has to be an array of `count` numbers."""
        value = self.metadata.get(key)
        if not isinstance(value, np.ndarray) or len(value) != count:
            raise self.error(f"should have an array of {count} numbers as {key!r}", key=key)
        return value

    def check_data(self) -> None:
        """Raise unless the tensors match the checksum after them, if the file has one."""
        mark, end = layout.CHECKSUM, self._end + -self._end % layout.ALIGNMENT
        size = len(mark) + 4
        if not (rest := self._map[end : end + size]) or not mark.startswith(rest[: len(mark)]):
            return
        if len(rest) < size:
            raise self._cut_short("its checksum", end + size)
        if rest != mark + struct.pack("<I", zlib.crc32(memoryview(self._map)[self._start : end])):
            raise self.error(
                "is damaged: its checksum does not match; copy it again from its source"
            )

    def tensor(self, name: str) -> Tensor | Packed:
        """Return a tensor on the CPU."""
        if sys.platform != "win32" and self._copies:
            # The pages that have been read would count beside their copies.
            self._map.madvise(mmap.MADV_DONTNEED)
        kind, shape, offset = self.entries[name]
        data = np.frombuffer(
            self._map, np.uint8, layout.byte_count(kind, shape), self._start + offset
        )
        if kind in BLOCKS:
            rows = data.reshape(math.prod(shape[:-1]), -1)
            return Packed(_core.asarray(rows, device="cpu", copy=self._copies), kind, shape)
        # NumPy has no bfloat16 of its own.
        values = data.view("uint16" if kind == "bfloat16" else kind).reshape(shape)
        found = _core.asarray(values, device="cpu", copy=self._copies)
        return found.view(_core.bfloat16) if kind == "bfloat16" else found

    def floats(self, name: str) -> Tensor:
        """Return a tensor of any type as float32."""
        found = self.tensor(name)
        return found.unpacked() if isinstance(found, Packed) else found.astype(_core.float32)

    def _open(self) -> mmap.mmap:
        try:
            # Opening a pipe would wait for ever.
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise OSError(None, "not a regular file")
            with open(self.path, "rb") as file:
                start = file.read(len(layout.MAGIC))
                if start == layout.MAGIC:
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise unreadable("load", self.path, error) from error
        raise self.error(
            f"is not a GGUF file: it should start with {layout.MAGIC!r}, got {start!r}"
        )

    def _check_version(self, version: int) -> None:
        if version in (2 << 24, 3 << 24):
            raise self.error("is big-endian; convert it with gguf-convert-endian")
        if version not in (2, 3):
            reason = f"has GGUF version {version}, and this release reads versions 2 and 3"
            raise self.error(reason, version=version)

    def _cut_short(self, what: str, end: int) -> FormatError:
        return self.error(
            f"is truncated or damaged: {what} would reach byte {end:,}, and the file has "
            f"{len(self._map):,}; download it again",
            needed=end,
            size=len(self._map),
        )

    def _skip(self, size: int, what: str) -> int:
        """Move past `size` bytes, and return where they start."""
        start, self._at = self._at, self._at + size
        if self._at > len(self._map):
            raise self._cut_short(what, self._at)
        return start

    def _number(self, code: str, what: str) -> Any:
        return struct.unpack_from(code, self._map, self._skip(struct.calcsize(code), what))[0]

    def _count(self, smallest: int, what: str) -> int:
        """Read a count of things that each take at least `smallest` bytes."""
        count: int = self._number("<Q", what)
        if self._at + count * smallest > len(self._map):
            raise self._cut_short(f"{what}, of {count:,} items,", self._at + count * smallest)
        return count

    def _strings(self, count: int, what: str) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop calls no method of its own.
        data, at, size, length_at = self._map, self._at, len(self._map), _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + length_at(data, at)[0] if start <= size else start
            if at > size:
                raise self._cut_short(what, at)
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _new_name(self, known: dict[str, Any], what: str) -> str:
        (name,) = self._strings(1, what)
        if name in known or len(name) >= 2**16:
            fault = "twice" if name in known else "of over 65,535 bytes"
            raise self.error(f"is damaged: it has {what} {fault}, {name[:80]!r}")
        return name

    def _value(self, kind: int, what: str, depth: int) -> Any:
        if kind in layout.NUMBERS:
            return self._number(layout.NUMBERS[kind], what)
        if kind == layout.STRING:
            return self._strings(1, what)[0]
        if kind == layout.ARRAY:
            kind = self._number("<I", what)
            if kind in layout.NUMBERS:
                dtype = np.dtype(layout.NUMBERS[kind])
                count = self._count(dtype.itemsize, what)
                start = self._skip(count * dtype.itemsize, what)
                return np.frombuffer(self._map, dtype, count, start)
            if kind == layout.STRING:
                return self._strings(self._count(_LENGTH.size, what), what)
            if kind == layout.ARRAY:
                if depth == _MAX_NESTING:
                    raise self.error(f"is damaged: {what} nests over {_MAX_NESTING} arrays deep")
                count = self._count(4 + _LENGTH.size, what)
                return [self._value(kind, what, depth + 1) for _ in range(count)]
        raise self.error(f"is damaged: {what} has the unknown type {kind}")

    def _entry(self, name: str) -> Entry:
        what = f"the description of {name!r}"
        axes = self._number("<I", what)
        if not 1 <= axes <= _MAX_AXES:
            raise self.error(f"is damaged: {name!r} has {axes} axes, not 1 to 4", name=name)
        shape = tuple(reversed([self._number("<Q", what) for _ in range(axes)]))
        code, offset = self._number("<I", what), self._number("<Q", what)
        if code not in layout.TENSOR_TYPES:
            kind = layout.OTHER_TENSOR_TYPES.get(code, f"the unknown type {code}")
            raise self.error(
                f"stores {name!r} as {kind}, and Burnish reads "
                f"{listed(layout.TENSOR_TYPES.values(), 16)}; use a file of those, such as Q4_K_M",
                name=name,
                type=kind,
            )
        kind = layout.TENSOR_TYPES[code]
        if 0 in shape or shape[-1] % layout.SIZES[kind][0]:
            reason = f"is damaged: {name!r} has shape {shape}, which is not whole blocks of {kind}"
            raise self.error(reason, name=name, shape=shape)
        return Entry(kind, shape, offset)

    def _check_places(self) -> tuple[int, int]:
        """Check that each tensor has bytes of its own in the file. Return the span of all."""
        alignment = self.positive("general.alignment", int, layout.ALIGNMENT)
        if alignment % 8:
            raise self.error(f"is damaged: its alignment, {alignment}, is no multiple of 8")
        start, end = self._at + -self._at % alignment, 0
        for name, (kind, shape, offset) in sorted(self.entries.items(), key=lambda e: e[1].offset):
            if offset < end or offset % alignment:
                fault = "overlaps another tensor" if offset < end else "is not aligned"
                raise self.error(f"is damaged: {name!r} {fault}", name=name, offset=offset)
            end = offset + layout.byte_count(kind, shape)
            if start + end > len(self._map):
                raise self._cut_short(f"the tensor {name!r}", start + end)
        return start, start + end
