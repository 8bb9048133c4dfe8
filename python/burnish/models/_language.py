"""What the language models share: their methods, and what the engine asks them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from burnish import nn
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
    from burnish.models._jobs.hook import JobFunctions


class Generative(Pretrained):
    """A model that `generate` can run."""

    config: LanguageConfig
    lm_head: nn.Linear
    tokenizer: Tokenizer | None = None
    # Whether its decoder attends to an encoder's output, and whether it adds a bias to its scores.
    _has_source = False
    _biases_scores = False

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

    @property
    def _context(self) -> int:
        """The most tokens that the decoder holds."""
        return self.config.context

    @property
    def _long_after(self) -> int | None:
        """The length past which all of a sequence's keys are others, so its cache is made anew."""
        return None

    def _prefix(self, op: str, prompt: list[int]) -> list[int]:
        """Return the tokens that the decoder starts with, or raise if the prompt is too long."""
        raise NotImplementedError

    def _batches(self, prompts: Sequence[list[int]], beams: int) -> Iterator[list[int]]:
        """Yield the indices of the prompts that are decoded together."""
        yield list(range(len(prompts)))

    def _continued(self, tokens: Tensor, cache: Cache) -> Tensor:
        """Return what `logits` takes, for tokens that follow those in the cache."""
        raise NotImplementedError

    def _window(self, layer: int) -> int | None:
        """Return how many tokens a layer's queries see, their own included, if not all."""
        return None

    def _described(self, architecture: str) -> dict[str, Any]:
        config = self.config.source
        tensors = _names.distinct(self._saved("save"))
        config["tie_word_embeddings"] = not any(name.startswith("lm_head.") for name in tensors)
        if not (config.get("architectures") and config["tie_word_embeddings"]):
            config["architectures"] = [architecture]
        # A reader would take its own default for a key that is absent.
        return {"eos_token_id": None} | config


class LanguageModel(Generative):
    """A model that scores the next token at each position."""

    def forward(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        """Return logits of (batch, length, vocabulary) for token ids of (batch, length)."""
        return self.logits(self.features(tokens, cache))

    def features(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        """Return the hidden states after the last norm, of (batch, length, width)."""
        raise NotImplementedError

    def _continued(self, tokens: Tensor, cache: Cache) -> Tensor:
        return self.features(tokens, cache)

    def _prefix(self, op: str, prompt: list[int]) -> list[int]:
        if len(prompt) >= self._context:
            raise ShapeError(
                op,
                f"the prompt has {len(prompt)} tokens, but the model's context length is "
                f"{self._context}, new tokens included; shorten the prompt",
                {"length": len(prompt), "context": self._context},
            )
        return prompt

    def _job_functions(self) -> JobFunctions:
        # No token sees the padding after it.
        return {"token_features": lambda batch: self.features(batch.tokens)}

    def _peft_task(self, copied: Collection[str]) -> str | None:
        return "CAUSAL_LM"
