"""What a search for the tokens of some replies is given, and the search that never looks back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from burnish.models._decoding import Decoder
from burnish.models._options import Options
from burnish.models._penalties import Penalties
from burnish.models._sampling import Choice, Sampler, scored

Ending = Literal["stop", "length"]
# A search yields each new token with the index of its prompt, and then why that reply ends.
Events = Iterator[tuple[int, Choice | Ending]]


class Task:
    """A batch of prompts for a model, whose decoder starts with `prefixes`."""

    def __init__(
        self,
        op: str,
        model: Any,
        options: Options,
        prompts: Sequence[list[int]],
        prefixes: Sequence[list[int]],
        sampler: Sampler | None = None,
    ) -> None:
        self.op, self.model, self.options = op, model, options
        self.prompts, self.prefixes = prompts, prefixes
        lengths = [len(prefix) for prefix in prefixes]
        # The most new tokens for each prompt, a stop token included.
        self.limits = [min(options.most(n), model._context - n) for n in lengths]
        self.penalties = Penalties(options, lengths, self.limits)
        self.sampler = sampler or Sampler(op, prompts, options)
        # Whoever reads the events adds a prompt here to want no more of its reply.
        self.stopped: set[int] = set()

    def decoder(self, copies: int = 1) -> Decoder:
        """Return an empty decoder, with `copies` neighbouring sequences for each prompt."""
        longest = max(len(ids) + n for ids, n in zip(self.prefixes, self.limits, strict=True))
        decoder: Decoder = self.model._decoder(self.op, self.prompts, longest, copies)
        return decoder

    def part(self, rows: Sequence[int]) -> Task:
        """Return the task of some of the prompts, which draw what they would among all."""
        prompts, prefixes = ([each[row] for row in rows] for each in (self.prompts, self.prefixes))
        return Task(self.op, self.model, self.options, prompts, prefixes, self.sampler.part(rows))


def sample(task: Task) -> Events:
    """Take one token after another: the likeliest, or one that is drawn."""
    options, left = task.options, {row: limit for row, limit in enumerate(task.limits) if limit}
    yield from ((row, "length") for row, limit in enumerate(task.limits) if not limit)
    if not left:
        return
    decoder, feed = task.decoder(), task.prefixes
    sequences, prompts = [list(prefix) for prefix in feed], range(len(feed))
    while left:
        logits = decoder.read(feed)
        tokens = task.sampler.choose(task.penalties(logits, sequences, prompts), left)
        choices = scored(logits, tokens, options.top_logprobs) if options.logprobs else None
        feed = [[] for _ in feed]
        for row in list(left):
            token = tokens[row]
            left[row] -= 1
            if not (stops := token in options.stop_tokens):
                yield row, choices[row] if choices else Choice(token)
            if stops or not left[row] or row in task.stopped:
                del left[row]
                yield row, "stop" if stops else "length"
            else:
                sequences[row].append(token)
                feed[row].append(token)
