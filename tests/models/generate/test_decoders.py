"""The caches that families shape, mixtures of experts, and configs as they are published."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import burnish as bn
from burnish.models._blocks.experts import Experts
from burnish.models._compiled import compiled_for
from burnish.models._engine import Engine, steps

from ..pretrained import tiny
from .conftest import greedy

LONG = {"max_position_embeddings": 700}


def ids(length):
    return np.random.default_rng(length).integers(50, size=length).tolist()


def assert_reads_as_a_whole(ours, theirs, lengths, count):
    """Read prompts of `lengths`, and then single tokens. Each text is run whole by the oracle."""
    prompts = [ids(length) for length in lengths]
    replies = ours.generate(prompts, max_new_tokens=count + 1, top_logprobs=50, stop_tokens=[])
    for prompt, reply in zip(prompts, replies, strict=True):
        for step, got in enumerate(reply.top_logprobs):
            expected = tiny.outputs(theirs, [prompt + reply.tokens[:step]]).logits[0, -1]
            logits = bn.asarray([got[i] for i in range(50)]) + expected.logsumexp(0).item()
            # Angles of hundreds of radians are rounded, which costs float32 two digits.
            tiny.assert_close(logits, expected, 2e-5 if len(prompt) < 100 else 2e-4)


@pytest.mark.parametrize("lengths", [(3, 9), (2, 259, 600)], ids=["short", "long"])
def test_windows(lengths, tmp_path, device):
    theirs = tiny.write(tmp_path, "Gemma3ForCausalLM", **LONG)
    assert_reads_as_a_whole(bn.models.load(tmp_path, device=device), theirs, lengths, 4)


def test_a_window_bounds_its_layers_cache():
    model = bn.models.Gemma3(tiny.SIZES["gemma3_text"] | {"max_position_embeddings": 2048})
    engine = Engine(model, memory=None)
    engine._allow(1000, 0)
    list(engine.run(engine.requests("test", ids(2000), max_new_tokens=40, stop_tokens=[])))
    assert {pool.window: pool.size for pool in engine._cache.pools} == {5: 11, None: 67}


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
    model = bn.models.Qwen3MoE(tiny.SIZES["qwen3_moe"]).eval()
    config, rows, table = model.config, bn.zeros((3, 3), bn.int64), bn.zeros((3, 1), bn.int64)
    stores = [bn.ones((config.kv_heads * 64, config.head_width)) + 1 for _ in range(4)]
    plan = compiled_for(model, steps.decode).explain(model, rows, table, *stores)
    assert "4 updated in place" in plan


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
