"""The parts of a decoder like Llama: rotary positions, RMS norms, grouped heads, a gated MLP."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import nn
from burnish._core import Tensor
from burnish.models._blocks.attention import attend, join_heads, split_heads
from burnish.models._blocks.inputs import positions
from burnish.models._blocks.rope import Rope, Rotation, read_rope, rope_section
from burnish.models._config import LanguageConfig, Reader
from burnish.models._language import LanguageModel

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._cache import Cache

# A norm's class, which is called on a width and an epsilon.
Norm = Callable[[int, float], nn.Module]

# For a `Family`: a checkpoint of the body alone has no prefix, and old ones hold the frequencies.
RENAMES = {r"^(?=embed_tokens\.|layers\.|norm\.)": "model."}
IGNORED = r"\.rotary_emb\.inv_freq$"


@dataclass(frozen=True)
class Windows:
    """Which layers see only the last `size` tokens: those from `first` on, less those in `full`."""

    size: int | None = None
    first: int = 0
    full: Sequence[int] = ()

    def of(self, layer: int) -> int | None:
        return self.size if layer >= self.first and layer not in self.full else None


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(Rope, LanguageConfig):
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    windows: Windows = Windows()


def read_decoder(
    read: Reader,
    *,
    rope: Reader | None = None,
    partial_rope: bool = False,
    activation: tuple[str, ...] = ("hidden_act", "silu", "swish"),
) -> dict[str, Any]:
    """Return the fields of a `DecoderConfig` that all families spell alike.

    `read` has the family's defaults. `activation` is a key, and the values that are implemented.
    """
    read.one_of(*activation)
    read.one_of("is_causal", True)
    width, heads = read.size("hidden_size"), read.size("num_attention_heads")
    head_width = read.size("head_dim", width // heads)
    if head_width % 2 or head_width > 2**16:
        raise read.error("head_dim", "even, and at most 65536")
    base = read.number("rope_theta", 10000.0)
    rotary = read_rope(read, rope or rope_section(read), head_width, base, partial=partial_rope)
    # Those who turn YaRN on for a published model leave its context as it was.
    factor, trained = rotary.rope_yarn or (0, 0)
    return vars(rotary) | {
        "_json": read.text(),
        "vocabulary": read.size("vocab_size"),
        "context": max(read.size("max_position_embeddings"), min(int(factor * trained), 2**31 - 1)),
        "width": width,
        "inner_width": read.size("intermediate_size"),
        "layers": read.size("num_hidden_layers"),
        "heads": heads,
        "kv_heads": read.divisor("num_key_value_heads", heads, of=heads),
        "head_width": head_width,
        "eps": read.number("rms_norm_eps"),
        "tied": read.flag("tie_word_embeddings", False),
        "attention_dropout": read.probability("attention_dropout", 0.0),
        "stop_tokens": read.tokens("eos_token_id"),
    }


class Defaulted(Reader):
    """A config over its family's defaults, which its `text` leaves out."""

    def __init__(self, op: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        super().__init__(op, options)
        self._given, self.options = Reader(op, options), {**defaults, **options}
        # A null has the default too, but for the keys where it has a meaning.
        for key in defaults.keys() - {"sliding_window", "num_key_value_heads"}:
            self.options[key] = self.get(key, defaults[key])

    def text(self) -> str:
        return self._given.text()


def read_window(read: Reader) -> int | None:
    return None if read.get("sliding_window") is None else read.size("sliding_window")


def read_layer_types(read: Reader, otherwise: Windows) -> Windows:
    """Return the windows that `layer_types` lists, or with no such list `otherwise`."""
    if (types := read.get("layer_types")) is None:
        return otherwise
    known, layers = ("full_attention", "sliding_attention"), read.size("num_hidden_layers")
    if not (isinstance(types, list) and len(types) >= layers and all(t in known for t in types)):
        raise read.unsupported("layer_types", f"{' or '.join(known)} for each of {layers} layers")
    return Windows(otherwise.size, full=tuple(i for i, t in enumerate(types) if t == known[0]))


def read_qwen_windows(read: Reader) -> Windows:
    """Qwen's window needs a switch, and leaves out the first `max_window_layers`."""
    if not read.flag("use_sliding_window", False):
        return Windows()
    first = 0 if read.get("max_window_layers") == 0 else read.size("max_window_layers", 28)
    return read_layer_types(read, Windows(read_window(read), first))


class Attention(nn.Module):
    """With a `norm`, each head's query and key pass through one before they turn."""

    window: int | None = None
    scale: float | None = None
    q_norm: nn.Module | None = None
    k_norm: nn.Module | None = None

    def __init__(self, config: DecoderConfig, index: int, norm: Norm | None = None) -> None:
        super().__init__()
        self.index, self.head_width = index, config.head_width
        self.dropout, self.window = config.attention_dropout, config.windows.of(index)
        queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
        self.add_projections(config, queries, keys)
        self.o_proj = nn.Linear(queries, config.width, config.output_bias)
        if norm is not None:
            self.q_norm, self.k_norm = (norm(config.head_width, config.eps) for _ in "qk")

    def add_projections(self, config: DecoderConfig, queries: int, keys: int) -> None:
        self.q_proj = nn.Linear(config.width, queries, config.qkv_bias)
        self.k_proj = nn.Linear(config.width, keys, config.qkv_bias)
        self.v_proj = nn.Linear(config.width, keys, config.qkv_bias)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def forward(self, x: Tensor, rotate: Rotation, cache: Cache | None) -> Any:
        q, k, v = (split_heads(part, self.head_width) for part in self.project(x))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, dropout = rotate(q), rotate(k), self.dropout if self.training else 0.0
        y = attend(self.index, q, k, v, cache, dropout, scale=self.scale, window=self.window)
        return self.o_proj(join_heads(y))


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.inner_width, config.mlp_bias)
        self.up_proj = nn.Linear(config.width, config.inner_width, config.mlp_bias)
        self.down_proj = nn.Linear(config.inner_width, config.width, config.mlp_bias)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(nn.functional.swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(
        self, config: DecoderConfig, attention: nn.Module, mlp: nn.Module, norm: Norm = nn.RMSNorm
    ) -> None:
        super().__init__()
        self.input_layernorm = norm(config.width, config.eps)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config.width, config.eps)
        self.mlp = mlp

    def forward(self, x: Tensor, rotate: Rotation, cache: Cache | None) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), rotate, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    """The embedding, a `block(config, index)` for each layer, and the last norm."""

    # The family's name in an error.
    _op = "Llama"

    def __init__(
        self, config: Any, block: Callable[[Any, int], nn.Module], norm: Norm = nn.RMSNorm
    ) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocabulary, config.width)
        self.embed_tokens.padding_idx = Reader("", config.source).padding(config.vocabulary)
        self.layers = [block(config, index) for index in range(config.layers)]
        self.norm = norm(config.width, config.eps)

    def embed(self, tokens: _TensorLike) -> Any:
        return self.embed_tokens(tokens)

    def rotations(self, places: Tensor, x: Tensor, cache: Cache | None) -> list[Rotation]:
        """Return each layer's rotation."""
        return [Rotation(self.config, places, x.dtype, cache)] * len(self.layers)

    def forward(self, tokens: _TensorLike, cache: Cache | None = None) -> Any:
        x = self.embed(tokens)
        places = positions(self._op, x, self.config.context, cache)
        for block, rotate in zip(self.layers, self.rotations(places, x, cache), strict=True):
            x = block(x, rotate, cache)
        return self.norm(x)


class RotaryModel(LanguageModel):
    """A `Body` with its head. Its class in `transformers` is `{_architecture}ForCausalLM`."""

    config: DecoderConfig
    _architecture: str

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.config, self.model = body.config, body
        body._op = self._architecture
        self.lm_head = nn.Linear(self.config.width, self.config.vocabulary, bias=False)
        if self.config.tied:
            self.lm_head.weight = body.embed_tokens.weight

    def features(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        states: Tensor = self.model(tokens, cache)
        return states

    @property
    def _long_after(self) -> int | None:
        return self.config.rope_long_after

    def _window(self, layer: int) -> int | None:
        return self.config.windows.of(layer)

    def _published_config(self) -> dict[str, Any]:
        return self._described(f"{self._architecture}ForCausalLM")
