"""T5 and Flan-T5: an encoder and a decoder whose attention is biased by distance."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.attention import attend, join_heads, split_heads
from burnish.models._blocks.inputs import positions, visible_keys
from burnish.models._config import Reader
from burnish.models._encoder_decoder import EncoderDecoderConfig, TextToText, read_start
from burnish.models._family import Family, register

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._blocks.memory import Memory
    from burnish.models._cache import Cache

__all__ = ["T5"]

# In `transformers` these keys override T5's own.
_ALIASES = {
    "hidden_size": "d_model",
    "head_dim": "d_kv",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
}
# Positions are relative, so only memory limits a text.
_CONTEXT = 2**31 - 1


@dataclass(frozen=True)
class T5Config(EncoderDecoderConfig):
    activation: str
    gated: bool
    # Distances from `far` on share the last of the `buckets`.
    buckets: int
    far: int
    scales_output: bool


def read_config(options: Mapping[str, Any]) -> T5Config:
    aliased = {own: options[alias] for alias, own in _ALIASES.items() if alias in options}
    read = Reader("T5", {**options, **aliased})
    read.architecture("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model")
    read.one_of("is_encoder_decoder", True)
    read.refuse("pruned_heads", "tie_encoder_decoder")
    kind = str(read.get("feed_forward_proj", "relu"))
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    usual = read_activation(Reader("T5", {"feed_forward_proj": name}), "feed_forward_proj", "relu")
    buckets = read.size("relative_attention_num_buckets", 32)
    if buckets < 4:
        raise read.error("relative_attention_num_buckets", "at least 4")
    if not buckets // 2 < (far := read.size("relative_attention_max_distance", 128)) <= 2**20:
        raise read.error("relative_attention_max_distance", f"from {buckets // 2 + 1} to {2**20}")
    vocabulary, heads = read.size("vocab_size", 32128), read.size("num_heads", 8)
    tied = read.flag("tie_word_embeddings", True)
    return T5Config(
        read.text(),
        vocabulary=vocabulary,
        context=_CONTEXT,
        width=read.size("d_model", 512),
        inner_width=read.size("d_ff", 2048),
        layers=read.size("num_decoder_layers", read.size("num_layers", 6)),
        heads=heads,
        kv_heads=heads,
        head_width=read.size("d_kv", 64),
        eps=read.number("layer_norm_epsilon", 1e-6),
        tied=tied,
        attention_dropout=read.probability("dropout_rate", 0.1),
        stop_tokens=read.tokens("eos_token_id"),
        encoder_layers=read.size("num_layers", 6),
        encoder_context=_CONTEXT,
        start_token=read_start(read, vocabulary, read.padding(vocabulary) or 0),
        activation=read_activation(read, "dense_act_fn", usual),
        gated=read.flag("is_gated_act", kind.startswith("gated-")),
        buckets=buckets,
        far=far,
        scales_output=read.flag("scale_decoder_outputs", tied),
    )


def _buckets(count: int, far: int) -> tuple[int, ...]:
    """Return the bucket of each distance up to `far`: one each at first, and then ever wider."""
    exact = count // 2
    # Float32 decides the distances that lie on a border, as it did in training.
    logs = np.log(np.arange(exact, far + 1, dtype=np.float32) / exact, dtype=np.float64)
    steps = logs.astype(np.float32) / math.log(far / exact) * (count - exact)
    return (*range(exact), *np.minimum(exact + steps.astype(int), count - 1).tolist())


class Attention(nn.Module):
    """The projections of attention, whose scores are not scaled."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.head_width, self.dropout = config.head_width, config.attention_dropout
        inner = config.heads * config.head_width
        self.q, self.k, self.v = (nn.Linear(config.width, inner, bias=False) for _ in range(3))
        self.o = nn.Linear(inner, config.width, bias=False)

    def keys_and_values(self, x: Tensor) -> list[Tensor]:
        return [split_heads(project(x), self.head_width) for project in (self.k, self.v)]

    def _dropout(self) -> float:
        return self.dropout if self.training else 0.0


