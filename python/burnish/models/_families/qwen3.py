"""Qwen3: a Llama whose queries and keys have a norm for each head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from burnish import nn
from burnish.models._blocks import decoder
from burnish.models._blocks.decoder import MLP, Attention, Block, Body, DecoderConfig, RotaryModel
from burnish.models._family import Family, register
from burnish.models._gguf.decoder import RotaryGGUF

__all__ = ["Qwen3"]

_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}


def read_config(options: Mapping[str, Any]) -> DecoderConfig:
    read = decoder.Defaulted("Qwen3", options, _DEFAULTS)
    read.architecture("Qwen3ForCausalLM", "Qwen3Model")
    bias, windows = read.flag("attention_bias", False), decoder.read_qwen_windows(read)
    shared = decoder.read_decoder(read)
    return DecoderConfig(**shared, qkv_bias=bias, output_bias=bias, windows=windows)


def block(config: DecoderConfig, index: int) -> Block:
    return Block(config, Attention(config, index, nn.RMSNorm), MLP(config))


class Qwen3(RotaryModel):
    """Qwen3, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4}
    >>> bn.models.Qwen3({"vocab_size": 50, "num_hidden_layers": 1, **sizes})([[3, 1, 4]]).shape
    (1, 3, 50)
    """

    _architecture = "Qwen3"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(Body(read_config({"model_type": "qwen3", **config}), block))


register(
    "qwen3",
    Family(
        Qwen3,
        lambda config: read_config(config).layers,
        renames=decoder.RENAMES,
        gguf=RotaryGGUF("qwen3"),
    ),
)
