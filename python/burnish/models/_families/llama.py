"""Llama, Mistral and Qwen2: rotary positions, RMS norms, grouped heads and a gated MLP."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from burnish import nn
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._blocks.attention import attend, join_heads, split_heads
from burnish.models._blocks.inputs import positions
from burnish.models._blocks.rope import Rotation, read_rope, regrouped
from burnish.models._config import LanguageConfig, Reader
from burnish.models._family import Family, register
from burnish.models._gguf.architecture import Architecture, Metadata
from burnish.models._language import LanguageModel

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._cache import Cache

__all__ = ["Llama"]

# For each `model_type`, the name of its classes and its default context length.
_KINDS = {"llama": ("Llama", 2048), "mistral": ("Mistral", 131072), "qwen2": ("Qwen2", 32768)}


@dataclass(frozen=True)
class LlamaConfig(LanguageConfig):
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope_base: float
    # Whether a pair of features that turns together is adjacent, or half a head apart.
    rope_interleaved: bool
    # What each pair's frequency is divided by. Every kind of scaling comes down to this.
    rope_factors: tuple[float, ...] = field(repr=False)


def read_config(options: Mapping[str, Any]) -> LlamaConfig:
    read = Reader("Llama", options)
    kind = read.one_of("model_type", *_KINDS)
    name, context = _KINDS[kind]
    read.architecture(f"{name}ForCausalLM", f"{name}Model", "LLaMAForCausalLM")
    read.one_of("hidden_act", "silu", "swish")
    read.one_of("is_causal", True)
    context, layers = (
        read.size("max_position_embeddings", context),
        read.size("num_hidden_layers", 32),
    )
    # Here null means no window, and only an absent key has the default.
    is_windowed = _slides(read, kind, layers) and options.get("sliding_window", 4096) is not None
    if is_windowed and read.size("sliding_window", 4096) < context:
        raise read.unsupported("sliding_window", f"null, or at least the context of {context}")

    width, heads = read.size("hidden_size", 4096), read.size("num_attention_heads", 32)
    head_width = read.size("head_dim", width // heads)
    if head_width % 2 or head_width > 2**16:
        raise read.error("head_dim", "even, and at most 65536")
    base, factors = read_rope(read, head_width // 2, context)
    has_bias = kind == "llama" and read.flag("attention_bias", False)
    return LlamaConfig(
        read.text(),
        vocabulary=read.size("vocab_size", 32000),
        context=context,
        width=width,
        inner_width=read.size("intermediate_size", 11008),
        layers=layers,
        heads=heads,
        kv_heads=read.divisor("num_key_value_heads", heads, of=heads),
        head_width=head_width,
        eps=read.number("rms_norm_eps", 1e-6),
        tied=read.flag("tie_word_embeddings", False),
        attention_dropout=read.probability("attention_dropout", 0.0),
        stop_tokens=read.tokens("eos_token_id"),
        qkv_bias=has_bias or kind == "qwen2",
        output_bias=has_bias,
        mlp_bias=kind == "llama" and read.flag("mlp_bias", False),
        rope_base=base,
        rope_interleaved=read.flag("rope_interleaved", False),
        rope_factors=factors,
    )


def _slides(read: Reader, kind: str, layers: int) -> bool:
    """Tell whether any layer attends within the config's window."""
    if kind == "llama" or (kind == "qwen2" and not read.flag("use_sliding_window", False)):
        return False
    if (types := read.get("layer_types")) is not None:
        return not (isinstance(types, list) and all(each == "full_attention" for each in types))
    first = read.get("max_window_layers", 28) if kind == "qwen2" else 0
    return not (isinstance(first, int) and first >= layers)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, index: int) -> None:
        super().__init__()
        self.index, self.head_width = index, config.head_width
        self.dropout = config.attention_dropout
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.q_proj = nn.Linear(config.width, queries, config.qkv_bias)
        self.k_proj = nn.Linear(config.width, keys, config.qkv_bias)
        self.v_proj = nn.Linear(config.width, keys, config.qkv_bias)
        self.o_proj = nn.Linear(queries, config.width, config.output_bias)

    def forward(self, x: Tensor, rotate: Rotation, cache: Cache | None) -> Any:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (split_heads(project(x), self.head_width) for project in projections)
        dropout = self.dropout if self.training else 0.0
        return self.o_proj(join_heads(attend(self.index, rotate(q), rotate(k), v, cache, dropout)))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.inner_width, config.mlp_bias)
        self.up_proj = nn.Linear(config.width, config.inner_width, config.mlp_bias)
        self.down_proj = nn.Linear(config.inner_width, config.width, config.mlp_bias)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(nn.functional.swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.width, config.eps)
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rotate: Rotation, cache: Cache | None) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), rotate, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocabulary, config.width)
        self.embed_tokens.padding_idx = Reader("Llama", config.source).padding(config.vocabulary)
        self.layers = [Block(config, index) for index in range(config.layers)]
        self.norm = nn.RMSNorm(config.width, config.eps)

    def forward(self, tokens: _TensorLike, cache: Cache | None = None) -> Any:
        x, config = self.embed_tokens(tokens), self.config
        places = positions("Llama", x, config.context, cache)
        rotate = Rotation(
            config.rope_base,
            config.rope_factors,
            places,
            x.dtype,
            interleaved=config.rope_interleaved,
        )
        for block in self.layers:
            x = block(x, rotate, cache)
        return self.norm(x)


