"""`save`: a model as a folder in Hugging Face's layout, or as a GGUF file."""

import os
from functools import partial
from typing import Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish._errors import BurnishError, TraceError
from burnish._io._serialize import as_path
from burnish._quantize import packed_state, scale_names
from burnish._quantize.packed import BLOCKS, HALF_DTYPES
from burnish.models import _layout, _peft, _safetensors
from burnish.models._assembly import checked
from burnish.models._checkpoint import HALF_WEIGHTS_KEY, NOTICE, SCHEMA_KEY, WEIGHTS_KEY
from burnish.models._conformance import check_layers, undescribed
from burnish.models._family import family_of, registered
from burnish.models._folder import Content, json_bytes, replace_files
from burnish.models._pretrained import Pretrained
from burnish.nn._lora import adapters_of, remove_adapters
from burnish.nn._quantized import INT8

__all__ = ["save"]

_OP = "save"


def save(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Write a model of any class in `bn.models`, with all that came with it, for `load`.

    A path that ends in `.gguf` becomes a GGUF file, which suits most decoders. Any other
    becomes a folder in Hugging Face's layout, with any LoRA adapters in PEFT's. A model that is
    already there is replaced all at once, and other files in the folder stay.

    >>> model = bn.models.ResNet({"embedding_size": 8, "hidden_sizes": [16], "depths": [1]})
    >>> model.classifier = nn.Linear(16, 5)
    >>> bn.models.save("flowers", model)
    >>> bn.models.load("flowers")(bn.ones((1, 3, 32, 32))).shape
    (1, 5)
    """
    name = os.path.expanduser(as_path(_OP, path))
    if not isinstance(model, Pretrained):
        raise TypeError(
            f"{_OP}: expected a model of bn.models, such as Llama, got {type(model).__name__}; "
            "save any other module with bn.save"
        )
    if _core.is_tracing():
        raise TraceError(_OP, "a model cannot be saved under jit; save it outside the function")
    if name.lower().endswith(".gguf"):
        from burnish.models._gguf import saving

        saving.save(name, model)
        return

    adapter: dict[str, Content] = {}
    if adapters_of(model):
        adapter = _peft.files(_OP, model)
        model = remove_adapters(model.clone())
    files = _files(model) | adapter
    has_tokenizer = not files.keys().isdisjoint((*_layout.TOKENIZER_FILES, *_layout.VOCABULARIES))
    settings = [file for _, family in registered() for file in family.settings_files]
    superseded = partial(_layout.model_files, settings=settings, brings_tokenizer=has_tokenizer)
    replace_files(_OP, name, files, superseded)


def _files(model: Pretrained) -> dict[str, Content]:
    origin, config = model._origin, model._published_config()
    tensors, half_weights = _weights(model, config)
    for key in ("torch_dtype", "transformers_version", "_name_or_path"):
        config.pop(key, None)
    scales = scale_names(tensors)
    config["dtype"] = next(
        x.dtype.name for k, x in tensors.items() if x.ndim == 1 and k not in scales
    )
    is_quantized = any(name.endswith((*BLOCKS, f"_{INT8}")) for name in tensors)
    if why := "its weights are quantized" if is_quantized else model._unpublishable():
        config[WEIGHTS_KEY] = NOTICE + why

    tokenizer = getattr(model, "tokenizer", None)
    metadata = {HALF_WEIGHTS_KEY: "\n".join(half_weights)} if half_weights else {}
    metadata |= {SCHEMA_KEY: model._schema} if model._schema else {}
    metadata |= {_safetensors.VERSION_KEY: _safetensors.INT8_VERSION} if scales else {}
    return {
        _layout.CONFIG: json_bytes(config | dict(origin.entries)),
        _layout.WEIGHTS: _safetensors.writer(_OP, tensors, metadata),
        **origin.files,
        **origin.sentence_files,
        **(origin.tokenizer_files if tokenizer is None else tokenizer._files_for(_OP, config)),
    }


def _weights(model: Pretrained, config: dict[str, Any]) -> tuple[dict[str, Tensor], list[str]]:
    """Return the tensors as they are stored, and the names of those that are packed in 16 bits."""
    family, published = family_of(config), model._published_weights()
    try:
        cpu = _core.zeros(0, device="cpu").device
        blank, _ = checked(config, packed_state(published), _core.float32, cpu, transposed=False)
    except BurnishError as error:
        why = f"loading it would fail: {error.reason.rpartition('; ')[0] or error.reason}"
        raise undescribed(why, error.details) from error
    check_layers(model, blank)

    shapes = {name: x.shape for name, x in blank._saved(_OP).items()}
    tensors, half_weights = {}, []
    for key, weight in published.items():
        name, _, scheme = key.rpartition("_")
        if scheme in HALF_DTYPES:
            weight = weight.reshape(shapes.get(family.own_name(name) or name, weight.shape))
            half_weights += [name] * (weight.dtype.name in HALF_DTYPES)
        else:
            name = key
        tensors[name] = weight.mT if family.is_transposed(name) else weight
    return tensors if half_weights else _narrowed(tensors, model._origin.dtype), half_weights


def _narrowed(tensors: dict[str, Tensor], half: str | None) -> dict[str, Tensor]:
    """Give weights the 16-bit dtype that they were loaded from, if it holds them all exactly."""
    if half is None:
        return tensors
    narrow, scales = {}, scale_names(tensors)
    for name, weight in tensors.items():
        is_wide = weight.dtype == _core.float32 and name not in scales
        narrow[name] = weight.astype(_core.as_dtype(half)) if is_wide else weight
        if is_wide and not (narrow[name].astype(weight.dtype) == weight).all():
            return tensors
    return narrow
