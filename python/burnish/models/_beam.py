"""Beam search, which finds the tokens that `transformers` does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from burnish import _core
from burnish._array.sorting import topk
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._compiled import compiled
from burnish.models._options import Options
from burnish.models._replies import Ending
from burnish.models._sampling import Choice, scored


class _Beam(NamedTuple):
    """A reply so far, with the sum of its tokens' scores."""

    score: float
    choices: list[Choice]


class _Candidate(NamedTuple):
    # The place of the beam that it goes on from.
    parent: int
    score: float
    choice: Choice


class _Finished(NamedTuple):
    # This one is over a power of the length.
    score: float
    choices: list[Choice]
    ending: Ending


class Search:
    """The `num_beams` likeliest replies to one prompt, of at most `limit` tokens."""

    def __init__(self, op: str, options: Options, limit: int, tokenizer: Any) -> None:
        self._op, self._options, self._limit, self._tokenizer = op, options, limit, tokenizer
        self._length = 0
        self._finished: list[_Finished] = []
        self.beams = [_Beam(0.0, [])]
        # Enough candidates that a full set goes on if some stop.
        self.wanted = max(2, 1 + len(options.stop_tokens)) * options.num_beams

    def advance(
        self, totals: np.ndarray, tokens: np.ndarray, logits: Tensor
    ) -> list[tuple[int, int]]:
        """Take the next beams, given each one's row of `continuations` and of the model's logits.

        Return the parent and the token of each, or none at the end.
        """
        width = self._options.num_beams
        kept: list[tuple[int, _Beam]] = []
        self._length += 1
        for rank, (parent, score, choice) in enumerate(self._candidates(totals, tokens, logits)):
            if rank >= width and len(kept) >= width:
                break
            beam = _Beam(score, [*self.beams[parent].choices, choice])
            if (finished := self._ended(beam)) is None:
                kept.append((parent, beam))
            elif rank < width:
                self._finished.append(finished)
        self._finished = sorted(self._finished, key=lambda each: -each.score)[:width]
        if not (kept and self._may_improve(kept[0][1].score)):
            return []
        self.beams = [beam for _, beam in kept]
        return [(parent, beam.choices[-1].token) for parent, beam in kept]

    def best(self) -> list[Choice | Ending]:
        if not self._finished:
            raise ArgumentError(self._op, "expected finite logits, got -inf; allow some token")
        return [*self._finished[0].choices, self._finished[0].ending]

    def _candidates(self, totals: np.ndarray, ids: np.ndarray, logits: Tensor) -> list[_Candidate]:
        if np.isnan(totals).any():
            reason = "expected finite logits, got nan; check the weights, or try float32"
            raise ArgumentError(self._op, reason)
        order = np.argsort(-totals, axis=None, kind="stable")[: self.wanted]
        parents, tokens = (order // totals.shape[1]).tolist(), ids.flat[order].tolist()
        choices = list(map(Choice, tokens))
        if self._options.logprobs:
            choices = scored(logits[parents], tokens, [self._options.top_logprobs] * len(tokens))
        found = map(_Candidate, parents, totals.flat[order].tolist(), choices)
        return [each for each in found if each.score > -math.inf]

    def _ended(self, beam: _Beam) -> _Finished | None:
        score = self._over_length(beam.score, self._length)
        if beam.choices[-1].token in self._options.stop_tokens:
            return _Finished(score, beam.choices[:-1], "stop")
        if stops := self._options.stop:
            text = self._tokenizer.backend.decode([choice.token for choice in beam.choices])
            if any(stop in text for stop in stops):
                return _Finished(score, beam.choices, "stop")
        return _Finished(score, beam.choices, "length") if self._length == self._limit else None

    def _may_improve(self, score: float) -> bool:
        """Tell whether a beam with this score is thought to have a chance among the finished."""
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        is_patient = options.early_stopping == "never" and options.length_penalty > 0
        length = self._limit if is_patient else self._length
        return self._over_length(score, length) > self._finished[-1].score

    def _over_length(self, score: float, length: int) -> float:
        # Through logarithms, since the power of a large penalty would overflow.
        return score * math.exp(min(-self._options.length_penalty * math.log(length), 700))


def continuations(scores: Tensor, searches: Sequence[Search]) -> tuple[np.ndarray, np.ndarray]:
    """Return the best sums for each beam of the searches, which has a row, and their tokens."""
    so_far = [[beam.score] for search in searches for beam in search.beams]
    count = min(max(search.wanted for search in searches), scores.shape[1])
    totals, tokens = _best(scores, _core.asarray(so_far, scores.dtype, device=scores.device), count)
    return np.asarray(totals.to("cpu")), np.asarray(tokens.to("cpu"))


@compiled
def normalized(scores: Tensor) -> Tensor:
    return scores - _core.logsumexp(scores, axis=1, keepdims=True)


@compiled
def _best(scores: Tensor, so_far: Tensor, count: int) -> tuple[Tensor, Tensor]:
    totals, tokens = topk(scores + so_far, count)
    return totals, tokens
