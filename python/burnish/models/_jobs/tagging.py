"""`tag`: the entities in texts, from a label for each token."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish.models._jobs.batching import as_items
from burnish.models._jobs.classifying import labels_of
from burnish.models._jobs.hook import offered
from burnish.models._jobs.running import Runner, on_host
from burnish.models._jobs.texts import check_texts, encodings, row_of, tokenizer_of

__all__ = ["tag"]

_OP = "tag"
# The label of words that are no entity.
_OUTSIDE = "O"


def tag(model: Any, texts: Any, *, batch_size: int | None = None, verbose: bool = True) -> Any:
    """Return a list of the entities in each text, or one list for a text that is not in a list.

    An entity is a dict of its `label`, its `start` and `end` in the text's characters, and its
    `score`. A word has the label of its first token. Neighbours of one kind are joined, unless a
    label starts with `B-`, and their scores are averaged. A text that is too long raises. The
    options are as in `embed`.

    >>> from tokenizers import Tokenizer, models
    >>> sizes = {"vocab_size": 2, "hidden_size": 12, "num_hidden_layers": 1, "num_labels": 1}
    >>> model = bn.models.BERT({"architectures": ["BertForTokenClassification"], **sizes})
    >>> model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    >>> bn.models.tag(model, ["abba"])
    [[{'label': 'LABEL_0', 'start': 0, 'end': 4, 'score': 1.0}]]
    """
    offered(_OP, model, "a head that classifies tokens", "token_logits")
    runner, tokenizer = Runner(_OP, model, batch_size, verbose), tokenizer_of(_OP, model)
    items, is_single = as_items(_OP, texts)
    check_texts(_OP, items)
    rows, words = [], []
    for index, found in enumerate(encodings(_OP, model, items, offsets=True)):
        rows.append(row_of(_OP, model, index, found, None, "split it"))
        words.append(np.array(_words(tokenizer, items[index], found), np.int32).reshape(-1, 3))

    results: list[Any] = [None] * len(items)
    labels: list[str] = []
    for indices, logits in runner.texts("token_logits", rows):
        labels = labels or labels_of(model, logits.shape[-1])
        for index, scores in zip(indices, on_host(_core.softmax(logits, -1)), strict=True):
            own = scores[words[index][:, 0]]
            named = [labels[best] for best in own.argmax(-1).tolist()]
            results[index] = _entities(words[index][:, 1:].tolist(), named, own.max(-1).tolist())
    return results[0] if is_single else results


def _words(tokenizer: Any, text: str, found: Any) -> list[list[int]]:
    """Return each word's first token, start and end. Words are told apart as by `transformers`."""
    has_prefix = bool(getattr(tokenizer.backend.model, "continuing_subword_prefix", None))
    unknown = tokenizer.special_tokens.get("unk_token")
    unknown = unknown and tokenizer.backend.token_to_id(unknown)
    words: list[list[int]] = []
    columns = found.ids, found.offsets, found.special_tokens_mask
    for place, (token, (start, end), is_marker) in enumerate(zip(*columns, strict=True)):
        if is_marker:
            continue
        if has_prefix:
            continues = len(tokenizer.backend.id_to_token(token)) != end - start
        else:
            continues = start > 0 and " " not in text[start - 1 : start + 1]
        if words and continues and token != unknown:
            words[-1][2] = end
        else:
            words.append([place, start, end])
    return words


def _entities(
    spans: Sequence[Sequence[int]], labels: Sequence[str], scores: Sequence[float]
) -> list[dict[str, Any]]:
    groups: list[list[int]] = []
    for word, label in enumerate(labels):
        if word and not label.startswith("B-") and _kind(label) == _kind(labels[word - 1]):
            groups[-1].append(word)
        else:
            groups.append([word])
    return [
        {
            "label": name,
            "start": spans[group[0]][0],
            "end": spans[group[-1]][1],
            "score": statistics.fmean(scores[word] for word in group),
        }
        for group in groups
        if (name := labels[group[0]].split("-", 1)[-1]) != _OUTSIDE
    ]


def _kind(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label
