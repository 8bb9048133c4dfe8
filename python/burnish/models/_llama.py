"""Llama, Mistral and Qwen2: rotary positions, RMS norms, grouped heads and a gated MLP."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import DType, Tensor
from burnish.models._config import LanguageConfig, Reader
from burnish.models._language import LanguageModel, attend, join_heads, positions, split_heads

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
    base, factors = _read_rope(read, head_width // 2, context)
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


def _read_rope(read: Reader, pairs: int, context: int) -> tuple[float, tuple[float, ...]]:
    section = "rope_scaling" if read.get("rope_scaling") else "rope_parameters"
    rope = read.section(section)
    if any(isinstance(value, Mapping) for value in rope.options.values()):
        raise read.unsupported(section, "the same for all layers")
    for place in (read, rope):
        place.one_of("partial_rotary_factor", 1)
    base = rope.number("rope_theta", read.number("rope_theta", 10000.0))
    key = "rope_type" if rope.get("rope_type") else "type"
    scaling = rope.one_of(key, "default", "linear", "llama3", "longrope")
    # As in `transformers`, the config's own value overrides that of the section.
    trained = "original_max_position_embeddings"
    original = read.size(trained, rope.size(trained, context))
    given = read.numbers("rope_factors", pairs)
    if scaling == "longrope":
        # With one set of factors for all lengths, this is how GGUF scales.
        if (given := rope.numbers("long_factor", pairs)) != rope.numbers("short_factor", pairs):
            raise rope.unsupported("long_factor", "the same as short_factor")
        if rope.get("attention_factor") != 1:
            raise rope.unsupported("attention_factor", "1")

    def factor(pair: int) -> float:
        if scaling != "llama3":
            return rope.number("factor") if scaling == "linear" else 1.0
        # Pairs that turn often within the original context keep their speed, those that turn
        # seldom are slowed by the whole factor, and the rest lie between.
        turns = original * base ** (-pair / pairs) / math.tau
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        return 1 / (kept + (1 - kept) / rope.number("factor"))

    return base, tuple(each * factor(pair) for pair, each in enumerate(given))


class Rotation:
    """Turns queries and keys by their positions. All layers share one, and so its sines."""

    def __init__(self, config: LlamaConfig, places: Tensor, dtype: DType) -> None:
        pairs, wide = len(config.rope_factors), _core.result_type(dtype, _core.float32)
        rates = [config.rope_base ** (-i / pairs) / f for i, f in enumerate(config.rope_factors)]
        # (a, b) becomes (a, b) * cos + (b, a) * (-sin, sin), and the sign can go into the angle.
        self.axis = -1 if config.rope_interleaved else -2
        sides = [[-rate for rate in rates], rates]
        signed = list(zip(*sides, strict=True)) if config.rope_interleaved else sides
        steps = places.astype(wide)[..., None, :, None, None]
        angles = steps * _core.asarray(signed, wide, device=places.device)
        self.cos, self.sin = _core.cos(angles), _core.sin(angles)

    def __call__(self, x: Tensor) -> Tensor:
        pairs = x.reshape(*x.shape[:-1], *self.cos.shape[-2:])
        turned = pairs * self.cos + _core.flip(pairs, self.axis) * self.sin
        return turned.astype(x.dtype).reshape(x.shape)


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
        x = self.embed_tokens(tokens)
        rotate = Rotation(self.config, positions("Llama", x, self.config.context, cache), x.dtype)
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
        if not (self.config.rope_interleaved and {"q_proj", "k_proj"} & {*name.split(".")}):
            return rows
        # GGUF keeps a head's features in adjacent pairs, and Hugging Face in two halves.
        pairs = self.config.head_width // 2
        grid = (pairs, 2) if publishing else (2, pairs)
        return rows.reshape(-1, *grid, rows[0].size).swapaxes(1, 2).reshape(rows.shape)
