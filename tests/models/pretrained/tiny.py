"""Tiny random models that `transformers` builds and writes, and comparing outputs with theirs."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers

_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_ENCODER |= {"num_attention_heads": 4, "vocab_size": 50, "max_position_embeddings": 64}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": 2}
SIZES = {
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 50, "n_positions": 64}
    | {"bos_token_id": None, "eos_token_id": 2},
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": None},
    "qwen2": _DECODER,
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet", "modernbert"], _ENCODER),
    "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4, "vocab_size": 50}
    | {"max_position_embeddings": 64},
    "qwen3": {**_DECODER, "head_dim": 16},
    "qwen3_moe": {**_DECODER, "num_experts": 6, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma3_text": {**_DECODER, "head_dim": 16, "query_pre_attn_scalar": 20, "sliding_window": 5}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {**_DECODER, "pad_token_id": 0},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]},
}
# With heads 8 wide, one pair keeps its speed, one lies between, and two are slowed in full.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 48, "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
YARN |= {"rope_theta": 8.0}
# For heads of 8 features, of which half turn.
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1, 1.5], "long_factor": [2.0, 7.0]}
LONGROPE |= {"partial_rotary_factor": 0.5, "rope_theta": 50.0}

TOKENS = np.random.default_rng(0).integers(0, 50, (3, 24))
IMAGES = np.random.default_rng(0).normal(size=(3, 3, 37, 32)).astype(np.float32)


def build(architecture, **options):
    """Return a model of `transformers` in which no bias, norm or statistic is neutral."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    sizes = SIZES.get(kind.config_class.model_type, {})
    return randomized(kind(kind.config_class(**sizes | options)))


def randomized(model):
    model.eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            is_gain = tensor.ndim == 1 and name.endswith("weight")
            tensor.normal_(1 if is_gain else 0, 0.2)
    return model


def write(folder, architecture, **options):
    model = build(architecture, **options)
    model.save_pretrained(folder)
    return model


def input_for(architecture):
    return IMAGES if architecture.startswith("ResNet") else TOKENS


def outputs(model, *inputs, **named):
    with torch.no_grad():
        named = {name: torch.tensor(x) for name, x in named.items()}
        return model(*map(torch.tensor, inputs), **named)


def assert_close(got, expected, tolerance=2e-5):
    """By default, within some 200 roundings of float32 at the scale of the largest output."""
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    assert np.abs(np.asarray(got) - expected).max() <= tolerance * np.abs(expected).max()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    """Replace the folder's weights by what `change` makes of the dict of them."""
    path = folder / "model.safetensors"
    weights = change(safetensors.torch.load(path.read_bytes()))
    path.write_bytes(safetensors.torch.save({name: x.clone() for name, x in weights.items()}))
