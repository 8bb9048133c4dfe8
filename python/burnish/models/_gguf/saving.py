"""From a GPT-2 or a Llama to a GGUF file that llama.cpp runs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish._quantize import Packed, packed_state
from burnish._quantize.packed import HALF_DTYPES
from burnish.models._config import LanguageConfig
from burnish.models._conformance import built_from, check_layers
from burnish.models._gguf import layout, names, tokenizer
from burnish.models._gguf.writer import Stored, write
from burnish.models._gpt2 import GPT2
from burnish.models._llama import Llama, LlamaConfig
from burnish.nn import Module


def save(path: str, model: Module) -> None:
    """Write `model`, with each weight in the scheme or dtype that it has."""
    if not isinstance(model, GPT2 | Llama):
        reason = f"GGUF is for GPT2 and Llama, got {type(model).__name__}; save to a folder instead"
        raise ArgumentError("save", reason, {"model": type(model).__name__})
    config = model.config
    architecture = "gpt2"
    if isinstance(config, LlamaConfig):
        architecture = "qwen2" if config.source["model_type"] == "qwen2" else "llama"
    tensors, settings = _tensors(model, architecture), _settings(config)
    check_layers(model, built_from(config.source))
    if isinstance(config, LlamaConfig):
        factors = config.rope_factors
        if len(set(factors)) > 1:
            if architecture == "qwen2":
                reason = "GGUF scales a Qwen2's positions only linearly; save to a folder instead"
                raise ArgumentError("save", reason)
            values = _core.asarray(factors, _core.float32, device="cpu")
            tensors[names.ROPE_FACTORS] = _stored(values, None)
        elif factors[0] != 1:
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": factors[0]}

    counts: Counter[str] = Counter()
    for kind, shape, _ in tensors.values():
        counts[kind] += math.prod(shape)
    metadata = {
        "general.architecture": architecture,
        "general.file_type": layout.FILE_TYPES[counts.most_common(1)[0][0]],
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        **tokenizer.describe(model.tokenizer, config.stop_tokens, config.vocabulary),
    }
    write(path, metadata, tensors)


def _settings(config: LanguageConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "vocab_size": config.vocabulary,
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": config.inner_width,
        "attention.head_count": config.heads,
    }
    if not isinstance(config, LlamaConfig):
        return settings | {"attention.layer_norm_epsilon": config.eps}
    return settings | {
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_width,
        "attention.value_length": config.head_width,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.dimension_count": config.head_width,
        "rope.freq_base": config.rope_base,
    }


def _tensors(model: GPT2 | Llama, architecture: str) -> dict[str, Stored]:
    config, handles = model.config, model._saved("save")
    state, places = packed_state(handles), names.places(config)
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
    for name, (ours, shape) in places.items():
        if state[ours].shape != shape:
            reason = f"expected shape {shape} for {ours!r}, as in the config, got "
            raise ShapeError("save", reason + str(state[ours].shape), {"name": ours})
        # llama.cpp turns adjacent features together in a Llama, and distant ones in a Qwen2.
        regrouping = None
        if isinstance(config, LlamaConfig) and (".attn_q." in name or ".attn_k." in name):
            pairs = config.head_width // 2
            if config.rope_interleaved != (architecture == "llama"):
                regrouping = (pairs, 2) if config.rope_interleaved else (2, pairs)
        tensors[name] = _stored(state[ours], regrouping)
    return tensors


def _data(weight: Tensor | Packed) -> Tensor:
    return weight.blocks if isinstance(weight, Packed) else weight


def _stored(weight: Tensor | Packed, regrouping: tuple[int, int] | None) -> Stored:
    if isinstance(weight, Packed):
        kind = weight.scheme
    else:
        # llama.cpp takes biases and norms only as float32.
        kind = (
            weight.dtype.name if weight.ndim > 1 and weight.dtype.name in HALF_DTYPES else "float32"
        )
    return Stored(kind, weight.shape, functools.partial(_rows, _data(weight), kind, regrouping))


def _rows(data: Tensor, kind: str, regrouping: tuple[int, int] | None) -> Tensor:
    """Return `data` as it is stored. `regrouping` is a grid of each head's rows to transpose."""
    data = data.to("cpu")
    if regrouping is not None:
        data = data.reshape(-1, *regrouping, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    return data.astype(_core.float32) if kind == "float32" else data
