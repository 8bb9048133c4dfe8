"""`answer`: the span of a text that answers a question."""

from __future__ import annotations

from typing import Any

import numpy as np

from burnish.models._jobs.batching import as_items
from burnish.models._jobs.hook import offered
from burnish.models._jobs.running import Runner, on_host
from burnish.models._jobs.texts import check_texts, encodings, row_of

__all__ = ["answer"]

_OP = "answer"
# The most tokens in an answer.
_LONGEST = 30


def answer(
    model: Any, question: str, contexts: Any, *, batch_size: int | None = None, verbose: bool = True
) -> Any:
    """Return the likeliest answer in each context, or one answer for a context not in a list.

    An answer is a dict of its `text`, its `start` and `end` in the context's characters, and its
    `score`: the probability of that start times that of that end. It has at most 30 tokens. The
    first token, which stands for no answer, has its share of both. A context that is too long
    raises. The options are as in `embed`.

    >>> from tokenizers import Tokenizer, models
    >>> model = bn.models.BERT({"vocab_size": 2, "hidden_size": 12, "num_hidden_layers": 1})
    >>> model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    >>> bn.models.answer(model.set_head("question-answering"), "aa", "b")["text"]
    'b'
    """
    offered(_OP, model, "a head that answers questions", "span_logits")
    runner = Runner(_OP, model, batch_size, verbose)
    if not isinstance(question, str):
        raise TypeError(f"{_OP}: question must be one str, got {type(question).__name__}")
    items, is_single = as_items(_OP, contexts)
    check_texts(_OP, [*items, question])
    rows, spans, pairs = [], [], [(question, context) for context in items]
    for index, found in enumerate(encodings(_OP, model, pairs, offsets=True)):
        rows.append(row_of(_OP, model, index, found, None, "split it"))
        places = enumerate(zip(found.sequence_ids, found.offsets, strict=True))
        own = [(place, *offsets) for place, (text, offsets) in places if text == 1]
        spans.append(np.array(own, np.int32).reshape(-1, 3))

    results: list[Any] = [None] * len(items)
    for indices, logits in runner.texts("span_logits", rows):
        for index, both in zip(indices, on_host(logits), strict=True):
            results[index] = _best(items[index], spans[index], both)
    return results[0] if is_single else results


def _best(context: str, spans: Any, logits: Any) -> dict[str, Any]:
    """`spans` has the place, the start and the end of each of the context's tokens."""
    if not len(spans):
        return {"text": "", "start": 0, "end": 0, "score": 0.0}
    chosen = logits[:, [0, *spans[:, 0]]]
    odds = np.exp(chosen - chosen.max(1, keepdims=True))
    starts, ends = (odds / odds.sum(1, keepdims=True))[:, 1:]
    following = np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, _LONGEST - 1)), _LONGEST)
    scores = starts[:, None] * following
    first, more = divmod(int(scores.argmax()), _LONGEST)
    start, end = int(spans[first, 1]), int(spans[first + more, 2])
    return {"text": context[start:end], "start": start, "end": end, "score": float(scores.max())}
