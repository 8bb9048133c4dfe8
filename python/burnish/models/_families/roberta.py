"""RoBERTa: BERT with positions that skip the padding, and a classifier of two layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.encoder import (
    Block,
    Embeddings,
    EncoderConfig,
    pooler,
    read_head,
    read_sizes,
)
from burnish.models._blocks.masked_lm import MaskedLMNames
from burnish.models._blocks.packing import Layout
from burnish.models._config import Reader
from burnish.models._encoder import Encoder, register_encoder

__all__ = ["RoBERTa"]


class RoBERTaHeads(Encoder):
    """The heads of RoBERTa, which MPNet has too.

    A checkpoint's `classifier.dense` is `pre_classifier` here, so that the `classifier` is one
    linear layer, as in every other family.
    """

    pre_classifier: nn.Module | None = None
    _neck = "pre_classifier"
    _masked_lm_names = MaskedLMNames(
        "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"
    )

    def _of_text(self, x: Tensor, mask: Tensor | None) -> Tensor:
        assert self.pre_classifier is not None
        return _core.tanh(self.pre_classifier(self.drop(x[..., 0, :])))

    def _masked_lm_activation(self) -> str:
        return "gelu"

    @property
    def _published_head(self) -> str:  # type: ignore[override]
        return "classifier.out_proj" if self._kind() == "texts" else super()._published_head

    def _published_name(self, name: str) -> str:
        is_pooled = self.classifier is not None and self._kind() == "texts"
        if is_pooled and name.partition(".")[0] == self._neck:
            return name.replace("pre_classifier", "classifier.dense", 1)
        return super()._published_name(name)


def register_with_these_heads(build: type[RoBERTaHeads]) -> None:
    renames = {r"^classifier\.dense\.": "pre_classifier.", r"^classifier\.out_proj": "classifier"}
    register_encoder(build, r"^lm_head\.", renames)


class RoBERTa(RoBERTaHeads):
    """RoBERTa of any size, from a Hugging Face config. It is called as `BERT` is.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.RoBERTa({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[0, 7, 2]]).shape, model.config.context
    ((1, 3, 16), 510)
    """

    _model_type, _stem, _prefix = "roberta", "Roberta", "roberta"
    _vocabulary = 50265

    @classmethod
    def _read_config(cls, options: Mapping[str, Any]) -> EncoderConfig:
        read = Reader(cls.__name__, options)
        pad = read.get("pad_token_id", 1)
        if not (type(pad) is int and 0 <= pad < read.size("vocab_size", cls._vocabulary)):
            raise read.error("pad_token_id", "a token id")
        sizes = read_sizes(read, cls._vocabulary, pad)
        return EncoderConfig(read.text(), **sizes, **read_head(read, cls._stem))

    def _build_body(self) -> None:
        self.embeddings = Embeddings(self.config, type(self).__name__)
        self.encoder = {"layer": [Block(self.config) for _ in range(self.config.layers)]}
        self.pooler = pooler(self.config)

    def _body(self, x: Tensor, layout: Layout) -> Tensor:
        return layout.through(self.encoder["layer"], x)


register_with_these_heads(RoBERTa)
