"""LoRA adapters in the format of the PEFT library."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from burnish import _core, nn
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, FileError, FormatError, ShapeError, TraceError
from burnish._io._serialize import as_path
from burnish._trees import _names
from burnish.models import _hub, _layout, _safetensors
from burnish.models._checkpoint import pickle_error
from burnish.models._config import Config, Reader
from burnish.models._family import family_of
from burnish.models._folder import Content, Folder, json_bytes, parse_json, replace_files
from burnish.models._layout import ADAPTER_CONFIG, ADAPTER_PICKLE, ADAPTER_WEIGHTS
from burnish.models._pretrained import Classifier, Pretrained, files_checksum, sample
from burnish.nn._lora import LoRA, adapters_of, attach_adapters, remove_adapters
from burnish.nn._quantized import layout_of, stored

__all__ = ["load_adapter", "save_adapter"]

_M = TypeVar("_M", bound=nn.Module)

_PREFIX = "base_model.model."
_FACTORS = (".lora_A.weight", ".lora_B.weight")
# In the metadata of the weights, since PEFT has no place for them: the names of a head's classes.
_LABELS_KEY = "burnish.labels"
# And the head's task, which the config cannot name if the head has an adapter, and its problem.
_TASK_KEY, _PROBLEM_KEY = "burnish.task", "burnish.problem_type"
# The options that are followed, and those that the weights themselves reflect. Any other that is
# set selects a variant, such as DoRA, that computes something else.
_KNOWN = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("peft_type", "task_type", "modules_to_save", "ensure_weight_tying", "init_lora_weights"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}


def save_adapter(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Write only the LoRA adapters of any module, to a folder in PEFT's format.

    With them go a `classifier`, any other layer that is not frozen, and a tokenizer that is not the
    base model's.

    >>> sizes = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 1}
    >>> base = bn.models.GPT2(sizes)
    >>> bn.models.save_adapter("adapter", nn.add_lora(base.clone(), rank=2, alpha=16))
    >>> bn.models.load_adapter(base, "adapter").transformer.h[0].mlp.c_fc.scale
    8.0
    """
    op = "save_adapter"
    folder = os.path.expanduser(as_path(op, path))
    _check_model(op, model)
    if not adapters_of(model):
        raise ArgumentError(op, "the model holds no adapters; give it some with nn.add_lora")
    tokenizer = _tokenizer_files(Folder(op, Path(folder)), model)
    superseded = _layout.tokenizer_files if tokenizer else lambda _: ()
    replace_files(op, folder, files(op, model) | tokenizer, superseded)


def _tokenizer_files(folder: Folder, model: nn.Module) -> dict[str, Content]:
    """Return the files of the model's tokenizer, if `load` would otherwise find another."""
    tokenizer = getattr(model, "tokenizer", None)
    # Beside a config, the tokenizer belongs to the model that is there.
    if not isinstance(model, Pretrained) or tokenizer is None or folder.find(_layout.CONFIG):
        return {}
    own = files_checksum(tokenizer._files_for(folder.op, model.config.source))
    is_changed = model._origin.tokenizer_checksum not in (None, own)
    would_inherit = folder.find(ADAPTER_CONFIG) and any(map(folder.find, _layout.TOKENIZER_FILES))
    return tokenizer._files_for(folder.op, {}) if is_changed or would_inherit else {}


def load_adapter(
    model: _M, name_or_path: str | os.PathLike[str], *, revision: str | None = None
) -> _M:
    """Freeze `model`, give it the LoRA adapters of a PEFT folder or hub name, and return it.

    They come with their rank and alpha, and can be trained further. A weight that fits no layer
    raises, and leaves the model as it was.

    >>> base = nn.Sequential(nn.Linear(4, 4))
    >>> bn.models.save_adapter("adapter", nn.add_lora(base.clone(), rank=2))
    >>> bn.models.load_adapter(base, "adapter")[0].rank
    2
    """
    op = "load_adapter"
    _check_model(op, model)
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"{op}: expected a name or a path, got {type(name_or_path).__name__}")
    name = as_path(op, name_or_path)
    source = _hub.locate(op, name, revision, may_download=isinstance(name_or_path, str))
    read(Folder(op, source.path)).apply(model)
    return model


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, got {type(model).__name__}")
    if _core.in_transform():
        raise TraceError(op, "call it outside jit and grad")


