"""MPNet: RoBERTa with a learned bias for each distance between two tokens, shared by all layers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks import encoder
from burnish.models._blocks.encoder import AddAndNorm, Embeddings, EncoderConfig
from burnish.models._blocks.packing import Layout
from burnish.models._config import Reader
from burnish.models._families.roberta import RoBERTaHeads, register_with_these_heads

__all__ = ["MPNet"]

_BUCKETS = 32
# The bucket of each distance in one direction: its own below 8, and then two for each doubling.
_BY_DISTANCE = tuple(n if n < 8 else int(math.log2(n * n)) + 2 for n in range(128))


class Attention(encoder.Attention):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.q, self.k, self.v, self.o = encoder.projections(config, 4)

    def forward(self, x: Tensor, layout: Layout) -> Any:
        return self.o(self._attend(x, layout, self.q, self.k, self.v))


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        norm = nn.LayerNorm(config.width, config.eps)
        self.attention = {"attn": Attention(config), "LayerNorm": norm}
        self.drop = nn.Dropout(config.dropout)
        self.intermediate = encoder.intermediate(config)
        self.output = AddAndNorm(config, config.inner_width)

    def forward(self, x: Tensor, layout: Layout) -> Any:
        mixed = self.drop(self.attention["attn"](x, layout))
        x = self.attention["LayerNorm"](layout.queries(x) + mixed)
        return self.output(self.intermediate(x), x)


class MPNet(RoBERTaHeads):
    """MPNet of any size, from a Hugging Face config. It is called as `BERT` is.

    It has no token types, and ignores `token_type_ids`.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.MPNet({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[0, 7, 2]]).shape
    (1, 3, 16)
    """

    _model_type, _stem, _prefix = "mpnet", "MPNet", "mpnet"

    @classmethod
    def _read_config(cls, options: Mapping[str, Any]) -> EncoderConfig:
        read = Reader("MPNet", options)
        read.one_of("relative_attention_num_buckets", _BUCKETS)
        # Its pad token is 1, whatever the config says.
        sizes = encoder.read_sizes(read, 30527, pad_position=1)
        sizes |= {"token_types": 0, "classifier_dropout": sizes["dropout"]}
        return EncoderConfig(read.text(), **sizes, **encoder.read_head(read, cls._stem))

    def _build_body(self) -> None:
        config = self.config
        self.embeddings = Embeddings(config, "MPNet")
        self.encoder: dict[str, Any] = {
            "layer": [Block(config) for _ in range(config.layers)],
            "relative_attention_bias": nn.Embedding(_BUCKETS, config.heads),
        }
        self.pooler = encoder.pooler(config)

    def _body(self, x: Tensor, layout: Layout) -> Tensor:
        places = _core.arange(x.shape[-2], device=x.device)
        ahead = places - places[:, None]
        table = _core.asarray(_BY_DISTANCE, device=x.device)
        buckets = table[_core.minimum(abs(ahead), len(_BY_DISTANCE) - 1)]
        buckets = buckets + (ahead > 0) * (_BUCKETS // 2)
        bias = self.encoder["relative_attention_bias"](buckets).swapaxes(0, 2).mT
        if layout.mask is not None:
            bias = _core.where(layout.mask, bias, -math.inf)
        return layout._replace(mask=bias).through(self.encoder["layer"], x)


register_with_these_heads(MPNet)
