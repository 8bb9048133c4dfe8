"""From a language model to a GGUF file that llama.cpp runs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish._quantize import Packed, packed_state
from burnish._quantize.packed import HALF_DTYPES
from burnish.models._config import LanguageConfig
from burnish.models._conformance import check_layers
from burnish.models._family import built_from, family_of
from burnish.models._gguf import layout, names, tokenizer
from burnish.models._gguf.architecture import Architecture, Place
from burnish.models._gguf.writer import Stored, write
from burnish.models._language import LanguageModel
from burnish.models._pretrained import Pretrained
from burnish.nn._quantized import INT8


def save(path: str, model: Pretrained) -> None:
    """Write `model`, with each weight in the scheme or dtype that it has."""
    architecture = family_of(model.config.source).gguf
    if architecture is None or not isinstance(model, LanguageModel):
        kind = type(model).__name__
        reason = (
            f"GGUF is for decoders such as GPT2 and Llama, got {kind}; save to a folder instead"
        )
        raise ArgumentError("save", reason, {"model": kind})
    config, blank = model.config, built_from(model.config.source)
    tensors = _tensors(model, architecture, architecture.places(blank))
    check_layers(model, blank)
    settings = _sizes(config) | architecture.write(config)
    for name in architecture.constants:
        if name in settings:
            values = _core.asarray(settings.pop(name), _core.float32, device="cpu")
            tensors[name] = _stored(values, lambda rows: rows)

    counts: Counter[str] = Counter()
    for kind, shape, _ in tensors.values():
        counts[kind] += math.prod(shape)
    metadata = {
        "general.architecture": architecture.name,
        "general.file_type": layout.FILE_TYPES[counts.most_common(1)[0][0]],
        "general.quantization_version": 2,
        **{f"{architecture.name}.{key}": value for key, value in settings.items()},
        **tokenizer.describe(model.tokenizer, config.stop_tokens, config.vocabulary),
    }
    write(path, metadata, tensors)


def _sizes(config: LanguageConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocabulary,
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": config.inner_width,
        "attention.head_count": config.heads,
    }


def _tensors(
    model: Pretrained, architecture: Architecture, places: dict[str, Place]
) -> dict[str, Stored]:
    state = packed_state(model._saved("save"))
    if int8 := [name for name, x in state.items() if isinstance(x, Packed) and x.scheme == INT8]:
        remedy = 'save to a folder, or convert it with bn.quantize(model, "q8_0")'
        reason = f"GGUF has no type for int8 weights such as {int8[0]!r}; {remedy}"
        raise ArgumentError("save", reason, {"names": int8})
    wanted = [place.name for place in places.values()]
    if odd := [*(n for n in state if n not in wanted), *(n for n in wanted if n not in state)]:
        raise ArgumentError(
            "save",
            f"GGUF holds the layers that the config describes, and {listed(odd, 4)} differ; "
            "merge any adapters with nn.merge_lora, or use bn.save",
            {"names": odd},
        )
    head, table = (_data(state[places[name].name]) for name in (names.HEAD, names.EMBEDDING))
    if head is table:
        del places[names.HEAD]

    tensors = {}
    for name, (ours, shape, stored_shape) in places.items():
        if state[ours].shape != shape:
            reason = f"expected shape {shape} for {ours!r}, as in the config, got "
            raise ShapeError("save", reason + str(state[ours].shape), {"name": ours})
        reorder = functools.partial(architecture.stored, model.config, ours)
        tensors[name] = _stored(state[ours], reorder)._replace(shape=stored_shape)
    return tensors


def _data(weight: Tensor | Packed) -> Tensor:
    return weight.blocks if isinstance(weight, Packed) else weight


def _stored(weight: Tensor | Packed, reorder: Callable[[Tensor], Tensor]) -> Stored:
    if isinstance(weight, Packed):
        kind = weight.scheme
    else:
        # llama.cpp takes biases and norms only as float32.
        kind = (
            weight.dtype.name if weight.ndim > 1 and weight.dtype.name in HALF_DTYPES else "float32"
        )
    return Stored(kind, weight.shape, functools.partial(_rows, _data(weight), kind, reorder))


def _rows(data: Tensor, kind: str, reorder: Callable[[Tensor], Tensor]) -> Tensor:
    data = reorder(data.to("cpu"))
    return data.astype(_core.float32) if kind == "float32" else data
