"""Gemma 3's text model: most layers see a window, and each part has a norm on both sides."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from burnish import _core, nn
from burnish._array.common import cast, widened
from burnish._core import Tensor
from burnish.models._blocks import decoder
from burnish.models._blocks.decoder import Attention, DecoderConfig, RotaryModel, Windows
from burnish.models._blocks.rope import Rope, Rotation, read_rope
from burnish.models._cache import Cache
from burnish.models._config import Reader
from burnish.models._family import Family, register
from burnish.models._gguf.architecture import Metadata
from burnish.models._gguf.decoder import RotaryGGUF, block_names, unwritable
from burnish.nn._common import Maker

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["Gemma3"]

_DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
# By default, the last of each six layers sees the whole text.
_PERIOD, _LOCAL_BASE = 6, 1e4


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(DecoderConfig):
    # That of the layers with a window.
    local_rope: Rope
    attention_scale: float
    logit_cap: float | None


def read_config(options: Mapping[str, Any]) -> Gemma3Config:
    whole = Reader("Gemma3", options)
    whole.architecture("Gemma3ForCausalLM", "Gemma3TextModel", "Gemma3ForConditionalGeneration")
    read = decoder.Defaulted("Gemma3", _text_options(whole), _DEFAULTS)
    read.refuse("use_bidirectional_attention", "attn_logit_softcapping")
    ropes = read.section("rope_parameters")
    if any(not isinstance(each, Mapping | None) for each in ropes.options.values()):
        raise read.unsupported("rope_parameters", "a dict for each type of layer")
    full, local = ropes.section("full_attention"), ropes.section("sliding_attention")
    full.options = {**full.options, **read.section("rope_scaling").options}
    activation = "hidden_activation", "gelu_pytorch_tanh", "gelu_new"
    shared = decoder.read_decoder(read, rope=full, activation=activation)
    shared["_json"] = whole.text()

    period, bias = read.size("sliding_window_pattern", _PERIOD), read.flag("attention_bias", False)
    usual = Windows(read.size("sliding_window"), full=range(period - 1, shared["layers"], period))
    local_base, cap = read.number("rope_local_base_freq", _LOCAL_BASE), "final_logit_softcapping"
    return Gemma3Config(
        **shared,
        qkv_bias=bias,
        output_bias=bias,
        windows=decoder.read_layer_types(read, usual),
        local_rope=read_rope(read, local, shared["head_width"], local_base),
        attention_scale=read.number("query_pre_attn_scalar", 256) ** -0.5,
        logit_cap=None if read.get(cap) is None else read.number(cap),
    )


def _sees_images(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "gemma3"


def _text_options(whole: Reader) -> Mapping[str, Any]:
    if not _sees_images(whole.options):
        return whole.options
    outer = {key: whole.get(key) for key in ("eos_token_id", "tie_word_embeddings")}
    return {
        **whole.section("text_config").options,
        **{k: x for k, x in outer.items() if x is not None},
    }


class Norm(nn.Module):
    """An RMS norm that multiplies by one more than its weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, Maker("Gemma3", None, None).full((width,), 0.0)

    def forward(self, x: Tensor) -> Tensor:
        wide, gain = widened(x), 1 + widened(self.weight)
        return cast(nn.functional.rms_norm(wide, gain.shape, gain, self.eps), x.dtype)


class MLP(decoder.MLP):
    def forward(self, x: Tensor) -> Any:
        return self.down_proj(nn.functional.gelu(self.gate_proj(x), "tanh") * self.up_proj(x))


class Block(decoder.Block):
    def __init__(self, config: Gemma3Config, index: int) -> None:
        super().__init__(config, Attention(config, index, Norm), MLP(config), Norm)
        self.self_attn.scale = config.attention_scale
        self.pre_feedforward_layernorm = Norm(config.width, config.eps)
        self.post_feedforward_layernorm = Norm(config.width, config.eps)

    def forward(self, x: Tensor, rotate: Rotation, cache: Cache | None) -> Any:
        x = x + self.post_attention_layernorm(
            self.self_attn(self.input_layernorm(x), rotate, cache)
        )
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Body(decoder.Body):
    def embed(self, tokens: _TensorLike) -> Any:
        x = self.embed_tokens(tokens)
        # The factor is rounded to the model's dtype, as it was in training.
        return x * _core.asarray(self.config.width**0.5, x.dtype, device=x.device)

    def rotations(self, places: Tensor, x: Tensor, cache: Cache | None) -> list[Rotation]:
        config = self.config
        full, local = (Rotation(r, places, x.dtype, cache) for r in (config, config.local_rope))
        return [local if config.windows.of(i) else full for i in range(len(self.layers))]


