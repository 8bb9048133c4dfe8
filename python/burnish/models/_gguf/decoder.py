"""What the GGUF files of the decoders like Llama share."""

from __future__ import annotations

from typing import Any, ClassVar

from burnish._errors import ArgumentError
from burnish.models._blocks.decoder import DecoderConfig
from burnish.models._blocks.rope import TRAINED_CONTEXT, Rope, read_rope
from burnish.models._config import Reader
from burnish.models._gguf.architecture import Architecture, Metadata

TRAINED = "rope.scaling.original_context_length"


def block_names(names: dict[str, str]) -> dict[str, str]:
    """Return entries of `Architecture.layers`, given the names within a block."""
    return {f"model.layers.{{}}.{ours}": f"blk.{{}}.{theirs}" for ours, theirs in names.items()}


def unwritable(what: str) -> ArgumentError:
    return ArgumentError("save", f"GGUF cannot describe {what}; save to a folder instead")


class RotaryGGUF(Architecture):
    """By default, a file has no window, and scales its positions linearly or by YaRN."""

    layers: ClassVar[dict[str, str]] = {
        "model.embed_tokens": "token_embd",
        **block_names(
            {
                "input_layernorm": "attn_norm",
                "self_attn.q_proj": "attn_q",
                "self_attn.k_proj": "attn_k",
                "self_attn.v_proj": "attn_v",
                "self_attn.o_proj": "attn_output",
                "self_attn.q_norm": "attn_q_norm",
                "self_attn.k_norm": "attn_k_norm",
                "post_attention_layernorm": "ffn_norm",
                "mlp.gate_proj": "ffn_gate",
                "mlp.up_proj": "ffn_up",
                "mlp.down_proj": "ffn_down",
            }
        ),
        "model.norm": "output_norm",
        "lm_head": "output",
    }

    def read(self, metadata: Metadata) -> dict[str, Any]:
        width, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
        head_width = metadata.size("attention.key_length", width // heads)
        metadata.one_of("attention.value_length", head_width)
        metadata.one_of("attention.causal", True)
        return {
            "num_hidden_layers": metadata.depth(),
            "max_position_embeddings": metadata.size("context_length"),
            "hidden_size": width,
            "num_attention_heads": heads,
            "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
            "head_dim": head_width,
            "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
            "rope_theta": metadata.number("rope.freq_base", 10000.0),
            **self.read_mlp(metadata),
            **self.read_rope(metadata, head_width),
            **self.read_window(metadata),
        }

    def write(self, config: Any) -> dict[str, Any]:
        return {
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_width,
            "attention.value_length": config.head_width,
            "attention.layer_norm_rms_epsilon": config.eps,
            "rope.dimension_count": 2 * len(config.rope_factors),
            "rope.freq_base": config.rope_base,
            **self.write_rope(config),
            **self.write_window(config),
        }

    def read_mlp(self, metadata: Metadata) -> dict[str, Any]:
        metadata.one_of("expert_count", 0)
        return {"intermediate_size": metadata.size("feed_forward_length")}

    def read_window(self, metadata: Metadata) -> dict[str, Any]:
        if metadata.get("attention.sliding_window", 0) < metadata.size("context_length"):
            metadata.one_of("attention.sliding_window", 0)
        return {}

    def write_window(self, config: Any) -> dict[str, Any]:
        windows = map(config.windows.of, range(config.layers))
        if any(size is not None and size < config.context for size in windows):
            raise unwritable(f"a sliding window in the architecture {self.name!r}")
        return {}

    def read_rope(self, metadata: Metadata, head_width: int) -> dict[str, Any]:
        metadata.one_of("rope.dimension_count", head_width)
        metadata.one_of("rope.scaling.attn_factor", 1.0)
        kind = metadata.one_of("rope.scaling.type", "linear", "none", "yarn")
        factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear", 0.0))
        if kind == "none" or not factor:
            return {}
        scaling = {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            for key, usual in _YARN.items():
                metadata.one_of(f"rope.scaling.yarn_{key}", usual)
            scaling[TRAINED_CONTEXT] = metadata.size(TRAINED, metadata.size("context_length"))
        return {"rope_scaling": scaling}

    def write_rope(self, config: Any) -> dict[str, Any]:
        if config.rope_yarn and _is_usual_yarn(config, *config.rope_yarn):
            factor, trained = config.rope_yarn
            return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, TRAINED: trained}
        if config.rope_scale != 1 or config.rope_long_factors:
            raise unwritable(f"this scaling of positions in the architecture {self.name!r}")
        if len(set(config.rope_factors)) > 1:
            return self.write_rope_factors(config)
        factor = config.rope_factors[0]
        return {} if factor == 1 else {"rope.scaling.type": "linear", "rope.scaling.factor": factor}

    def write_rope_factors(self, config: DecoderConfig) -> dict[str, Any]:
        raise unwritable(f"positions in a {self.name!r} that are not scaled linearly or by YaRN")


# The settings that llama.cpp takes from its command line, whatever a file says, with its defaults.
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "ext_factor": 1.0, "attn_factor": 1.0}
_YARN |= {"log_multiplier": 0.0}


def _is_usual_yarn(rope: Rope, factor: float, trained: int) -> bool:
    read = Reader("save", {"max_position_embeddings": trained})
    section = Reader("save", {"rope_type": "yarn", "factor": factor})
    usual = read_rope(read, section, 2 * len(rope.rope_factors), rope.rope_base)
    return (usual.rope_factors, usual.rope_scale) == (rope.rope_factors, rope.rope_scale)
