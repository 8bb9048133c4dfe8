"""What the encoder-decoder models share: their calls, and decoding beside a source's keys."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish.models._blocks.inputs import visible_keys
from burnish.models._blocks.memory import Memory
from burnish.models._cache import Cache
from burnish.models._compiled import compiled
from burnish.models._config import LanguageConfig, Reader
from burnish.models._decoding import Decoder, activation_like
from burnish.models._evaluating import evaluating
from burnish.models._jobs.batching import by_length
from burnish.models._language import Generative
from burnish.models._layout import GENERATION

if TYPE_CHECKING:
    from burnish._core import _TensorLike


# The most sequences that are decoded together, and the most numbers in their sources' keys and
# values. A step reads all the weights whatever its batch, so a large one is cheaper.
_SEQUENCES, _MEMORY = 64, 2**27
# Sources are padded to a multiple of this, so that few programs serve all calls.
_LENGTH_STEP = 32


@dataclass(frozen=True)
class EncoderDecoderConfig(LanguageConfig):
    """The sizes that do not say otherwise are the decoder's."""

    encoder_layers: int
    encoder_context: int
    start_token: int

    @property
    def depth(self) -> int:
        return self.encoder_layers + self.layers


def read_start(read: Reader, vocabulary: int, default: int) -> int:
    """Return the token that a decoder starts with."""
    token = read.get("decoder_start_token_id", default)
    if not (type(token) is int and 0 <= token < vocabulary):
        raise read.error("decoder_start_token_id", f"a token id below {vocabulary}")
    return token


def shifted_right(tokens: Tensor, start: int) -> Tensor:
    """Return `tokens` after `start`, less their last."""
    first = _core.full((*tokens.shape[:-1], 1), start, tokens.dtype, device=tokens.device)
    return _core.concat([first, tokens], -1)[..., :-1]


class SourceCache(Cache):
    """A decoder's cache, with the keys and values of its sources."""

    memory: Memory


class EncoderDecoder(Generative):
    """A model whose decoder scores each next token, given what its encoder made of a source."""

    config: EncoderDecoderConfig

    def shift_right(self, targets: _TensorLike) -> Tensor:
        """Return what the decoder reads to predict `targets`, in which -100 is padding."""
        tokens = _core.asarray(targets)
        if tokens.ndim not in (1, 2):
            reason = f"expected token ids of (batch, length) or (length,), got shape {tokens.shape}"
            raise ShapeError("shift_right", reason, {"shape": tokens.shape})
        start = self.config.start_token
        return shifted_right(_core.where(tokens == -100, start, tokens), start)

    def _keys_and_values(self, states: Tensor) -> list[Tensor]:
        """Return the `stores` of a `Memory` of the encoder's output."""
        raise NotImplementedError

    def _decode(self, tokens: _TensorLike, memory: Memory, cache: Cache | None = None) -> Tensor:
        """Return the decoder's last states, of (batch, length, width)."""
        raise NotImplementedError

    def _continued(self, tokens: Tensor, cache: Cache) -> Tensor:
        assert isinstance(cache, SourceCache)
        return self._decode(tokens, cache.memory, cache)

    def _cache(self, stores: Sequence[Tensor], starts: Tensor, capacity: int) -> Cache:
        config, cache = self.config, SourceCache(stores, starts, capacity)
        *matrices, lengths = stores[2 * config.layers :]
        shape = lengths.shape[0], config.heads, -1, config.head_width
        cache.memory = Memory([x.reshape(shape) for x in matrices], lengths=lengths)
        return cache

    def _most_sources(self, length: int, beams: int) -> int:
        """Return how many sources of some length are decoded together."""
        config = self.config
        each = 2 * config.layers * config.heads * config.head_width * length
        return max(min(_SEQUENCES // beams, _MEMORY // each), 1)


class SourceDecoder(Decoder):
    """The cache of `batch` sequences. Equally many neighbours share each of the sources."""

    def __init__(
        self, op: str, model: Any, batch: int, longest: int, sources: Sequence[Tensor]
    ) -> None:
        super().__init__(op, model, batch, longest)
        self._stores += sources


def remembered(model: EncoderDecoder, states: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Return the `sources` of a `SourceDecoder`, from the encoder's padded output."""
    return [*_project(model, states), _core.asarray(lengths, device=states.device)]


@compiled
def _project(model: EncoderDecoder, states: Tensor) -> list[Tensor]:
    with evaluating(model):
        # As a matrix, each head's rows lie side by side, which is how every step reads them.
        return [x.reshape(-1, x.shape[-1]) for x in model._keys_and_values(states)]


@compiled
def encoded(model: Any, *inputs: Tensor | None) -> Tensor:
    """Return the encoder's output, in evaluation mode."""
    with evaluating(model):
        states: Tensor = model.encode(*inputs)
    return states


class TextToText(EncoderDecoder):
    """An encoder-decoder whose source is tokens too."""

    def forward(
        self, tokens: _TensorLike, attention_mask: _TensorLike | None, decoder_tokens: _TensorLike
    ) -> Tensor:
        """Return logits of (batch, length, vocabulary) for what follows each decoder token."""
        return self.logits(self.features(tokens, attention_mask, decoder_tokens))

    def features(
        self, tokens: _TensorLike, attention_mask: _TensorLike | None, decoder_tokens: _TensorLike
    ) -> Tensor:
        """Return the decoder's last states, of (batch, length, width)."""
        states = self.encode(tokens, attention_mask)
        visible = visible_keys(type(self).__name__, attention_mask, states)
        return self._decode(decoder_tokens, Memory(self._keys_and_values(states), visible))

    def encode(self, tokens: _TensorLike, attention_mask: _TensorLike | None = None) -> Tensor:
        """Return the encoder's last states, of (batch, length, width)."""
        raise NotImplementedError

    def _prefix(self, op: str, prompt: list[int]) -> list[int]:
        if len(prompt) > (context := self.config.encoder_context):
            reason = f"the prompt has {len(prompt)} tokens, but the model's encoder takes {context}"
            details = {"length": len(prompt), "context": context}
            raise ShapeError(op, f"{reason}; shorten or split it", details)
        # The generation config has the last word, as in `transformers`.
        settings = Reader(op, self._side_json(op, GENERATION, dict), "generation option ")
        return [read_start(settings, self.config.vocabulary, self.config.start_token)]

    def _batches(self, prompts: Sequence[list[int]], beams: int) -> Iterator[list[int]]:
        left = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        while left:
            count = self._most_sources(len(prompts[left[0]]), beams)
            yield left[:count]
            del left[:count]

    def _decoder(
        self, op: str, prompts: Sequence[list[int]], longest: int, copies: int = 1
    ) -> Decoder:
        like, lengths = activation_like(op, self), [len(prompt) for prompt in prompts]
        shape = len(prompts), max(lengths) + -max(lengths) % _LENGTH_STEP, self.config.width
        states = _core.zeros(shape, like.dtype, device=like.device)
        for rows in by_length(lengths, like.device):
            mask = np.arange(lengths[rows[0]]) < np.array([[lengths[row]] for row in rows])
            tokens = np.zeros(mask.shape, np.int64)
            tokens[mask] = np.concatenate([prompts[row] for row in rows])
            inputs = (_core.asarray(x, device=like.device) for x in (tokens, mask))
            states[rows, : mask.shape[1]] = encoded(self, *inputs).astype(like.dtype)
        sources = remembered(self, states, lengths)
        return SourceDecoder(op, self, len(prompts) * copies, longest, sources)

    def _peft_task(self, copied: Collection[str]) -> str | None:
        return "SEQ_2_SEQ_LM"
