"""What the tokens so far do to the scores of the next: penalties, bans and forced tokens.

The host knows each sequence, and so finds which scores change. They change on their own device.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish.models._compiled import compiled
from burnish.models._options import Options


class Penalties:
    """The logits processors of `transformers`, with OpenAI's two penalties. It keeps no state.

    For each prompt, the decoder starts with `prefixes` tokens, and adds at most `limits`.
    """

    def __init__(self, options: Options, prefixes: Sequence[int], limits: Sequence[int]) -> None:
        self._options, self._prefixes, self._limits = options, prefixes, limits
        o = options
        self._strengths = [o.repetition_penalty, o.presence_penalty, o.frequency_penalty]
        self._words = [w for w in o.bad_words_ids if len(w) > 1 or set(w) - o.stop_tokens]
        bans = o.no_repeat_ngram_size, o.suppress_tokens, o.begin_suppress_tokens, self._words
        self._bans = any(bans) or any(o.fewest(prefix) > 0 for prefix in prefixes)
        self._forces = (o.forced_bos_token_id, o.forced_eos_token_id) != (None, None)

    def __call__(
        self, scores: Tensor, sequences: Sequence[Sequence[int]], prompts: Sequence[int]
    ) -> Tensor:
        """Return (rows, vocabulary) `scores`, given each row's ids and the index of its prompt."""
        if self._strengths != [1, 0, 0]:
            scores = self._penalized(scores, sequences, prompts)
        if self._bans:
            size = scores.shape[1]
            places = [
                row * size + token
                for row, each in enumerate(zip(sequences, prompts, strict=True))
                for token in self._banned(*each)
                # A config's stop token need not be in the vocabulary.
                if 0 <= token < size
            ]
            if places:
                scores = _ban(scores, _padded(places, places[0], scores))
        if self._forces:
            tokens = [self._forced(*each) for each in zip(sequences, prompts, strict=True)]
            if max(tokens) >= 0:
                scores = _force(scores, _core.asarray(tokens, device=scores.device))
        return scores

    def _penalized(
        self, scores: Tensor, sequences: Sequence[Sequence[int]], prompts: Sequence[int]
    ) -> Tensor:
        size, places = scores.shape[1], []
        for row, (ids, prompt) in enumerate(zip(sequences, prompts, strict=True)):
            own = np.array(ids, np.int64) + row * size
            own[self._prefixes[prompt] :] += scores.size
            places.append(own)
        strengths = _core.asarray(self._strengths, scores.dtype, device=scores.device)
        padded = _padded(np.concatenate(places), 2 * scores.size, scores)
        return _penalize(scores, padded, strengths)

    def _banned(self, ids: Sequence[int], prompt: int) -> Iterator[int]:
        options, prefix = self._options, self._prefixes[prompt]
        yield from options.suppress_tokens
        if len(ids) - prefix < options.fewest(prefix):
            yield from options.stop_tokens
        # A forced first token does not count as the beginning.
        if len(ids) == prefix + (prefix == 1 and options.forced_bos_token_id is not None):
            yield from options.begin_suppress_tokens
        for *start, last in self._words:
            if len(start) <= len(ids) and list(ids[len(ids) - len(start) :]) == start:
                yield last
        if 0 < (n := options.no_repeat_ngram_size) <= len(ids):
            known = np.array(ids)
            ngrams = np.lib.stride_tricks.sliding_window_view(known, n)
            yield from ngrams[(ngrams[:, :-1] == known[len(ids) - n + 1 :]).all(1), -1].tolist()

    def _forced(self, ids: Sequence[int], prompt: int) -> int:
        """Return the only token that may follow, or -1."""
        first, last = self._options.forced_bos_token_id, self._options.forced_eos_token_id
        if last is not None and len(ids) == self._prefixes[prompt] + self._limits[prompt] - 1:
            return last
        return first if first is not None and len(ids) == 1 else -1


def _padded(places: Sequence[int] | np.ndarray, filler: int, like: Tensor) -> Tensor:
    """Return `places` at one of few lengths, so that few programs serve all steps."""
    padded = np.full(max(256, 1 << (len(places) - 1).bit_length()), filler, np.int64)
    padded[: len(places)] = places
    return _core.asarray(padded, device=like.device)


@compiled
def _penalize(scores: Tensor, places: Tensor, strengths: Tensor) -> Tensor:
    """`places` count into two arrays like `scores`, the prompts' and the replies', or past both."""
    counts = _core.zeros(2 * scores.size + 1, scores.dtype, device=scores.device).at[places].add(1)
    given, made = counts[:-1].reshape(2, *scores.shape)
    repetition, presence, frequency = strengths
    lowered = _core.where(scores < 0, scores * repetition, scores / repetition)
    return _core.where(given + made > 0, lowered, scores) - presence * (made > 0) - frequency * made


@compiled
def _ban(scores: Tensor, places: Tensor) -> Tensor:
    return scores.reshape(-1).at[places].set(-math.inf).reshape(scores.shape)


@compiled
def _force(scores: Tensor, tokens: Tensor) -> Tensor:
    is_forced = _core.arange(scores.shape[1], device=scores.device) == tokens[:, None]
    return _core.where(is_forced, 0, _core.where(tokens[:, None] < 0, scores, -math.inf))
