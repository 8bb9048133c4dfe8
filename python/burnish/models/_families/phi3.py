"""Phi-3, Phi-3.5 and Phi-4: a Llama with fused projections, and LongRoPE on part of each head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from burnish import nn
from burnish._array.shapes import split
from burnish._core import Tensor
from burnish.models._blocks import decoder
from burnish.models._blocks.decoder import Body, DecoderConfig, RotaryModel
from burnish.models._blocks.rope import TRAINED_CONTEXT, Rotation, rope_section
from burnish.models._cache import Cache
from burnish.models._family import Family, register
from burnish.models._gguf.architecture import Metadata
from burnish.models._gguf.decoder import TRAINED, RotaryGGUF, block_names

__all__ = ["Phi3"]

_DEFAULTS = {
    "vocab_size": 32064,
    "max_position_embeddings": 4096,
    TRAINED_CONTEXT: 4096,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
}


@dataclass(frozen=True, kw_only=True)
class Phi3Config(DecoderConfig):
    residual_dropout: float


def read_config(options: Mapping[str, Any]) -> Phi3Config:
    read = decoder.Defaulted("Phi3", options, _DEFAULTS)
    read.architecture("Phi3ForCausalLM", "Phi3Model")
    rope = rope_section(read)
    # The first checkpoints have two other names for LongRoPE.
    key = "rope_type" if rope.get("rope_type") else "type"
    if rope.one_of(key, "default", "longrope", "su", "yarn") != "default":
        rope.options = {**rope.options, key: "longrope"}
    return Phi3Config(
        **decoder.read_decoder(read, rope=rope, partial_rope=True),
        windows=decoder.Windows(decoder.read_window(read)),
        residual_dropout=read.probability("resid_pdrop", 0.0),
    )


class Attention(decoder.Attention):
    def add_projections(self, config: DecoderConfig, queries: int, keys: int) -> None:
        self.qkv_proj = nn.Linear(config.width, queries + 2 * keys, bias=False)
        self.cuts = queries, queries + keys

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return split(self.qkv_proj(x), self.cuts, -1)


class MLP(nn.Module):
    def __init__(self, config: Phi3Config) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(config.width, 2 * config.inner_width, bias=False)
        self.down_proj = nn.Linear(config.inner_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(nn.functional.swiglu(*split(self.gate_up_proj(x), 2, -1)))


class Block(decoder.Block):
    def __init__(self, config: Phi3Config, index: int) -> None:
        super().__init__(config, Attention(config, index), MLP(config))
        self.drop = nn.Dropout(config.residual_dropout)

    def forward(self, x: Tensor, rotate: Rotation, cache: Cache | None) -> Any:
        x = x + self.drop(self.self_attn(self.input_layernorm(x), rotate, cache))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))


class Phi3(RotaryModel):
    """Phi-3, Phi-3.5 or Phi-4, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> bn.models.Phi3({"vocab_size": 50, "num_hidden_layers": 1, **sizes})([[3, 1, 4]]).shape
    (1, 3, 50)
    """

    _architecture = "Phi3"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(Body(read_config({"model_type": "phi3", **config}), Block))

    def _published_config(self) -> dict[str, Any]:
        # The default of `transformers` lies outside a small vocabulary.
        return {"pad_token_id": None} | super()._published_config()


_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"


class GGUF(RotaryGGUF):
    layers: ClassVar = RotaryGGUF.layers | block_names(
        {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
    )
    constants = (_SHORT, _LONG)

    def read_window(self, metadata: Metadata) -> dict[str, Any]:
        return {"sliding_window": metadata.get("attention.sliding_window", 0) or None}

    def write_window(self, config: Phi3Config) -> dict[str, Any]:
        return {"attention.sliding_window": config.windows.size or 0}

    def read_rope(self, metadata: Metadata, head_width: int) -> dict[str, Any]:
        metadata.one_of("rope.scaling.type", "none", "longrope")
        turned = metadata.size("rope.dimension_count", head_width)
        scale = metadata.number("rope.scaling.attn_factor", 1.0)
        options: dict[str, Any] = {
            "partial_rotary_factor": turned / head_width,
            TRAINED_CONTEXT: metadata.size(TRAINED, metadata.size("context_length")),
        }
        short, long = (metadata.constant(name, turned // 2) for name in self.constants)
        if short or long or scale != 1:
            ones = [1.0] * (turned // 2)
            factors = {"short_factor": short or ones, "long_factor": long or ones}
            options["rope_scaling"] = {"type": "longrope", "attention_factor": scale, **factors}
        return options

    def write_rope(self, config: Phi3Config) -> dict[str, Any]:
        return {
            TRAINED: config.rope_long_after or config.context,
            "rope.scaling.attn_factor": config.rope_scale,
            _SHORT: config.rope_factors,
            _LONG: config.rope_long_factors or config.rope_factors,
        }


register(
    "phi3",
    Family(
        Phi3,
        lambda config: read_config(config).layers,
        renames=decoder.RENAMES,
        defaults={"eos_token_id": 32000, "pad_token_id": 32000},
        adopted=("modeling_phi3.",),
        gguf=GGUF("phi3"),
    ),
)