class Gemma3(RotaryModel):
    """Gemma 3's text model, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes token ids of (batch, length), and returns logits of (batch, length, vocabulary).
    Of a checkpoint that also takes images, the weights for those are only kept for `save`.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4}
    >>> bn.models.Gemma3({"vocab_size": 50, "num_hidden_layers": 1, **sizes})([[3, 1, 4]]).shape
    (1, 3, 50)
    """

    config: Gemma3Config
    _architecture = "Gemma3"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(Body(read_config({"model_type": "gemma3_text", **config}), Block, Norm))

    def logits(self, features: Tensor) -> Tensor:
        scores, cap = super().logits(features), self.config.logit_cap
        return scores if cap is None else cap * _core.tanh(scores / cap)

    def _published_name(self, name: str) -> str:
        is_nested = _sees_images(self.config.source) and name.startswith("model.")
        return name.replace("model.", "model.language_model.", 1) if is_nested else name

    def _published_config(self) -> dict[str, Any]:
        head = "ConditionalGeneration" if _sees_images(self.config.source) else "CausalLM"
        return self._described(f"Gemma3For{head}")

    def _published_weights(self) -> dict[str, Tensor]:
        return super()._published_weights() | dict(self._origin.weights)


class GGUF(RotaryGGUF):
    layers: ClassVar = RotaryGGUF.layers | block_names(
        {
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        }
    )

    def read(self, metadata: Metadata) -> dict[str, Any]:
        options = super().read(metadata)
        metadata.one_of("attn_logit_softcapping", 0.0)
        sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")
        return options | {
            "query_pre_attn_scalar": _query_scalar(*(options[key] for key in sizes)),
            "final_logit_softcapping": metadata.get("final_logit_softcapping", 0.0) or None,
        }

    def write(self, config: Gemma3Config) -> dict[str, Any]:
        scalar = _query_scalar(config.layers, config.width, config.heads, config.head_width)
        if config.attention_scale != scalar**-0.5:
            raise unwritable(f"a query_pre_attn_scalar other than {scalar}")
        return super().write(config) | {"final_logit_softcapping": config.logit_cap or 0.0}

    def read_window(self, metadata: Metadata) -> dict[str, Any]:
        size = metadata.get("attention.sliding_window", 0)
        period = metadata.size("attention.sliding_window_pattern", _PERIOD)
        return {
            "sliding_window": size or metadata.size("context_length"),
            "sliding_window_pattern": period if size else 1,
            "rope_local_base_freq": metadata.number("rope.freq_base_swa", _LOCAL_BASE),
        }

    def write_window(self, config: Gemma3Config) -> dict[str, Any]:
        full = [layer for layer in range(config.layers) if not config.windows.of(layer)]
        period, local = (full or [config.layers])[0] + 1, config.local_rope
        if full != list(range(period - 1, config.layers, period)):
            raise unwritable("layer_types that do not repeat")
        if set(local.rope_factors) != {1} or local.rope_scale != 1:
            raise unwritable("scaled positions in a layer with a window")
        return {
            "attention.sliding_window": config.windows.size,
            "attention.sliding_window_pattern": period,
            "rope.freq_base_swa": local.rope_base,
        }

    def stored(self, config: Any, name: str, rows: Tensor) -> Tensor:
        return widened(rows) + 1 if name.endswith("norm.weight") else rows

    def loaded(self, name: str, vector: Tensor) -> Tensor:
        return vector - 1 if name.endswith("norm.weight") else vector


def _query_scalar(layers: int, width: int, heads: int, head_width: int) -> int:
    """A file has no key for this. llama.cpp tells the exception, of 27B, by its depth."""
    return width // heads if layers == 62 else head_width


_TEXT = Family(
    Gemma3,
    lambda config: read_config(config).layers,
    renames=decoder.RENAMES,
    defaults={"eos_token_id": 1, "pad_token_id": 0},
    gguf=GGUF("gemma3"),
)
_VISION = r"^(model\.)?(vision_tower|multi_modal_projector)\."
_NESTED = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
register("gemma3_text", _TEXT)
register("gemma3", replace(_TEXT, renames=_NESTED, ignored=_VISION, kept=_VISION, defaults={}))
