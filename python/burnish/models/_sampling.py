"""Choosing the next tokens from scores, on their device. Only the tokens come to the host."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from burnish import _core, random
from burnish._array.sorting import topk
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._compiled import compiled
from burnish.models._options import Options

# A draw chooses among blocks of this many tokens, and then within one.
_BLOCK = 256
# What a compiled step gives in the place of a token.
_NOT_FINITE, _REJECTED = -1, -2


class Choice(NamedTuple):
    """A new token. If they were asked for, it has its log-probability and the likeliest tokens'."""

    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


class Sampler:
    """Draws each prompt's tokens from a stream of its own.

    The stream follows from the seed and the prompt, so the rest of a batch has no say in it. Only
    a prompt's repeats differ, since asking twice is asking for two samples.
    """

    def __init__(self, op: str, prompts: Sequence[Sequence[int]], options: Options) -> None:
        self._op, self._options = op, options
        self._streams: list[np.random.Generator] = []
        if not options.temperature:
            return
        if (seed := options.seed) is None:
            seed = int(random.integers((), high=2**62, device="cpu"))
        seen: Counter[tuple[int, ...]] = Counter()
        for prompt in map(tuple, prompts):
            self._streams.append(np.random.default_rng([*prompt, seen[prompt], seed, len(prompt)]))
            seen[prompt] += 1

    def part(self, rows: Sequence[int]) -> Sampler:
        """Return a sampler with the streams of some of the prompts."""
        part = copy.copy(self)
        part._streams = [self._streams[row] for row in rows if self._streams]
        return part

    def choose(self, scores: Tensor, rows: Collection[int]) -> list[int]:
        """Return a token for each row of (prompts, vocabulary). Only those of `rows` count."""
        tokens = self._drawn(scores, rows) if self._streams else _best(scores).tolist()
        for row in rows:
            if tokens[row] == _NOT_FINITE:
                top = scores[row].max().item()
                remedy = "allow some token" if top < 0 else "check the weights, or try float32"
                raise ArgumentError(self._op, f"expected finite logits, got {top}; {remedy}")
        return list(tokens)

    def _drawn(self, scores: Tensor, rows: Collection[int]) -> list[int]:
        """Draw until each token is in the nucleus, which spares sorting the vocabulary.

        A draw outside it rules out every token that is no likelier, so few rounds are needed.
        """
        options, device = self._options, scores.device
        settings = [min(1 / options.temperature, 1e30), options.min_p, options.top_p]
        ids = None
        if options.top_k is not None and options.top_k < scores.shape[1]:
            scores, ids = topk(scores, options.top_k)
        weights, nucleus = _weigh(scores, _core.asarray(settings, scores.dtype, device=device))
        tokens, waiting = [0] * len(scores), list(rows)
        while waiting:
            times = np.ones((len(scores), sum(weights.shape[1:])), np.float32)
            for row in waiting:
                self._streams[row].standard_exponential(dtype=np.float32, out=times[row])
            drawn, weights = _draw(weights, nucleus, ids, _core.asarray(times, device=device))
            found = drawn.tolist()
            for row in waiting:
                tokens[row] = found[row]
            waiting = [row for row in waiting if found[row] == _REJECTED]
        return tokens


def scored(logits: Tensor, tokens: Sequence[int], count: int) -> list[Choice]:
    """Return each row's token with its log-probability, and those of the `count` likeliest."""
    chosen = _core.asarray([max(token, 0) for token in tokens], device=logits.device)
    own, values, ids = (x.tolist() for x in _logprobs(logits, chosen, count))
    tops = [dict(zip(*row, strict=True)) for row in zip(ids, values, strict=True)]
    return list(map(Choice, tokens, own, tops))


@compiled
def _best(scores: Tensor) -> Tensor:
    # NaN counts as the largest.
    return _core.where(_core.isfinite(scores.max(axis=1)), scores.argmax(axis=1), _NOT_FINITE)


@compiled
def _weigh(scores: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens' weights in blocks, and the weight that the nucleus has to reach."""
    sharpness, min_p, top_p = settings
    weights = _core.exp((scores - scores.max(axis=1, keepdims=True)) * sharpness)
    # No rounding of a sum may reject a token when all are wanted.
    nucleus = weights.sum(axis=1) * _core.where(top_p < 1, top_p, math.inf)
    weights = _core.where(weights < min_p, 0, weights)
    rows, size = weights.shape
    if spare := -size % _BLOCK:
        zeros = _core.zeros((rows, spare), weights.dtype, device=weights.device)
        weights = _core.concat([weights, zeros], 1)
    return weights.reshape(rows, -1, _BLOCK), nucleus


@compiled
def _draw(
    weights: Tensor, nucleus: Tensor, ids: Tensor | None, times: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's token, and the weights of only those that rank above it.

    Of weights over exponential `times`, each is the largest in proportion to its size.
    """
    count, blocks, _ = weights.shape
    rows, times = _core.arange(count, device=weights.device), _core.maximum(times, 1e-30)
    block = (weights.sum(axis=2) / times[:, :blocks]).argmax(axis=1)
    within = (weights[rows, block] / times[:, blocks:]).argmax(axis=1)
    own, place = weights[rows, block, within][:, None, None], block * _BLOCK + within

    places = _core.arange(blocks * _BLOCK, device=weights.device).reshape(blocks, _BLOCK)
    ranks_above = (weights > own) | ((weights == own) & (places < place[:, None, None]))
    above = _core.where(ranks_above, weights, 0)
    mass = above.sum(axis=(1, 2))
    token = place if ids is None else ids[rows, _core.minimum(place, ids.shape[1] - 1)]
    token = _core.where((mass < nucleus) | (mass == 0), token, _REJECTED)
    return _core.where(_core.isnan(nucleus), _NOT_FINITE, token), above


@compiled
def _logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    total = _core.logsumexp(logits, axis=1, keepdims=True)
    values, ids = topk(logits, count)
    return (_core.take_along_axis(logits, tokens[:, None], 1) - total)[:, 0], values - total, ids
