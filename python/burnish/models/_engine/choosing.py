"""From a step's logits to each request's next tokens, by its own options."""

from __future__ import annotations

import collections.abc
from collections.abc import Callable

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models import _beam, _schema
from burnish.models._compiled import compiled
from burnish.models._engine.requests import Events, Request
from burnish.models._engine.sequences import PagedCache
from burnish.models._penalties import penalized
from burnish.models._sampling import NOT_FINITE, Choice, Draw, sample, scored

Ids = collections.abc.Sequence[int]
# A job's own change to the scores of all rows, given the reply so far of each.
Rules = Callable[[Tensor, list[Ids]], Tensor]


def choose(
    requests: list[Request],
    logits: Tensor,
    likeliest: Tensor,
    cache: PagedCache,
    rules: Rules | None,
    events: Events,
) -> None:
    """Move requests on. Each has a row for each of its sequences, and one after each draft."""
    if rules is None and all([each.is_plain for each in requests]):
        return _accept(requests, list(map(Choice, likeliest.tolist())), logits, cache, events)
    # Requests whose scores are of one kind are served together.
    kinds: dict[tuple[bool, bool], tuple[list[Request], list[int]]] = {}
    first = 0
    for request in requests:
        is_search = request.search is not None
        kind = is_search, is_search and request.options.renormalize_logits
        alike, rows = kinds.setdefault(kind, ([], []))
        alike.append(request)
        rows += range(first, first := first + len(request.sequences) + request.drafted)
    for (is_search, renormalizes), (alike, rows) in kinds.items():
        own = logits if len(rows) == len(logits) else logits[rows]
        scores = _adjusted(alike, _beam.normalized(own) if is_search else own, rules)
        if is_search:
            _search(alike, _beam.normalized(scores) if renormalizes else scores, own, cache, events)
        else:
            scores = _held_to_schemas(alike, scores, events)
            _accept(alike, _drawn(alike, scores, own), scores, cache, events)


def _adjusted(requests: list[Request], scores: Tensor, rules: Rules | None) -> Tensor:
    if rules is None and all(each.penalties.is_idle for each in requests):
        return scores
    rows = [
        (request.penalties, sequence.tokens[: len(sequence.tokens) - back])
        for request in requests
        for sequence in request.sequences
        for back in range(request.drafted, -1, -1)
    ]
    scores = penalized(scores, rows)
    return scores if rules is None else rules(scores, [ids[each.prefix :] for each, ids in rows])


def _held_to_schemas(requests: list[Request], scores: Tensor, events: Events) -> Tensor:
    if not any(each.matcher for each in requests):
        return scores
    masks, first = np.full((len(scores), -(-scores.shape[1] // 32)), -1, np.int32), 0
    for request in requests:
        tokens, count = request.sequences[0].tokens, request.drafted + 1
        if request.matcher is not None:
            try:
                drafts = tokens[len(tokens) - request.drafted :].tolist()
                masks[first : first + count] = request.matcher.masks(drafts)
            except Exception as error:
                request.emit(error, events)
        first += count
    return _masked(scores, _core.asarray(masks, device=scores.device))


@compiled
def _masked(scores: Tensor, masks: Tensor) -> Tensor:
    return _core.where(_schema.allowed(masks, scores.shape[1]), scores, -np.inf)


def _drawn(requests: list[Request], scores: Tensor, logits: Tensor) -> list[Choice]:
    draws = [
        Draw(request.options, request.key, request.new_tokens + ahead)
        for request in requests
        for ahead in range(request.drafted + 1)
    ]
    tokens = sample(scores, draws)
    if not any(each.options.logprobs for each in requests):
        return list(map(Choice, tokens))
    choices = scored(logits, tokens, [draw.options.top_logprobs for draw in draws])
    pairs = zip(choices, draws, strict=True)
    return [choice if draw.options.logprobs else Choice(choice.token) for choice, draw in pairs]


def _accept(
    requests: list[Request],
    choices: list[Choice],
    scores: Tensor,
    cache: PagedCache,
    events: Events,
) -> None:
    """Take each request's tokens, up to the first that its draft did not foresee.

    Each is chosen as it would be with no draft, so drafts change no distribution.
    """
    first = 0
    for request in requests:
        sequence, drafted = request.sequences[0], request.drafted
        tokens = sequence.tokens
        at = len(tokens) - drafted
        try:
            for row in range(first, first + drafted + 1):
                if (token := choices[row].token) == NOT_FINITE:
                    top = scores[row].max().item()
                    remedy = "allow some token" if top < 0 else "check the weights, or try float32"
                    raise ArgumentError(request.op, f"expected finite logits, got {top}; {remedy}")
                if not request.is_over:
                    request.take(choices[row], events)
                if request.is_over or at == len(tokens) or tokens[at] != token:
                    break
                at += 1
        except Exception as error:
            request.emit(error, events)
        if drafted:
            cache.forget(sequence, at)
            del tokens[at:]
        tokens.append(token)
        request.drafted, first = 0, first + drafted + 1


def _search(
    requests: list[Request], scores: Tensor, logits: Tensor, cache: PagedCache, events: Events
) -> None:
    searches = [each.search for each in requests if each.search]
    (totals, tokens), first = _beam.continuations(scores, searches), 0
    for request, search in zip(requests, searches, strict=True):
        old = request.sequences
        rows, first = slice(first, first + len(old)), first + len(old)
        try:
            if not (beams := search.advance(totals[rows], tokens[rows], logits[rows])):
                *choices, ending = search.best()
                request.new_tokens = len(choices) + (ending == "stop")
                for event in (*choices, ending):
                    request.emit(event, events)
                continue
        except Exception as error:
            request.emit(error, events)
            continue
        # The first beam from each parent takes its place, and the others share its pages.
        heirs = {parent: at for at, (parent, _) in reversed(list(enumerate(beams)))}
        request.sequences = [
            old[parent] if heirs[parent] == at else cache.fork(old[parent])
            for at, (parent, _) in enumerate(beams)
        ]
        for parent in range(len(old)):
            if parent not in heirs:
                cache.remove(old[parent])
        for sequence, (_, token) in zip(request.sequences, beams, strict=True):
            sequence.tokens.append(token)
