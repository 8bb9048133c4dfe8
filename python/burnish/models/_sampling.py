"""Choosing the next tokens from scores, on their device. Only the tokens come to the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from burnish import _core
from burnish._array.sorting import topk
from burnish._core import Tensor
from burnish.models._compiled import compiled
from burnish.models._options import Options

# A draw chooses among blocks of this many tokens, and then within one.
_BLOCK = 256
# What a compiled step gives in the place of a token.
NOT_FINITE, _REJECTED = -1, -2


class Choice(NamedTuple):
    """A new token. If they were asked for, it has its log-probability and the likeliest tokens'."""

    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


class Draw(NamedTuple):
    """How to choose one row's token. Its random numbers follow from `key` and `position` alone.

    So neither the rest of a batch nor a draft has a say in which token comes.
    """

    options: Options
    key: bytes
    position: int


def best(scores: Tensor) -> Tensor:
    """Return the likeliest token of each row, or `NOT_FINITE`."""
    # NaN counts as the largest.
    return _core.where(_core.isfinite(scores.max(axis=1)), scores.argmax(axis=1), NOT_FINITE)


_best = compiled(best)


def sample(scores: Tensor, draws: Sequence[Draw]) -> list[int]:
    """Return a token, or `NOT_FINITE`, for each row of (rows, vocabulary).

    It draws until each token is in the nucleus, which spares sorting the vocabulary. A draw outside
    it rules out every token that is no likelier, so few rounds are needed.
    """
    waiting = [row for row, draw in enumerate(draws) if draw.options.temperature]
    tokens = _best(scores).tolist() if len(waiting) < len(draws) else [0] * len(draws)
    if not waiting:
        return list(tokens)
    size, device = scores.shape[1], scores.device
    settings: list[float] = []
    for options, _, _ in draws:
        top_k = options.top_k if options.top_k and options.top_k < size else 0
        settings += min(1 / (options.temperature or 1), 1e30), options.min_p, options.top_p, top_k
    # Few sizes of a selection serve all values of `top_k`.
    most = min(max(64, 1 << int(k - 1).bit_length()), size) if (k := max(settings[3::4])) else 0
    given = _core.asarray(np.array(settings, np.float32).reshape(-1, 4), device=device)
    bits = _bits(draws, waiting, size, 0, scores)
    drawn, rest = _first_draw(scores, given, bits, most, min(settings[2::4]) < 1)
    for attempt in range(1, size + 2):
        found = drawn.tolist()
        for row in waiting:
            tokens[row] = found[row]
        if not (waiting := [row for row in waiting if found[row] == _REJECTED]):
            break
        drawn, rest = _redraw(rest[0], rest[1], _bits(draws, waiting, size, attempt, scores), True)
    return list(tokens)


def _bits(draws: Sequence[Draw], rows: list[int], size: int, attempt: int, like: Tensor) -> Tensor:
    """Return a random number for each block and for each place in one, in each of `rows`."""
    # It loads OpenSSL, which greedy decoding does without.
    import hashlib

    count = 4 * (-(-size // _BLOCK) + _BLOCK)
    parts = [bytes(count)] * len(draws)
    for row in rows:
        _, key, position = draws[row]
        parts[row] = hashlib.shake_128(b"%b %d %d" % (key, position, attempt)).digest(count)
    bits = np.frombuffer(b"".join(parts), "<u4").reshape(len(draws), -1)
    return _core.asarray(bits, device=like.device)


def scored(logits: Tensor, tokens: Sequence[int], counts: Sequence[int]) -> list[Choice]:
    """Return each row's token with its log-probability, and those of its `counts` likeliest."""
    chosen = _core.asarray([max(token, 0) for token in tokens], device=logits.device)
    own, values, ids = (x.tolist() for x in _logprobs(logits, chosen, max(counts)))
    rows = zip(ids, values, counts, strict=True)
    tops = [dict(zip(keys[:count], logs, strict=False)) for keys, logs, count in rows]
    return list(map(Choice, tokens, own, tops))


@compiled
def _first_draw(
    scores: Tensor, settings: Tensor, bits: Tensor, most: int, rejects: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Weigh the tokens in blocks, and draw. No row's `top_k` is above `most`, and 0 is none."""
    sharpness, min_p, top_p, top_k = (settings[:, at : at + 1] for at in range(4))
    weights = _core.exp((scores - scores.max(axis=1, keepdims=True)) * sharpness)
    rows, size = weights.shape
    if most:
        rank = _core.maximum(top_k - 1, 0).astype(_core.int64)
        value, last = (_core.take_along_axis(x, rank, 1) for x in topk(scores, most))
        is_later = _core.arange(size, device=scores.device) > last
        is_cut = (top_k > 0) & ((scores < value) | ((scores == value) & is_later))
        weights = _core.where(is_cut, 0, weights)
    # No rounding of a sum may reject a token when all are wanted.
    nucleus = weights.sum(axis=1) * _core.where(top_p < 1, top_p, math.inf)[:, 0]
    weights = _core.where(weights < min_p, 0, weights)
    if spare := -size % _BLOCK:
        zeros = _core.zeros((rows, spare), weights.dtype, device=weights.device)
        weights = _core.concat([weights, zeros], 1)
    return _draw(weights.reshape(rows, -1, _BLOCK), nucleus, bits, rejects)


def _draw(
    weights: Tensor, nucleus: Tensor, bits: Tensor, rejects: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return each row's token. If it `rejects`, add the weights that rank above it, and `nucleus`.

    Of weights over exponential times, each is the largest in proportion to its size.
    """
    count, blocks, _ = weights.shape
    rows = _core.arange(count, device=weights.device)
    times = -_core.log1p(-((bits.astype(weights.dtype) + 0.5) * 2**-32).clip(0, 1 - 2**-23))
    times = _core.maximum(times, 2**-33)
    block = (weights.sum(axis=2) / times[:, :blocks]).argmax(axis=1)
    within = (weights[rows, block] / times[:, blocks:]).argmax(axis=1)
    token = block * _BLOCK + within
    rest: tuple[Tensor, ...] = ()
    if rejects:
        own = weights[rows, block, within][:, None, None]
        places = _core.arange(blocks * _BLOCK, device=weights.device).reshape(blocks, _BLOCK)
        ranks_above = (weights > own) | ((weights == own) & (places < token[:, None, None]))
        above = _core.where(ranks_above, weights, 0)
        mass = above.sum(axis=(1, 2))
        token, rest = (
            _core.where((mass < nucleus) | (mass == 0), token, _REJECTED),
            (above, nucleus),
        )
    return _core.where(_core.isnan(nucleus), NOT_FINITE, token), rest


_redraw = compiled(_draw)


@compiled
def _logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    total = _core.logsumexp(logits, axis=1, keepdims=True)
    values, ids = topk(logits, count)
    return (_core.take_along_axis(logits, tokens[:, None], 1) - total)[:, 0], values - total, ids
