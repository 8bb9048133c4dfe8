"""The tokens of one text or one pair, and what is known of each."""

from typing import Any

from burnish._base import _arguments
from burnish._errors import ArgumentError, FormatError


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
    try:
        found = backend.encode(
            *texts, add_special_tokens=markers and not isinstance(item, Rendered)
        )
    except Exception as error:  # It raises nothing narrower.
        reason = f"the tokenizer cannot encode {item!r:.80}: {error}; check its vocabulary"
        raise FormatError(op, reason) from error
    row = Encoding(
        input_ids=found.ids,
        token_type_ids=found.type_ids,
        attention_mask=found.attention_mask,
        offset_mapping=found.offsets,
    )
    if not truncation or limit is None:
        return row

    places: tuple[list[int], list[int]] = [], []
    for place, text in enumerate(found.sequence_ids):
        if text is not None:
            places[text].append(place)
    added = len(found) - sum(map(len, places))
    room = _arguments.integer(op, "max_length", limit, low=added + 1) - added
    shares, dropped = _shares(op, len(places[0]), len(places[1]), room, truncation), set()
    for own, kept in zip(places, shares, strict=True):
        dropped.update(own[kept:] if side == "right" else own[: len(own) - kept])
    return Encoding({k: [x for i, x in enumerate(v) if i not in dropped] for k, v in row.items()})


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
