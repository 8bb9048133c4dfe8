"""From raw texts to rows of token ids, within a model's limit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from burnish._errors import ArgumentError, ShapeError
from burnish.models._encoding import check_text, encode_all, kept_places

if TYPE_CHECKING:
    from burnish.models._tokenizer import Tokenizer

# The tokenizer's own results are large, so only this many are held at once.
_CHUNK = 256


class Row(NamedTuple):
    ids: npt.NDArray[np.int32]
    types: npt.NDArray[np.int8] | None = None


def tokenizer_of(op: str, model: Any) -> Tokenizer:
    tokenizer: Tokenizer | None = getattr(model, "tokenizer", None)
    if tokenizer is None:
        remedy = "load a checkpoint that has a tokenizer.json, or set model.tokenizer"
        raise ArgumentError(op, f"the model has no tokenizer; {remedy}")
    return tokenizer


def check_texts(op: str, items: Sequence[Any], *, pairs: bool = False) -> None:
    """Raise, with its index, for an item that is not a text, or with `pairs` two of them."""
    for index, item in enumerate(items):
        is_pair = pairs and isinstance(item, tuple | list) and len(item) == 2
        for text in item if is_pair else (item,):
            if not isinstance(text, str):
                expected = "a str or a pair of them" if pairs else "a str"
                got = f"{type(text).__name__} {text!r:.40}"
                raise TypeError(f"{op}: expected {expected} at index {index}, got {got}")
            check_text(op, text)


def usual_limit(model: Any) -> int | None:
    """Return where texts are cut if nothing says otherwise."""
    limits = model.tokenizer.model_max_length, context_of(model)
    return min(filter(None, limits), default=None)


def context_of(model: Any) -> int | None:
    return getattr(model.config, "context", None)


def encodings(op: str, model: Any, items: Sequence[Any], *, offsets: bool) -> Iterator[Any]:
    """Yield the `tokenizers.Encoding` of each text or pair, whole."""
    backend = tokenizer_of(op, model)._ready_backend(op)
    for first in range(0, len(items), _CHUNK):
        yield from encode_all(op, backend, items[first : first + _CHUNK], offsets=offsets)


def tokenized(
    op: str, model: Any, items: Sequence[Any], cut: int | None, remedy: str = "split it"
) -> list[Row]:
    """Return the rows of texts or pairs. Each is cut to `cut` tokens, or else has to fit."""
    found = encodings(op, model, items, offsets=False)
    return [row_of(op, model, index, each, cut, remedy) for index, each in enumerate(found)]


def row_of(op: str, model: Any, index: int, found: Any, cut: int | None, remedy: str) -> Row:
    tokenizer, context = model.tokenizer, context_of(model)
    places: Any = slice(None)
    if cut is not None and len(found) > cut:
        places = kept_places(op, found, True, cut, tokenizer.truncation_side)
    ids = np.array(found.ids, np.int32)[places]
    if not len(ids):
        raise ArgumentError(op, f"the text at index {index} has no tokens; leave it out")
    if context is not None and len(ids) > context:
        reason = f"the text at index {index} has {len(ids)} tokens, and the model takes {context}"
        details = {"index": index, "length": len(ids), "context": context}
        raise ShapeError(op, f"{reason}; {remedy}", details)
    has_types = found.n_sequences > 1 and tokenizer._gives_types()
    return Row(ids, np.array(found.type_ids, np.int8)[places] if has_types else None)
