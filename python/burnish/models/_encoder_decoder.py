"""What the encoder-decoder models share: their calls, and decoding beside a source's keys."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core
from burnish._core import Device, Tensor
from burnish._errors import ShapeError
from burnish.models._blocks.inputs import visible_keys
from burnish.models._blocks.memory import DenseMemory, Memory, PagedMemory
from burnish.models._cache import Cache, Paged
from burnish.models._compiled import compiled_for
from burnish.models._config import LanguageConfig, Reader
from burnish.models._evaluating import evaluating
from burnish.models._jobs.batching import by_length
from burnish.models._language import Generative
from burnish.models._layout import GENERATION

if TYPE_CHECKING:
    from burnish._core import _TensorLike


# The most sequences that are decoded together, and the most numbers in their sources' keys and
# values. A step reads all the weights whatever its batch, so a large one is cheaper.
_SEQUENCES, _MEMORY = 64, 2**27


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


class EncoderDecoder(Generative):
    """A model whose decoder scores each next token, given what its encoder made of a source."""

    config: EncoderDecoderConfig
    _has_source = True

    def shift_right(self, targets: _TensorLike) -> Tensor:
        """Return what the decoder reads to predict `targets`, in which -100 is padding."""
        tokens = _core.asarray(targets)
        if tokens.ndim not in (1, 2):
            reason = f"expected token ids of (batch, length) or (length,), got shape {tokens.shape}"
            raise ShapeError("shift_right", reason, {"shape": tokens.shape})
        start = self.config.start_token
        return shifted_right(_core.where(tokens == -100, start, tokens), start)

    def _keys_and_values(self, states: Tensor) -> list[Tensor]:
        """Return the `stores` of a `DenseMemory` of the encoder's output."""
        raise NotImplementedError

    def _decode(self, tokens: _TensorLike, memory: Memory, cache: Cache | None = None) -> Tensor:
        """Return the decoder's last states, of (batch, length, width)."""
        raise NotImplementedError

    def _continued(self, tokens: Tensor, cache: Cache) -> Tensor:
        return self._decode(tokens, cache.memory, cache)

    def _paged_memory(self, paged: Paged, lasts: Tensor) -> Memory:
        return PagedMemory(paged, lasts)

    def _encoded_sources(
        self, sources: Sequence[Any], device: Device
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the indices of some sources, and the encoder's padded output, which they are."""
        yield from (([index], states) for index, states in enumerate(sources))

    def _most_sources(self, length: int, beams: int) -> int:
        """Return how many sources of some length are decoded together."""
        config = self.config
        each = 2 * config.layers * config.heads * config.head_width * length
        return max(min(_SEQUENCES // beams, _MEMORY // each), 1)


def encoded(model: Any, *inputs: Tensor | None) -> Tensor:
    """Return the encoder's output, in evaluation mode."""
    states: Tensor = compiled_for(model, _encode)(model, *inputs)
    return states


def _encode(model: Any, *inputs: Tensor | None) -> Any:
    with evaluating(model):
        return model.encode(*inputs)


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
        return self._decode(decoder_tokens, DenseMemory(self._keys_and_values(states), visible))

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

    def _encoded_sources(
        self, sources: Sequence[Any], device: Device
    ) -> Iterator[tuple[list[int], Tensor]]:
        lengths = [len(source) for source in sources]
        for rows in by_length(lengths, device):
            mask = np.arange(lengths[rows[0]]) < np.array([[lengths[row]] for row in rows])
            tokens = np.zeros(mask.shape, np.int64)
            tokens[mask] = np.concatenate([sources[row] for row in rows])
            yield rows, encoded(self, *(_core.asarray(x, device=device) for x in (tokens, mask)))

    def _peft_task(self, copied: Collection[str]) -> str | None:
        return "SEQ_2_SEQ_LM"
