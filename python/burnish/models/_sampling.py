"""Choosing the next token from a row of logits, on the host."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import random
from burnish._base import _arguments
from burnish._errors import ArgumentError

_BLOCK = 256


class Sampler:
    """Draws each prompt's tokens from a stream of its own.

    The stream follows from the seed and the prompt, so the rest of a batch has no say in it. Only
    a prompt's repeats differ, since asking twice is asking for two samples.
    """

    def __init__(
        self,
        op: str,
        prompts: Sequence[Sequence[int]],
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        self._op = op
        self._temperature = _arguments.real(op, "temperature", temperature)
        self._top_k = None if top_k is None else _arguments.integer(op, "top_k", top_k, low=1)
        self._top_p = 1.0 if top_p is None else _arguments.real(op, "top_p", top_p, at_most=1)
        if seed is not None:
            seed = _arguments.integer(op, "seed", seed, low=0)
        self._streams: list[np.random.Generator] = []
        if not self._temperature:
            return
        if seed is None:
            seed = int(random.integers((), high=2**62, device="cpu"))
        seen: Counter[tuple[int, ...]] = Counter()
        for prompt in map(tuple, prompts):
            self._streams.append(np.random.default_rng([*prompt, seen[prompt], seed, len(prompt)]))
            seen[prompt] += 1

    def choose(self, row: int, logits: npt.NDArray[np.float32]) -> int:
        """Return the next token of prompt number `row`."""
        best = int(logits.argmax())
        # NaN counts as the largest.
        if not math.isfinite(top := logits.item(best)):
            reason = f"expected finite logits, got {top}; check the weights, or try float32"
            raise ArgumentError(self._op, reason)
        if not self._temperature:
            return best
        tokens = None
        if self._top_k is not None and self._top_k < logits.size:
            tokens = _largest(logits, self._top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - top) * np.float32(min(1 / self._temperature, 1e30)))
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        chosen = _draw(weights, self._streams[row])
        return chosen if tokens is None else int(tokens[chosen])


def _largest(values: npt.NDArray[Any], count: int) -> npt.NDArray[np.intp]:
    """Return where the `count` largest values are, in order of place. The first of equals wins."""
    least = np.partition(values, -count)[-count]
    places = np.flatnonzero(values >= least)
    ties = np.flatnonzero(values[places] == least)
    return np.delete(places, ties[ties.size - (places.size - count) :])


def _nucleus(weights: npt.NDArray[Any], share: float) -> npt.NDArray[np.intp]:
    """Return where the fewest weights are that make up `share` of the total."""
    total = float(weights.sum())
    # All the weights below this bound together fit in what is left out, so they need no sorting.
    likely = np.flatnonzero(weights >= min((1 - share) * total / weights.size, 1))
    weights = weights[likely]
    sums = np.sort(weights)[::-1].cumsum(dtype=np.float64)
    return likely[_largest(weights, min(int(sums.searchsorted(share * total)) + 1, sums.size))]


def _draw(weights: npt.NDArray[Any], stream: np.random.Generator) -> int:
    """Draw a place in proportion to its weight: a block first, as a long running sum is slow."""
    first = 0
    if weights.size > _BLOCK:
        blocks = np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK))
        first = _draw(blocks, stream) * _BLOCK
    sums = weights[first : first + _BLOCK].cumsum(dtype=np.float64)
    return first + int(sums.searchsorted((1 - stream.random()) * sums[-1]))
