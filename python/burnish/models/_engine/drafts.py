"""Guessing a request's next tokens, so that one step of the model can check several."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any

from burnish._errors import ArgumentError
from burnish.models._engine.decoder import Decoder, padded
from burnish.models._engine.requests import Request
from burnish.models._engine.sequences import LONGEST_CHUNK, Sequence
from burnish.models._sampling import NOT_FINITE, Draw, sample

# The longest draft, and the most rows of a step that has drafts. More rows take their own time.
_LONGEST, _ROWS = 7, 16
# The lengths of the n-grams that are looked for, and how many tokens back.
_NGRAMS, _REACH = (4, 3, 2), 8192
# The most steps that a request goes without drafts after they have failed.
_LONGEST_PAUSE = 32


def check_draft(op: str, model: Any, draft: object) -> None:
    if draft is None or (isinstance(draft, str) and draft == "ngram"):
        return
    if not hasattr(type(draft), "_continued"):
        got = repr(draft) if isinstance(draft, str) else type(draft).__name__
        raise ArgumentError(op, f'draft must be "ngram" or a language model, got {got:.80}')
    small: Any = draft
    if model._has_source or small._has_source:
        raise ArgumentError(op, 'an encoder-decoder takes only draft="ngram", and is no draft')
    if (own := small.config.vocabulary) != (size := model.config.vocabulary):
        reason = f"expected a draft with the model's vocabulary of {size} tokens, got one of {own}"
        raise ArgumentError(op, f"{reason}; use a smaller model of the same family")


@dataclass
class _Record:
    """How a request's drafts have fared."""

    length: int = 2
    # The steps to wait now, and after the next draft that fails.
    pause: int = 0
    next_pause: int = 0
    # Its sequence in the small model, whose first `agreed` tokens are the request's for certain.
    shadow: Sequence | None = None
    agreed: int = 0


class Drafter:
    """Drafts by the small model of `decoder`, or with none by what followed the last n-gram."""

    def __init__(self, decoder: Decoder | None) -> None:
        self.decoder = decoder
        self._records: dict[Request, _Record] = {}

    def propose(self, requests: list[Request], target: Decoder) -> dict[Request, list[int]]:
        wanted = {}
        for request in requests:
            record = self._records.setdefault(request, _Record())
            most = min(
                record.length, _ROWS // len(requests) - 1, target.ahead(request.sequences[0])
            )
            if record.pause:
                record.pause -= 1
            elif most > 0 and request.search is None:
                wanted[request] = most
        if self.decoder is None:
            return {request: _looked_up(request, most) for request, most in wanted.items()}
        return self._modelled(self.decoder, wanted)

    def note(self, request: Request, drafted: int, accepted: int) -> None:
        """Lengthen drafts that are right, and pause ever longer after those that are no use."""
        record = self._records[request]
        if accepted == drafted:
            record.length = min(max(record.length, 2 * drafted), _LONGEST)
        else:
            record.length = max(record.length // 2, accepted, 1)
        if accepted:
            record.next_pause //= 4
        else:
            record.pause = record.next_pause
            record.next_pause = min(2 * record.next_pause + 1, _LONGEST_PAUSE)

    def drop(self, request: Request) -> None:
        record = self._records.pop(request, None)
        if self.decoder is not None and record is not None and record.shadow is not None:
            self.decoder.cache.remove(record.shadow)

    def _modelled(self, decoder: Decoder, wanted: dict[Request, int]) -> dict[Request, list[int]]:
        """The small model draws with the request's own random numbers, so it often draws alike."""
        shadows, may_read = {}, True
        for request in wanted:
            shadow = self._shadow(decoder, request)
            wanted[request] = min(wanted[request], decoder.ahead(shadow) + 1)
            if wanted[request] < 1:
                continue
            if len(shadow.tokens) - shadow.known > _LONGEST and may_read:
                may_read = False
                _catch_up(decoder, shadow)
            if len(shadow.tokens) - shadow.known <= _LONGEST:
                shadows[request] = shadow
        drafts: dict[Request, list[int]] = {request: [] for request in shadows}
        while shadows := {
            request: shadow
            for request, shadow in shadows.items()
            if len(drafts[request]) < wanted[request]
            and decoder.cache.prepare(shadow, len(shadow.tokens))
        }:
            parts, lasts = [(x, len(x.tokens) - x.known) for x in shadows.values()], [-1]
            for _, count in parts:
                lasts.append(lasts[-1] + count)
            logits, likeliest = decoder.decode(parts)
            if any(each.options.temperature for each in shadows):
                draws = [Draw(x.options, x.key, x.new_tokens + len(drafts[x])) for x in shadows]
                tokens = sample(logits if len(logits) == len(draws) else logits[lasts[1:]], draws)
            else:
                tokens = list(map(likeliest.tolist().__getitem__, lasts[1:]))
            for (request, shadow), token in zip(shadows.items(), tokens, strict=True):
                drafts[request].append(0 if token == NOT_FINITE else token)
                shadow.tokens.append(drafts[request][-1])
        return drafts

    def _shadow(self, decoder: Decoder, request: Request) -> Sequence:
        """Return the request's sequence in the small model, with the tokens that it has now."""
        record, true = self._records[request], request.sequences[0]
        if (shadow := record.shadow) is None:
            shadow = record.shadow = Sequence((), min(true.most, decoder.model._context))
            decoder.cache.add(shadow)
        same, end = record.agreed, min(len(shadow.tokens), len(true.tokens) - 1)
        while same < end and shadow.tokens[same] == true.tokens[same]:
            same += 1
        # The last token is always read, for its logits.
        decoder.cache.forget(shadow, same := min(same, len(true.tokens) - 1))
        shadow.tokens[same:] = true.tokens[same:]
        record.agreed = len(true.tokens)
        decoder.lengthen(shadow)
        return shadow


def _catch_up(decoder: Decoder, shadow: Sequence) -> None:
    decoder.cache.match(shadow)
    count = min(len(shadow.tokens) - shadow.known - 1, LONGEST_CHUNK)
    if count and decoder.cache.prepare(shadow, shadow.known + count):
        decoder.read([(shadow, count)], padded(count))


def _looked_up(request: Request, count: int) -> list[int]:
    """Return what followed the longest of the last n-grams when it last came."""
    tokens = request.sequences[0].tokens[-_REACH:]
    if request.source is not None and isinstance(request.source.given, list):
        tokens = array("q", request.source.given[-_REACH:]) + tokens
    text, size = tokens.tobytes(), tokens.itemsize
    for n in _NGRAMS:
        at = text.rfind(text[-n * size :], 0, len(text) - size)
        # Bytes that match across the bounds of tokens are too rare to look past.
        if at >= 0 and not at % size:
            # What reaches the end is a loop, and goes round again.
            return (tokens[at // size + n :][:count].tolist() * count)[:count]
    return []
