"""Tiny random language models, with a tokenizer of each kind that GGUF describes."""

import functools
import json
from pydoc_data.topics import topics

import gguf
import numpy as np
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import burnish as bn
from ops.arrays import rng_for

TEXT = (
    "  It's 1234567 o'clock, WE'LL say:\n\n\tthe   value of x=-3.25 (naïve 東京 🙂)...\r\n"
    "<|end|>the <think>object's name      is 2024<s> a  \n  class "
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
VOCABULARY = 800
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split(repeat):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS % repeat), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
SPLITTINGS = {
    "gpt-2": _BYTES,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), _BYTES]),
    "llama-bpe": _split("{1,3}"),
    "qwen2": _split(""),
}


@functools.cache
def _trained(byte_level):
    """Merges learned from unsplit lines, so that any difference in splitting shows."""
    backend = Tokenizer(models.BPE())
    lines = topics["assignment"][:3000].splitlines(True)
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        lines += [TEXT[:70]] * 30
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": ["<unk>", *(f"<0x{i:02X}>" for i in range(256))]}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 20, show_progress=False, **options)
    backend.train_from_iterator(lines, trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def tokenizer(kind):
    """A tokenizer put together as Hugging Face's of that kind are."""
    if kind == "sentencepiece":
        backend = Tokenizer(models.BPE(*_trained(False), unk_token="<unk>", byte_fallback=True))
        steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        vocabulary, merges = _trained(True)
        if kind == "llama-bpe":
            # A word that no merges lead to.
            vocabulary = {**vocabulary, "Ġclass": vocabulary.get("Ġclass", len(vocabulary))}
        backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind == "llama-bpe"))
        backend.pre_tokenizer, backend.decoder = SPLITTINGS[kind], decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|end|>"])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    if kind in ("sentencepiece", "llama-bpe"):
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return bn.models.Tokenizer(backend, chat_template=TEMPLATE, special_tokens=special)


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"norm_topk_prob": True}
_GEMMA3 = {"head_dim": 32, "query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}
_GEMMA3 |= {"sliding_window": 4, "sliding_window_pattern": 2, "rope_local_base_freq": 300.0}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
# Any prompt is long enough for the second set, which llama.cpp chooses by the size of its cache.
_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]}
_LONGROPE = {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 4}
_LONGROPE |= {"rope_scaling": {"type": "longrope", **_FACTORS}}
# The options of each model, and its kind of tokenizer.
MODELS = {
    "gpt2": ({}, "gpt-2"),
    "llama": ({"tie_word_embeddings": True, "rope_theta": 500.0}, "sentencepiece"),
    "llama3": ({"rope_scaling": _LLAMA3, "head_dim": 32}, "llama-bpe"),
    "biased": ({"attention_bias": True, "mlp_bias": True}, "smollm"),
    "qwen2": ({"model_type": "qwen2", "rope_scaling": {"type": "linear", "factor": 2.0}}, "qwen2"),
    "qwen3": ({"model_type": "qwen3", "head_dim": 32, "rope_scaling": _YARN}, "qwen2"),
    "qwen3_moe": ({"model_type": "qwen3_moe", **_EXPERTS}, "qwen2"),
    "gemma3": ({"model_type": "gemma3_text", **_GEMMA3}, "sentencepiece"),
    "phi3": ({"model_type": "phi3", **_LONGROPE}, "sentencepiece"),
}
_CLASSES = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3MoE", "gemma3": "Gemma3", "phi3": "Phi3"}


def model(name, width=64, layers=2):
    """A model in evaluation mode, in which every weight matters."""
    options, kind = MODELS[name]
    if name == "gpt2":
        sizes = {"n_embd": width, "n_head": 4, "n_layer": layers, "n_positions": 256}
        made = bn.models.GPT2({"vocab_size": VOCABULARY, **sizes})
    else:
        sizes = {
            "hidden_size": width,
            "intermediate_size": 96 if width < 256 else 256,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_hidden_layers": layers,
            "max_position_embeddings": 256,
        }
        kind_of_model = getattr(bn.models, _CLASSES.get(name, "Llama"))
        made = kind_of_model({"vocab_size": VOCABULARY, **sizes, **options})
    for key, weight in made.parameters().items():
        values = rng_for(name, key).standard_normal(weight.shape).astype(np.float32)
        is_gain = weight.ndim == 1 and key.endswith("weight")
        weight.assign(values / weight.shape[-1] ** 0.5 + is_gain)
    made.tokenizer = tokenizer(kind)
    return made.eval()


def rewrite(path, metadata=None, tensors=None, alignment=None):
    """Write a file again with the `gguf` package. `None` in the changes removes an entry."""
    reader = gguf.GGUFReader(path)
    fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    fields |= metadata or {}
    arrays = {t.name: (t.data.copy(), t.tensor_type) for t in reader.tensors} | (tensors or {})
    writer = gguf.GGUFWriter(path.with_suffix(".new"), fields.pop("general.architecture"))
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in fields.items():
        if type(value) is int and value >= 0:
            (writer.add_uint32 if value < 2**32 else writer.add_uint64)(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in arrays.items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".new").replace(path)
