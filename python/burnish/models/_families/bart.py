"""BART: an encoder and a decoder with learned positions, and layer norms after each part."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.inputs import per_token, positions, visible_keys
from burnish.models._blocks.memory import DenseMemory, Memory
from burnish.models._blocks.stacks import (
    DecoderLayer,
    EncoderLayer,
    StackConfig,
    keys_and_values,
    read_stacks,
)
from burnish.models._config import Reader
from burnish.models._encoder_decoder import TextToText, read_start, shifted_right
from burnish.models._family import Family, register
from burnish.models._pretrained import Classifier

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._cache import Cache
    from burnish.models._jobs.hook import JobFunctions
    from burnish.models._tokenizer import Tokenizer

__all__ = ["BART", "BARTClassifier"]

_GENERATORS = ("BartForConditionalGeneration", "BartModel")
_CLASSIFIER = "BartForSequenceClassification"
# The first rows of a table of positions are unused.
_OFFSET = 2


@dataclass(frozen=True)
class BARTConfig(StackConfig):
    embedding_scale: float
    padding: int | None
    classifier_dropout: float
    classes: int


def read_config(options: Mapping[str, Any]) -> BARTConfig:
    read = Reader("BART", options)
    read.architecture(*_GENERATORS, _CLASSIFIER)
    shared = read_stacks(read, width=1024, layers=12, heads=16, dropout=0.1)
    vocabulary, context = read.size("vocab_size", 50265), read.size("max_position_embeddings", 1024)
    return BARTConfig(
        read.text(),
        **shared,
        vocabulary=vocabulary,
        context=context,
        encoder_context=context,
        start_token=read_start(read, vocabulary, 2),
        norms_first=False,
        has_key_bias=True,
        embedding_scale=shared["width"] ** 0.5 if read.flag("scale_embedding", False) else 1.0,
        padding=read.padding(vocabulary),
        classifier_dropout=read.probability("classifier_dropout", 0.0),
        classes=len(read.section("id2label").options) or read.size("num_labels", 3),
    )


def _embedding(config: BARTConfig) -> nn.Embedding:
    return nn.Embedding(config.vocabulary, config.width, config.padding)


class Stack(nn.Module):
    def __init__(self, config: BARTConfig, shared: nn.Embedding, layers: list[Any]) -> None:
        super().__init__()
        self.context, self.scale = config.context, config.embedding_scale
        self.embed_tokens = shared if config.tied else _embedding(config)
        self.embed_positions = nn.Embedding(config.context + _OFFSET, config.width)
        self.layernorm_embedding = nn.LayerNorm(config.width, config.eps)
        self.drop = nn.Dropout(config.dropout)
        self.layers = layers

    def _embedded(self, tokens: _TensorLike, cache: Cache | None = None) -> Any:
        x = self.embed_tokens(tokens) * self.scale
        x = x + self.embed_positions(positions("BART", x, self.context, cache) + _OFFSET)
        return self.drop(self.layernorm_embedding(x))


class Encoder(Stack):
    def forward(self, tokens: _TensorLike, attention_mask: _TensorLike | None) -> Any:
        x = self._embedded(tokens)
        visible = visible_keys("BART", attention_mask, x)
        for layer in self.layers:
            x = layer(x, visible)
        return x


class Decoder(Stack):
    def forward(self, tokens: _TensorLike, memory: Memory, cache: Cache | None = None) -> Any:
        x = self._embedded(tokens, cache)
        for layer in self.layers:
            x = layer(x, memory, cache)
        return x


class Body(nn.Module):
    def __init__(self, config: BARTConfig) -> None:
        super().__init__()
        self.shared = _embedding(config)
        encoding = [EncoderLayer(config) for _ in range(config.encoder_layers)]
        decoding = [DecoderLayer(config, index) for index in range(config.layers)]
        self.encoder = Encoder(config, self.shared, encoding)
        self.decoder = Decoder(config, self.shared, decoding)


class BART(TextToText):
    """BART, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), their `attention_mask` or `None`, and the decoder's
    token ids. It returns logits of (batch, the decoder's length, vocabulary).

    >>> sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    >>> model = bn.models.BART({"vocab_size": 50, **sizes})
    >>> model([[3, 1, 4]], None, model.shift_right([[5, 9]])).shape
    (1, 2, 50)
    >>> len(model.generate([3, 1, 4], max_new_tokens=5, num_beams=3))
    5
    """

    config: BARTConfig
    final_logits_bias: Tensor | None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "bart", **config})
        self.model = Body(settings)
        self.lm_head = nn.Linear(settings.width, settings.vocabulary, bias=False)
        if settings.tied:
            self.lm_head.weight = self.model.shared.weight
        zeros = _core.zeros((1, settings.vocabulary), self.lm_head.weight.dtype)
        self.register_buffer("final_logits_bias", zeros)

    def encode(self, tokens: _TensorLike, attention_mask: _TensorLike | None = None) -> Tensor:
        states: Tensor = self.model.encoder(tokens, attention_mask)
        return states

    def logits(self, features: Tensor) -> Tensor:
        scores, bias = super().logits(features), self.final_logits_bias
        return scores if bias is None else scores + bias[0]

    def _keys_and_values(self, states: Tensor) -> list[Tensor]:
        return keys_and_values(self.model.decoder.layers, states)

    def _decode(self, tokens: _TensorLike, memory: Memory, cache: Cache | None = None) -> Tensor:
        states: Tensor = self.model.decoder(tokens, memory, cache)
        return states

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        if "final_logits_bias" not in names:
            self.final_logits_bias = None

    def _published_config(self) -> dict[str, Any]:
        # Whether the head is tied also says whether the two stacks share their embedding.
        config = self._described(_GENERATORS[0]) | {"tie_word_embeddings": self.config.tied}
        return config | {"architectures": [_GENERATORS[0]]}


class BARTClassifier(Classifier):
    """BART with a head that classifies a text, or a pair, by the decoder's state at its end.

    A call takes token ids of (batch, length), and optionally their `attention_mask`. It returns
    logits of (batch, classes), or (batch, width) while `classifier` is `None`. BART has no token
    types, so any `token_type_ids` are unused.

    >>> sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    >>> bn.models.BARTClassifier({"vocab_size": 50, "num_labels": 4, **sizes})([[0, 7, 2]]).shape
    (1, 4)
    """

    config: BARTConfig
    tokenizer: Tokenizer | None = None
    _published_head = "classification_head.out_proj"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        named = {"model_type": "bart", "architectures": [_CLASSIFIER]}
        self.config = settings = read_config({**named, **config})
        self.model = Body(settings)
        self.classification_head = nn.Sequential(
            {
                "before": nn.Dropout(settings.classifier_dropout),
                "dense": nn.Linear(settings.width, settings.width),
                "activation": nn.Tanh(),
                "after": nn.Dropout(settings.classifier_dropout),
            }
        )
        self.classifier = nn.Linear(settings.width, settings.classes)

    def forward(
        self,
        tokens: _TensorLike,
        attention_mask: _TensorLike | None = None,
        token_type_ids: _TensorLike | None = None,
    ) -> Any:
        x = self.features(tokens, attention_mask)
        # The last end token is wanted. A text that has none ends with its last token.
        ids, length = per_token("BART", "tokens", tokens, x), x.shape[-2]
        ranks = _core.arange(1, length + 1, device=x.device) + _core.zeros_like(ids)
        for token in self.config.stop_tokens[:1]:
            ranks = ranks + (ids == token) * length
        if attention_mask is not None:
            ranks = ranks * (per_token("BART", "attention_mask", attention_mask, x) != 0)
        last = _core.take_along_axis(x, ranks.argmax(axis=-1)[..., None, None], -2)[..., 0, :]
        pooled = self.classification_head(last)
        return pooled if self.classifier is None else self.classifier(pooled)

    def features(self, tokens: _TensorLike, attention_mask: _TensorLike | None = None) -> Tensor:
        """Return the decoder's last states, of (batch, length, width)."""
        decoder, states = self.model.decoder, self.model.encoder(tokens, attention_mask)
        visible = visible_keys("BART", attention_mask, states)
        read = shifted_right(per_token("BART", "tokens", tokens, states), self.config.start_token)
        x: Tensor = decoder(read, DenseMemory(keys_and_values(decoder.layers, states), visible))
        return x

    def _job_functions(self) -> JobFunctions:
        if self.classifier is None:
            return {}
        return {"text_logits": lambda batch: self(batch.tokens, batch.mask)}

    def _published_config(self) -> dict[str, Any]:
        return self._described(_CLASSIFIER)

    def _published_name(self, name: str) -> str:
        return self._head_name(name) or name


_COMMON: dict[str, Any] = {
    "depth": lambda config: read_config(config).depth,
    "renames": {
        r"^(?=encoder\.|decoder\.|shared\.)": "model.",
        r"^classification_head\.out_proj\.": "classifier.",
    },
    "ignored": r"coder\.version$",
    "defaults": {"eos_token_id": 2, "pad_token_id": 1, "forced_eos_token_id": 2},
}
register(
    "bart",
    Family(BART, architectures=_GENERATORS, **_COMMON),
    Family(BARTClassifier, architectures=(_CLASSIFIER,), **_COMMON),
)