class _Names:
    """Between a module's names and layouts, and those of its twin in PyTorch."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model if isinstance(model, Pretrained) else None
        self._family = family_of(self._model.config.source) if self._model else None

    def published(self, name: str) -> str:
        return self._model._published_name(name) if self._model else name

    def canonical(self, published: str) -> str:
        """Return one spelling for a name, whichever class of `transformers` it is from."""
        own = self._family and self._family.own_name(f"{published}.")
        return own[:-1] if own else published

    def is_transposed(self, name: str) -> bool:
        return self._family is not None and self._family.is_transposed(name)

    def reordered(self, name: str, rows: Tensor, *, publishing: bool) -> Tensor:
        return self._model._reordered(name, rows, publishing=publishing) if self._model else rows


def files(op: str, model: nn.Module) -> dict[str, Content]:
    """Return the two files that hold a model's adapters."""
    names, adapters = _Names(model), adapters_of(model)
    tensors: dict[str, Tensor] = {}
    layers = {}
    for name, adapter in adapters.items():
        layers[key := names.published(name)] = adapter
        factors = adapter.lora_a, names.reordered(name, adapter.lora_b, publishing=True)
        tensors |= {key + end: factor for end, factor in zip(_FACTORS, factors, strict=True)}
    whole = []
    for name, layer in _trained(op, model, adapters).items():
        owner = name.removesuffix(".base")
        key = f"{names.published(owner)}.base_layer" if owner in adapters else names.published(name)
        whole += [] if owner in adapters else [key]
        for part in _own_tensor_names(layer):
            x = names.reordered(name, getattr(layer, part), publishing=True)
            tensors[f"{key}.{part}"] = x.mT if names.is_transposed(f"{owner}.{part}") else x

    first = next(iter(layers.values()))
    base = model._origin if isinstance(model, Pretrained) and _is_as_loaded(model) else None
    task = model._peft_task(whole) if isinstance(model, Pretrained) else None
    if task:
        # For a task, PEFT copies the `classifier` as one, and cannot copy its parts as well.
        whole = list(dict.fromkeys(re.sub(r"^(classifier)\..*", r"\1", key) for key in whole))
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base and base.name,
        "revision": base and base.revision,
        "r": first.rank,
        "lora_alpha": _number(first.alpha),
        "lora_dropout": first.dropout,
        "rank_pattern": {
            f"^{re.escape(k)}": a.rank for k, a in layers.items() if a.rank != first.rank
        },
        "alpha_pattern": {
            f"^{re.escape(k)}": _number(a.alpha)
            for k, a in layers.items()
            if a.alpha != first.alpha
        },
        "target_modules": list(layers),
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(names.is_transposed(f"{name}.weight") for name in adapters),
        "bias": "none",
        "inference_mode": True,
    }
    metadata = {}
    if isinstance(model, Classifier) and model.classifier is not None:
        metadata[_LABELS_KEY] = json.dumps(Config(json.dumps(model._described(""))).labels)
        every = [names.published(name) for name, _ in model._walk()] + [model._published_head]
        more = {_TASK_KEY: model._peft_task(every), _PROBLEM_KEY: model.problem_type}
        metadata |= {key: value for key, value in more.items() if value}
    snapshots = _core.copy_all(list(tensors.values()))
    weights = {_PREFIX + key: x for key, x in zip(tensors, snapshots, strict=True)}
    return {
        ADAPTER_CONFIG: json_bytes(config),
        ADAPTER_WEIGHTS: _safetensors.writer(op, weights, metadata),
    }


def _number(value: float) -> float:
    return int(value) if value.is_integer() else value


def _trained(op: str, model: nn.Module, adapters: dict[str, LoRA]) -> dict[str, nn.Module]:
    """Return the layers that the base model cannot be trusted to have."""
    head = _head_layers(model)
    found = {}
    for name, layer in model._walk():
        own = [x for _, x, _ in _names.walk(vars(layer)) if isinstance(x, nn.Parameter)]
        in_head = name.partition(".")[0] in head and (own or stored(layer))
        if name not in adapters and (in_head or any(x._trainable for x in own)):
            # PEFT copies a module whole, so none that is saved may hold an adapter.
            if layer._children() or not name or len(own) > len(_own_tensor_names(layer)):
                where = name or "the model itself"
                reason = f"PEFT's format has no place for the trainable parameters of {where}"
                raise ArgumentError(op, f"{reason}; freeze them, or use bn.save", {"name": name})
            found[name] = layer
    return found


