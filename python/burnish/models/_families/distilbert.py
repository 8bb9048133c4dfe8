"""DistilBERT: a shallower BERT, with no token types and no pooler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks import encoder
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.encoder import Embeddings, EncoderConfig
from burnish.models._blocks.masked_lm import MaskedLMNames
from burnish.models._blocks.packing import Layout
from burnish.models._config import Reader
from burnish.models._encoder import Encoder, register_encoder

__all__ = ["DistilBERT"]

# The option for the dropout before each head that has its own, and its default.
_HEAD_DROPOUTS = {"texts": ("seq_classif_dropout", 0.2), "spans": ("qa_dropout", 0.1)}


class Attention(encoder.Attention):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = encoder.projections(config, 4)

    def forward(self, x: Tensor, layout: Layout) -> Any:
        return self.out_lin(self._attend(x, layout, self.q_lin, self.k_lin, self.v_lin))


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.sa_layer_norm = nn.LayerNorm(config.width, config.eps)
        self.ffn = nn.Sequential(
            {
                "lin1": nn.Linear(config.width, config.inner_width),
                "activation": activation(config.activation),
                "lin2": nn.Linear(config.inner_width, config.width),
                "drop": nn.Dropout(config.dropout),
            }
        )
        self.output_layer_norm = nn.LayerNorm(config.width, config.eps)

    def forward(self, x: Tensor, layout: Layout) -> Any:
        x = self.sa_layer_norm(layout.queries(x) + self.attention(x, layout))
        return self.output_layer_norm(x + self.ffn(x))


class DistilBERT(Encoder):
    """DistilBERT of any size, from a Hugging Face config. It is called as `BERT` is.

    It has no token types, and ignores `token_type_ids`.

    >>> sizes = {"dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 1}
    >>> bn.models.DistilBERT({"vocab_size": 50, **sizes})([[3, 1, 4]]).shape
    (1, 3, 16)
    """

    pre_classifier: nn.Module | None = None
    _model_type, _stem, _prefix = "distilbert", "DistilBert", "distilbert"
    _neck = "pre_classifier"
    _masked_lm_names = MaskedLMNames("vocab_transform", "vocab_layer_norm", "vocab_projector")

    @classmethod
    def _read_config(cls, options: Mapping[str, Any]) -> EncoderConfig:
        read = Reader("DistilBERT", options)
        head = encoder.read_head(read, cls._stem)
        # As in `transformers`, BERT's names for three of the sizes come before its own.
        width = read.size("hidden_size", read.size("dim", 768))
        heads = "num_attention_heads" if read.get("num_attention_heads") else "n_heads"
        head_dropout = _HEAD_DROPOUTS.get(head["classifies"] or "texts", ("dropout", 0.1))
        return EncoderConfig(
            read.text(),
            vocabulary=read.size("vocab_size", 30522),
            context=read.size("max_position_embeddings", 512),
            token_types=0,
            width=width,
            inner_width=read.size("hidden_dim", 3072),
            layers=read.size("num_hidden_layers", read.size("n_layers", 6)),
            heads=read.divisor(heads, 12, of=width),
            eps=1e-12,
            activation=read_activation(read, "activation", "gelu"),
            dropout=read.probability("dropout", 0.1),
            attention_dropout=read.probability("attention_dropout", 0.1),
            classifier_dropout=read.probability(*head_dropout),
            **head,
        )

    def _build_body(self) -> None:
        self.embeddings = Embeddings(self.config, "DistilBERT")
        self.transformer = {"layer": [Block(self.config) for _ in range(self.config.layers)]}

    def _body(self, x: Tensor, layout: Layout) -> Tensor:
        return layout.through(self.transformer["layer"], x)

    def _of_text(self, x: Tensor, mask: Tensor | None) -> Tensor:
        assert self.pre_classifier is not None
        return _core.relu(self.pre_classifier(x[..., 0, :]))


register_encoder(
    DistilBERT, r"^vocab_(transform|layer_norm|projector)\.", defaults={"pad_token_id": 0}
)
