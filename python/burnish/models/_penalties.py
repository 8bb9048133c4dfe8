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

# The strengths of repetition, presence and frequency that change nothing.
_NONE = [1, 0, 0]


class Penalties:
    """The logits processors of `transformers`, with OpenAI's bias and two penalties.

    They are for a reply of at most `limit` tokens after `prefix` tokens, and keep no state.
    """

    def __init__(self, options: Options, prefix: int, limit: int) -> None:
        self._options, self.prefix, self._limit = options, prefix, limit
        o = options
        self.strengths = [o.repetition_penalty, o.presence_penalty, o.frequency_penalty]
        self._words = [w for w in o.bad_words_ids if len(w) > 1 or set(w) - o.stop_tokens]
        self.bias = o.logit_bias
        bans = o.no_repeat_ngram_size, o.suppress_tokens, o.begin_suppress_tokens, self._words
        forces = (o.forced_bos_token_id, o.forced_eos_token_id) != (None, None)
        self.is_idle = self.strengths == _NONE and not (
            any(bans) or o.fewest(prefix) > 0 or forces or self.bias
        )

    def banned(self, ids: Sequence[int]) -> Iterator[int]:
        options, prefix = self._options, self.prefix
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

    def forced(self, ids: Sequence[int]) -> int:
        """Return the only token that may follow, or -1."""
        first, last = self._options.forced_bos_token_id, self._options.forced_eos_token_id
        if last is not None and len(ids) == self.prefix + self._limit - 1:
            return last
        return first if first is not None and len(ids) == 1 else -1


def penalized(scores: Tensor, rows: Sequence[tuple[Penalties, Sequence[int]]]) -> Tensor:
    """Return (rows, vocabulary) `scores`, given each row's penalties and the ids before it."""
    size, device = scores.shape[1], scores.device
    active = [(row * size, each, ids) for row, (each, ids) in enumerate(rows) if not each.is_idle]
    if not active:
        return scores
    if biases := [(first + token, x) for first, each, _ in active for token, x in each.bias]:
        places, values = zip(*biases, strict=True)
        scores = _bias(scores, _padded(places, 0, scores), _padded(values, 0.0, scores))
    counted = []
    for first, each, ids in active:
        if each.strengths != _NONE:
            counted.append(own := np.array(ids, np.int64) + first)
            own[each.prefix :] += scores.size
    if counted:
        strengths = _core.asarray([each.strengths for each, _ in rows], scores.dtype, device=device)
        padded = _padded(np.concatenate(counted), 2 * scores.size, scores)
        scores = _penalize(scores, padded, strengths)
    # A config's stop token need not be in the vocabulary.
    banned = [first + t for first, each, ids in active for t in each.banned(ids) if 0 <= t < size]
    if banned:
        scores = _ban(scores, _padded(banned, banned[0], scores))
    if max(tokens := [each.forced(ids) for each, ids in rows]) >= 0:
        scores = _force(scores, _core.asarray(tokens, device=device))
    return scores


def _padded(numbers: Sequence[float] | np.ndarray, filler: float, like: Tensor) -> Tensor:
    """Return `numbers` at one of few lengths, so that few programs serve all steps."""
    dtype = np.float32 if isinstance(filler, float) else np.int64
    padded = np.full(max(256, 1 << (len(numbers) - 1).bit_length()), filler, dtype)
    padded[: len(numbers)] = numbers
    return _core.asarray(padded, device=like.device)


@compiled
def _bias(scores: Tensor, places: Tensor, values: Tensor) -> Tensor:
    return scores.reshape(-1).at[places].add(values).reshape(scores.shape)


@compiled
def _penalize(scores: Tensor, places: Tensor, strengths: Tensor) -> Tensor:
    """`places` count into two arrays like `scores`, the prompts' and the replies', or past both."""
    counts = _core.zeros(2 * scores.size + 1, scores.dtype, device=scores.device).at[places].add(1)
    given, made = counts[:-1].reshape(2, *scores.shape)
    repetition, presence, frequency = (strengths[:, at : at + 1] for at in range(3))
    lowered = _core.where(scores < 0, scores * repetition, scores / repetition)
    return _core.where(given + made > 0, lowered, scores) - presence * (made > 0) - frequency * made


@compiled
def _ban(scores: Tensor, places: Tensor) -> Tensor:
    return scores.reshape(-1).at[places].set(-math.inf).reshape(scores.shape)


@compiled
def _force(scores: Tensor, tokens: Tensor) -> Tensor:
    is_forced = _core.arange(scores.shape[1], device=scores.device) == tokens[:, None]
    return _core.where(is_forced, 0, _core.where(tokens[:, None] < 0, scores, -math.inf))
