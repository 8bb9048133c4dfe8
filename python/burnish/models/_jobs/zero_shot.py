"""Classifying images among labels that are given as texts, for a model that embeds both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from burnish._errors import ArgumentError
from burnish.models._jobs.running import Part, Runner, gathered
from burnish.models._jobs.texts import check_texts, tokenized

TEMPLATE = "This is a photo of {}."


def checked_labels(op: str, labels: Any, template: Any) -> list[str]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"{op}: candidate_labels must be a list of str, got {labels!r:.80}")
    check_texts(op, names := list(labels))
    if not names:
        raise ArgumentError(op, "expected at least one of candidate_labels, got none")
    for name, count in Counter(names).items():
        if count > 1:
            raise ArgumentError(op, f"candidate_labels has {name!r} twice; leave one out")
    if not isinstance(template, str):
        raise TypeError(f"{op}: hypothesis_template must be a str, got {type(template).__name__}")
    if "{}" not in template:
        reason = f"expected {{}} for the label in hypothesis_template, got {template!r:.80}"
        raise ArgumentError(op, reason)
    return list(map(str, names))


def matches(
    runner: Runner, images: Sequence[Any], labels: Sequence[str], template: str
) -> Iterator[Part]:
    """Yield logits of (images, labels). The labels are embedded once for all the images."""
    texts = [template.replace("{}", label) for label in labels]
    rows = tokenized(runner.op, runner.model, texts, None, "shorten that label")
    wanted = gathered(runner.texts("text_embedding", rows), len(rows), runner.device)
    for indices, vectors in runner.images("image_embedding", images):
        yield indices, runner.model._match(vectors, wanted)
