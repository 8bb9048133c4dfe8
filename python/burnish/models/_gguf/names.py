"""The tensors of each architecture: their names in a GGUF file, and in a model."""

from collections.abc import Iterator
from typing import NamedTuple

from burnish.models._config import LanguageConfig
from burnish.models._llama import LlamaConfig

# What each pair of rotary features has its frequency divided by.
ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# What the keys of a tokenizer start with.
PREFIX = "tokenizer.ggml."
# What a file calls each special token, and what a chat template does.
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

# A layer's name in a file and in a model, the shape of its weight, and whether it has a bias.
_Layer = tuple[str, str, tuple[int, ...], bool]


class Place(NamedTuple):
    """A parameter of a model."""

    name: str
    shape: tuple[int, ...]


def places(config: LanguageConfig) -> dict[str, Place]:
    """Return the parameters of a model, by their names in a file. A tied head is among them."""
    found = {}
    layers = _llama(config) if isinstance(config, LlamaConfig) else _gpt2(config)
    for theirs, ours, shape, has_bias in layers:
        found[f"{theirs}.weight"] = Place(f"{ours}.weight", shape)
        if has_bias:
            found[f"{theirs}.bias"] = Place(f"{ours}.bias", shape[:1])
    return found | {HEAD: Place("lm_head.weight", (config.vocabulary, config.width))}


def _gpt2(config: LanguageConfig) -> Iterator[_Layer]:
    width, inner = config.width, config.inner_width
    yield "token_embd", "transformer.wte", (config.vocabulary, width), False
    yield "position_embd", "transformer.wpe", (config.context, width), False
    for i in range(config.layers):
        for theirs, ours, shape in [
            ("attn_norm", "ln_1", (width,)),
            ("attn_qkv", "attn.c_attn", (3 * width, width)),
            ("attn_output", "attn.c_proj", (width, width)),
            ("ffn_norm", "ln_2", (width,)),
            ("ffn_up", "mlp.c_fc", (inner, width)),
            ("ffn_down", "mlp.c_proj", (width, inner)),
        ]:
            yield f"blk.{i}.{theirs}", f"transformer.h.{i}.{ours}", shape, True
    yield "output_norm", "transformer.ln_f", (width,), True


def _llama(config: LlamaConfig) -> Iterator[_Layer]:
    width, inner = config.width, config.inner_width
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    yield "token_embd", "model.embed_tokens", (config.vocabulary, width), False
    for i in range(config.layers):
        for theirs, ours, shape, has_bias in [
            ("attn_norm", "input_layernorm", (width,), False),
            ("attn_q", "self_attn.q_proj", (queries, width), config.qkv_bias),
            ("attn_k", "self_attn.k_proj", (keys, width), config.qkv_bias),
            ("attn_v", "self_attn.v_proj", (keys, width), config.qkv_bias),
            ("attn_output", "self_attn.o_proj", (width, queries), config.output_bias),
            ("ffn_norm", "post_attention_layernorm", (width,), False),
            ("ffn_gate", "mlp.gate_proj", (inner, width), config.mlp_bias),
            ("ffn_up", "mlp.up_proj", (inner, width), config.mlp_bias),
            ("ffn_down", "mlp.down_proj", (width, inner), config.mlp_bias),
        ]:
            yield f"blk.{i}.{theirs}", f"model.layers.{i}.{ours}", shape, has_bias
    yield "output_norm", "model.norm", (width,), False
