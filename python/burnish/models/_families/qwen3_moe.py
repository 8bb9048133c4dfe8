"""Qwen3 with experts: its attention, and a mixture of experts in the place of each MLP."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from burnish import nn
from burnish._core import Tensor
from burnish._quantize import Packed
from burnish.models._blocks import decoder, experts
from burnish.models._blocks.decoder import MLP, Attention, Block, Body, DecoderConfig, RotaryModel
from burnish.models._family import Family, register
from burnish.models._gguf.architecture import Metadata
from burnish.models._gguf.decoder import RotaryGGUF, block_names, unwritable

__all__ = ["Qwen3MoE"]

_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}


@dataclass(frozen=True, kw_only=True)
class Qwen3MoEConfig(DecoderConfig):
    experts: int
    experts_per_token: int
    expert_width: int
    # Whether the shares of a token's experts are made to add up to 1.
    normalizes_shares: bool
    # The last of each `sparse_step` layers has experts, unless it is among the `dense_layers`.
    sparse_step: int
    dense_layers: tuple[int, ...]

    def has_experts(self, layer: int) -> bool:
        return layer not in self.dense_layers and (layer + 1) % self.sparse_step == 0


def read_config(options: Mapping[str, Any]) -> Qwen3MoEConfig:
    read = decoder.Defaulted("Qwen3MoE", options, _DEFAULTS)
    read.architecture("Qwen3MoeForCausalLM", "Qwen3MoeModel")
    count = read.size("num_experts", read.size("num_local_experts", 128))
    if (chosen := read.size("num_experts_per_tok", 8)) > count:
        raise read.error("num_experts_per_tok", f"at most the {count} experts")
    bias, slides = read.flag("attention_bias", False), read.flag("use_sliding_window", False)
    return Qwen3MoEConfig(
        **decoder.read_decoder(read),
        qkv_bias=bias,
        output_bias=bias,
        windows=decoder.Windows(decoder.read_window(read) if slides else None),
        experts=count,
        experts_per_token=chosen,
        expert_width=read.size("moe_intermediate_size", 768),
        normalizes_shares=read.flag("norm_topk_prob", False),
        sparse_step=read.size("decoder_sparse_step", 1),
        dense_layers=read.tokens("mlp_only_layers"),
    )


def block(config: Qwen3MoEConfig, index: int) -> Block:
    attention, sizes = Attention(config, index, nn.RMSNorm), (config.experts, config.width)
    if not config.has_experts(index):
        return Block(config, attention, MLP(config))
    router = experts.Router(*sizes, config.experts_per_token, config.normalizes_shares)
    mlp = experts.SparseMLP(router, experts.Experts(*sizes, config.expert_width))
    return Block(config, attention, mlp)


class Qwen3MoE(RotaryModel):
    """Qwen3 with experts, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).

    >>> sizes = {"hidden_size": 64, "moe_intermediate_size": 8, "num_experts": 16}
    >>> bn.models.Qwen3MoE({"vocab_size": 50, "num_hidden_layers": 1, **sizes})([[3, 1, 4]]).shape
    (1, 3, 50)
    """

    config: Qwen3MoEConfig
    _architecture = "Qwen3Moe"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(Body(read_config({"model_type": "qwen3_moe", **config}), block))

    def _stacked(self, weights: Mapping[str, Tensor | Packed]) -> Mapping[str, Tensor | Packed]:
        return experts.stacked(weights, self.config.experts)

    def _published_weights(self) -> dict[str, Tensor]:
        return experts.unstacked(super()._published_weights(), self.config.experts)


class GGUF(RotaryGGUF):
    layers: ClassVar = RotaryGGUF.layers | block_names(
        {"mlp.gate": "ffn_gate_inp"}
        | {f"mlp.experts.{kind}_proj": f"ffn_{kind}_exps" for kind in ("gate", "up", "down")}
    )

    def read_mlp(self, metadata: Metadata) -> dict[str, Any]:
        inner, chosen = metadata.size("feed_forward_length"), metadata.size("expert_used_count")
        return {
            "intermediate_size": inner,
            "moe_intermediate_size": metadata.size("expert_feed_forward_length", inner // chosen),
            "num_experts": metadata.size("expert_count"),
            "num_experts_per_tok": chosen,
            "norm_topk_prob": True,
        }

    def write(self, config: Qwen3MoEConfig) -> dict[str, Any]:
        if not (config.normalizes_shares and all(map(config.has_experts, range(config.layers)))):
            raise unwritable("experts without norm_topk_prob, or in only some layers")
        return super().write(config) | {
            "expert_count": config.experts,
            "expert_used_count": config.experts_per_token,
            "expert_feed_forward_length": config.expert_width,
        }

    def stored_shape(self, config: Any, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if ".experts." not in name:
            return shape
        return config.experts, shape[0] // config.experts, shape[1]


register(
    "qwen3_moe",
    Family(
        Qwen3MoE,
        lambda config: read_config(config).layers,
        renames=decoder.RENAMES,
        gguf=GGUF("qwen3moe"),
    ),
)
