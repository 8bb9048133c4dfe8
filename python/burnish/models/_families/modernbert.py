"""ModernBERT: an encoder with RoPE, gated MLPs, norms before each part, and local attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.encoder import EncoderConfig, read_head, word_embeddings
from burnish.models._blocks.inputs import positions
from burnish.models._blocks.masked_lm import MaskedLMNames
from burnish.models._blocks.packing import Layout
from burnish.models._blocks.rope import Rope, Rotation
from burnish.models._config import Reader
from burnish.models._encoder import Encoder, register_encoder

__all__ = ["ModernBERT"]

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# For each kind of layer, the older option for the base of its RoPE, and its default.
_BASES = {_GLOBAL: ("global_rope_theta", 160000.0), _LOCAL: ("local_rope_theta", 10000.0)}


@dataclass(frozen=True, kw_only=True)
class ModernBERTConfig(EncoderConfig):
    # For each layer, whether a token sees only those within `reach` of it, on either side.
    are_local: tuple[bool, ...]
    reach: int
    # For global layers, and for local ones.
    rope_bases: tuple[float, ...]
    mlp_dropout: float
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    head_bias: bool
    head_activation: str
    pools_by_mean: bool


def _read_bases(read: Reader) -> tuple[float, ...]:
    read.refuse("rope_scaling", "head_dim")
    bases = []
    for kind, older in _BASES.items():
        rope = read.section("rope_parameters").section(kind)
        for key in ("rope_type", "type"):
            rope.one_of(key, "default")
        bases.append(rope.number("rope_theta", read.number(*older)))
    return tuple(bases)


def _read_locality(read: Reader, layers: int) -> tuple[bool, ...]:
    if (kinds := read.get("layer_types")) is None:
        period = read.size("global_attn_every_n_layers", 3)
        return tuple(layer % period > 0 for layer in range(min(layers, 2**16)))
    is_list = isinstance(kinds, list | tuple) and len(kinds) == layers
    if not (is_list and all(kind in (_GLOBAL, _LOCAL) for kind in kinds)):
        raise read.unsupported("layer_types", f"{_GLOBAL} or {_LOCAL} for each of {layers} layers")
    return tuple(kind == _LOCAL for kind in kinds)


def norm(config: ModernBERTConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, config.eps, bias=config.norm_bias)


class Embeddings(nn.Module):
    def __init__(self, config: ModernBERTConfig) -> None:
        super().__init__()
        self.tok_embeddings = word_embeddings(config)
        self.norm = norm(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, tokens: Any, types: Any) -> Any:
        return self.drop(self.norm(self.tok_embeddings(tokens)))


class Attention(nn.Module):
    def __init__(self, config: ModernBERTConfig) -> None:
        super().__init__()
        self.head_width, self.dropout = config.width // config.heads, config.attention_dropout
        self.Wqkv = nn.Linear(config.width, 3 * config.width, config.attention_bias)
        self.Wo = nn.Linear(config.width, config.width, config.attention_bias)
        self.drop = nn.Dropout(config.attention_dropout)

    def forward(self, x: Tensor, layout: Layout, rotate: Rotation) -> Any:
        width, joined = x.shape[-1], self.Wqkv(x)
        q, k, v = (joined[..., start : start + width] for start in (0, width, 2 * width))
        dropout = self.dropout if self.training else 0.0
        return self.drop(self.Wo(layout.attend(q, k, v, self.head_width, dropout, rotate)))


class MLP(nn.Module):
    def __init__(self, config: ModernBERTConfig) -> None:
        super().__init__()
        self.Wi = nn.Linear(config.width, 2 * config.inner_width, config.mlp_bias)
        self.act = activation(config.activation)
        self.drop = nn.Dropout(config.mlp_dropout)
        self.Wo = nn.Linear(config.inner_width, config.width, config.mlp_bias)

    def forward(self, x: Tensor) -> Any:
        both = self.Wi(x)
        half = both.shape[-1] // 2
        return self.Wo(self.drop(self.act(both[..., :half]) * both[..., half:]))


class Block(nn.Module):
    def __init__(self, config: ModernBERTConfig, index: int) -> None:
        super().__init__()
        # The embeddings end in a norm.
        self.attn_norm = norm(config) if index else nn.Identity()
        self.attn = Attention(config)
        self.mlp_norm = norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, layout: Layout, rotate: Rotation) -> Any:
        x = x + self.attn(self.attn_norm(x), layout, rotate)
        return x + self.mlp(self.mlp_norm(x))


class ModernBERT(Encoder):
    """ModernBERT of any size, from a Hugging Face config. It is called as `BERT` is.

    It has no token types, and ignores `token_type_ids`.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.ModernBERT({"vocab_size": 50, "num_hidden_layers": 2, **sizes})
    >>> model([[3, 1, 4]]).shape
    (1, 3, 16)
    """

    config: ModernBERTConfig
    # The head of every task starts with these layers.
    head: nn.Module | None = None
    _model_type, _stem, _prefix, _neck = "modernbert", "ModernBert", "model", "head"
    _masked_lm_names = MaskedLMNames(None, None, "decoder")
    _spans_head = "classifier"

    @classmethod
    def _read_config(cls, options: Mapping[str, Any]) -> ModernBERTConfig:
        read = Reader("ModernBERT", options)
        width, layers = read.size("hidden_size", 768), read.size("num_hidden_layers", 22)
        if width // (heads := read.divisor("num_attention_heads", 12, of=width)) % 2:
            raise read.error("num_attention_heads", "such that each head's width is even")
        return ModernBERTConfig(
            read.text(),
            vocabulary=read.size("vocab_size", 50368),
            context=read.size("max_position_embeddings", 8192),
            token_types=0,
            width=width,
            inner_width=read.size("intermediate_size", 1152),
            layers=layers,
            heads=heads,
            eps=read.number("norm_eps", 1e-5),
            activation=read_activation(read, "hidden_activation", "gelu"),
            dropout=read.probability("embedding_dropout", 0.0),
            attention_dropout=read.probability("attention_dropout", 0.0),
            mlp_dropout=read.probability("mlp_dropout", 0.0),
            classifier_dropout=read.probability("classifier_dropout", 0.0),
            are_local=_read_locality(read, layers),
            reach=read.size("sliding_window", read.size("local_attention", 128) // 2),
            rope_bases=_read_bases(read),
            norm_bias=read.flag("norm_bias", False),
            attention_bias=read.flag("attention_bias", False),
            mlp_bias=read.flag("mlp_bias", False),
            head_bias=read.flag("classifier_bias", False),
            head_activation=read_activation(read, "classifier_activation", "gelu"),
            pools_by_mean=read.one_of("classifier_pooling", "cls", "mean") == "mean",
            **read_head(read, cls._stem),
        )

    def _build_body(self) -> None:
        self.embeddings = Embeddings(self.config)
        self.layers = [Block(self.config, index) for index in range(self.config.layers)]
        self.final_norm = norm(self.config)

    def _body(self, x: Tensor, layout: Layout) -> Tensor:
        config, places = self.config, positions("ModernBERT", x, self.config.context)
        factors = (1.0,) * (config.width // config.heads // 2)
        ropes = [Rope(rope_base=base, rope_factors=factors) for base in config.rope_bases]
        rotations = [Rotation(rope, places, x.dtype) for rope in ropes]
        near = abs(places - places[:, None]) <= config.reach
        layout = layout._replace(is_first_only=False)
        layouts = layout, layout._replace(mask=near if layout.mask is None else near & layout.mask)
        x = layout.packed(x)
        for block, is_local in zip(self.layers, config.are_local, strict=False):
            x = block(x, layouts[is_local], rotations[is_local])
        return layout.padded(self.final_norm(x))

    def _new_neck(self) -> nn.Module:
        config = self.config
        dense = nn.Linear(config.width, config.width, config.head_bias)
        act = activation(config.head_activation)
        return nn.Sequential({"dense": dense, "act": act, "norm": norm(config)})

    def _needs_neck(self) -> bool:
        return True

    def _of_text(self, x: Tensor, mask: Tensor | None) -> Any:
        if not self.config.pools_by_mean:
            return self._of_tokens(x[..., 0, :])
        if mask is None:
            return self._of_tokens(x.mean(-2))
        weights = (mask != 0).astype(_core.result_type(x.dtype, _core.float32))[..., None]
        return self._of_tokens(((x * weights).sum(-2) / weights.sum(-2)).astype(x.dtype))

    def _of_tokens(self, x: Tensor) -> Any:
        assert self.head is not None
        return self.head(x)

    def _reads_first_token(self) -> bool:
        return not self.config.pools_by_mean

    def _table(self) -> nn.Module:
        table: nn.Module = self.embeddings.tok_embeddings  # type: ignore[attr-defined]
        return table

    def _keeps_pretraining(self) -> bool:
        # A decoder that is tied and has no bias leaves no weights to tell that by.
        is_masked = self._architecture().endswith("ForMaskedLM") and self.head is not None
        return super()._keeps_pretraining() or (self.classifier is None and is_masked)


register_encoder(ModernBERT, r"^decoder\.", defaults={"pad_token_id": 50283})
