"""The bytes that each token stands for, which may be part of a character."""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection
from typing import Any

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


def token_bytes(backend: Any, token: int) -> bytes:
    """Return what `token` adds in the middle of a text, or nothing if there is no such token."""
    if (piece := backend.id_to_token(token)) is None:
        return b""
    # Many decoders drop the space that begins a text, so the piece goes second.
    decoder = backend.decoder
    text: str = decoder.decode(["a", piece])[1:] if decoder else f" {piece}"
    if "\ufffd" in text:
        if byte := _FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if all(symbol in _BYTE_OF for symbol in piece):
            return bytes(_BYTE_OF[symbol] for symbol in piece)
    return text.encode()


def special_ids(backend: Any) -> dict[str, int]:
    """Return the ids of the tokens that decoding skips, by their text."""
    added = backend.get_added_tokens_decoder()
    return {token.content: i for i, token in added.items() if token.special}


class ByteStream:
    """Turns ids into the very text that a grammar matched, which no decoder tidies.

    A text that starts `afresh` loses its first space. The tokens in `skipped` add nothing.
    """

    def __init__(self, backend: Any, skipped: Collection[int], *, afresh: bool) -> None:
        self._backend, self._skipped, self._afresh = backend, skipped, afresh
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """Return the text that `token` completes, which may be none."""
        if token in self._skipped:
            return ""
        data = token_bytes(self._backend, token)
        if self._afresh:
            data, self._afresh = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def rest(self) -> str:
        """Return the replacement for a character that was begun and not ended."""
        return self._decoder.getstate()[0].decode(errors="replace")
