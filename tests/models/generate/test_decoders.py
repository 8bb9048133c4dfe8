"""The caches that families shape, mixtures of experts, and configs as they are published."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import burnish as bn
from burnish.models._blocks.experts import Experts
from burnish.models._decoding import Decoder, advance

from ..pretrained import tiny
from .conftest import greedy

LONG = {"max_position_embeddings": 700}


def ids(length):
    return np.random.default_rng(length).integers(50, size=length).tolist()


def assert_reads_as_a_whole(ours, theirs, lengths, steps):
    """Read prompts of `lengths`, and then single tokens. Each text is run whole by the oracle."""
    texts = [ids(length + steps) for length in lengths]
    decoder = Decoder("test", ours, len(texts), max(lengths) + steps + 1)
    for step in range(steps + 1):
        parts = zip(texts, lengths, strict=True)
        got = decoder.read([t[n + step - 1 : n + step] if step else t[:n] for t, n in parts])
        for text, length, row in zip(texts, lengths, got.to("cpu"), strict=True):
            expected = tiny.outputs(theirs, [text[: length + step]]).logits[0, -1]
            # Angles of hundreds of radians are rounded, which costs float32 two digits.
            tiny.assert_close(row, expected, 2e-5 if length < 100 else 2e-4)


@pytest.mark.parametrize("lengths", [(3, 9), (2, 259, 600)], ids=["flat", "ring"])
def test_windows(lengths, tmp_path, device):
    theirs = tiny.write(tmp_path, "Gemma3ForCausalLM", **LONG)
    assert_reads_as_a_whole(bn.models.load(tmp_path, device=device), theirs, lengths, 4)


def test_a_window_bounds_its_layers_cache():
    model = bn.models.Gemma3(tiny.SIZES["gemma3_text"] | LONG)
    assert [rows for rows, _ in model._cache_shapes(1, 700)] == [2 * 261] * 2 + [2 * 700] * 2


def test_longrope_reads_a_text_again_when_it_becomes_long(tmp_path):
    options = {"rope_parameters": tiny.LONGROPE, "original_max_position_embeddings": 20}
    theirs = tiny.write(tmp_path, "Phi3ForCausalLM", sliding_window=9, **options, **LONG)
    assert_reads_as_a_whole(bn.models.load(tmp_path), theirs, (3, 18, 20, 300), 4)


@pytest.mark.parametrize("architecture", ["Qwen3", "Qwen3Moe", "Gemma3", "Phi3"])
def test_greedy_tokens(architecture, tmp_path):
    theirs = tiny.write(tmp_path, f"{architecture}ForCausalLM")
    ours, prompts, options = bn.models.load(tmp_path), [ids(9), ids(2)], {"repetition_penalty": 2.0}
    expected = [greedy(theirs, prompt, 16, **options) for prompt in prompts]
    options |= {"max_new_tokens": 16, "stop_tokens": []}
    assert ours.generate(prompts, **options) == expected
    assert ours.generate(prompts[0], **options) == expected[0]


@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 40])
@pytest.mark.parametrize("spread", [1, 7], ids=["crowded", "spread"])
def test_experts_take_any_routing(tokens, spread):
    rng, experts = np.random.default_rng(0), Experts(8, 4, 6)
    x, chosen = (
        rng.normal(size=(tokens, 4)).astype(np.float32),
        rng.integers(spread, size=(tokens, 3)),
    )
    gate, up, down = (
        w.numpy().reshape(8, -1, w.shape[1])[chosen] for w in experts.parameters().values()
    )
    gated, value = (np.einsum("tkoi,ti->tko", w, x) for w in (gate, up))
    expected = np.einsum("tkoi,tki->tko", down, gated / (1 + np.exp(-gated)) * value)
    for training in (True, False):
        got = bn.jit(experts.train(training))(bn.asarray(x), bn.asarray(chosen))
        np.testing.assert_allclose(got.numpy(), expected, atol=1e-5)


def test_a_step_with_experts_writes_its_cache_in_place():
    model, zeros = bn.models.Qwen3MoE(tiny.SIZES["qwen3_moe"]).eval(), bn.zeros(3, bn.int64)
    stores = [bn.ones(shape) + 1 for shape in model._cache_shapes(3, 64)]
    assert "4 updated in place" in advance.explain(model, 64, stores, zeros, zeros, zeros, None)


def test_gradients_pass_through_frozen_experts(tmp_path, device):
    theirs = tiny.write(tmp_path, "Qwen3MoeForCausalLM")
    theirs(torch.tensor(tiny.TOKENS)).logits.square().mean().backward()
    ours = bn.models.load(tmp_path, device=device).freeze().train()
    ours.model.embed_tokens.unfreeze()
    (got,) = bn.jit(bn.grad(lambda model: (model(tiny.TOKENS) ** 2).mean()))(ours).values()
    tiny.assert_close(got.to("cpu"), theirs.model.embed_tokens.weight.grad)


def test_experts_load_from_fused_stacks_and_keep_16_bits(tmp_path):
    theirs = tiny.write(tmp_path, "Qwen3MoeForCausalLM")
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    ours = bn.models.load(tmp_path)
    tiny.assert_close(ours(tiny.TOKENS), tiny.outputs(theirs, tiny.TOKENS).logits)

    half = bn.quantize(ours, "float16")
    assert type(half.model.layers[0].mlp.experts.up_proj).__module__.endswith("experts")
    bn.models.save(tmp_path, half)
    tiny.assert_close(bn.models.load(tmp_path)(tiny.TOKENS), half(tiny.TOKENS))
    theirs = type(theirs).from_pretrained(tmp_path, dtype="float32")
    tiny.assert_close(half(tiny.TOKENS), tiny.outputs(theirs, tiny.TOKENS).logits)


def test_a_missing_expert_is_named(tmp_path):
    tiny.write(tmp_path, "Qwen3MoeForCausalLM")
    tiny.edit_weights(tmp_path, lambda all: {k: x for k, x in all.items() if "3.up_proj" not in k})
    with pytest.raises(bn.FormatError, match=r"expected 6 experts.*up_proj.*got 5"):
        bn.models.load(tmp_path)


def test_phi3_as_it_is_published(tmp_path):
    options = {"rope_parameters": tiny.LONGROPE, "original_max_position_embeddings": 20}
    theirs = tiny.write(tmp_path, "Phi3ForCausalLM", **options)
    scaling = {"type": "su"} | {k: x for k, x in tiny.LONGROPE.items() if isinstance(x, list)}
    code = {"AutoModelForCausalLM": "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"}
    tiny.edit_config(
        tmp_path,
        auto_map=code,
        rope_parameters=None,
        rope_scaling=scaling,
        rope_theta=50.0,
        partial_rotary_factor=0.5,
    )
    expected = tiny.outputs(theirs, tiny.TOKENS).logits
    tiny.assert_close(bn.models.load(tmp_path)(tiny.TOKENS), expected)


def test_gemma3_as_it_is_published(tmp_path):
    tiny.write(tmp_path, "Gemma3ForCausalLM")
    older = {"rope_theta": 70.0, "rope_local_base_freq": 9.0, "sliding_window_pattern": 2}
    older["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    tiny.edit_config(tmp_path, rope_parameters=None, layer_types=None, **older)
    theirs = transformers.Gemma3ForCausalLM.from_pretrained(tmp_path)
    expected = tiny.outputs(theirs, tiny.TOKENS).logits
    tiny.assert_close(bn.models.load(tmp_path)(tiny.TOKENS), expected)
