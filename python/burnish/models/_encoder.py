"""What the text encoders share: their calls, their heads, and how checkpoints name those."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, Self

from burnish import _core, nn
from burnish._base import _arguments
from burnish._base._devices import use_device
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._blocks.encoder import HEADS, EncoderConfig, pooler
from burnish.models._blocks.inputs import per_token, visible_keys
from burnish.models._blocks.masked_lm import MaskedLM, MaskedLMNames
from burnish.models._blocks.packing import Layout
from burnish.models._family import Family, register
from burnish.models._jobs import answering
from burnish.models._jobs.hook import JobFunctions, Output, TextBatch
from burnish.models._pretrained import Classifier, sample
from burnish.nn._common import blank_parameters, check_option

if TYPE_CHECKING:
    from burnish._core import _TensorLike
    from burnish.models._tokenizer import Tokenizer

# By what a classifier scores: the hub's name for the task, PEFT's, and the jobs'.
_TASKS = {
    "texts": "text-classification",
    "tokens": "token-classification",
    "spans": "question-answering",
}
_PEFT_TASKS = {"texts": "SEQ_CLS", "tokens": "TOKEN_CLS", "spans": "QUESTION_ANS"}
_OUTPUTS: dict[str, Output] = {
    "texts": "text_logits",
    "tokens": "token_logits",
    "spans": "span_logits",
}
_ENDINGS = {kind: ending for ending, kind in HEADS.items() if kind}
_FILL_MASK = "fill-mask"


class Encoder(Classifier):
    """A model that reads a whole text at once, with the head of one task or with none."""

    config: EncoderConfig
    tokenizer: Tokenizer | None = None
    embeddings: nn.Module
    drop: nn.Module
    pooler: nn.Module | None = None
    masked_lm: MaskedLM | None = None
    _packs = True

    _model_type: ClassVar[str]
    # What starts the names of the family's architectures, and those of the body's weights.
    _stem: ClassVar[str]
    _prefix: ClassVar[str]
    _masked_lm_names: ClassVar[MaskedLMNames]
    _spans_head: ClassVar[str] = "qa_outputs"
    # The attribute with the layers between the body and a classifier, if the family needs any.
    _neck: ClassVar[str | None] = None

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = self._read_config({"model_type": self._model_type, **config})
        self._build_body()
        self.drop = nn.Dropout(settings.classifier_dropout)
        head = nn.Linear(settings.width, settings.classes) if settings.classifies else None
        self.classifier = head

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "classifier" and value is not None:
            if self.masked_lm is not None:
                self.masked_lm = None
            if self._needs_neck():
                self._add_neck()
        super().__setattr__(name, value)

    def forward(
        self,
        tokens: _TensorLike,
        attention_mask: _TensorLike | None = None,
        token_type_ids: _TensorLike | None = None,
    ) -> Any:
        x = self.features(tokens, attention_mask, token_type_ids)
        if self.masked_lm is not None:
            return self.masked_lm(self._of_tokens(x), self._table())
        if self.classifier is None:
            return x
        if attention_mask is not None:
            attention_mask = per_token(type(self).__name__, "attention_mask", attention_mask, x)
        return self._classified(x, attention_mask)

    def features(
        self,
        tokens: _TensorLike,
        attention_mask: _TensorLike | None = None,
        token_type_ids: _TensorLike | None = None,
    ) -> Tensor:
        """Return the last layer's state for each token, of (batch, length, width)."""
        return self._encoded(tokens, attention_mask, token_type_ids, None)

    def pool(self, features: Tensor) -> Tensor:
        """Return the first token's features, through the pooler if the checkpoint has one."""
        first = _core.asarray(features)[..., 0, :]
        return first if self.pooler is None else self.pooler(first)

    def answer(self, question: str, contexts: Any, **options: Any) -> Any:
        """Return the answer in each context. The options are those of `bn.models.answer`."""
        return answering.answer(self, question, contexts, **options)

    def set_head(self, task: str, labels: Iterable[str] | int | None = None) -> Self:
        """Give the model the head of a task, in place of any other, and return the model.

        | `task` | A call then gives logits of |
        |---|---|
        | `"text-classification"` | (batch, classes) |
        | `"token-classification"` | (batch, length, classes) |
        | `"question-answering"` | (batch, 2, length), for the start and the end of the answer |
        | `"fill-mask"` | (batch, length, vocabulary) |

        The first two need `labels`: the names of the classes, or their number. The last is the head
        that the checkpoint was pretrained with, if it has that. Any other is new, and untrained.

        >>> model = bn.models.BERT({"vocab_size": 50, "hidden_size": 12, "num_hidden_layers": 1})
        >>> model.set_head("token-classification", ["O", "B-PER", "I-PER"])([[3, 1]]).shape
        (1, 2, 3)
        >>> model.set_head("fill-mask")([[3, 1]]).shape
        (1, 2, 50)
        """
        op = "set_head"
        check_option(op, "task", task, (*_TASKS.values(), _FILL_MASK))
        kind = next((kind for kind, name in _TASKS.items() if name == task), None)
        if (labels is None) == (kind in ("texts", "tokens")):
            wanted = "needs labels: their names or number" if labels is None else "takes no labels"
            raise ArgumentError(op, f"the task {task!r} {wanted}")
        if kind is None:
            self._add_masked_lm()
            return self
        # A set's order differs from run to run, and so would the classes' numbers.
        is_ordered = isinstance(labels, Iterable) and not isinstance(labels, str | Set)
        if is_ordered and getattr(labels, "ndim", None) != 0:
            labels = [str(x) if isinstance(x, str) else x for x in labels]  # type: ignore[union-attr]
        is_count = not isinstance(labels, list)
        if not (is_count or all(isinstance(label, str) for label in labels)):  # type: ignore[union-attr]
            raise TypeError(f"{op}: labels must be a list of str or an int, got {labels!r:.80}")
        count = 2 if labels is None else labels if is_count else len(labels)  # type: ignore[arg-type]
        classes = _arguments.integer(op, "labels", count, low=1, high=2**31 - 1)
        head = self._new(lambda: nn.Linear(self.config.width, classes))
        self.classifier = None
        self._set_architecture(_ENDINGS[kind])
        if kind == "texts" and self._neck is None and self.pooler is None:
            self.pooler = self._new(lambda: pooler(self.config))
        self.classifier = head
        if not is_count:
            self.labels = labels  # type: ignore[assignment]
        return self

    # What a family defines.

    @classmethod
    def _read_config(cls, options: Mapping[str, Any]) -> EncoderConfig:
        raise NotImplementedError

    def _build_body(self) -> None:
        raise NotImplementedError

    def _body(self, x: Tensor, layout: Layout) -> Tensor:
        """Return the features of embedded tokens. Both are padded."""
        raise NotImplementedError

    def _new_neck(self) -> nn.Module:
        return nn.Linear(self.config.width, self.config.width)

    def _of_text(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return what the classifier of whole texts reads."""
        return self.pool(x)

    def _of_tokens(self, x: Tensor) -> Tensor:
        """Return what any other head reads."""
        return x

    def _reads_first_token(self) -> bool:
        return True

    def _table(self) -> nn.Module:
        table: nn.Module = self.embeddings.word_embeddings  # type: ignore[attr-defined]
        return table

    def _masked_lm_activation(self) -> str:
        return self.config.activation

    # Computing.

    def _encoded(
        self, tokens: Any, mask: Any, types: Any, rows: Tensor | None, *, first_only: bool = False
    ) -> Tensor:
        x = self.embeddings(tokens, types)
        layout = Layout.of(visible_keys(type(self).__name__, mask, x), rows)
        return self._body(x, layout._replace(is_first_only=first_only))

    def _kind(self) -> str:
        return self.config.classifies or "texts"

    def _classified(self, x: Tensor, mask: Tensor | None) -> Any:
        assert self.classifier is not None
        x = self._of_text(x, mask) if self._kind() == "texts" else self._of_tokens(x)
        logits = self.classifier(self.drop(x))
        return logits.mT if self._kind() == "spans" else logits

    def _job_functions(self) -> JobFunctions:
        output = _OUTPUTS[self._kind()]
        first_only = self._kind() == "texts" and self._reads_first_token()
        functions: dict[Output, Callable[[TextBatch], Any]] = {
            "token_features": lambda batch: self._encoded(*batch),
            "first_features": lambda batch: self._encoded(*batch, first_only=True),
            output: lambda batch: self._classified(
                self._encoded(*batch, first_only=first_only), batch.mask
            ),
        }
        # Those shortcuts would pass over what a subclass does in these methods.
        if (type(self).features, type(self).forward) != (Encoder.features, Encoder.forward):
            functions = {
                "token_features": lambda batch: self.features(*batch[:3]),
                output: lambda batch: self(*batch[:3]),
            }
        if self.classifier is None:
            del functions[output]
        return functions

    # Changing the head.

    def _new(self, build: Any, *, is_blank: bool = False) -> Any:
        """Return the layer that `build` makes, on the model's device, in its dtype and its mode."""
        like = next(x for x in self.parameters().values() if x.ndim == 1)
        with use_device(like.device), blank_parameters(like.dtype) if is_blank else nullcontext():
            return build().to(like.dtype).train(self.training)

    def _needs_neck(self) -> bool:
        return self._kind() == "texts"

    def _add_neck(self, *, is_blank: bool = False) -> None:
        if self._neck and getattr(self, self._neck) is None:
            setattr(self, self._neck, self._new(self._new_neck, is_blank=is_blank))

    def _new_masked_lm(self, *, is_blank: bool) -> MaskedLM:
        parts = self.config, self._masked_lm_names, self._masked_lm_activation()
        head: MaskedLM = self._new(functools.partial(MaskedLM, *parts), is_blank=is_blank)
        return head

    def _add_masked_lm(self) -> None:
        if self.masked_lm is not None:
            return
        head = self._new_masked_lm(is_blank=False)
        origin, loaded = self._origin, head.load_published(self._origin.weights)
        samples = "".join(sample(f"masked_lm.{name}", x) for name, x in loaded.items())
        self._origin = dataclasses.replace(origin, samples=origin.samples + samples)
        self.classifier = None
        if not self._architecture().endswith("ForPreTraining"):
            self._set_architecture("ForMaskedLM")
        if self._masked_lm_names.dense is None:
            self._add_neck()
        self.masked_lm = head

    def _architecture(self) -> str:
        return str((self.config.source.get("architectures") or [f"{self._stem}Model"])[0])

    def _set_architecture(self, ending: str) -> None:
        source = self.config.source | {"architectures": [self._stem + ending]}
        if ending == _ENDINGS["spans"]:
            source = {key: x for key, x in source.items() if key not in self._task()}
        self.config = self._read_config(source)

    def _head_layers(self) -> Collection[str]:
        # A pooler that the checkpoint lacked came with a head.
        samples = self._origin.samples
        is_new = bool(samples) and " pooler.dense.bias\n" not in samples
        return ["classifier", *filter(None, [self._neck]), *["pooler"] * is_new]

    # Checkpoints and adapters.

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        layers = {name.partition(".")[0] for name in names}
        if self._neck in layers:
            self._add_neck(is_blank=True)
        # Only a classifier that was trained on the pooler's output cannot do without it.
        is_pooled = self._neck is None and self.config.classifies == "texts"
        is_needed = is_pooled and self.config.source.get("add_pooling_layer", True)
        if self.pooler is not None and not (is_needed or "pooler" in layers):
            self.pooler = None

    def _fit_blank(self, blank: Any) -> None:
        if self.masked_lm is not None:
            blank.masked_lm = blank._new_masked_lm(is_blank=True)

    def _fit_adapter(self, task: str | None, names: Collection[str]) -> None:
        if kind := next((kind for kind, name in _PEFT_TASKS.items() if name == task), None):
            self.classifier = self.classifier if kind == self._kind() else None
            self._set_architecture(_ENDINGS[kind])
        if self.pooler is None and any(name.startswith("pooler.") for name in names):
            self.pooler = self._new(lambda: pooler(self.config))
        if any(name.startswith(tuple(filter(None, self._masked_lm_names))) for name in names):
            self._add_masked_lm()

    def _peft_task(self, copied: Collection[str]) -> str | None:
        # For these tasks PEFT insists on a whole copy of the head, which cannot have an adapter.
        has_neck = getattr(self, "pre_classifier", None) is not None
        layers = ["classifier", *["pre_classifier"] * has_neck]
        is_whole = self._published_head in copied and all(
            self._published_name(name) in copied for name in layers[1:]
        )
        return _PEFT_TASKS[self._kind()] if is_whole else None

    @property
    def _published_head(self) -> str:  # type: ignore[override]
        return self._spans_head if self._kind() == "spans" else "classifier"

    def _keeps_pretraining(self) -> bool:
        return self.classifier is None and (
            bool(self._origin.weights) or self.masked_lm is not None
        )

    def _published_config(self) -> dict[str, Any]:
        ending = "Model" if self.classifier is None else _ENDINGS[self._kind()]
        if self._keeps_pretraining():
            own = self._architecture().removeprefix(self._stem)
            ending = "ForMaskedLM" if HEADS.get(own) else own
        config = self._described(self._stem + ending)
        config.pop("add_pooling_layer", None)
        return config | ({"add_pooling_layer": False} if self._unpublishable() else {})

    def _published_name(self, name: str) -> str:
        layer, _, rest = name.partition(".")
        if layer == "masked_lm" and self.masked_lm is not None:
            return self.masked_lm.published_name(rest)
        if layer == self._neck or (self.classifier is None and self.masked_lm is None):
            return name
        return self._head_name(name) or f"{self._prefix}.{name}"

    def _published_weights(self) -> dict[str, Tensor]:
        weights = super()._published_weights()
        if self.masked_lm is not None:
            own = tuple(filter(None, self._masked_lm_names))
            body = {name: x for name, x in weights.items() if not name.startswith(own)}
            rest = {name: x for name, x in self._origin.weights.items() if not name.startswith(own)}
            return body | rest | self.masked_lm.published_weights()
        if not self._keeps_pretraining():
            return weights
        neck = f"{self._neck}."
        body = {k if k.startswith(neck) else f"{self._prefix}.{k}": x for k, x in weights.items()}
        return body | dict(self._origin.weights)

    def _unpublishable(self) -> str | None:
        is_pooled = self.classifier is not None and self._kind() == "texts" and not self._neck
        return "its classifier has no pooler" if is_pooled and self.pooler is None else None


def register_encoder(
    build: type[Encoder], kept: str, renames: Mapping[str, str] | None = None, **more: Any
) -> None:
    """Make a family loadable. `kept` is a pattern for the weights of its heads of pretraining."""
    usual = {r"^qa_outputs\.": "classifier.", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    family = Family(
        build,
        lambda config: build._read_config(config).layers,
        renames={rf"^{build._prefix}\.": "", **usual, **(renames or {})},
        ignored=rf"{kept}|^embeddings\.(position|token_type)_ids$",
        kept=kept,
        tied=rf"^{build._masked_lm_names.decoder}\.weight$",
        **more,
    )
    register(build._model_type, family)
