"""`classify` and `rerank`: what a head makes of each whole text, pair or image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._config import Reader
from burnish.models._jobs import zero_shot
from burnish.models._jobs.batching import as_items
from burnish.models._jobs.hook import offered
from burnish.models._jobs.recipe import RERANKER, recipe_of, unsupported_modules
from burnish.models._jobs.running import Runner, gathered, on_host
from burnish.models._jobs.texts import check_texts, tokenized, tokenizer_of, usual_limit

__all__ = ["classify", "rerank"]

SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
PROBLEM_TYPES = (SINGLE_LABEL, MULTI_LABEL, "regression")


def classify(
    model: Any,
    inputs: Any,
    *,
    top_k: int | None = None,
    candidate_labels: Sequence[str] | None = None,
    hypothesis_template: str = zero_shot.TEMPLATE,
    truncation: bool = False,
    batch_size: int | None = None,
    verbose: bool = True,
) -> Any:
    """Return a dict from label to probability, likeliest first, for each text, pair or image.

    An input that is not in a list gives one dict; a pair is a tuple within the list. An image is a
    path, a PIL image or an array. The config's `problem_type` chooses a softmax, a sigmoid for each
    label, or for regression the raw values. `top_k` keeps that many labels. A text that is too long
    raises, unless `truncation` is set. The other options are as in `embed`.

    CLIP chooses among any `candidate_labels`, each of which it reads in the place of the `{}` in
    `hypothesis_template`.

    >>> from tokenizers import Tokenizer, models
    >>> model = bn.models.BERT({"vocab_size": 2, "hidden_size": 12, "num_hidden_layers": 1})
    >>> model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    >>> model.classifier, model.labels = nn.Linear(12, 2), ["complaint", "praise"]
    >>> [sorted(scores) for scores in bn.models.classify(model, ["abba"])]
    [['complaint', 'praise']]
    """
    op = "classify"
    labels: list[str] = []
    if candidate_labels is not None:
        labels = zero_shot.checked_labels(op, candidate_labels, hypothesis_template)
        needed = "a text tower to read candidate_labels, as CLIP has"
        output = offered(op, model, needed, "text_embedding")[0]
    else:
        needed = "a head that classifies whole texts or images"
        output = offered(op, model, needed, "text_logits", "image_logits", "text_embedding")[0]
        if output == "text_embedding":
            raise ArgumentError(op, "the model has no classes of its own; pass candidate_labels")
    runner = Runner(op, model, batch_size, verbose)
    if top_k is not None:
        top_k = _arguments.integer(op, "top_k", top_k, low=1)
    problem = Reader(op, model.config.source).one_of("problem_type", *PROBLEM_TYPES)
    items, is_single = as_items(op, inputs)
    if output == "text_embedding":
        parts, problem = zero_shot.matches(runner, items, labels, hypothesis_template), SINGLE_LABEL
    elif output == "image_logits":
        parts = runner.images(output, items)
    else:
        check_texts(op, items, pairs=True)
        tokenizer_of(op, model)
        limit = usual_limit(model) if truncation else None
        rows = tokenized(op, model, items, limit, "split it, or pass truncation=True")
        parts = runner.texts(output, rows)

    results: list[Any] = [None] * len(items)
    for indices, logits in parts:
        labels = labels or labels_of(model, logits.shape[-1])
        is_shared = problem == SINGLE_LABEL and (len(labels) > 1 or output == "text_embedding")
        if problem != "regression":
            logits = _core.softmax(logits, -1) if is_shared else _core.sigmoid(logits)
        for index, scores in zip(indices, on_host(logits), strict=True):
            results[index] = _ranked(labels, scores, is_shared, top_k)
    return results[0] if is_single else results


def labels_of(model: Any, classes: int) -> list[str]:
    labels: list[str] = model.config.labels
    return labels if len(labels) == classes else [f"LABEL_{index}" for index in range(classes)]


def _ranked(labels: list[str], scores: Any, is_shared: bool, top_k: int | None) -> dict[str, float]:
    order = np.argsort(-scores, kind="stable").tolist()
    pairs = list(zip([labels[i] for i in order], scores[order].tolist(), strict=True))
    if len(set(labels)) < len(labels):
        # Classes may share a name, as ImageNet's two cranes do. It then stands for either.
        merged: dict[str, float] = {}
        for label, score in pairs:
            merged[label] = merged.get(label, 0) + score if is_shared else merged.get(label, score)
        pairs = sorted(merged.items(), key=lambda pair: -pair[1])
    return dict(pairs[:top_k])


def rerank(
    model: Any,
    query: str,
    documents: Sequence[str],
    *,
    prompt: str | None = None,
    prompt_name: str | None = None,
    batch_size: int | None = None,
    verbose: bool = True,
) -> Tensor:
    """Return how well each document answers `query`, as raw scores in the documents' order.

    The model is a cross-encoder: a classifier of pairs, with one output. A pair is cut at the
    tokenizer's limit, the longer text first. A prompt goes before the query. The options are as in
    `embed`.

    >>> from tokenizers import Tokenizer, models
    >>> model = bn.models.BERT({"vocab_size": 2, "hidden_size": 12, "num_hidden_layers": 1})
    >>> model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    >>> model.classifier = nn.Linear(12, 1)
    >>> bn.models.rerank(model, "ab", ["abba", "baa"]).shape
    (2,)
    """
    op = "rerank"
    offered(op, model, "a head that scores pairs of texts", "text_logits")
    runner, recipe = Runner(op, model, batch_size, verbose), recipe_of(op, model, RERANKER)
    if recipe.modules:
        raise unsupported_modules(op, recipe.modules, "nothing after the model")
    if not isinstance(query, str):
        raise TypeError(f"{op}: query must be one str, got {type(query).__name__}")
    items, is_single = as_items(op, documents)
    if is_single:
        got = type(documents).__name__
        raise TypeError(f"{op}: expected a list of documents, got one {got}; pass [document]")
    check_texts(op, items)
    tokenizer_of(op, model)
    # With no documents, one pair still shows whether the head suits.
    first, *seconds = recipe.cased(
        model, [recipe.prompt(op, prompt, prompt_name) + query, *(items or ["a"])]
    )
    check_texts(op, [first])
    rows = tokenized(op, model, [(first, second) for second in seconds], recipe.limit(model))
    scores = gathered(runner.texts("text_logits", rows, one_score), len(rows), runner.device)
    return scores[: len(items)]


def one_score(logits: Tensor, _: object) -> Tensor:
    if (classes := logits.shape[-1]) != 1:
        reason = f"expected a head with one output, got one with {classes}"
        remedy = "load a cross-encoder, or pass the pairs to classify"
        raise ArgumentError("rerank", f"{reason}; {remedy}", {"classes": classes})
    return logits[:, 0]
