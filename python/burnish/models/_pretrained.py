"""What the families share: where a model came from, and how a checkpoint describes it."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from burnish import _core, nn
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._trees import _names
from burnish.models._config import Config
from burnish.models._folder import parse_json
from burnish.models._jobs import classifying, embedding, tagging
from burnish.models._jobs.hook import JobFunctions
from burnish.nn._common import check_option
from burnish.nn._quantized import INPUT_SCALES
from burnish.train._tables import forget_schema, schema

_T = TypeVar("_T")

# The keys of a config that describe what its head was trained for.
_TASK_KEYS = (
    "id2label",
    "label2id",
    "num_labels",
    "problem_type",
    "finetuning_task",
    "sbert_ce_default_activation_function",
    "sentence_transformers",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What a checkpoint held that the model does not compute with, for `save` to write back."""

    name: str | None = None
    revision: str | None = None
    # The family's `settings_files`.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    sentence_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # Those of a tokenizer that Burnish cannot run.
    tokenizer_files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # The `files_checksum` of one that it can, which tells whether the model's still is that.
    tokenizer_checksum: int | None = None
    # Entries of `config.json` that loading merged with another file's.
    entries: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The heads of pretraining.
    weights: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    # The 16-bit dtype of weights that were widened though no dtype was asked for.
    dtype: str | None = None
    # The `sample` of each float weight, which tells whether the model still is that of `name`.
    # As one text, `jit` compares them in one step.
    samples: str = ""


def files_checksum(files: Mapping[str, bytes]) -> int:
    """Return a checksum of some files' names and contents."""
    return zlib.crc32(repr([(name, zlib.crc32(files[name])) for name in sorted(files)]).encode())


def sample(name: str, weight: Tensor) -> str:
    """Return a line with a checksum of a weight's last row, which survives a cast to bfloat16."""
    row = weight[-1] if weight.ndim > 1 else weight
    return f"{zlib.crc32(row.to('cpu').astype(_core.bfloat16).tobytes()):08x} {name}\n"