def _head_layers(model: nn.Module) -> Collection[str]:
    has_head = isinstance(model, Classifier) and model.classifier is not None
    return model._head_layers() if isinstance(model, Classifier) and has_head else ()


def _is_as_loaded(model: Pretrained) -> bool:
    """Tell whether the frozen weights under the adapters still are those of the checkpoint."""
    base, samples = remove_adapters(model.clone()), model._origin.samples
    head = _head_layers(model)
    return not any(getattr(layer, "_has_merged", False) for layer in base.modules()) and all(
        x._trainable or name.partition(".")[0] in head or sample(name, x) in samples
        for name, x in base.parameters().items()
    )


def read(folder: Folder) -> Adapter:
    """Return the checked adapter of a folder."""
    if not folder.find(ADAPTER_WEIGHTS) and (pickle := folder.find(ADAPTER_PICKLE)):
        raise pickle_error(pickle)
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not folder.find(name):
            remedy = "pass a folder that PEFT or bn.models.save_adapter wrote"
            reason = f"expected {name} in {folder.root}; {remedy}"
            raise FileError(folder.op, reason, {"path": str(folder.root)})
    return Adapter(folder)


class Adapter:
    """An adapter as it is stored, before it has met a model."""

    def __init__(self, folder: Folder) -> None:
        self._op, self._root = folder.op, folder.root
        self._read = read = Reader(folder.op, folder.json(ADAPTER_CONFIG, dict), "adapter option ")
        read.one_of("peft_type", "LORA")
        # The other ways to start an adapter change the base model's weights too.
        read.one_of("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        read.refuse(*(key for key in read.options if key not in _KNOWN))
        path = str(folder.find(ADAPTER_WEIGHTS))
        tensors, metadata = _safetensors.read(folder.op, path, mapped=False)
        self._tensors = {key.removeprefix(_PREFIX): x for key, x in tensors.items()}
        labels = metadata.get(_LABELS_KEY, "[]").encode()
        self._labels = parse_json(folder.op, folder.root / ADAPTER_WEIGHTS, labels, list)
        self._task = read.get("task_type") or metadata.get(_TASK_KEY)
        self._problem = metadata.get(_PROBLEM_KEY)
        folder.check_unchanged()

    def base(self) -> tuple[str, str | None]:
        """Return the name and the revision of the model that the adapter was trained on."""
        name = self._read.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            remedy = "load that model, and pass it to bn.models.load_adapter"
            reason = f"{self._root} holds an adapter that does not name its base model; {remedy}"
            raise FormatError(self._op, reason, {"path": str(self._root)})
        return name, self._read.get("revision")

    def apply(self, model: nn.Module) -> None:
        if adapters_of(model):
            reason = "the model has adapters already; pass the base model, without nn.add_lora"
            raise ArgumentError(self._op, reason)
        # A clone shares the weights' memory, and takes the harm of a failure halfway.
        self._apply(model.clone())
        self._apply(model)

    def _apply(self, model: nn.Module) -> None:
        names = _Names(model)
        left = {names.canonical(key): key for key in self._tensors if not self._is_spare(key)}
        if isinstance(model, Pretrained):
            model._fit_adapter(self._task, left)
        if isinstance(model, Classifier):
            self._fit_head(model, left)
        model.freeze()
        adapters = []
        for name, layer in list(model._walk()):
            key = names.canonical(names.published(name))
            if isinstance(layer, nn.Linear) and all(key + end in left for end in _FACTORS):
                a, b = (left.pop(key + end) for end in _FACTORS)
                adapters.append(self._adapter(layer, a, b))
                adapters[-1].lora_b.assign(
                    names.reordered(name, adapters[-1].lora_b, publishing=False)
                )
            for part in _own_tensor_names(layer):
                if found := left.pop(f"{key}.{part}", None) or left.pop(
                    f"{key}.base_layer.{part}", None
                ):
                    value = self._fitted(found, layer, part, names.is_transposed(f"{name}.{part}"))
                    self._set(layer, part, found, names.reordered(name, value, publishing=False))
        if left or not adapters:
            what = f"no place for {listed(left.values(), 4)}" if left else "no adapter in it"
            remedy = "pass the model that it was trained on. Only linear layers can have adapters"
            reason = f"the adapter in {self._root} does not match the model, which finds {what}"
            raise FormatError(
                self._op, f"{reason}; {remedy}", {"unexpected_keys": [*left.values()]}
            )
        attach_adapters(model, adapters)

    def _is_spare(self, key: str) -> bool:
        """With `bias="all"`, PEFT also writes the two biases inside a module that it has copied."""
        plain = re.sub(r"\.(modules_to_save|original_module)\.", ".", key)
        return plain != key and plain in self._tensors

    def _fit_head(self, model: Classifier, keys: dict[str, str]) -> None:
        heads = ("classifier", _Names(model).canonical(model._published_head))
        weights = [f"{head}{base}.weight" for head in heads for base in ("", ".base_layer")]
        for name, key in keys.items():
            if name in weights and self._tensors[key].ndim == 2:
                had = set(model.parameters())
                model._fit_head(len(self._tensors[key]))
                if self._labels:
                    model.labels = self._labels
                if self._problem:
                    model.problem_type = self._problem
                self._check_filled(model, set(model.parameters()) - had, keys)

    def _check_filled(self, model: Classifier, new: set[str], keys: dict[str, str]) -> None:
        """Raise if the head came with layers that would keep their random weights."""
        names, given = _Names(model), {key.replace(".base_layer.", ".") for key in keys}
        if lacking := sorted(x for x in new if names.canonical(names.published(x)) not in given):
            reason = f"neither the model nor the adapter in {self._root} has {listed(lacking, 4)}"
            remedy = "pass the model that it was trained on"
            raise FormatError(self._op, f"{reason}; {remedy}", {"missing_keys": lacking})

    def _adapter(self, layer: nn.Linear, a: str, b: str) -> LoRA:
        name = a.removesuffix(_FACTORS[0])
        rank = self._for_layer(name, "rank_pattern", Reader.size, "r")
        alpha = self._for_layer(name, "alpha_pattern", Reader.number, "lora_alpha")
        if self._read.flag("use_rslora", False):
            alpha *= math.sqrt(rank)
        outputs, inputs = layout_of(layer)[0]
        factors = self._shaped(a, (rank, inputs)), self._shaped(b, (outputs, rank))
        return LoRA(layer, rank, alpha, self._read.probability("lora_dropout", 0.0), factors)

    def _for_layer(self, name: str, patterns: str, value: Any, option: str) -> Any:
        """Return a layer's own value of an option, if one of the patterns gives it one."""
        section = self._read.section(patterns)
        for pattern in section.options:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    return value(section, pattern)
            except re.error as error:
                raise self._read.error(patterns, "keyed by regular expressions") from error
        return value(self._read, option, 8)

    def _shaped(self, key: str, shape: tuple[int, ...]) -> Tensor:
        if (got := self._tensors[key].shape) != shape:
            reason = f"expected shape {shape} for the adapter's {key!r}, got {got}"
            details = {"name": key, "expected": shape, "got": got}
            raise ShapeError(self._op, f"{reason}; pass the model that it was trained on", details)
        return self._tensors[key]

    def _fitted(self, key: str, layer: nn.Module, part: str, turned: bool) -> Tensor:
        shape, dtype, device = layout_of(layer, part)
        value = self._shaped(key, shape[::-1] if turned else shape)
        return (value.mT if turned else value).astype(dtype).to(device)

    def _set(self, layer: nn.Module, part: str, key: str, value: Tensor) -> None:
        # PEFT trains a copy of each of these modules, which is tied to no other.
        copies = self._read.get("modules_to_save", [])
        owner = f".{key.rpartition('.')[0]}."
        is_copy = isinstance(copies, list) and any(f".{name}." in owner for name in copies)
        is_untied = is_copy and not self._read.get("ensure_weight_tying")
        if part in stored(layer) or (is_untied and isinstance(vars(layer)[part], nn.Parameter)):
            setattr(layer, part, nn.Parameter(value))
        else:
            vars(layer)[part].assign(value)
        if isinstance(handle := vars(layer)[part], nn.Parameter):
            # As it is trainable, it is saved with the adapters again.
            handle._trainable = True


def _own_tensor_names(layer: nn.Module) -> list[str]:
    """Return the attributes that hold a layer's saved tensors. A packed weight has its own name."""
    blocks = {id(x) for _, buffers, *_ in layer._packed_weights() for x in buffers}
    own = [
        name
        for name, x in vars(layer).items()
        if isinstance(x, nn.Parameter) or (isinstance(x, Tensor) and layer._buffers.get(name))
        if id(x) not in blocks
    ]
    return [*own, *stored(layer)]
