"""Each family, with each option that changes it, computes what `transformers` does."""

import pickle

import numpy as np
import pytest
import torch
import transformers

import burnish as bn

from .tiny import IMAGES, SIZES, TOKENS, assert_close, edit_config, input_for, outputs, write

# With heads 8 wide, one pair keeps its speed, one lies between, and two are slowed in full.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 48, "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}

VARIANTS = [
    ("GPT2LMHeadModel", {}),
    ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 40, "layer_norm_epsilon": 0.1}),
    ("LlamaForCausalLM", {}),
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    ("LlamaForCausalLM", {"head_dim": 12, "rms_norm_eps": 0.1}),
    ("LlamaForCausalLM", {"rope_parameters": LINEAR}),
    ("LlamaForCausalLM", {"rope_parameters": LLAMA3}),
    ("MistralForCausalLM", {}),
    ("MistralForCausalLM", {"sliding_window": 64}),
    ("Qwen2ForCausalLM", {"sliding_window": 4}),
    ("BertModel", {}),
    ("BertModel", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForSequenceClassification", {"num_labels": 3, "hidden_act": "relu"}),
    ("BertForTokenClassification", {"num_labels": 5}),
    ("ResNetForImageClassification", {"num_labels": 7}),
    ("ResNetForImageClassification", {"downsample_in_bottleneck": True}),
    ("ResNetForImageClassification", {"layer_type": "basic", "embedding_size": 16}),
    ("ResNetForImageClassification", {"layer_type": "basic", "downsample_in_first_stage": True}),
]


@pytest.mark.parametrize(
    ("architecture", "options"), VARIANTS, ids=[f"{a}-{'-'.join(o)}" for a, o in VARIANTS]
)
def test_outputs_match_and_transformers_reads_what_is_saved(architecture, options, tmp_path):
    theirs, x = write(tmp_path / "theirs", architecture, **options), input_for(architecture)
    ours, expected = bn.models.load(tmp_path / "theirs"), outputs(theirs, x)[0]
    assert not any(module.training for module in ours.modules())
    assert_close(ours(x), expected)

    bn.models.save(tmp_path / "ours", ours)
    assert_close(bn.models.load(tmp_path / "ours")(x), expected)
    assert_close(outputs(type(theirs).from_pretrained(tmp_path / "ours"), x)[0], expected)


@pytest.mark.parametrize(
    "architecture",
    ["GPT2LMHeadModel", "LlamaForCausalLM", "BertModel", "ResNetForImageClassification"],
)
def test_a_model_compiles_on_each_device_and_pickles(architecture, device, tmp_path):
    x = input_for(architecture)
    expected = outputs(write(tmp_path, architecture), x)[0]
    with bn.use_device("cpu"):
        model = bn.models.load(tmp_path, device=device)
    assert {str(x.device) for x in model.state_dict().values()} == {str(device)}
    assert_close(bn.jit(model)(x), expected)
    assert_close(bn.jit(pickle.loads(pickle.dumps(model.clone())))(x), expected)


@pytest.mark.parametrize("scaling", [LLAMA3, {"type": "linear", "factor": 3.0, "rope_theta": 50.0}])
def test_the_older_spelling_of_rope_scaling(scaling, tmp_path):
    write(tmp_path, "LlamaForCausalLM")
    rest = {key: value for key, value in scaling.items() if key != "rope_theta"}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=rest, rope_theta=scaling["rope_theta"])
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert_close(bn.models.load(tmp_path)(TOKENS), outputs(theirs, TOKENS)[0])


def test_interleaved_pairs_and_rope_factors_as_gguf_has_them(tmp_path):
    theirs = write(tmp_path, "LlamaForCausalLM", rope_parameters=LINEAR, attention_bias=True)
    weights = {name: x.numpy() for name, x in theirs.state_dict().items()}
    order = (np.arange(4)[:, None] * 8 + [0, 4, 1, 5, 2, 6, 3, 7]).ravel()
    weights |= {n: x[order[: len(x)]] for n, x in weights.items() if "q_proj" in n or "k_proj" in n}
    config = {**SIZES["llama"], "attention_bias": True, "rope_interleaved": True}
    for rope in ({"rope_theta": 500.0, "rope_factors": [3.0] * 4}, {"rope_parameters": LINEAR}):
        ours = bn.models.Llama(config | rope)
        ours.load_state_dict(weights)
        assert_close(ours(TOKENS), outputs(theirs, TOKENS)[0])
        bn.models.save(tmp_path / "saved", ours)
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved")
        assert_close(ours(TOKENS), outputs(saved, TOKENS)[0])


@pytest.mark.parametrize("architecture", ["GPT2Model", "LlamaModel"])
def test_a_body_saved_without_its_prefix_gives_features(architecture, tmp_path):
    theirs = write(tmp_path, architecture, tie_word_embeddings=True)
    ours, expected = bn.models.load(tmp_path), outputs(theirs, TOKENS)[0]
    assert_close(ours.features(TOKENS), expected)
    assert_close(ours.features(TOKENS[0].tolist()), expected[0])
    assert ours.lm_head.weight is next(iter(ours.parameters().values()))


def test_resnet_without_a_head_gives_pooled_features(tmp_path):
    expected = outputs(write(tmp_path, "ResNetModel"), IMAGES).pooler_output[..., 0, 0]
    assert_close(bn.models.load(tmp_path)(IMAGES), expected)


def test_bert_takes_a_mask_and_token_types_and_pools(tmp_path):
    theirs = write(tmp_path, "BertForPreTraining").bert
    mask = (np.arange(24) < np.array([[24], [9], [1]])).astype(np.int64)
    given = {"attention_mask": mask, "token_type_ids": TOKENS[::-1] % 2}
    ours, expected = bn.models.load(tmp_path), outputs(theirs, TOKENS, **given)
    features = ours(TOKENS, **given)
    assert_close(features, expected.last_hidden_state)
    assert_close(ours.pool(features), expected.pooler_output)
    for name in given:
        with pytest.raises(bn.ShapeError, match=rf"{name} of the tokens' shape \(3, 24\)"):
            ours(TOKENS, **{name: mask[:1]})


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertModel"])
def test_tokens_that_a_model_cannot_take(architecture, tmp_path):
    write(tmp_path, architecture)
    model = bn.models.load(tmp_path)
    assert model(np.zeros((1, 64), int)).shape[:2] == (1, 64)
    with pytest.raises(bn.ShapeError, match=r"at most 64 tokens.* got 65"):
        model(np.zeros((1, 65), int))
    with pytest.raises(bn.ShapeError, match=r"\(batch, length\).* got shape \(1, 3, 24\)"):
        model(TOKENS[None])
    with pytest.raises(bn.IndexOutOfRange):
        model([[50]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    ],
)
def test_published_models(name, theirs):
    ours = bn.models.load(name)
    tokens = [ours.tokenizer.encode("A model from the hub gives what its makers' library gives.")]
    expected = outputs(theirs.from_pretrained(name, dtype=torch.float32), tokens)[0]
    assert_close(ours(tokens), expected, 1e-3)
