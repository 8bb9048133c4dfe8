"""Drafts save steps, and change no token. Schemas and biases go with them."""

import json

import numpy as np
import pytest
import scipy.stats
import torch

import burnish as bn
from burnish.models._engine import Engine

from .test_engine import drain, ids, submit

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def drafts(llama, gpt2):
    """One that is often right, one that is always wrong, and a lookup."""
    near = llama.load()
    near.lm_head.weight.assign(
        near.lm_head.weight + 0.1 * np.sin(np.arange(256 * 32, dtype="f4")).reshape(256, 32)
    )
    return {"near": near, "other": gpt2.ours, "ngram": "ngram"}


@pytest.mark.parametrize("draft", ["near", "other", "ngram"])
def test_the_tokens_are_those_without_a_draft(llama, drafts, draft):
    model, prompts = llama.ours, [ids(300), [7, 8] * 9, [1]]
    got = model.generate(prompts, max_new_tokens=40, draft=drafts[draft])
    assert got == [llama.expected(prompt, 40) for prompt in prompts]
    # The bias leaves few tokens, so that n-grams come again.
    options = {"top_p": 0.9, "seed": 3, "presence_penalty": 0.5, "max_new_tokens": 70}
    options |= {"logit_bias": {7: 30, 8: 30, 9: 30}, "top_logprobs": 2}
    plain, fast = (model.generate(prompts[1], draft=x, **options) for x in (None, drafts[draft]))
    assert fast.tokens == plain.tokens and set(plain.tokens) == {7, 8, 9}
    np.testing.assert_allclose(fast.logprobs, plain.logprobs, atol=1e-3)


def test_the_distribution_of_a_drafted_token(llama, drafts):
    """The second token comes from a step with a draft, and the third from the row after that."""
    engine, allowed = (
        Engine(llama.ours, max_running=5, max_waiting=None, draft=drafts["near"]),
        [3, 4],
    )
    options = {"temperature": 4.0, "seed": 0, "logit_bias": dict.fromkeys(allowed, 300.0)}
    engine.submit(engine.requests("test", [5, 6], n=600, max_new_tokens=3, **options))
    replies = np.array(list(drain(engine).values())) - 3
    texts = torch.tensor([[5, 6, *(3 + np.array(np.unravel_index(i, (2,) * 3)))] for i in range(8)])
    with torch.no_grad():
        odds = (llama.theirs(texts).logits[:, 1:4, allowed].double() / 4).softmax(-1)
    expected = 600 * odds.gather(2, texts[:, 2:, None] - 3).prod(1)[:, 0].numpy()
    assert (
        scipy.stats.chisquare(np.bincount(replies @ [4, 2, 1], minlength=8), expected).pvalue > 1e-3
    )
    assert 0 < engine.stats()["accepted_tokens"] < engine.stats()["drafted_tokens"]


def test_good_drafts_save_steps_and_bad_ones_are_given_up(llama, drafts):
    def stats(draft, **options):
        engine = Engine(llama.ours, draft=draft)
        submit(engine, [5, 6], max_new_tokens=200, **options)
        drain(engine)
        return engine.stats()

    assert stats(llama.load(), temperature=1.0)["steps"] < 30
    assert stats("ngram", logit_bias={7: 100})["steps"] < 32
    assert stats(drafts["other"])["drafted_tokens"] < 20


@pytest.mark.parametrize("draft", [None, "near"])
def test_a_schema_holds_a_random_model_to_json(llama, drafts, draft):
    options = {"schema": SCHEMA, "temperature": 3.0, "seed": 0, "logprobs": True}
    replies = llama.ours.generate(["a"] * 4, draft=drafts.get(draft), **options)
    for reply in replies:
        found = json.loads(reply.text)
        assert list(found) == ["ok", "size"] and reply.finish_reason == "stop"
        assert isinstance(found["ok"], bool) and found["size"] in ("small", "large")
    assert llama.ours.generate("a", **options).text == replies[0].text


def test_a_schema_leaves_its_neighbours_alone(llama):
    engine = Engine(llama.ours)
    held, free = submit(engine, [5], schema=SCHEMA), submit(engine, [5], max_new_tokens=9)
    replies = drain(engine)
    assert replies[free] == llama.expected([5], 9)
    assert json.loads(llama.ours.tokenizer.decode(replies[held])).keys() == {"ok", "size"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draft": "ngrams"}, bn.ArgumentError, "draft must be"),
        ({"draft": "ngram", "num_beams": 2}, bn.ArgumentError, "takes no draft"),
        ({"schema": SCHEMA, "num_beams": 2}, bn.ArgumentError, "does not go with num_beams"),
        ({"schema": SCHEMA, "min_new_tokens": 2}, bn.ArgumentError, "does not go with min_new"),
        ({"logit_bias": {256: 1}}, bn.IndexOutOfRange, "logit_bias"),
        ({"logit_bias": {2: float("nan")}}, bn.ArgumentError, "logit_bias"),
        ({"logit_bias": [2]}, TypeError, "must be a dict"),
    ],
)
def test_bad_options(llama, options, error, message):
    with pytest.raises(error, match=f"^stream: .*{message}"):
        bn.models.stream(llama.ours, [1], **options)


def test_a_draft_needs_the_same_vocabulary(llama):
    small = bn.models.GPT2({"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1})
    with pytest.raises(bn.ArgumentError, match="vocabulary of 256 tokens, got one of 50"):
        llama.ours.generate([1], draft=small)
