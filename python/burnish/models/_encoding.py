"""The tokens of one text or one pair, and what is known of each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from burnish._base import _arguments
from burnish._errors import ArgumentError, FormatError

# Fewer texts are not worth waking the backend's threads for.
_PARALLEL_TEXTS = 64


class Rendered(str):
    """The text of a chat, which has the model's markers in it already."""

    __slots__ = ()


class Encoding(dict[str, Any]):
    """Lists with an entry for each token, by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"the encoding has {_arguments.listed(self)}, not {name!r}"
            ) from None


def encode(
    op: str,
    backend: Any,
    item: object,
    markers: bool,
    truncation: bool | str,
    limit: int | None,
    side: str,
) -> Encoding:
    """Encode a text or a pair. The backend's truncation is a setting that threads would share."""
    texts = tuple(item) if isinstance(item, tuple | list) and len(item) == 2 else (item,)
    for text in texts:
        check_text(op, text)
    with _encoding(op, item):
        found = backend.encode(
            *texts, add_special_tokens=markers and not isinstance(item, Rendered)
        )
    row = Encoding(
        input_ids=found.ids,
        token_type_ids=found.type_ids,
        attention_mask=found.attention_mask,
        offset_mapping=found.offsets,
    )
    if not truncation or limit is None:
        return row
    kept = kept_places(op, found, truncation, limit, side)
    return Encoding({key: [values[i] for i in kept] for key, values in row.items()})


def encode_all(op: str, backend: Any, items: Sequence[Any], *, offsets: bool) -> list[Any]:
    """Return the backend's own encodings of checked texts or pairs, inside their markers."""
    with _encoding(op, items):
        if len(items) < _PARALLEL_TEXTS:
            pairs = ((item,) if isinstance(item, str) else item for item in items)
            return [backend.encode(*texts) for texts in pairs]
        return list((backend.encode_batch if offsets else backend.encode_batch_fast)(items))


@contextmanager
def _encoding(op: str, what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The backend raises nothing narrower.
        reason = f"the tokenizer cannot encode {what!r:.80}: {error}; check its vocabulary"
        raise FormatError(op, reason) from error


def kept_places(op: str, found: Any, strategy: bool | str, limit: int, side: str) -> list[int]:
    """Return which tokens of one of the backend's encodings are left by cutting it to `limit`."""
    places: tuple[list[int], list[int]] = [], []
    for place, text in enumerate(found.sequence_ids):
        if text is not None:
            places[text].append(place)
    added = len(found) - sum(map(len, places))
    room = _arguments.integer(op, "max_length", limit, low=added + 1) - added
    shares, dropped = _shares(op, len(places[0]), len(places[1]), room, strategy), set()
    for own, kept in zip(places, shares, strict=True):
        dropped.update(own[kept:] if side == "right" else own[: len(own) - kept])
    return [place for place in range(len(found)) if place not in dropped]


def _shares(op: str, first: int, second: int, room: int, strategy: bool | str) -> tuple[int, int]:
    """Return how many tokens each text keeps."""
    if first + second <= room:
        return first, second
    if strategy in ("only_first", "only_second"):
        kept = (room - second, second) if strategy == "only_first" else (first, room - first)
        if kept[strategy == "only_second"] < 1:
            reason = f"texts of {first} and {second} tokens do not fit in {room} by {strategy!r}"
            raise ArgumentError(op, f"{reason}; raise max_length, or pass truncation=True")
        return kept
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def padded(
    rows: list[Encoding], pad: int, side: str = "right", length: int | None = None
) -> list[Encoding]:
    """Return the rows, each filled up to `length`, or else as long as the longest."""
    if length is None:
        length = max((len(row.input_ids) for row in rows), default=0)
    fill = {"input_ids": pad, "token_type_ids": 0, "attention_mask": 0, "offset_mapping": (0, 0)}

    def filled(key: str, values: list[Any]) -> list[Any]:
        padding = [fill[key]] * (length - len(values))
        return values + padding if side == "right" else padding + values

    return [Encoding({key: filled(key, values) for key, values in row.items()}) for row in rows]


def check_text(op: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{op}: expected a str, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        reason = f"expected Unicode text, got a lone surrogate at index {error.start}"
        raise ArgumentError(op, f"{reason}; was it read in the wrong encoding?") from None
