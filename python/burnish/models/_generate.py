"""`generate` and `stream`: continuing prompts with a language model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError, error_context
from burnish.data._frames import is_series
from burnish.models._beam import searched
from burnish.models._options import read_options, required_tokenizer
from burnish.models._replies import Completion, Reply, joined
from burnish.models._search import Task
from burnish.models._tokenizer import TextStream, Tokenizer, token_ids
from burnish.nn._module import Module

__all__ = ["generate", "stream"]

Prompt = str | Sequence[Any] | np.ndarray | Tensor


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
        if not hasattr(type(model), "_decoder"):
            reason = f"expected a language model, such as GPT2 or Llama, got {type(model).__name__}"
            raise ArgumentError(op, reason)
        if _core.in_transform():
            raise TraceError(op, "call it outside jit and grad; it compiles its own steps")
        self._op, self._model = op, model
        self._options = options = read_options(op, model, keywords)
        if hasattr(prompt, "to_pylist"):
            prompt = prompt.to_pylist()
        elif is_series(prompt) or isinstance(prompt, Iterator):
            prompt = list(prompt)
        self.batched = _is_batch(prompt)
        given: list[Any] = list(prompt) if self.batched else [prompt]
        self._are_texts = [isinstance(each, str) or _is_chat(each) for each in given]
        self.prompts = self._for_each(self._ids, given)
        if model.tokenizer is not None and not any(self._are_texts):
            self._remove_padding(model.tokenizer, is_array=not isinstance(prompt, Sequence))
        prefixes = self._for_each(self._prefix, self.prompts)
        self._task = Task(op, model, options, self.prompts, prefixes)

        self._replies = []
        for each, prefix, is_text in zip(given, prefixes, self._are_texts, strict=True):
            text = None
            if is_text or options.stop or (options.logprobs and model.tokenizer is not None):
                text = TextStream(model.tokenizer, after=() if _is_chat(each) else prefix)
            self._replies.append(Reply(text, options.stop))

    def pieces(self) -> Iterator[tuple[int, Completion]]:
        """Yield a piece for each new token, and one that ends each reply, with its row."""
        for rows in self._model._batches(self.prompts, self._options.num_beams):
            task = self._task.part(rows)
            for place, event in searched(task):
                if place not in task.stopped:
                    piece = self._replies[rows[place]].push(event)
                    if piece.finish_reason:
                        task.stopped.add(place)
                    yield rows[place], piece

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

    def _for_each(self, make: Callable[[Any], list[int]], prompts: list[Any]) -> list[list[int]]:
        made = []
        for i, prompt in enumerate(prompts):
            with error_context(self._op, f"prompt {i}: " if self.batched else ""):
                made.append(make(prompt))
        return made

    def _ids(self, prompt: Any) -> list[int]:
        op, model = self._op, self._model
        if isinstance(prompt, str):
            prompt = required_tokenizer(op, model).encode(prompt)
        elif _is_chat(prompt):
            tokenizer = required_tokenizer(op, model)
            prompt = tokenizer.encode(tokenizer.render_chat(prompt), add_special_tokens=False)
        elif isinstance(prompt, bytes) or not isinstance(prompt, Sequence | np.ndarray | Tensor):
            expected = "text, a list of chat messages, token ids, or a list of these"
            raise TypeError(f"{op}: the prompt must be {expected}, got {type(prompt).__name__}")
        return token_ids(op, prompt, model.config.vocabulary)

    def _prefix(self, ids: list[int]) -> list[int]:
        if not ids:
            reason = "expected a prompt of at least one token, got an empty one"
            raise ArgumentError(self._op, reason)
        return list(self._model._prefix(self._op, ids))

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


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray | Tensor):
        if prompt.ndim != 1 or prompt.dtype.kind not in "OUT":
            return prompt.ndim > 1
    elif isinstance(prompt, str) or not isinstance(prompt, Sequence):
        return False
    return len(prompt) > 0 and (
        isinstance(prompt[0], Sequence) or getattr(prompt[0], "ndim", 0) > 0
    )
