"""`generate` and `stream`: continuing prompts with a language model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError, TraceError, error_context
from burnish.models._config import LanguageConfig
from burnish.models._decoding import Decoder
from burnish.models._pretrained import Pretrained
from burnish.models._sampling import Sampler
from burnish.models._tokenizer import TextStream, Tokenizer, token_ids
from burnish.nn._module import Module

if TYPE_CHECKING:
    from burnish.models._language import LanguageModel

__all__ = ["generate", "stream"]

Prompt = str | Sequence[Any] | np.ndarray | Tensor


def generate(
    model: Module,
    prompt: Prompt,
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int | str] | None = None,
) -> Any:
    """Return what follows `prompt`: text for text or chat messages, and a list of ids for ids.

    A list of prompts, or a matrix of ids, gives a list. Each ends before a stop token (by default
    the model's own), after `max_new_tokens`, or when it fills the model's context.

    Decoding is greedy unless `temperature` is above 0, or is left out beside `top_k` or `top_p`,
    which makes it 1. Without a `seed`, sampling takes one from `bn.random`.

    >>> model = bn.models.GPT2({"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1})
    >>> rows = bn.models.generate(model, [[3, 1, 4], [1]], max_new_tokens=5, stop_tokens=[])
    >>> len(rows[0]), rows[1] == model.generate([1], max_new_tokens=5, stop_tokens=[])
    (5, True)
    """
    options = max_new_tokens, temperature, top_k, top_p, seed, stop_tokens
    run = Generation("generate", model, prompt, *options)
    pieces: list[list[Any]] = [[] for _ in run.prompts]
    for row, piece in run.pieces():
        pieces[row].append(piece)
    results = [
        own if each.text is None else "".join(own)
        for each, own in zip(run.prompts, pieces, strict=True)
    ]
    return results if run.batched else results[0]


def stream(
    model: Module,
    prompt: Prompt,
    *,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int | str] | None = None,
) -> Iterator[Any]:
    """Yield what `generate` returns as it is made: pieces of text, or ids one by one.

    A piece never ends inside a character. A batch yields pairs of a prompt's index and its piece.

    >>> model = bn.models.GPT2({"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1})
    >>> options = {"max_new_tokens": 5, "top_p": 0.9, "seed": 0}
    >>> list(bn.models.stream(model, [3, 1], **options)) == model.generate([3, 1], **options)
    True
    """
    options = max_new_tokens, temperature, top_k, top_p, seed, stop_tokens
    run = Generation("stream", model, prompt, *options)
    return run.pieces() if run.batched else (piece for _, piece in run.pieces())


@dataclass
class _Row:
    """A prompt, with what turns its new tokens into text if it came as text."""

    ids: list[int]
    text: TextStream | None

    def piece(self, token: int | None) -> int | str:
        """Return what to hand out for a new token, or at the end. It is `""` if nothing is due."""
        if self.text is None:
            return "" if token is None else token
        return self.text.rest() if token is None else self.text.push(token)


class Generation:
    """One call's checked arguments. Nothing is computed until `pieces` is read."""

    def __init__(
        self,
        op: str,
        model: Any,
        prompt: Prompt,
        max_new_tokens: int,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        stop_tokens: Iterable[int | str] | None,
    ) -> None:
        if not _is_language_model(model):
            reason = f"expected a language model, such as GPT2 or Llama, got {type(model).__name__}"
            raise ArgumentError(op, reason)
        if _core.in_transform():
            raise TraceError(op, "call it outside jit and grad; it compiles its own steps")
        self._op = op
        self._model = model
        most = _arguments.integer(op, "max_new_tokens", max_new_tokens, low=0)
        self.batched = _is_batch(prompt)
        self.prompts = []
        for i, each in enumerate(prompt if self.batched else [prompt]):
            with error_context(op, f"prompt {i}: " if self.batched else ""):
                self.prompts.append(self._row(each))
        if model.tokenizer is not None and all(each.text is None for each in self.prompts):
            self._remove_padding(model.tokenizer, is_array=not isinstance(prompt, Sequence))
        for i, each in enumerate(self.prompts):
            with error_context(op, f"prompt {i}: " if self.batched else ""):
                self._check_room(each.ids)
        context = self._model.config.context
        self._limits = [min(most, context - len(each.ids)) for each in self.prompts]
        self._stops = self._stop_ids(stop_tokens)
        ids = [each.ids for each in self.prompts]
        self._sampler = Sampler(op, ids, temperature, top_k, top_p, seed)

    def tokens(self) -> Iterator[tuple[int, int | None]]:
        """Yield each new token with its row, and `None` when the row ends."""
        feed = [each.ids for each in self.prompts]
        left = {row: limit for row, limit in enumerate(self._limits) if limit}
        if not left:
            return
        longest = max(len(ids) + limit for ids, limit in zip(feed, self._limits, strict=True))
        decoder = Decoder(self._op, self._model, len(feed), longest)
        while left:
            logits = decoder.read(feed)
            feed = [[] for _ in feed]
            for row in list(left):
                token = self._sampler.choose(row, logits[row])
                left[row] -= 1
                if token not in self._stops:
                    yield row, token
                if token in self._stops or not left[row]:
                    del left[row]
                    yield row, None
                else:
                    feed[row] = [token]

    def pieces(self) -> Iterator[tuple[int, Any]]:
        """Yield each new id, or piece of text, with its row."""
        for row, token in self.tokens():
            if (piece := self.prompts[row].piece(token)) != "":
                yield row, piece

    def _tokenizer(self) -> Tokenizer:
        if (tokenizer := self._model.tokenizer) is None:
            reason = "text needs a tokenizer, and the model has none; pass token ids, or set"
            raise ArgumentError(self._op, f"{reason} `model.tokenizer`")
        return tokenizer

    def _row(self, prompt: Any) -> _Row:
        op, config, text = self._op, self._model.config, None
        if isinstance(prompt, str):
            prompt = self._tokenizer().encode(prompt)
            text = TextStream(self._tokenizer(), after=prompt)
        elif _is_chat(prompt):
            tokenizer = self._tokenizer()
            prompt = tokenizer.encode(tokenizer.render_chat(prompt), add_special_tokens=False)
            text = TextStream(tokenizer)
        elif isinstance(prompt, bytes) or not isinstance(prompt, Sequence | np.ndarray | Tensor):
            expected = "text, a list of chat messages, token ids, or a list of these"
            raise TypeError(f"{op}: the prompt must be {expected}, got {type(prompt).__name__}")
        return _Row(token_ids(op, prompt, config.vocabulary), text)

    def _check_room(self, ids: list[int]) -> None:
        op, config = self._op, self._model.config
        if not ids:
            raise ArgumentError(op, "expected a prompt of at least one token, got an empty one")
        if len(ids) >= config.context:
            raise ShapeError(
                op,
                f"the prompt has {len(ids)} tokens, but the model's context length is "
                f"{config.context}, new tokens included; shorten the prompt",
                {"length": len(ids), "context": config.context},
            )

    def _remove_padding(self, tokenizer: Tokenizer, *, is_array: bool) -> None:
        """Take the padding off the rows of a matrix, or raise if it may as well be text."""
        pad, rows = tokenizer._padding(), [each.ids for each in self.prompts]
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

    def _stop_ids(self, given: Iterable[int | str] | None) -> frozenset[int]:
        op, config = self._op, self._model.config
        if given is None:
            return frozenset(config.stop_tokens)
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f"{op}: stop_tokens must be a list, got {given!r}; pass [{given!r}]")
        with error_context(op, "stop_tokens: "):
            ids = [self._one_token(each) if isinstance(each, str) else each for each in given]
            return frozenset(token_ids(op, ids, config.vocabulary))

    def _one_token(self, text: str) -> int:
        tokenizer = self._tokenizer()
        if (token := tokenizer.backend.token_to_id(text)) is not None:
            return int(token)
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            reason = f"expected one token, but {text!r} is {len(ids)}; to stop at longer text"
            raise ArgumentError(self._op, f"{reason}, break out of `stream`", {"tokens": ids})
        return ids[0]


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_language_model(model: object) -> TypeGuard[LanguageModel]:
    return isinstance(model, Pretrained) and isinstance(model.config, LanguageConfig)


def _is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray | Tensor):
        if prompt.ndim != 1 or prompt.dtype.kind not in "OUT":
            return prompt.ndim > 1
    elif isinstance(prompt, str) or not isinstance(prompt, Sequence):
        return False
    return len(prompt) > 0 and (
        isinstance(prompt[0], Sequence) or getattr(prompt[0], "ndim", 0) > 0
    )