class Llama(LanguageModel):
    """Llama, Mistral or Qwen2, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.Llama({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[3, 1, 4]]).shape, model.config.head_width
    ((1, 3, 50), 8)
    """

    config: LlamaConfig

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = read_config({"model_type": "llama", **config})
        self.model = Body(self.config)
        self.lm_head = nn.Linear(self.config.width, self.config.vocabulary, bias=False)
        if self.config.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def features(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        states: Tensor = self.model(tokens, cache)
        return states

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
                "attention_factor": 1.0,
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


class GGUF(Architecture):
    layers: ClassVar = {
        "model.embed_tokens": "token_embd",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    constants = (_ROPE_FACTORS,)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # llama.cpp turns adjacent features together in a Llama, and distant ones in a Qwen2.
        self.interleaved = name == "llama"
        # A Llama's config has one switch for several biases.
        self.optional_biases = name == "llama"

    def read(self, metadata: Metadata) -> dict[str, Any]:
        width, heads, context = map(
            metadata.size, ["embedding_length", "attention.head_count", "context_length"]
        )
        head_width = metadata.size("attention.key_length", width // heads)
        metadata.one_of("attention.value_length", head_width)
        metadata.one_of("rope.dimension_count", head_width)
        metadata.one_of("rope.scaling.attn_factor", 1.0)
        metadata.one_of("attention.causal", True)
        metadata.one_of("expert_count", 0)
        if metadata.get("attention.sliding_window", 0) < context:
            metadata.one_of("attention.sliding_window", 0)
        options: dict[str, Any] = {
            "num_hidden_layers": metadata.depth(),
            "max_position_embeddings": context,
            "hidden_size": width,
            "intermediate_size": metadata.size("feed_forward_length"),
            "num_attention_heads": heads,
            "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
            "head_dim": head_width,
            "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
            "rope_theta": metadata.number("rope.freq_base", 10000.0),
            "rope_interleaved": self.interleaved,
            "attention_bias": metadata.has_tensor(r"\.attn_(q|k|v|output)\.bias$"),
            "mlp_bias": metadata.has_tensor(r"\.ffn_(gate|up|down)\.bias$"),
        }
        if metadata.one_of("rope.scaling.type", "linear", "none") == "linear":
            older = metadata.get("rope.scale_linear", 0.0)
            if factor := metadata.get("rope.scaling.factor", older):
                options["rope_scaling"] = {"rope_type": "linear", "factor": factor}
        if factors := metadata.constant(_ROPE_FACTORS, head_width // 2):
            options["rope_factors"] = factors
        return options

    def write(self, config: LlamaConfig) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_width,
            "attention.value_length": config.head_width,
            "attention.layer_norm_rms_epsilon": config.eps,
            "rope.dimension_count": config.head_width,
            "rope.freq_base": config.rope_base,
        }
        factors = config.rope_factors
        if len(set(factors)) > 1:
            if self.name == "qwen2":
                reason = "GGUF scales a Qwen2's positions only linearly; save to a folder instead"
                raise ArgumentError("save", reason)
            settings[_ROPE_FACTORS] = factors
        elif factors[0] != 1:
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": factors[0]}
        return settings

    def stored(self, config: LlamaConfig, name: str, rows: Tensor) -> Tensor:
        if config.rope_interleaved == self.interleaved or not _is_rotated(name):
            return rows
        return regrouped(rows, config.head_width, interleaving=self.interleaved)


_LLAMA = Family(
    Llama,
    lambda config: read_config(config).layers,
    renames={r"^(?=embed_tokens\.|layers\.|norm\.)": "model."},
    ignored=r"\.rotary_emb\.inv_freq$",
    defaults={"eos_token_id": 2},
    gguf=GGUF("llama"),
)
_MISTRAL = {"eos_token_id": 2, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN2 = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
register("llama", _LLAMA)
register("mistral", replace(_LLAMA, defaults=_MISTRAL))
register("qwen2", replace(_LLAMA, defaults=_QWEN2, gguf=GGUF("qwen2")))
