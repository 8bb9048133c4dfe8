"""The layers of BART and of Whisper, which differ in where they normalize."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from burnish import _core, nn, random
from burnish._core import Tensor
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.attention import attend, join_heads, split_heads
from burnish.models._blocks.memory import Memory
from burnish.models._cache import Cache
from burnish.models._config import Reader
from burnish.models._encoder_decoder import EncoderDecoderConfig

# In `transformers` these keys override the families' own.
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "encoder_attention_heads",
    "num_hidden_layers": "encoder_layers",
}


@dataclass(frozen=True)
class StackConfig(EncoderDecoderConfig):
    encoder_heads: int
    encoder_inner_width: int
    activation: str
    dropout: float
    activation_dropout: float
    # How often training skips a layer.
    layer_dropout: float
    encoder_layer_dropout: float
    norms_first: bool
    has_key_bias: bool


def read_stacks(
    read: Reader, *, width: int, layers: int, heads: int, dropout: float
) -> dict[str, Any]:
    """Return the fields of a `StackConfig` that both families spell alike, given the defaults."""
    aliased = {own: read.get(alias) for alias, own in _ALIASES.items() if read.get(alias)}
    read = Reader(read.op, {**read.options, **aliased})
    read.one_of("is_encoder_decoder", True)
    read.refuse("pruned_heads", "tie_encoder_decoder")
    inner_width, width = 4 * width, read.size("d_model", width)
    decoder_heads = read.divisor("decoder_attention_heads", heads, of=width)
    return {
        "width": width,
        "inner_width": read.size("decoder_ffn_dim", inner_width),
        "layers": read.size("decoder_layers", layers),
        "heads": decoder_heads,
        "kv_heads": decoder_heads,
        "head_width": width // decoder_heads,
        "eps": 1e-5,
        "tied": read.flag("tie_word_embeddings", True),
        "attention_dropout": read.probability("attention_dropout", 0.0),
        "stop_tokens": read.tokens("eos_token_id"),
        "encoder_layers": read.size("encoder_layers", layers),
        "encoder_heads": read.divisor("encoder_attention_heads", heads, of=width),
        "encoder_inner_width": read.size("encoder_ffn_dim", inner_width),
        "activation": read_activation(read, "activation_function", "gelu"),
        "dropout": read.probability("dropout", dropout),
        "activation_dropout": read.probability("activation_dropout", 0.0),
        "layer_dropout": read.probability("decoder_layerdrop", 0.0),
        "encoder_layer_dropout": read.probability("encoder_layerdrop", 0.0),
    }


class Attention(nn.Module):
    """The projections of attention. The layer decides what the queries see."""

    def __init__(self, config: StackConfig, heads: int) -> None:
        super().__init__()
        self.head_width, self.dropout = config.width // heads, config.attention_dropout
        self.k_proj = nn.Linear(config.width, config.width, bias=config.has_key_bias)
        self.v_proj = nn.Linear(config.width, config.width)
        self.q_proj = nn.Linear(config.width, config.width)
        self.out_proj = nn.Linear(config.width, config.width)

    def keys_and_values(self, x: Tensor) -> list[Tensor]:
        return [split_heads(project(x), self.head_width) for project in (self.k_proj, self.v_proj)]

    def _dropout(self) -> float:
        return self.dropout if self.training else 0.0


class EncoderAttention(Attention):
    def forward(self, x: Tensor, visible: Tensor | None) -> Any:
        q, (k, v) = split_heads(self.q_proj(x), self.head_width), self.keys_and_values(x)
        y = nn.functional.scaled_dot_product_attention(q, k, v, visible, self._dropout())
        return self.out_proj(join_heads(y))


class CausalAttention(Attention):
    def forward(self, x: Tensor, layer: int, cache: Cache | None) -> Any:
        q, (k, v) = split_heads(self.q_proj(x), self.head_width), self.keys_and_values(x)
        return self.out_proj(join_heads(attend(layer, q, k, v, cache, self._dropout())))


class CrossAttention(Attention):
    def forward(self, x: Tensor, layer: int, memory: Memory) -> Any:
        return self.out_proj(memory.attend(layer, self.q_proj(x), self._dropout()))


class Layer(nn.Module):
    """The feed-forward part that ends a layer, and how each part joins the stream."""

    def __init__(self, config: StackConfig, inner_width: int, dropout: float) -> None:
        super().__init__()
        self.norms_first, self.dropout = config.norms_first, dropout
        self.fc1 = nn.Linear(config.width, inner_width)
        self.activation = activation(config.activation)
        self.inner_drop = nn.Dropout(config.activation_dropout)
        self.fc2 = nn.Linear(inner_width, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.final_layer_norm = nn.LayerNorm(config.width, config.eps)
        self.self_attn_layer_norm = nn.LayerNorm(config.width, config.eps)

    def _added(self, x: Tensor, norm: nn.Module, part: Callable[..., Tensor], *more: Any) -> Any:
        if self.norms_first:
            return x + self.drop(part(norm(x), *more))
        return norm(x + self.drop(part(x, *more)))

    def _feed_forward(self, x: Tensor) -> Any:
        return self.fc2(self.inner_drop(self.activation(self.fc1(x))))

    def _finished(self, given: Tensor, x: Tensor) -> Any:
        x = self._added(x, self.final_layer_norm, self._feed_forward)
        if not (self.training and self.dropout):
            return x
        return _core.where(random.uniform((), device=x.device) < self.dropout, given, x)


class EncoderLayer(Layer):
    def __init__(self, config: StackConfig) -> None:
        super().__init__(config, config.encoder_inner_width, config.encoder_layer_dropout)
        self.self_attn = EncoderAttention(config, config.encoder_heads)

    def forward(self, x: Tensor, visible: Tensor | None) -> Any:
        return self._finished(x, self._added(x, self.self_attn_layer_norm, self.self_attn, visible))


class DecoderLayer(Layer):
    def __init__(self, config: StackConfig, index: int) -> None:
        super().__init__(config, config.inner_width, config.layer_dropout)
        self.index = index
        self.self_attn = CausalAttention(config, config.heads)
        self.encoder_attn = CrossAttention(config, config.heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.width, config.eps)

    def forward(self, x: Tensor, memory: Memory, cache: Cache | None) -> Any:
        y = self._added(x, self.self_attn_layer_norm, self.self_attn, self.index, cache)
        y = self._added(y, self.encoder_attn_layer_norm, self.encoder_attn, self.index, memory)
        return self._finished(x, y)


def keys_and_values(layers: Iterable[DecoderLayer], states: Tensor) -> list[Tensor]:
    """Return the `stores` of a `DenseMemory` of the encoder's output."""
    return [x for layer in layers for x in layer.encoder_attn.keys_and_values(states)]
