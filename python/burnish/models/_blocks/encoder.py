"""The settings and the layers of BERT, from which most text encoders depart only a little."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.inputs import per_token, positions
from burnish.models._blocks.packing import Layout
from burnish.models._config import Config, Reader

if TYPE_CHECKING:
    from burnish._core import _TensorLike

# By the end of an architecture's name: what its classifier scores.
HEADS = {
    "Model": None,
    "ForMaskedLM": None,
    "ForSequenceClassification": "texts",
    "ForTokenClassification": "tokens",
    "ForQuestionAnswering": "spans",
}


@dataclass(frozen=True)
class EncoderConfig(Config):
    vocabulary: int
    context: int
    # It is 0 if the model does not tell the texts of a pair apart.
    token_types: int
    width: int
    inner_width: int
    layers: int
    heads: int
    eps: float
    activation: str
    dropout: float
    attention_dropout: float
    classifier_dropout: float
    classifies: str | None
    classes: int
    # If set: the pad token, which is at the position of that number. The others follow it.
    pad_position: int | None = None


def read_head(read: Reader, stem: str, *more: str) -> dict[str, Any]:
    """Return the settings of the head. `stem` starts the names of the family's architectures."""
    read.refuse("is_decoder", "is_causal", "add_cross_attention", "pruned_heads")
    ending = read.architecture(*(stem + each for each in (*HEADS, *more))).removeprefix(stem)
    if HEADS.get(ending) == "spans" and read.classes() != 2:
        raise read.error("num_labels", "2, for the start and the end of an answer")
    return {"classifies": HEADS.get(ending), "classes": read.classes()}


def read_sizes(
    read: Reader, vocabulary: int = 30522, pad_position: int | None = None
) -> dict[str, Any]:
    """Return the settings of the body, from a config that has BERT's keys."""
    read.one_of("position_embedding_type", "absolute")
    width, dropout = read.size("hidden_size", 768), read.probability("hidden_dropout_prob", 0.1)
    skipped = 0 if pad_position is None else pad_position + 1
    if (context := read.size("max_position_embeddings", 512) - skipped) < 1:
        raise read.error("max_position_embeddings", f"more than {skipped}")
    return {
        "vocabulary": read.size("vocab_size", vocabulary),
        "context": context,
        "pad_position": pad_position,
        "token_types": read.size("type_vocab_size", 2),
        "width": width,
        "inner_width": read.size("intermediate_size", 3072),
        "layers": read.size("num_hidden_layers", 12),
        "heads": read.divisor("num_attention_heads", 12, of=width),
        "eps": read.number("layer_norm_eps", 1e-12),
        "activation": read_activation(read, "hidden_act", "gelu"),
        "dropout": dropout,
        "attention_dropout": read.probability("attention_probs_dropout_prob", 0.1),
        "classifier_dropout": read.probability("classifier_dropout", dropout),
    }


def word_embeddings(config: EncoderConfig) -> nn.Embedding:
    table, read = nn.Embedding(config.vocabulary, config.width), Reader("load", config.source)
    pad = config.pad_position
    table.padding_idx = read.padding(config.vocabulary) if pad is None else pad
    return table


class Embeddings(nn.Module):
    family = "BERT"
    pad_position: int | None = None

    def __init__(self, config: EncoderConfig, family: str) -> None:
        super().__init__()
        self.context, self.family, self.pad_position = config.context, family, config.pad_position
        self.word_embeddings = word_embeddings(config)
        skipped = 0 if self.pad_position is None else self.pad_position + 1
        self.position_embeddings = nn.Embedding(config.context + skipped, config.width)
        self.position_embeddings.padding_idx = self.pad_position
        self.token_type_embeddings = (
            nn.Embedding(config.token_types, config.width) if config.token_types else None
        )
        self.LayerNorm = nn.LayerNorm(config.width, config.eps)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, tokens: _TensorLike, types: _TensorLike | None) -> Any:
        x = self.word_embeddings(tokens)
        places = positions(self.family, x, self.context)
        if self.token_type_embeddings is not None:
            types = (
                _core.zeros_like(places)
                if types is None
                else per_token(self.family, "token_type_ids", types, x)
            )
            x = x + self.token_type_embeddings(types)
        if self.pad_position is not None:
            real = per_token(self.family, "tokens", tokens, x) != self.pad_position
            places = real.astype(places.dtype).cumsum(-1) * real + self.pad_position
        return self.drop(self.LayerNorm(x + self.position_embeddings(places)))


class Attention(nn.Module):
    """Self-attention. A subclass holds the projections, under the names of its checkpoints."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.head_width, self.dropout = config.width // config.heads, config.attention_dropout

    def _attend(
        self, x: Tensor, layout: Layout, query: nn.Module, key: nn.Module, value: nn.Module
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return layout.attend(query(layout.queries(x)), key(x), value(x), self.head_width, dropout)


def projections(config: EncoderConfig, count: int) -> list[nn.Module]:
    return [nn.Linear(config.width, config.width) for _ in range(count)]


class SelfAttention(Attention):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.query, self.key, self.value = projections(config, 3)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return self._attend(x, layout, self.query, self.key, self.value)


class AddAndNorm(nn.Module):
    def __init__(self, config: EncoderConfig, features: int) -> None:
        super().__init__()
        self.dense = nn.Linear(features, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.LayerNorm = nn.LayerNorm(config.width, config.eps)

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        return self.LayerNorm(residual + self.drop(self.dense(x)))


def intermediate(config: EncoderConfig) -> nn.Sequential:
    dense = nn.Linear(config.width, config.inner_width)
    return nn.Sequential({"dense": dense, "activation": activation(config.activation)})


def pooler(config: EncoderConfig) -> nn.Sequential:
    return nn.Sequential({"dense": nn.Linear(config.width, config.width), "activation": nn.Tanh()})


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.attention = {"self": SelfAttention(config), "output": AddAndNorm(config, config.width)}
        self.intermediate = intermediate(config)
        self.output = AddAndNorm(config, config.inner_width)

    def forward(self, x: Tensor, layout: Layout) -> Any:
        x = self.attention["output"](self.attention["self"](x, layout), layout.queries(x))
        return self.output(self.intermediate(x), x)
