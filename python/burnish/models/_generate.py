"""`generate` and `stream`: continuing prompts with a language model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError, error_context
from burnish.data._frames import is_series
from burnish.models._engine import Engine, Request
from burnish.models._engine.drafts import check_draft
from burnish.models._engine.requests import check_model, is_chat, prompt_ids, request_for, seeded
from burnish.models._options import read_options
from burnish.models._replies import Completion, joined
from burnish.models._tokenizer import Tokenizer
from burnish.nn._module import Module

__all__ = ["generate", "stream"]

Prompt = str | Sequence[Any] | np.ndarray | Tensor
_T = TypeVar("_T")


def generate(
    model: Module,
    prompt: Prompt,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int | str] | None = None,
    stop: str | Iterable[str] | None = None,
    min_new_tokens: int | None = None,
    do_sample: bool | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    early_stopping: bool | str | None = None,
    logit_bias: Mapping[int, float] | None = None,
    schema: Any = None,
    draft: Module | str | None = None,
    logprobs: bool = False,
    top_logprobs: int = 0,
    generation_config: Mapping[str, Any] | None = None,
) -> Any:
    """Return what follows `prompt`: text for text or chat messages, and a list of ids for ids.

    A list of prompts, or a matrix of ids, gives a list. Each ends before a stop token (by default
    the model's own) or a `stop` string, after `max_new_tokens`, or when it fills the model's
    context. With `logprobs` or `top_logprobs`, each is a `Completion`.

    An option that is left out is as in the checkpoint's generation config, or in the dict
    `generation_config`. But only the call can ask for sampling: by `do_sample`, `top_k`, `top_p`,
    `min_p` or a `temperature` above 0. Without a `seed`, sampling takes one from `bn.random`.

    A JSON `schema` holds the reply to itself. With `draft="ngram"`, or a small model as `draft`,
    guesses of the next tokens are checked together, which is faster and gives the same tokens.

    >>> model = bn.models.GPT2({"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1})
    >>> rows = bn.models.generate(model, [[3, 1, 4], [1]], max_new_tokens=5, stop_tokens=[])
    >>> len(rows[0]), rows[1] == model.generate([1], max_new_tokens=5, stop_tokens=[])
    (5, True)
    """
    run = Generation("generate", **locals())
    pieces: list[list[Completion]] = [[] for _ in run.prompts]
    for row, piece in run.pieces():
        pieces[row].append(piece)
    results = [run.result(row, joined(own)) for row, own in enumerate(pieces)]
    return results if run.batched else results[0]


def stream(
    model: Module,
    prompt: Prompt,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int | str] | None = None,
    stop: str | Iterable[str] | None = None,
    min_new_tokens: int | None = None,
    do_sample: bool | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    early_stopping: bool | str | None = None,
    logit_bias: Mapping[int, float] | None = None,
    schema: Any = None,
    draft: Module | str | None = None,
    logprobs: bool = False,
    top_logprobs: int = 0,
    generation_config: Mapping[str, Any] | None = None,
) -> Iterator[Any]:
    """Yield what `generate` returns as it is made: pieces of text, or ids one by one.

    A piece never ends inside a character, and holds no part of a `stop` string. A batch yields
    pairs of a prompt's index and its piece.

    >>> model = bn.models.GPT2({"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1})
    >>> options = {"max_new_tokens": 5, "top_p": 0.9, "seed": 0}
    >>> list(bn.models.stream(model, [3, 1], **options)) == model.generate([3, 1], **options)
    True
    """
    run = Generation("stream", **locals())
    return run.streamed() if run.batched else (piece for _, piece in run.streamed())


class Generation:
    """One call's checked arguments. Nothing is computed until `pieces` is read."""

    def __init__(self, op: str, model: Any, prompt: Any, **keywords: Any) -> None:
        check_model(op, model)
        if _core.in_transform():
            raise TraceError(op, "call it outside jit and grad; it compiles its own steps")
        self._op, self._model, self._draft = op, model, keywords.pop("draft", None)
        self._options = options = read_options(op, model, keywords)
        check_draft(op, model, self._draft)
        if self._draft is not None and options.num_beams > 1:
            reason = f"beam search takes no draft, and num_beams is {options.num_beams}"
            raise ArgumentError(op, f"{reason}; pass num_beams=1, or no draft")
        if hasattr(prompt, "to_pylist"):
            prompt = prompt.to_pylist()
        elif is_series(prompt) or isinstance(prompt, Iterator):
            prompt = list(prompt)
        self.batched = _is_batch(prompt)
        given: list[Any] = list(prompt) if self.batched else [prompt]
        self._are_texts = [isinstance(each, str) or is_chat(each) for each in given]
        self.prompts = self._for_each(lambda row: prompt_ids(op, model, given[row]), len(given))
        if model.tokenizer is not None and not any(self._are_texts):
            self._remove_padding(model.tokenizer, is_array=not isinstance(prompt, Sequence))
        options, seen = seeded(options), Counter[tuple[int, ...]]()

        def request(row: int) -> Request:
            # Asking twice is asking for two samples.
            seen[key := tuple(self.prompts[row])] += 1
            has_text = self._are_texts[row] or bool(options.stop) or options.logprobs
            made = request_for(
                op, model, options, list(key), seen[key] - 1, has_text, is_chat(given[row])
            )
            made.user = row
            return made

        self._requests = self._for_each(request, len(given))

    def pieces(self) -> Iterator[tuple[int, Completion]]:
        """Yield a piece for each new token, and one that ends each reply, with its row."""
        with Engine.for_call(self._op, self._model, self._options, self._draft) as engine:
            for rows in self._model._batches(self.prompts, self._options.num_beams):
                for request, piece in engine.run([self._requests[row] for row in rows]):
                    yield request.user, piece

    def result(self, row: int, reply: Completion) -> Completion | str | list[int]:
        """Return a reply, or a piece of it, in the form that the call asks for."""
        if self._options.logprobs:
            return reply
        return reply.text if self._are_texts[row] else reply.tokens

    def streamed(self) -> Iterator[tuple[int, Any]]:
        for row, piece in self.pieces():
            if isinstance(result := self.result(row, piece), list):
                yield from ((row, token) for token in result)
            elif result:
                yield row, result

    def _for_each(self, make: Callable[[int], _T], count: int) -> list[_T]:
        made = []
        for row in range(count):
            with error_context(self._op, f"prompt {row}: " if self.batched else ""):
                made.append(make(row))
        return made

    def _remove_padding(self, tokenizer: Tokenizer, *, is_array: bool) -> None:
        """Take the padding off the rows of a matrix, or raise if it may as well be text."""
        pad, rows = tokenizer._padding(), self.prompts
        roles = [
            role
            for role, text in tokenizer.special_tokens.items()
            if tokenizer.backend.token_to_id(text) == pad
        ]
        if len(set(map(len, rows))) != 1 or not (roles or is_array):
            return
        for step in (-1, 1):
            runs = [
                next((n for n, i in enumerate(ids[::step]) if i != pad), len(ids)) for ids in rows
            ]
            # The longest text has no padding, so a run that every row has is none.
            common = min(runs)
            if not any(extras := [run - common for run in runs]):
                continue
            if roles != ["pad_token"] or pad in self._model.config.stop_tokens:
                # Lists need no padding, and one such token may well begin or end a prompt.
                if not is_array and max(extras) == 1:
                    continue
                reason = f"the rows of ids may be padded with {pad}, which is a token of texts too"
                remedy = "pass the texts, or a list of each prompt's own ids"
                raise ArgumentError(self._op, f"{reason}; {remedy}", {"padding": pad})
            for ids, extra in zip(rows, extras, strict=True):
                ids[:] = ids[::step][extra:][::step]


def _is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray | Tensor):
        if prompt.ndim != 1 or prompt.dtype.kind not in "OUT":
            return prompt.ndim > 1
    elif isinstance(prompt, str) or not isinstance(prompt, Sequence):
        return False
    return len(prompt) > 0 and (
        isinstance(prompt[0], Sequence) or getattr(prompt[0], "ndim", 0) > 0
    )
