"""What the table of families cannot hold: older spellings, bodies alone, and bad input."""

import numpy as np
import pytest
import torch
import transformers

import burnish as bn

from .tiny import IMAGES, LINEAR, LLAMA3, SIZES, TOKENS, assert_close, edit_config, outputs, write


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
