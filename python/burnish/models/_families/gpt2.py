"""GPT-2: learned positions, layer norms before each part, and a head tied to the embedding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from burnish import nn
from burnish._array.shapes import split
from burnish._core import Tensor
from burnish.models._blocks.attention import attend, join_heads, split_heads
from burnish.models._blocks.inputs import positions
from burnish.models._config import LanguageConfig, Reader
from burnish.models._family import Family, register
from burnish.models._gguf.architecture import Architecture, Metadata
from burnish.models._language import LanguageModel

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._cache import Cache

__all__ = ["GPT2"]

# In `transformers` these keys override GPT-2's own.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True)
class GPT2Config(LanguageConfig):
    embedding_dropout: float
    residual_dropout: float


def read_config(options: Mapping[str, Any]) -> GPT2Config:
    aliased = {own: options[alias] for alias, own in _ALIASES.items() if alias in options}
    read = Reader("GPT2", {**options, **aliased})
    read.architecture("GPT2LMHeadModel", "GPT2Model")
    # These are three names for the approximation by tanh.
    read.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    read.one_of("scale_attn_weights", True)
    read.one_of("is_causal", True)
    read.refuse("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads")
    width = read.size("n_embd", 768)
    heads = read.divisor("n_head", 12, of=width)
    return GPT2Config(
        read.text(),
        vocabulary=read.size("vocab_size", 50257),
        context=read.size("n_positions", 1024),
        width=width,
        inner_width=read.size("n_inner", 4 * width),
        layers=read.size("n_layer", 12),
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        eps=read.number("layer_norm_epsilon", 1e-5),
        tied=read.flag("tie_word_embeddings", True),
        attention_dropout=read.probability("attn_pdrop", 0.1),
        embedding_dropout=read.probability("embd_pdrop", 0.1),
        residual_dropout=read.probability("resid_pdrop", 0.1),
        stop_tokens=read.tokens("eos_token_id"),
    )


class Attention(nn.Module):
    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        self.index, self.head_width = index, config.head_width
        self.dropout = config.attention_dropout
        self.c_attn = nn.Linear(config.width, 3 * config.width)
        self.c_proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, cache: Cache | None) -> Any:
        q, k, v = (split_heads(part, self.head_width) for part in split(self.c_attn(x), 3, -1))
        y = attend(self.index, q, k, v, cache, self.dropout if self.training else 0.0)
        return self.c_proj(join_heads(y))


class MLP(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.width, config.inner_width)
        self.c_proj = nn.Linear(config.inner_width, config.width)

    def forward(self, x: Tensor) -> Any:
        return self.c_proj(nn.functional.gelu(self.c_fc(x), "tanh"))


class Block(nn.Module):
    def __init__(self, config: GPT2Config, index: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, config.eps)
        self.attn = Attention(config, index)
        self.ln_2 = nn.LayerNorm(config.width, config.eps)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.residual_dropout)

    def forward(self, x: Tensor, cache: Cache | None) -> Any:
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class Body(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.context = config.context
        self.wte = nn.Embedding(config.vocabulary, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.drop = nn.Dropout(config.embedding_dropout)
        self.h = [Block(config, index) for index in range(config.layers)]
        self.ln_f = nn.LayerNorm(config.width, config.eps)

    def forward(self, tokens: _TensorLike, cache: Cache | None = None) -> Any:
        x = self.wte(tokens)
        x = self.drop(x + self.wpe(positions("GPT2", x, self.context, cache)))
        for block in self.h:
            x = block(x, cache)
        return self.ln_f(x)


class GPT2(LanguageModel):
    """GPT-2 of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).

    >>> model = bn.models.GPT2({"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 1})
    >>> model([[3, 1, 4]]).shape, model.features([[3, 1, 4]]).shape
    ((1, 3, 50), (1, 3, 16))
    """

    config: GPT2Config

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = read_config({"model_type": "gpt2", **config})
        self.transformer = Body(self.config)
        self.lm_head = nn.Linear(self.config.width, self.config.vocabulary, bias=False)
        if self.config.tied:
            self.lm_head.weight = self.transformer.wte.weight

    def features(self, tokens: _TensorLike, cache: Cache | None = None) -> Tensor:
        states: Tensor = self.transformer(tokens, cache)
        return states

    def _published_config(self) -> dict[str, Any]:
        return self._described("GPT2LMHeadModel")


class GGUF(Architecture):
    layers: ClassVar = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.h.{}.ln_1": "blk.{}.attn_norm",
        "transformer.h.{}.attn.c_attn": "blk.{}.attn_qkv",
        "transformer.h.{}.attn.c_proj": "blk.{}.attn_output",
        "transformer.h.{}.ln_2": "blk.{}.ffn_norm",
        "transformer.h.{}.mlp.c_fc": "blk.{}.ffn_up",
        "transformer.h.{}.mlp.c_proj": "blk.{}.ffn_down",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    }

    def read(self, metadata: Metadata) -> dict[str, Any]:
        return {
            "n_layer": metadata.depth(),
            "n_positions": metadata.size("context_length"),
            "n_embd": metadata.size("embedding_length"),
            "n_inner": metadata.size("feed_forward_length"),
            "n_head": metadata.size("attention.head_count"),
            "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
        }

    def write(self, config: GPT2Config) -> dict[str, Any]:
        return {"attention.layer_norm_epsilon": config.eps}


register(
    "gpt2",
    Family(
        GPT2,
        lambda config: read_config(config).layers,
        renames={r"^(?=wte\.|wpe\.|h\.|ln_f\.)": "transformer."},
        ignored=r"\.attn\.(masked_)?bias$",
        transposed=r"\.c_(attn|proj|fc)\.weight$",
        defaults={"eos_token_id": 50256},
        gguf=GGUF("gpt2"),
    ),
)
