"""Safetensors files with a checksum in their metadata. `docs/files.md` specifies it."""

import os
import zlib
from collections.abc import Mapping

from burnish import _core
from burnish._core import Tensor
from burnish._errors import FormatError
from burnish._io._files import write_atomically

CHECKSUM_KEY = "burnish.checksum"
_ELEMENTS_AT_ONCE = 2**20


def write(op: str, path: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Write a file atomically, and return its checksum."""
    # The sum and the file have to see the same values, whatever another thread assigns meanwhile.
    hosts = {name: x.to("cpu").copy() for name, x in tensors.items()}
    signed = {**metadata, CHECKSUM_KEY: _checksum(hosts, metadata)}
    write_atomically(op, path, lambda new: _core.write_safetensors(new, hosts, signed))
    return signed[CHECKSUM_KEY]


def verify(
    op: str,
    path: str,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    *,
    required: bool = False,
) -> None:
    """Raise unless all that was read from a file matches its checksum, if it has or needs one."""
    stored = metadata.get(CHECKSUM_KEY)
    if (required or stored is not None) and stored != _checksum(tensors, metadata):
        raise FormatError(
            op,
            f"{path} is damaged, or another program has changed it: its checksum does not match; "
            "copy it again from its source",
            {"path": path},
        )


def read_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return a file's metadata without reading its tensors, or nothing if it is damaged."""
    try:
        return _core.read_safetensors_header(path)[1]
    except FormatError:
        return {}


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    total = 0

    def add(*texts: str) -> int:
        return zlib.crc32("".join(f"{t}\0" for t in texts).encode(errors="surrogatepass"), total)

    # Other programs may add entries of their own.
    for key in sorted(metadata):
        if key.startswith("burnish.") and key != CHECKSUM_KEY:
            total = add(key, metadata[key])
    for name in sorted(tensors):
        x = tensors[name]
        total, flat = add(name, x.dtype.name, ",".join(map(str, x.shape))), x.reshape(-1)
        for start in range(0, x.size, _ELEMENTS_AT_ONCE):
            total = zlib.crc32(flat[start : start + _ELEMENTS_AT_ONCE].tobytes(), total)
    return f"crc32:{total:08x}"