class EncoderAttention(Attention):
    def forward(self, x: Tensor, bias: Tensor) -> Any:
        q, (k, v) = split_heads(self.q(x), self.head_width), self.keys_and_values(x)
        y = nn.functional.scaled_dot_product_attention(q, k, v, bias, self._dropout(), scale=1.0)
        return self.o(join_heads(y))


class CausalAttention(Attention):
    def forward(self, x: Tensor, layer: int, bias: Tensor, cache: Cache | None) -> Any:
        q, (k, v) = split_heads(self.q(x), self.head_width), self.keys_and_values(x)
        y = attend(layer, q, k, v, cache, self._dropout(), scale=1.0, bias=bias)
        return self.o(join_heads(y))


class CrossAttention(Attention):
    def forward(self, x: Tensor, layer: int, memory: Memory) -> Any:
        return self.o(memory.attend(layer, self.q(x), self._dropout(), scale=1.0))


class MLP(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.gated = config.gated
        widening = partial(nn.Linear, config.width, config.inner_width, bias=False)
        if config.gated:
            self.wi_0, self.wi_1 = widening(), widening()
        else:
            self.wi = widening()
        self.activation = activation(config.activation)
        self.drop = nn.Dropout(config.attention_dropout)
        self.wo = nn.Linear(config.inner_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Any:
        if self.gated:
            return self.wo(self.drop(self.activation(self.wi_0(x)) * self.wi_1(x)))
        return self.wo(self.drop(self.activation(self.wi(x))))


class Residual(nn.Module):
    """Adds what one part makes of the normalized stream. A subclass names it as checkpoints do."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.layer_norm = nn.RMSNorm(config.width, config.eps)
        self.drop = nn.Dropout(config.attention_dropout)

    def _added(self, x: Tensor, part: nn.Module, *more: Any) -> Any:
        return x + self.drop(part(self.layer_norm(x), *more))


class SelfAttentionLayer(Residual):
    def __init__(self, config: T5Config, kind: type[Attention]) -> None:
        super().__init__(config)
        self.SelfAttention = kind(config)

    def forward(self, x: Tensor, *more: Any) -> Any:
        return self._added(x, self.SelfAttention, *more)


class CrossAttentionLayer(Residual):
    def __init__(self, config: T5Config) -> None:
        super().__init__(config)
        self.EncDecAttention = CrossAttention(config)

    def forward(self, x: Tensor, layer: int, memory: Memory) -> Any:
        return self._added(x, self.EncDecAttention, layer, memory)


class MLPLayer(Residual):
    def __init__(self, config: T5Config) -> None:
        super().__init__(config)
        self.DenseReluDense = MLP(config)

    def forward(self, x: Tensor) -> Any:
        return self._added(x, self.DenseReluDense)


class Stack(nn.Module):
    """Blocks, each with its attention and then an MLP. The first holds the bias that all use."""

    def __init__(self, config: T5Config, shared: nn.Embedding, blocks: list[list[Any]]) -> None:
        super().__init__()
        self.embed_tokens = shared
        self.drop = nn.Dropout(config.attention_dropout)
        self.block = [{"layer": [*attention, MLPLayer(config)]} for attention in blocks]
        self._first().relative_attention_bias = nn.Embedding(config.buckets, config.heads)
        self.final_layer_norm = nn.RMSNorm(config.width, config.eps)

    def _first(self) -> Any:
        return self.block[0]["layer"][0].SelfAttention

    def _bias(self, buckets: tuple[int, ...], places: Tensor) -> Tensor:
        """Return the bias of each of some (.., queries, keys) places in `buckets`, by head."""
        table = self._first().relative_attention_bias(_core.asarray(buckets, device=places.device))
        bias: Tensor = table.mT[:, places.clip(0, len(buckets) - 1)]
        return bias if places.ndim == 2 else bias.swapaxes(0, 1)


class Encoder(Stack):
    def __init__(self, config: T5Config, shared: nn.Embedding) -> None:
        layers = [
            SelfAttentionLayer(config, EncoderAttention) for _ in range(config.encoder_layers)
        ]
        super().__init__(config, shared, [[layer] for layer in layers])
        # Half of the buckets are for the keys before a query, and half for those after it.
        half = config.buckets // 2
        side = _buckets(half, config.far)
        self.far, self.buckets = config.far, (*side[::-1], *(half + each for each in side[1:]))

    def forward(self, tokens: _TensorLike, attention_mask: _TensorLike | None) -> Any:
        x = self.drop(self.embed_tokens(tokens))
        places = positions("T5", x, _CONTEXT)
        bias = self._bias(self.buckets, places - places[:, None] + self.far)
        if (visible := visible_keys("T5", attention_mask, x)) is not None:
            bias = _core.where(visible, bias, -math.inf)
        for block in self.block:
            attention, mlp = block["layer"]
            x = mlp(attention(x, bias))
        return self.drop(self.final_layer_norm(x))


class Decoder(Stack):
    def __init__(self, config: T5Config, shared: nn.Embedding) -> None:
        layers = [SelfAttentionLayer(config, CausalAttention) for _ in range(config.layers)]
        super().__init__(config, shared, [[each, CrossAttentionLayer(config)] for each in layers])
        self.buckets = _buckets(config.buckets, config.far)

    def forward(self, tokens: _TensorLike, memory: Memory, cache: Cache | None) -> Any:
        x = self.drop(self.embed_tokens(tokens))
        places = positions("T5", x, _CONTEXT, cache)
        keys = places if cache is None else _core.arange(cache.capacity, device=x.device)
        bias = self._bias(self.buckets, places[..., None] - keys)
        for index, block in enumerate(self.block):
            attention, cross_attention, mlp = block["layer"]
            x = mlp(cross_attention(attention(x, index, bias, cache), index, memory))
        return self.drop(self.final_layer_norm(x))


class T5(TextToText):
    """T5 or Flan-T5, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), their `attention_mask` or `None`, and the decoder's
    token ids. It returns logits of (batch, the decoder's length, vocabulary).

    >>> model = bn.models.T5({"vocab_size": 50, "d_model": 16, "d_ff": 32, "num_layers": 1})
    >>> model([[3, 1, 4]], None, model.shift_right([[5, 9]])).shape
    (1, 2, 50)
    >>> len(model.generate([3, 1, 4], max_new_tokens=5))
    5
    """

    config: T5Config
    _biases_scores = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "t5", **config})
        self.shared = nn.Embedding(settings.vocabulary, settings.width)
        self.encoder, self.decoder = Encoder(settings, self.shared), Decoder(settings, self.shared)
        self.lm_head = nn.Linear(settings.width, settings.vocabulary, bias=False)
        if settings.tied and settings.scales_output:
            self.lm_head.weight = self.shared.weight

    def encode(self, tokens: _TensorLike, attention_mask: _TensorLike | None = None) -> Tensor:
        states: Tensor = self.encoder(tokens, attention_mask)
        return states

    def logits(self, features: Tensor) -> Tensor:
        config = self.config
        return super().logits(features * config.width**-0.5 if config.scales_output else features)

    def _keys_and_values(self, states: Tensor) -> list[Tensor]:
        parts = (block["layer"][1].EncDecAttention for block in self.decoder.block)
        return [x for part in parts for x in part.keys_and_values(states)]

    def _decode(self, tokens: _TensorLike, memory: Memory, cache: Cache | None = None) -> Tensor:
        states: Tensor = self.decoder(tokens, memory, cache)
        return states

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        # `transformers` calls every T5 tied when it saves one, so only the weights can tell.
        if self.config.tied and "lm_head.weight" not in names:
            self.lm_head.weight = self.shared.weight

    def _published_config(self) -> dict[str, Any]:
        config = self._described("T5ForConditionalGeneration")
        stated = {"scale_decoder_outputs": self.config.scales_output}
        return config | stated | {"decoder_start_token_id": self.config.start_token}


register(
    "t5",
    Family(
        T5,
        lambda config: read_config(config).depth,
        ignored=r"EncDecAttention\.relative_attention_bias\.",
        defaults={"eos_token_id": 1, "pad_token_id": 0},
    ),
)
