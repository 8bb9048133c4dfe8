"""A request: a checked prompt with its options, and its reply so far."""

from __future__ import annotations

import collections.abc
from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from burnish import random
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.models._beam import Search
from burnish.models._engine.pages import pages_for
from burnish.models._engine.sequences import Sequence, Source, digest
from burnish.models._options import Options, required_tokenizer
from burnish.models._penalties import Penalties
from burnish.models._replies import Completion, Ending, Reply
from burnish.models._sampling import Choice
from burnish.models._tokenizer import TextStream, token_ids
from burnish.models._vocabulary import ByteStream

# What a step gives: pieces of replies, and the errors of the requests that have failed.
Events = list[tuple["Request", Completion | Exception]]


class Request:
    """The decoder starts with `prefix`, and holds at most `context` tokens.

    `prompt_tokens`, `cached_tokens` and `new_tokens` count what it has used. `user` is its owner's.
    """

    def __init__(
        self,
        op: str,
        model: Any,
        options: Options,
        prefix: list[int],
        source: Source | None = None,
        *,
        key: bytes = b"",
        text: TextStream | ByteStream | None = None,
        context: int | None = None,
    ) -> None:
        self.op, self.options, self.source, self.key = op, options, source, key
        self.user: Any = None
        self.prefix = len(prefix)
        self.prompt_tokens = source.length if source else self.prefix
        self.cached_tokens = self.new_tokens = 0
        # The most new tokens, a stop token included.
        self.limit = min(options.most(self.prefix), (context or model._context) - self.prefix)
        # One for each beam. The last `drafted` tokens of a single one are guesses.
        self.sequences = [Sequence(prefix, self.prefix + self.limit, source)]
        self.drafted = 0
        self.penalties = Penalties(options, self.prefix, self.limit)
        self.search = self.matcher = None
        if options.num_beams > 1:
            self.search = Search(op, options, self.limit, model.tokenizer)
        if options.schema is not None:
            size, stops = model.config.vocabulary, options.stop_tokens
            self.matcher = options.schema.matcher(op, model.tokenizer, size, stops)
        # Whether the model's likeliest token is all that it needs.
        self.is_plain = self.penalties.is_idle and not (
            options.temperature or options.logprobs or self.search or self.matcher
        )
        # Whether it may have more than a token to read, and whether it is to give no more pieces.
        self.is_reading, self.is_over = True, False
        self.was_preempted = False
        self._reply = Reply(text, options.stop)

    @property
    def most_pages(self) -> int:
        """How many pages of a pool it may need at once, with one for each beam to copy to."""
        own = (pages_for(self.prefix + self.limit) + 1) * self.options.num_beams
        return max(own, pages_for(self.prompt_tokens))

    def take(self, choice: Choice, events: Events) -> None:
        """Add a token to the reply, which that may end."""
        self.new_tokens += 1
        if choice.token in self.options.stop_tokens:
            return self.emit("stop", events)
        self.emit(choice, events)
        if self.matcher is not None:
            self.matcher.advance(choice.token)
            if self.matcher.finished:
                self.emit("stop", events)
        if self.new_tokens == self.limit:
            self.emit("length", events)

    def emit(self, event: Choice | Ending | Exception, events: Events) -> None:
        if not self.is_over:
            piece = event if isinstance(event, Exception) else self._reply.push(event)
            events.append((self, piece))
            if isinstance(piece, Exception) or piece.finish_reason:
                self.is_over = True


def check_model(op: str, model: object) -> None:
    if not hasattr(type(model), "_continued"):
        reason = f"expected a language model, such as GPT2 or Llama, got {type(model).__name__}"
        raise ArgumentError(op, reason)


def is_chat(prompt: object) -> bool:
    is_list = isinstance(prompt, collections.abc.Sequence)
    return is_list and len(prompt) > 0 and isinstance(prompt[0], Mapping)  # type: ignore[arg-type,index]


def prompt_ids(op: str, model: Any, prompt: Any) -> list[int]:
    """Return the ids of a text, of chat messages or of ids."""
    if is_chat(prompt):
        prompt = required_tokenizer(op, model).render_chat(prompt)
    if isinstance(prompt, str):
        prompt = required_tokenizer(op, model).encode(prompt)
    elif isinstance(prompt, bytes) or not isinstance(
        prompt, collections.abc.Sequence | np.ndarray | Tensor
    ):
        expected = "text, a list of chat messages, token ids, or a list of these"
        raise TypeError(f"{op}: the prompt must be {expected}, got {type(prompt).__name__}")
    return token_ids(op, prompt, model.config.vocabulary)


def seeded(options: Options) -> Options:
    """Return options that have a seed if they sample."""
    if not options.temperature or options.seed is not None:
        return options
    return replace(options, seed=int(random.integers((), high=2**62, device="cpu")))


def request_for(
    op: str,
    model: Any,
    options: Options,
    prompt: list[int],
    repeat: int,
    has_text: bool,
    starts_afresh: bool,
    room: int | None = None,
) -> Request:
    """Return a request whose draws follow from the seed, the prompt and the number of its `repeat`.

    Its text goes on from the prompt's unless it `starts_afresh`. The cache has `room` for it.
    """
    if not prompt:
        raise ArgumentError(op, "expected a prompt of at least one token, got an empty one")
    prefix, context = list(model._prefix(op, prompt)), model._context
    if room is not None and max(len(prompt), len(prefix)) >= room:
        reason = f"the prompt has {len(prompt)} tokens, but the cache's memory holds {room}"
        details = {"length": len(prompt), "context": room}
        raise ShapeError(op, f"{reason}, new tokens included; shorten the prompt", details)
    text = None
    if has_text and model.tokenizer is not None:
        make = TextStream if options.schema is None else options.schema.text_stream
        text = make(model.tokenizer, () if starts_afresh else prefix)
    key = digest(digest(b"%x %d" % (options.seed or 0, repeat)), array("q", prompt))
    source = Source(prompt) if model._has_source else None
    context = context if room is None else min(context, room)
    return Request(op, model, options, prefix, source, key=key, text=text, context=context)
