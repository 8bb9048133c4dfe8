"""Beam search, which finds the tokens that `transformers` does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from burnish import _core
from burnish._array.sorting import topk
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._compiled import compiled
from burnish.models._sampling import Choice, scored
from burnish.models._search import Ending, Events, Task, sample


class _Beam(NamedTuple):
    """A reply so far, with the sum of its tokens' scores."""

    score: float
    ids: list[int]
    choices: list[Choice]


class _Candidate(NamedTuple):
    # The place of the beam that it goes on from, among those of its prompt.
    parent: int
    score: float
    choice: Choice


class _Finished(NamedTuple):
    # This one is over a power of the length.
    score: float
    choices: list[Choice]
    ending: Ending


def searched(task: Task) -> Events:
    """Run the search that a task's options ask for."""
    return beam_search(task) if task.options.num_beams > 1 else sample(task)


def beam_search(task: Task) -> Events:
    """Keep the `num_beams` likeliest replies to each prompt, and yield the best when it is sure."""
    options, width = task.options, task.options.num_beams
    searches = [_Search(task, prompt) for prompt in range(len(task.prompts))]
    yield from ((i, "length") for i, limit in enumerate(task.limits) if not limit)
    if not (running := [i for i, limit in enumerate(task.limits) if limit]):
        return
    decoder = task.decoder(width)
    owners = [prompt for prompt in range(len(searches)) for _ in range(width)]
    feed = [task.prefixes[prompt] for prompt in owners]
    while running:
        logits, beams = decoder.read(feed), [beam for each in searches for beam in each.beams]
        scores = task.penalties(_normalized(logits), [beam.ids for beam in beams], owners)
        scores = _normalized(scores) if options.renormalize_logits else scores
        candidates = _candidates(task, logits, scores, [beam.score for beam in beams])
        feed, sources, targets = [[] for _ in owners], [], []
        for prompt in list(running):
            search, first = searches[prompt], prompt * width
            if not (parents := search.advance(candidates[prompt])):
                running.remove(prompt)
                best = search.best()
                yield from ((prompt, event) for event in (*best.choices, best.ending))
            for place, parent in parents.items():
                feed[first + place] = search.beams[place].ids[-1:]
                if place != parent:
                    sources.append(first + parent)
                    targets.append(first + place)
        decoder.copy(sources, targets)


class _Search:
    """The beams of one prompt, each in the place of its sequence in the decoder."""

    def __init__(self, task: Task, prompt: int) -> None:
        self._task, self._options, self._limit = task, task.options, task.limits[prompt]
        self._length = 0
        self._finished: list[_Finished] = []
        # A place that holds no beam has this, which no candidate comes from.
        self._idle = _Beam(-math.inf, task.prefixes[prompt], [])
        self.beams = [self._idle._replace(score=0.0), *[self._idle] * (task.options.num_beams - 1)]

    def advance(self, candidates: Sequence[_Candidate]) -> dict[int, int]:
        """Take the next beams. Return each one's place with its parent's, or none at the end."""
        width, kept = len(self.beams), []
        self._length += 1
        for rank, (parent, score, choice) in enumerate(candidates):
            before = self.beams[parent]
            beam = _Beam(score, [*before.ids, choice.token], [*before.choices, choice])
            if (finished := self._ended(beam)) is None:
                kept.append((parent, beam))
            elif rank < width:
                self._finished.append(finished)
        self._finished = sorted(self._finished, key=lambda each: -each.score)[:width]
        if not (kept and self._may_improve(kept[0][1].score)):
            return {}

        # The first beam from each parent stays in its place, so only the others' caches are copied.
        free = sorted(set(range(width)) - {parent for parent, _ in kept[:width]})
        self.beams, parents = [self._idle] * width, {}
        for parent, beam in kept[:width]:
            place = free.pop() if parent in parents else parent
            self.beams[place], parents[place] = beam, parent
        return parents

    def best(self) -> _Finished:
        if not self._finished:
            raise ArgumentError(self._task.op, "expected finite logits, got -inf; allow some token")
        return self._finished[0]

    def _ended(self, beam: _Beam) -> _Finished | None:
        score = self._over_length(beam.score, self._length)
        if beam.ids[-1] in self._options.stop_tokens:
            return _Finished(score, beam.choices[:-1], "stop")
        if stops := self._options.stop:
            text = self._task.model.tokenizer.backend.decode(beam.ids[-self._length :])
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


def _candidates(
    task: Task, logits: Tensor, scores: Tensor, so_far: Sequence[float]
) -> list[list[_Candidate]]:
    """Return each prompt's best continuations: enough that a full set goes on if some stop."""
    options, size = task.options, scores.shape[1]
    width = options.num_beams
    count = min(max(2, 1 + len(options.stop_tokens)), size) * width
    given = _core.asarray(so_far, scores.dtype, device=scores.device).reshape(-1, width, 1)
    totals, places = (x.tolist() for x in _best(scores, given, count))
    found = []
    for prompt, (own_totals, own_places) in enumerate(zip(totals, places, strict=True)):
        if any(map(math.isnan, own_totals)):
            reason = "expected finite logits, got nan; check the weights, or try float32"
            raise ArgumentError(task.op, reason)
        parents, tokens = zip(*(divmod(place, size) for place in own_places), strict=True)
        choices = list(map(Choice, tokens))
        if options.logprobs:
            rows = [prompt * width + parent for parent in parents]
            choices = scored(logits[rows], tokens, options.top_logprobs)
        own = map(_Candidate, parents, own_totals, choices)
        found.append([each for each in own if each.score > -math.inf])
    return found


@compiled
def _normalized(scores: Tensor) -> Tensor:
    return scores - _core.logsumexp(scores, axis=1, keepdims=True)


@compiled
def _best(scores: Tensor, so_far: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest sums of each prompt, and their places in its (beams * vocabulary)."""
    prompts, width, _ = so_far.shape
    sums = scores.reshape(prompts, width, scores.shape[1]) + so_far
    # The scores in a place with no beam may be anything.
    sums = _core.where(so_far == -math.inf, -math.inf, sums)
    totals, places = topk(sums.reshape(prompts, width * scores.shape[1]), count)
    return totals, places
