"""BERT: an encoder with learned positions and layer norms after each part."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.attention import join_heads, split_heads
from burnish.models._blocks.inputs import per_token, positions, visible_keys
from burnish.models._config import Config, Reader
from burnish.models._family import Family, register
from burnish.models._jobs.hook import JobFunctions
from burnish.models._pretrained import Classifier

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._tokenizer import Tokenizer

__all__ = ["BERT"]

# What the classifier of each architecture scores. The heads of pretraining are not run.
_HEADS = {
    "BertModel": None,
    "BertForMaskedLM": None,
    "BertForPreTraining": None,
    "BertForSequenceClassification": "texts",
    "BertForTokenClassification": "tokens",
}


@dataclass(frozen=True)
class BERTConfig(Config):
    vocabulary: int
    context: int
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


def read_config(options: Mapping[str, Any]) -> BERTConfig:
    read = Reader("BERT", options)
    read.one_of("position_embedding_type", "absolute")
    read.refuse("is_decoder", "is_causal", "add_cross_attention", "pruned_heads")
    width, dropout = read.size("hidden_size", 768), read.probability("hidden_dropout_prob", 0.1)
    return BERTConfig(
        read.text(),
        vocabulary=read.size("vocab_size", 30522),
        context=read.size("max_position_embeddings", 512),
        token_types=read.size("type_vocab_size", 2),
        width=width,
        inner_width=read.size("intermediate_size", 3072),
        layers=read.size("num_hidden_layers", 12),
        heads=read.divisor("num_attention_heads", 12, of=width),
        eps=read.number("layer_norm_eps", 1e-12),
        activation=read_activation(read, "hidden_act", "gelu"),
        dropout=dropout,
        attention_dropout=read.probability("attention_probs_dropout_prob", 0.1),
        classifier_dropout=read.probability("classifier_dropout", dropout),
        classifies=_HEADS[read.architecture(*_HEADS)],
        classes=read.classes(),
    )


class Embeddings(nn.Module):
    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.context = config.context
        self.word_embeddings = nn.Embedding(config.vocabulary, config.width)
        self.word_embeddings.padding_idx = Reader("BERT", config.source).padding(config.vocabulary)
        self.position_embeddings = nn.Embedding(config.context, config.width)
        self.token_type_embeddings = nn.Embedding(config.token_types, config.width)
        self.LayerNorm = nn.LayerNorm(config.width, config.eps)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, tokens: _TensorLike, types: _TensorLike | None) -> Any:
        x = self.word_embeddings(tokens)
        places = positions("BERT", x, self.context)
        types = (
            _core.zeros_like(places)
            if types is None
            else per_token("BERT", "token_type_ids", types, x)
        )
        x = x + self.token_type_embeddings(types) + self.position_embeddings(places)
        return self.drop(self.LayerNorm(x))


class SelfAttention(nn.Module):
    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.head_width, self.dropout = config.width // config.heads, config.attention_dropout
        self.query = nn.Linear(config.width, config.width)
        self.key = nn.Linear(config.width, config.width)
        self.value = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        projections = (self.query, self.key, self.value)
        q, k, v = (split_heads(project(x), self.head_width) for project in projections)
        dropout = self.dropout if self.training else 0.0
        return join_heads(nn.functional.scaled_dot_product_attention(q, k, v, visible, dropout))


class AddAndNorm(nn.Module):
    def __init__(self, config: BERTConfig, features: int) -> None:
        super().__init__()
        self.dense = nn.Linear(features, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.LayerNorm = nn.LayerNorm(config.width, config.eps)

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        return self.LayerNorm(residual + self.drop(self.dense(x)))


class Block(nn.Module):
    def __init__(self, config: BERTConfig) -> None:
        super().__init__()
        self.attention = {"self": SelfAttention(config), "output": AddAndNorm(config, config.width)}
        self.intermediate = nn.Sequential(
            {
                "dense": nn.Linear(config.width, config.inner_width),
                "activation": activation(config.activation),
            }
        )
        self.output = AddAndNorm(config, config.inner_width)

    def forward(self, x: Tensor, visible: Tensor | None) -> Any:
        x = self.attention["output"](self.attention["self"](x, visible), x)
        return self.output(self.intermediate(x), x)


class BERT(Classifier):
    """BERT of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and optionally an `attention_mask`, which is 0 at
    padding, and `token_type_ids`. While `classifier` is `None` it returns `features`. With one it
    returns logits: (batch, classes), or (batch, length, classes) if the checkpoint tags tokens.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.BERT({"vocab_size": 50, "num_hidden_layers": 1, **sizes})
    >>> model([[3, 1, 4]]).shape
    (1, 3, 16)
    >>> model.classifier = nn.Linear(16, 5)
    >>> model([[3, 1, 4]]).shape
    (1, 5)
    """

    config: BERTConfig
    tokenizer: Tokenizer | None = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "bert", **config})
        self.embeddings = Embeddings(settings)
        self.encoder = {"layer": [Block(settings) for _ in range(settings.layers)]}
        self.pooler: nn.Module | None = nn.Sequential(
            {"dense": nn.Linear(settings.width, settings.width), "activation": nn.Tanh()}
        )
        self.drop = nn.Dropout(settings.classifier_dropout)
        self.classifier = (
            nn.Linear(settings.width, settings.classes) if settings.classifies else None
        )

    def forward(
        self,
        tokens: _TensorLike,
        attention_mask: _TensorLike | None = None,
        token_type_ids: _TensorLike | None = None,
    ) -> Any:
        x = self.features(tokens, attention_mask, token_type_ids)
        if self.classifier is None:
            return x
        return self.classifier(self.drop(x if self.config.classifies == "tokens" else self.pool(x)))

    def features(
        self,
        tokens: _TensorLike,
        attention_mask: _TensorLike | None = None,
        token_type_ids: _TensorLike | None = None,
    ) -> Tensor:
        """Return the last layer's state for each token, of (batch, length, width)."""
        x: Tensor = self.embeddings(tokens, token_type_ids)
        visible = visible_keys("BERT", attention_mask, x)
        for block in self.encoder["layer"]:
            x = block(x, visible)
        return x

    def pool(self, features: Tensor) -> Tensor:
        """Return the first token's features, through the pooler if the checkpoint has one."""
        first = _core.asarray(features)[..., 0, :]
        return first if self.pooler is None else self.pooler(first)

    def _job_functions(self) -> JobFunctions:
        functions: dict[Any, Any] = {"token_features": lambda batch: self.features(*batch[:3])}
        if self.classifier is not None:
            output = "token_logits" if self.config.classifies == "tokens" else "text_logits"
            functions[output] = lambda batch: self(*batch[:3])
        return functions

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        # Only a classifier that was trained on the pooler's output cannot do without it.
        is_pooled = self.config.classifies == "texts"
        is_needed = is_pooled and self.config.source.get("add_pooling_layer", True)
        if not (is_needed or any(name.startswith("pooler.") for name in names)):
            self.pooler = None

    def _peft_task(self, copied: Collection[str]) -> str | None:
        # For these tasks PEFT insists on a whole copy of the head, which cannot have an adapter.
        if "classifier" not in copied:
            return None
        return "TOKEN_CLS" if self.config.classifies == "tokens" else "SEQ_CLS"

    def _published_config(self) -> dict[str, Any]:
        if self.classifier is not None:
            task = "Token" if self.config.classifies == "tokens" else "Sequence"
            architecture = f"BertFor{task}Classification"
        elif self._origin.weights:
            architecture = self.config.source.get("architectures", ["BertModel"])[0]
        else:
            architecture = "BertModel"
        config = self._described(architecture)
        config.pop("add_pooling_layer", None)
        return config | ({"add_pooling_layer": False} if self._unpublishable() else {})

    def _published_name(self, name: str) -> str:
        if self.classifier is None:
            return name
        return self._head_name(name) or f"bert.{name}"

    def _published_weights(self) -> dict[str, Tensor]:
        weights = super()._published_weights()
        if self.classifier is None and self._origin.weights:
            return {f"bert.{name}": x for name, x in weights.items()} | dict(self._origin.weights)
        return weights

    def _unpublishable(self) -> str | None:
        is_pooled = self.classifier is not None and self.config.classifies != "tokens"
        return "its classifier has no pooler" if is_pooled and self.pooler is None else None

    def _fit_head(self, classes: int, per_token: bool | None) -> None:
        if per_token is not None:
            task = "Token" if per_token else "Sequence"
            architectures = {"architectures": [f"BertFor{task}Classification"]}
            self.config = read_config(self.config.source | architectures)
        super()._fit_head(classes, per_token)


register(
    "bert",
    Family(
        BERT,
        lambda config: read_config(config).layers,
        renames={r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"},
        ignored=r"^cls\.|^embeddings\.(position|token_type)_ids$",
        kept=r"^cls\.",
        tied=r"\.decoder\.weight$",
        defaults={"pad_token_id": 0},
    ),
)
