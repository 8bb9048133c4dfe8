"""BERT: an encoder with learned positions and layer norms after each part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish._core import Tensor
from burnish.models._blocks import encoder
from burnish.models._blocks.encoder import Block, Embeddings, EncoderConfig, read_head, read_sizes
from burnish.models._blocks.masked_lm import MaskedLMNames
from burnish.models._blocks.packing import Layout
from burnish.models._config import Reader
from burnish.models._encoder import Encoder, register_encoder

__all__ = ["BERT"]

# Stored pickles find these here, as they do `Block` and `Embeddings`.
SelfAttention, AddAndNorm = encoder.SelfAttention, encoder.AddAndNorm


@dataclass(frozen=True)
class BERTConfig(EncoderConfig):
    pass


class BERT(Encoder):
    """BERT of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and optionally an `attention_mask`, which is 0 at
    padding, and `token_type_ids`. With no head it returns `features`. With a `classifier` it
    returns logits: (batch, classes), or those of the checkpoint's task, as `set_head` lists them.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.BERT({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[3, 1, 4]]).shape
    (1, 3, 16)
    >>> model.classifier = nn.Linear(16, 5)
    >>> model([[3, 1, 4]]).shape
    (1, 5)
    """

    _model_type, _stem, _prefix = "bert", "Bert", "bert"
    _masked_lm_names = MaskedLMNames(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions.bias",
    )

    @classmethod
    def _read_config(cls, options: Mapping[str, Any]) -> EncoderConfig:
        read = Reader("BERT", options)
        head = read_head(read, cls._stem, "ForPreTraining")
        return BERTConfig(read.text(), **read_sizes(read), **head)

    def _build_body(self) -> None:
        self.embeddings = Embeddings(self.config, "BERT")
        self.encoder = {"layer": [Block(self.config) for _ in range(self.config.layers)]}
        self.pooler = encoder.pooler(self.config)

    def _body(self, x: Tensor, layout: Layout) -> Tensor:
        return layout.through(self.encoder["layer"], x)


register_encoder(BERT, r"^cls\.", defaults={"pad_token_id": 0})
