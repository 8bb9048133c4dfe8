"""Llama, Mistral and Qwen2, which differ only in their biases and windows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from burnish._core import Tensor
from burnish.models._blocks import decoder
from burnish.models._blocks.decoder import MLP, Attention, Block, Body, DecoderConfig, RotaryModel
from burnish.models._blocks.rope import regrouped
from burnish.models._config import Reader
from burnish.models._family import Family, register
from burnish.models._gguf.architecture import Metadata
from burnish.models._gguf.decoder import RotaryGGUF

__all__ = ["Llama"]

# For each `model_type`, the name of its classes and its default context length.
_KINDS = {"llama": ("Llama", 2048), "mistral": ("Mistral", 131072), "qwen2": ("Qwen2", 32768)}
_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}


@dataclass(frozen=True)
class LlamaConfig(DecoderConfig):
    pass


def read_config(options: Mapping[str, Any]) -> LlamaConfig:
    kind = Reader("Llama", options).one_of("model_type", *_KINDS)
    name, context = _KINDS[kind]
    read = decoder.Defaulted("Llama", options, _DEFAULTS | {"max_position_embeddings": context})
    read.architecture(f"{name}ForCausalLM", f"{name}Model", "LLaMAForCausalLM")
    windows = decoder.Windows()
    if kind == "mistral":
        windows = decoder.read_layer_types(read, decoder.Windows(decoder.read_window(read)))
    elif kind == "qwen2":
        windows = decoder.read_qwen_windows(read)
    has_bias = kind == "llama" and read.flag("attention_bias", False)
    shared = decoder.read_decoder(read)
    # These two keys are Burnish's own, for what a GGUF file has.
    scaled, more = shared["rope_factors"], read.numbers("rope_factors", shared["head_width"] // 2)
    shared["rope_factors"] = tuple(a * b for a, b in zip(scaled, more, strict=True))
    shared["rope_interleaved"] = read.flag("rope_interleaved", False)
    return LlamaConfig(
        **shared,
        qkv_bias=has_bias or kind == "qwen2",
        output_bias=has_bias,
        mlp_bias=kind == "llama" and read.flag("mlp_bias", False),
        windows=windows,
    )


def block(config: LlamaConfig, index: int) -> Block:
    return Block(config, Attention(config, index), MLP(config))


class Llama(RotaryModel):
    """Llama, Mistral or Qwen2, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.Llama({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[3, 1, 4]]).shape, model.config.head_width
    ((1, 3, 50), 8)
    """

    _architecture = "Llama"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(Body(read_config({"model_type": "llama", **config}), block))

    def _published_config(self) -> dict[str, Any]:
        own = self.config
        config = self._described(f"{_KINDS[own.source['model_type']][0]}ForCausalLM")
        config |= {"vocab_size": own.vocabulary, "intermediate_size": own.inner_width}
        config["num_key_value_heads"] = own.kv_heads
        if own.rope_interleaved:
            del config["rope_interleaved"]
        if config.pop("rope_factors", None):
            factors = list(own.rope_factors)
            config.pop("rope_parameters", None)
            config["rope_theta"] = own.rope_base
            config["rope_scaling"] = {
                "rope_type": "longrope",
                "short_factor": factors,
                "long_factor": factors,
                "factor": 1.0,
                "attention_factor": own.rope_scale,
                "original_max_position_embeddings": own.context,
            }
        return config

    def _reordered(self, name: str, rows: Tensor, *, publishing: bool) -> Tensor:
        if not (self.config.rope_interleaved and _is_rotated(name)):
            return rows
        return regrouped(rows, self.config.head_width, interleaving=not publishing)


def _is_rotated(name: str) -> bool:
    return not {"q_proj", "k_proj"}.isdisjoint(name.split("."))


# The tensor that has what each pair of rotary features has its frequency divided by.
_ROPE_FACTORS = "rope_freqs.weight"


class GGUF(RotaryGGUF):
    constants = (_ROPE_FACTORS,)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # llama.cpp turns adjacent features together in a Llama, and distant ones in a Qwen2.
        self.interleaved = name == "llama"
        # A Llama's config has one switch for several biases.
        self.optional_biases = name == "llama"

    def read(self, metadata: Metadata) -> dict[str, Any]:
        options = super().read(metadata) | {
            "rope_interleaved": self.interleaved,
            "attention_bias": metadata.has_tensor(r"\.attn_(q|k|v|output)\.bias$"),
            "mlp_bias": metadata.has_tensor(r"\.ffn_(gate|up|down)\.bias$"),
        }
        if factors := metadata.constant(_ROPE_FACTORS, options["head_dim"] // 2):
            options["rope_factors"] = factors
        return options

    def write_rope_factors(self, config: DecoderConfig) -> dict[str, Any]:
        if self.name != "llama":
            return super().write_rope_factors(config)
        return {_ROPE_FACTORS: config.rope_factors}

    def stored(self, config: LlamaConfig, name: str, rows: Tensor) -> Tensor:
        if config.rope_interleaved == self.interleaved or not _is_rotated(name):
            return rows
        return regrouped(rows, config.head_width, interleaving=self.interleaved)


_LLAMA = Family(
    Llama,
    lambda config: read_config(config).layers,
    renames=decoder.RENAMES,
    ignored=decoder.IGNORED,
    defaults={"eos_token_id": 2},
    gguf=GGUF("llama"),
)
_MISTRAL = {"eos_token_id": 2, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN2 = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
register("llama", _LLAMA)
register("mistral", replace(_LLAMA, defaults=_MISTRAL))
register("qwen2", replace(_LLAMA, defaults=_QWEN2, gguf=GGUF("qwen2")))
