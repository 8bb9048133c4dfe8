"""From a GGUF file to a model whose weights keep the file's schemes."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish._quantize.packed import HALF_DTYPES, Packed
from burnish.models import _gpt2, _llama
from burnish.models._assembly import assemble
from burnish.models._gguf import names, tokenizer
from burnish.models._gguf.reader import File

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike
    from burnish.models._pretrained import Pretrained

_ARCHITECTURES = ("gpt2", "llama", "qwen2")


def load(
    path: str, *, dtype: _DTypeLike | None, device: _DeviceLike | None, mapped: bool
) -> Pretrained:
    """Return the model in a file. Half-precision weights stay packed, unless `dtype` is given."""
    file = File(path, mapped=mapped)
    architecture = file.setting("general.architecture", str, "")
    if file.setting("split.count", int, 1) > 1:
        raise file.error("is one part of several; join them with llama-gguf-split --merge")
    if architecture not in _ARCHITECTURES:
        raise file.error(
            f"has the architecture {architecture!r}, and Burnish reads {listed(_ARCHITECTURES)}",
            architecture=architecture,
        )
    is_gpt2 = architecture == "gpt2"
    options = _gpt2_options(file) if is_gpt2 else _llama_options(file, architecture)
    options |= {
        "model_type": architecture,
        "vocab_size": _shape(file, names.EMBEDDING)[0],
        "tie_word_embeddings": names.HEAD not in file.entries,
    }
    places = names.places((_gpt2 if is_gpt2 else _llama).read_config(options))
    if options["tie_word_embeddings"]:
        del places[names.HEAD]
    # In a Llama each bias is optional, where the config has one switch for several.
    lacking = [n for n in places if n.endswith(".bias") and n not in file.entries]
    zeros = dict(map(places.pop, lacking)) if architecture == "llama" else {}
    _check(file, places, {names.ROPE_FACTORS} if "rope_factors" in options else set())

    text, options["eos_token_id"] = tokenizer.read(file, options["vocab_size"])
    if not mapped:
        file.check_data()
    weights = {place.name: _weight(file, name, dtype is None) for name, place in places.items()}
    weights |= {name: _core.zeros(shape, device="cpu") for name, shape in zeros.items()}
    return assemble(options, weights, dtype=dtype, device=device, tokenizer=text, transposed=False)


def _shape(file: File, name: str) -> tuple[int, ...]:
    if name not in file.entries:
        raise file.error(f"lacks the tensor {name!r}; convert the model again", missing=[name])
    return file.entries[name].shape


def _layers(file: File, architecture: str) -> int:
    layers = file.positive(f"{architecture}.block_count", int)
    if layers > len(file.entries):
        reason = f"is damaged: it claims {layers:,} layers, and has {len(file.entries)} tensors"
        raise file.error(reason, layers=layers)
    return layers


def _gpt2_options(file: File) -> dict[str, Any]:
    return {
        "n_layer": _layers(file, "gpt2"),
        "n_positions": file.positive("gpt2.context_length", int),
        "n_embd": file.positive("gpt2.embedding_length", int),
        "n_inner": file.positive("gpt2.feed_forward_length", int),
        "n_head": file.positive("gpt2.attention.head_count", int),
        "layer_norm_epsilon": file.positive("gpt2.attention.layer_norm_epsilon", float),
    }


def _llama_options(file: File, architecture: str) -> dict[str, Any]:
    def size(key: str, default: int | None = None) -> int:
        return file.positive(f"{architecture}.{key}", int, default)

    def only(key: str, *implemented: Any) -> Any:
        key = f"{architecture}.{key}"
        value = file.setting(key, type(implemented[0]), implemented[0])
        if value not in implemented:
            reason = f"sets {key} to {value!r}, and Burnish implements only {listed(implemented)}"
            raise file.error(reason, option=key, value=value)
        return value

    width, heads, context = map(
        size, ["embedding_length", "attention.head_count", "context_length"]
    )
    head_width = size("attention.key_length", width // heads)
    only("attention.value_length", head_width)
    only("rope.dimension_count", head_width)
    only("rope.scaling.attn_factor", 1.0)
    only("attention.causal", True)
    only("expert_count", 0)
    if file.setting(f"{architecture}.attention.sliding_window", int, 0) < context:
        only("attention.sliding_window", 0)
    options: dict[str, Any] = {
        "num_hidden_layers": _layers(file, architecture),
        "max_position_embeddings": context,
        "hidden_size": width,
        "intermediate_size": size("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_width,
        "rms_norm_eps": file.positive(f"{architecture}.attention.layer_norm_rms_epsilon", float),
        "rope_theta": file.positive(f"{architecture}.rope.freq_base", float, 10000.0),
        "rope_interleaved": architecture == "llama",
        "attention_bias": any(re.search(r"\.attn_(q|k|v|output)\.bias$", n) for n in file.entries),
        "mlp_bias": any(re.search(r"\.ffn_(gate|up|down)\.bias$", n) for n in file.entries),
    }
    if only("rope.scaling.type", "linear", "none") == "linear":
        older = file.setting(f"{architecture}.rope.scale_linear", float, 0.0)
        if factor := file.setting(f"{architecture}.rope.scaling.factor", float, older):
            options["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    if names.ROPE_FACTORS in file.entries:
        _check_shape(file, names.ROPE_FACTORS, (head_width // 2,))
        options["rope_factors"] = _floats(file.tensor(names.ROPE_FACTORS)).tolist()
    return options


def _check_shape(file: File, name: str, expected: tuple[int, ...]) -> None:
    if (shape := _shape(file, name)) != expected:
        raise ShapeError(
            "load",
            f"expected shape {expected} for {name!r}, as the metadata of {file.path} imply, got "
            f"{shape}; convert the model again",
            {"path": file.path, "name": name, "expected": expected, "got": shape},
        )


def _check(file: File, places: dict[str, names.Place], others: set[str]) -> None:
    """Check that the tensors are those that the metadata imply, before a model of them is made."""
    for name, place in places.items():
        _check_shape(file, name, place.shape)
    if extra := [name for name in file.entries if name not in places and name not in others]:
        reason = f"has the tensors {listed(extra)}, for which Burnish's model has no use"
        raise file.error(reason, unexpected=extra)


def _floats(weight: Tensor | Packed) -> Tensor:
    return weight.unpacked() if isinstance(weight, Packed) else weight.astype(_core.float32)


def _weight(file: File, name: str, packs_half_dtypes: bool) -> Tensor | Packed:
    weight, (kind, shape, _) = file.tensor(name), file.entries[name]
    if len(shape) == 1:
        return _floats(weight)
    if isinstance(weight, Tensor) and kind in HALF_DTYPES and packs_half_dtypes:
        return Packed(weight, kind, shape)
    return weight
