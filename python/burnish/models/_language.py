"""What the language models share: their methods, and the shape of their cache."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from burnish import nn
from burnish._core import Tensor
from burnish._trees import _names
from burnish.models import _generate
from burnish.models._cache import Cache
from burnish.models._config import LanguageConfig
from burnish.models._pretrained import Pretrained
from burnish.models._tokenizer import Tokenizer

if TYPE_CHECKING:
    from burnish._core import _TensorLike


class LanguageModel(Pretrained):
    """A model that scores the next token at each position."""

    config: LanguageConfig
    lm_head: nn.Linear
    tokenizer: Tokenizer | None = None

    def forward(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        """Return logits of (batch, length, vocabulary) for token ids of (batch, length)."""
        return self.logits(self.features(tokens, cache))

    def features(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        """Return the hidden states after the last norm, of (batch, length, width)."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """Return a score for each token of the vocabulary, given what `features` returned."""
        scores: Tensor = self.lm_head(features)
        return scores

    def generate(self, prompt: _generate.Prompt, **options: Any) -> Any:
        """Return what follows `prompt`. The options are those of `bn.models.generate`."""
        return _generate.generate(self, prompt, **options)

    def stream(self, prompt: _generate.Prompt, **options: Any) -> Iterator[Any]:
        """Yield what follows `prompt` as it is made. The options are those of `generate`."""
        return _generate.stream(self, prompt, **options)

    def _cache_shapes(self, batch: int, capacity: int) -> list[tuple[int, ...]]:
        """Return the shape of each store of a cache for `batch` sequences of `capacity` tokens."""
        config = self.config
        return [(batch * config.kv_heads * capacity, config.head_width)] * (2 * config.layers)

    def _cache(self, stores: Sequence[Tensor], starts: Tensor, capacity: int) -> Cache:
        """Return what one call of `features` sees of stores that have the `_cache_shapes`."""
        return Cache(stores, starts, capacity)

    def _peft_task(self, copied: Collection[str]) -> str | None:
        return "CAUSAL_LM"

    def _described(self, architecture: str) -> dict[str, Any]:
        config = self.config.source
        tensors = _names.distinct(self._saved("save"))
        config["tie_word_embeddings"] = not any(name.startswith("lm_head.") for name in tensors)
        if not (config.get("architectures") and config["tie_word_embeddings"]):
            config["architectures"] = [architecture]
        # A reader would take its own default for a key that is absent.
        return {"eos_token_id": None} | config
