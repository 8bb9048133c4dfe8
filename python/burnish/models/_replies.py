"""From new tokens to what a caller gets: text that ends before a stop string, and scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from burnish.models._sampling import Choice
from burnish.models._tokenizer import TextStream
from burnish.models._vocabulary import ByteStream

__all__ = ["Completion"]

Ending = Literal["stop", "length"]


@dataclass
class Completion:
    """A reply with its scores, which `generate` returns for `logprobs=True`, or a piece of one.

    `logprobs` has the log-probability of each of the `tokens`, and `top_logprobs` a dict from the
    likeliest ids to theirs. They are the model's own, before any penalty or temperature.
    `finish_reason` is `"stop"` or `"length"`, and `None` in all but the last piece of a stream.

    >>> model = bn.models.GPT2({"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1})
    >>> reply = model.generate([3, 1], max_new_tokens=4, top_logprobs=2)
    >>> len(reply.tokens), len(reply.top_logprobs[0]), reply.finish_reason
    (4, 2, 'length')
    """

    # It is empty if the model has no tokenizer.
    text: str
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None


def joined(pieces: Sequence[Completion]) -> Completion:
    return Completion(
        "".join(piece.text for piece in pieces),
        [each for piece in pieces for each in piece.tokens],
        [each for piece in pieces for each in piece.logprobs],
        [each for piece in pieces for each in piece.top_logprobs],
        pieces[-1].finish_reason,
    )


class Reply:
    """One growing reply. It holds back text that may turn out to begin one of the `stops`."""

    def __init__(self, text: TextStream | ByteStream | None, stops: Sequence[str]) -> None:
        self._text, self._stops, self._held = text, stops, ""

    def push(self, event: Choice | Ending) -> Completion:
        """Return the piece that a new token, or the end, adds."""
        if isinstance(event, str):
            piece = Completion(self._text.rest() if self._text else "", finish_reason=event)
        else:
            piece = Completion(self._text.push(event.token) if self._text else "", [event.token])
            if event.logprob is not None:
                piece.logprobs, piece.top_logprobs = [event.logprob], [event.top_logprobs or {}]
        if self._stops:
            self._cut(piece)
        return piece

    def _cut(self, piece: Completion) -> None:
        text = self._held + piece.text
        end = len(text)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, piece.finish_reason = min(found), "stop"
        elif piece.finish_reason is None:
            begun = (at for at in range(end) if any(s.startswith(text[at:]) for s in self._stops))
            end = next(begun, end)
        piece.text, self._held = text[:end], text[end:]
