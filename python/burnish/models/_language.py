"""What the language models share: their methods, and attention with or without a cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish._errors import ShapeError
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

    def _described(self, architecture: str) -> dict[str, Any]:
        config = self.config.source
        tensors = _names.distinct(self._saved("save"))
        config["tie_word_embeddings"] = not any(name.startswith("lm_head.") for name in tensors)
        if not (config.get("architectures") and config["tie_word_embeddings"]):
            config["architectures"] = [architecture]
        # A reader would take its own default for a key that is absent.
        return {"eos_token_id": None} | config


def positions(op: str, x: Tensor, context: int, cache: Cache | None = None) -> Tensor:
    """Return where each of the embedded tokens `x` lies in its text."""
    if x.ndim not in (2, 3):
        reason = f"expected token ids of (batch, length) or (length,), got shape {x.shape[:-1]}"
        raise ShapeError(op, reason, {"shape": x.shape[:-1]})
    length = x.shape[-2]
    # With a cache, what passes the end is the padding of a chunk.
    if cache is None and length > context:
        raise ShapeError(
            op,
            f"expected at most {context} tokens, the model's context length, got {length}; "
            "shorten or split the text",
            {"context": context, "length": length},
        )
    if cache is None:
        return _core.arange(length, device=x.device)
    if not isinstance(cache, Cache):
        got = type(cache).__name__
        raise TypeError(f"{op}: expected only tokens, got a {got} too; it takes no attention mask")
    return cache.positions(length)


def split_heads(x: Tensor, width: int) -> Tensor:
    """From (batch, length, heads * width) to (batch, heads, length, width)."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width).swapaxes(-3, -2)


def join_heads(x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    *batch, heads, length, width = x.shape
    return x.swapaxes(-3, -2).reshape(*batch, length, heads * width)


def attend(
    layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None, dropout: float
) -> Tensor:
    """Let each query see the keys up to its own, those in the cache included."""
    if cache is not None:
        return cache.attend(layer, q, k, v)
    return nn.functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True
    )