class Pretrained(nn.Module):
    """A model that a Hugging Face checkpoint can describe."""

    config: Config
    _origin = Origin()
    # Whether the job functions use a batch's `rows` to spend next to nothing on its padding.
    _packs = False

    def embed(self, texts_or_images: Any, **options: Any) -> Tensor:
        """Return a vector for each input. The options are those of `bn.models.embed`."""
        return embedding.embed(self, texts_or_images, **options)

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> Tensor:
        """Return a score for each document. The options are those of `bn.models.rerank`."""
        return classifying.rerank(self, query, documents, **options)

    def classify(self, inputs: Any, **options: Any) -> Any:
        """Return each input's probabilities. The options are those of `bn.models.classify`."""
        return classifying.classify(self, inputs, **options)

    def tag(self, texts: Any, **options: Any) -> Any:
        """Return the entities in each text. The options are those of `bn.models.tag`."""
        return tagging.tag(self, texts, **options)

    def _job_functions(self) -> JobFunctions:
        """Return what the model can compute for the jobs, with the heads that it has now."""
        return {}

    def _pixels(self, op: str, images: Sequence[Any]) -> Iterator[Any]:
        """Yield each image as the NumPy array that the job functions take, with no batch axis."""
        raise NotImplementedError

    def _is_image(self, item: Any) -> bool:
        """Tell the inputs apart, for a model that takes both texts and images."""
        return not isinstance(item, str)

    def _side_file(self, name: str) -> bytes | None:
        """Return one of the checkpoint's files of settings, or of sentence-transformers."""
        return self._origin.files.get(name, self._origin.sentence_files.get(name))

    def _side_json(self, op: str, name: str, kind: type[_T]) -> _T:
        """Return the dict or list in a `_side_file`, which is empty if the file was not there."""
        if (data := self._side_file(name)) is None:
            return kind()
        return parse_json(op, Path(self._origin.name or "", name), data, kind)

    def _stacked(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a checkpoint's weights, with any joined that the model holds as one."""
        return weights

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        """Drop any optional layers that are not among the `names` of the weights being loaded."""

    def _fit_blank(self, blank: Any) -> None:
        """Give a model that was built from this one's checkpoint the layers that loading omits."""

    def _fit_adapter(self, task: str | None, names: Collection[str]) -> None:
        """Get ready for an adapter of PEFT's `task`, whose weights have these `names`."""

    def _peft_task(self, copied: Collection[str]) -> str | None:
        """Return the `task_type` of an adapter that holds whole copies of the layers `copied`."""
        return None

    def _published_config(self) -> dict[str, Any]:
        """Return the config of the model as it is, which leaves no doubt to any reader."""
        return self.config.source

    def _published_name(self, name: str) -> str:
        """Return what `transformers` calls the tensor or the layer `name`."""
        return name

    def _published_weights(self) -> dict[str, Tensor]:
        """Return snapshots of the tensors, as a checkpoint names and orders them."""
        state, found = self.state_dict(), {}
        for name in _names.distinct(self._saved("save")):
            x, has_rows = state[name], not name.endswith(INPUT_SCALES)
            x = self._reordered(name, x, publishing=True) if has_rows else x
            found[self._published_name(name)] = x
        return found

    def _reordered(self, name: str, rows: Tensor, *, publishing: bool) -> Tensor:
        """Return rows for the outputs of a layer, in a checkpoint's order or else from it."""
        return rows

    def _unpublishable(self) -> str | None:
        """Say why `transformers` cannot compute what this model does, if it cannot."""
        return None


class Classifier(Pretrained):
    """A model whose `classifier` may be replaced. The names of the classes go with that head."""

    classifier: nn.Module | None
    # What a checkpoint calls the head's linear layer.
    _published_head = "classifier"

    def __setattr__(self, name: str, value: Any) -> None:
        had_head = vars(self).get("classifier") is not None
        super().__setattr__(name, value)
        if name == "classifier":
            self._adopt_head(had_head)
        elif name == "_schema" and (fitted := schema(self)) and fitted.labels:
            # `fit` has met text labels, and is training the head's outputs to mean those.
            layer = self._last_layer()
            if layer and len(fitted.labels) <= layer.out_features:
                rest = _unnamed(layer.out_features)[len(fitted.labels) :]
                self._set_task(self._task() | _named(fitted.labels + rest))

    def _adopt_head(self, had_head: bool) -> None:
        layer, task = self._last_layer(), self._task()
        if (own := getattr(layer, "_task", None)) is not None:
            task = json.loads(own)
        elif had_head or (layer and len(task.get("id2label") or ()) not in (0, layer.out_features)):
            task = {}
        if had_head and task != self._task():
            self._origin = dataclasses.replace(self._origin, sentence_files={})
            forget_schema(self)
        self._set_task(task)

    @property
    def labels(self) -> list[str]:
        """The name of each of the head's classes. Assign a list to name those of a new head."""
        return self.config.labels

    @labels.setter
    def labels(self, names: Iterable[str]) -> None:
        given = names if isinstance(names, str) else list(names)
        if isinstance(given, str) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"labels: expected a list of str, got {given!r:.80}")
        layer = self._last_layer()
        if len(given) != (classes := layer.out_features if layer else 0):
            reason = f"expected a name for each of the head's {classes} classes, got {len(given)}"
            raise ArgumentError("labels", f"{reason}; set the classifier first")
        forget_schema(self)
        self._set_task(self._task() | _named(given))

    @property
    def problem_type(self) -> str | None:
        """How `classify` reads the head's outputs. Assign one to say so for a new head.

        It is `"single_label_classification"`, which `None` also stands for,
        `"multi_label_classification"` or `"regression"`.
        """
        return self._task().get("problem_type")

    @problem_type.setter
    def problem_type(self, name: str) -> None:
        check_option("problem_type", "it", name, classifying.PROBLEM_TYPES)
        if self._last_layer() is None:
            raise ArgumentError("problem_type", "it belongs to a head; set the classifier first")
        self._set_task(self._task() | {"problem_type": name})

    def _class_names(self) -> list[str]:
        """Tell `fit` the order in which to number text labels."""
        return self.labels

    def _head_layers(self) -> Collection[str]:
        """Return the attributes that belong to the head, which a base model may lack."""
        return ["classifier"]

    def _last_layer(self) -> nn.Linear | None:
        inside = self.classifier.modules() if isinstance(self.classifier, nn.Module) else ()
        return next((m for m in reversed(list(inside)) if isinstance(m, nn.Linear)), None)

    def _head_name(self, name: str) -> str | None:
        """Return what a checkpoint calls a part of the head, or `None` for any other name."""
        if name.partition(".")[0] != "classifier":
            return None
        layer = self._last_layer()
        place = next((n for n, m in self._walk() if m is layer), "classifier")
        # An adapter takes its layer's place, and holds it as `base`.
        for each in (place, place.removesuffix(".base")):
            if f"{name}.".startswith(f"{each}."):
                return self._published_head + name.removeprefix(each)
        return name

    def _task(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.source.items() if key in _TASK_KEYS}

    def _set_task(self, task: dict[str, Any]) -> None:
        changes: dict[str, Any] = {}
        if layer := self._last_layer():
            changes["classes"] = classes = layer.out_features
            if not task.get("id2label"):
                task = task | _named(_unnamed(classes))
                task |= {"num_labels": classes} if "num_labels" in task else {}
            # On the layer, it follows a head that is cloned, quantized or moved to another model.
            layer._task = json.dumps(task)
        rest = {key: value for key, value in self.config.source.items() if key not in _TASK_KEYS}
        self.config = dataclasses.replace(self.config, _json=json.dumps(rest | task), **changes)

    def _described(self, architecture: str) -> dict[str, Any]:
        config = self.config.source | {"architectures": [architecture]}
        layer = self._last_layer()
        if layer and layer.out_features != len(self.config.labels):
            # The head was changed from within, as by `model.classifier[1] = layer`.
            config = {key: value for key, value in config.items() if key not in _TASK_KEYS}
            config |= _named(_unnamed(layer.out_features))
        return config

    def _fit_head(self, classes: int) -> None:
        """Get a head of `classes` outputs, for an adapter to fill."""
        layer = self._last_layer()
        if layer is None or layer.out_features != classes:
            like = next(x for x in self.parameters().values() if x.ndim == 1)
            width = self.config.width  # type: ignore[attr-defined]
            head = nn.Linear(width, classes, device=like.device, dtype=like.dtype)
            self.classifier = head.train(self.training)


def _unnamed(classes: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(classes)]


def _named(labels: list[str]) -> dict[str, Any]:
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
