"""Whisper's special tokens: what its decoder starts with, and the rules of its timestamps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._compiled import compiled
from burnish.models._config import Reader
from burnish.models._jobs.texts import tokenizer_of
from burnish.models._options import generation_config
from burnish.models._spoken_languages import CODES

TASKS = ("transcribe", "translate")
# Only the models that know other languages than English have as many tokens.
_MULTILINGUAL = 51865
# With these, `transformers` reads the text before a window, skips a window, or tries it again.
_THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")

# A segment's start and end in its window, in states of the encoder, and its tokens.
Span = tuple[int, int, list[int]]


class SpeechTokens:
    """The tokens for one call's `language` and `task`, which by default are the checkpoint's."""

    def __init__(self, op: str, model: Any, language: Any, task: Any, timestamps: bool) -> None:
        self._op, self._tokenizer, self._timestamps = op, tokenizer_of(op, model), timestamps
        read = Reader(op, generation_config(op, model), "generation option ")
        read.refuse("condition_on_prev_tokens", *_THRESHOLDS)
        self.start, self._end = self._id("startoftranscript"), self._id("endoftext")
        self._size, self._untimed = model.config.vocabulary, self._id("notimestamps")
        # The tokens from this one on are times: 0, and then one for each of the encoder's states.
        self._zero = self._untimed + 1
        self._latest_start = read.get("max_initial_timestamp_index", self._size)
        if type(self._latest_start) is not int or self._latest_start < 0:
            raise read.error("max_initial_timestamp_index", "a count")

        # The token of each language, by its code.
        self.languages: dict[str, int] = {}
        if read.flag("is_multilingual", self._size >= _MULTILINGUAL):
            find = self._tokenizer.backend.token_to_id
            self.languages = {c: i for c in CODES.values() if (i := find(f"<|{c}|>")) is not None}
        language = read.get("language") if language is None else language
        task = read.get("task") if task is None else task
        if language is None and task is None:
            older = Reader(op, model.config.source)
            language, task = self._forced(read if read.get("forced_decoder_ids") else older)
        self.language, self._task = self._code(language), TASKS[0] if task is None else task
        if self._task not in (tasks := TASKS if self.languages else TASKS[:1]):
            reason = f"for this model, task must be one of {listed(tasks)}, got {task!r:.80}"
            raise ArgumentError(op, reason, {"task": task})

    def _id(self, name: str) -> int:
        if (token := self._tokenizer.backend.token_to_id(f"<|{name}|>")) is None:
            reason = f"the tokenizer has no token <|{name}|>; use that of a Whisper checkpoint"
            raise ArgumentError(self._op, reason)
        return int(token)

    def _forced(self, read: Reader) -> tuple[str | None, str | None]:
        """Return the language and the task that older checkpoints state as tokens."""
        try:
            tokens = list(dict(read.get("forced_decoder_ids", ())).values())
        except (TypeError, ValueError):
            raise read.error("forced_decoder_ids", "pairs of a position and a token") from None
        language = next((code for code, i in self.languages.items() if i in tokens), None)
        return language, "translate" if self.languages and self._id(TASKS[1]) in tokens else None

    def _code(self, language: Any) -> str | None:
        known = sorted(self.languages) or ["en"]
        if language is None:
            return None if self.languages else "en"
        if not isinstance(language, str):
            raise TypeError(f"{self._op}: language must be a str, got {type(language).__name__}")
        if (code := CODES.get(language.lower())) not in known:
            reason = f"the model has no language {language!r:.80}; pass one of {', '.join(known)}"
            raise ArgumentError(self._op, f"{reason}, or its name", {"language": language})
        return code

    def prefix(self, language: str) -> list[int]:
        """Return what the decoder starts each window with."""
        asked = [self.languages[language], self._id(self._task)] if self.languages else []
        return [self.start, *asked, *([] if self._timestamps else [self._untimed])]

    def ruled(self, scores: Tensor, replies: Sequence[Sequence[int]]) -> Tensor:
        """Return each reply's scores, less the tokens that would spoil its pairs of timestamps."""
        if not self._timestamps:
            return scores
        bounds = _core.asarray(list(map(self._bounds, replies)), device=scores.device)
        return _ruled(scores, bounds, self._zero)

    def _bounds(self, reply: Sequence[int]) -> tuple[int, int, int]:
        """Return the first token that may follow but no time, and the first and last time."""
        zero = self._zero
        if not reply:
            return zero, zero, zero + self._latest_start
        latest = next((token for token in reversed(reply) if token >= zero), zero - 1)
        if reply[-1] < zero:
            return 0, latest + 1, self._size
        has_opened = len(reply) < 2 or reply[-2] >= zero
        # After a segment's end comes the next one's start, which may be the same time, or nothing.
        return (0, self._size, self._size) if has_opened else (self._end, latest, self._size)

    def split(self, reply: list[int], heard: int) -> tuple[list[Span], int | None]:
        """Return the segments in `heard` states, and where any unfinished one begins."""
        times = [token - self._zero for token in reply]
        cuts = [i for i in range(1, len(reply)) if min(times[i - 1 : i + 1]) >= 0]
        if not cuts:
            last = next((time for time in reversed(times) if time >= 0), 0)
            return [(0, last or heard, reply)], None
        is_whole = times[-2] < 0 <= times[-1]
        edges = itertools.pairwise([0, *cuts, len(reply)] if is_whole else [0, *cuts])
        spans = [(max(times[first], 0), times[end - 1], reply[first:end]) for first, end in edges]
        return spans, None if is_whole else max(spans[-1][1], 1)

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._end])


@compiled
def _ruled(scores: Tensor, bounds: Tensor, zero: int) -> Tensor:
    ids = _core.arange(scores.shape[1], device=scores.device)
    first_word, earliest, latest = bounds[:, :1], bounds[:, 1:2], bounds[:, 2:]
    is_word = (ids >= first_word) & (ids < zero - 1)
    scores = _core.where(is_word | ((ids >= earliest) & (ids <= latest)), scores, -math.inf)
    # If the times together are likelier than any one word, one of them is due.
    times = _core.logsumexp(scores[:, zero:], axis=1, keepdims=True)
    is_due = times > scores[:, :zero].max(axis=1, keepdims=True)
    return _core.where(is_due & is_word, -math.inf, scores)
