"""Requests that come and go, the pages that they share, and the engine's limits."""

import pickle
from collections import defaultdict

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.models._engine import Engine

from ..pretrained import tiny
from .conftest import greedy

# The bytes of a page of the tiny Llama.
PAGE = 2 * 2 * 2 * 32 * 8 * 4


def ids(length, seed=0, size=256):
    return np.random.default_rng([seed, length]).integers(size, size=length).tolist()


def submit(engine, prompt, **options):
    (request,) = engine.requests("test", prompt, **options)
    engine.submit([request])
    return request


def drain(engine, replies=None, steps=10_000):
    """Return each request's tokens, or its error."""
    replies = defaultdict(list) if replies is None else replies
    for _ in range(steps):
        for request, piece in engine.step():
            is_error = isinstance(piece, Exception)
            replies[request] = piece if is_error else replies[request] + piece.tokens
        if not engine.busy:
            break
    return replies


def uncached(model, prompt, **options):
    """A request's tokens from an empty cache, with no neighbour."""
    engine = Engine(model)
    engine._cache.clear()
    request = submit(engine, prompt, **options)
    return drain(engine)[request]


@pytest.mark.parametrize(("pages", "draft"), [(200, None), (9, "ngram")])
def test_mixed_requests_each_get_their_own_answer(llama, pages, draft):
    model, rng = llama.ours, np.random.default_rng(0)
    kinds = [
        {},
        {"temperature": 1.5, "seed": 1},
        {"top_k": 5, "top_p": 0.8, "seed": 2, "logprobs": True},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {3: 4.0}},
        {"num_beams": 2},
    ]
    engine = Engine(model, max_running=4, max_waiting=None, memory=pages * PAGE, draft=draft)
    asked, cancelled, replies = {}, set(), defaultdict(list)
    for number in range(30):
        prompt = ids(64)[: rng.choice([0, 40, 64])] + ids(rng.integers(1, 16), number)
        options = kinds[number % 5] | {
            "max_new_tokens": int(rng.integers(1, 17 if number % 5 == 4 else 70))
        }
        asked[request := submit(engine, prompt, **options)] = prompt, options
        drain(engine, replies, rng.integers(4))
        if number % 7 == 3:
            engine.cancel(request)
            cancelled.add(request)
    drain(engine, replies)
    for request, (prompt, options) in asked.items():
        expected = uncached(model, prompt, **options)
        assert (
            replies[request] == expected[: len(replies[request]) if request in cancelled else None]
        )
    stats = engine.stats()
    assert stats["cached_tokens"] and bool(stats["preemptions"]) == (pages == 9)
    assert stats["cache_used_bytes"] == 0 and stats["cache_bytes"] <= pages * PAGE


def test_a_long_prompt_does_not_hold_up_the_others(llama):
    engine = Engine(llama.load())
    running, replies = submit(engine, [5], max_new_tokens=9), drain(engine, steps=1)
    long, short = (submit(engine, ids(n), max_new_tokens=2) for n in (390, 20))
    drain(engine, replies, 1)
    assert [len(replies[each]) for each in (running, long, short)] == [2, 0, 1]
    assert drain(engine, replies)[long] == llama.expected(ids(390), 2)


def test_cancelling_frees_the_place_and_the_pages_in_a_step(llama):
    engine = Engine(llama.ours, max_running=1, max_waiting=1)
    first, second = (submit(engine, ids(n), max_new_tokens=50) for n in (100, 5))
    engine.step()
    with pytest.raises(bn.Overloaded, match="queue is full") as caught:
        submit(engine, [1])
    assert caught.value.details == {"limit": "queue"}
    engine.cancel(first)
    assert [request for request, _ in engine.step()] == [second]
    assert engine.stats()["cache_used_bytes"] == PAGE


def test_the_budget_refuses_and_cuts_short(llama):
    engine = Engine(llama.ours, memory=4 * PAGE)
    with pytest.raises(bn.ShapeError, match=r"96 tokens.*memory holds 96"):
        submit(engine, ids(96))
    request = submit(engine, ids(90))
    with pytest.raises(bn.Overloaded, match="cache is full"):
        submit(engine, ids(40))
    with pytest.raises(bn.ArgumentError, match="at most 272 requests"):
        engine.submit(engine.requests("test", [1], n=273))
    assert drain(engine)[request] == llama.expected(ids(90), 6)
    with pytest.raises(bn.ArgumentError, match=f"at least {2 * PAGE} bytes"):
        Engine(llama.ours, memory=PAGE)


def test_copies_read_their_prompt_once_and_draw_apart(llama):
    engine = Engine(llama.load())
    requests = engine.requests("test", ids(100), n=3, temperature=2.0, seed=0, max_new_tokens=8)
    engine.submit(requests)
    replies = drain(engine)
    assert [each.cached_tokens for each in requests] == [0, 96, 96]
    expected = llama.ours.generate([ids(100)] * 3, temperature=2.0, seed=0, max_new_tokens=8)
    assert [replies[each] for each in requests] == expected and expected[0] != expected[1]


def test_the_prefix_that_was_used_longest_ago_is_evicted(llama):
    engine = Engine(llama.load(), memory=24 * PAGE)

    def cached(seed):
        request = submit(engine, ids(257, seed), max_new_tokens=1)
        drain(engine)
        return request.cached_tokens

    assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [0, 0, 256, 0, 256, 0]


def test_what_is_not_finite_stays_with_its_request(llama, device):
    model = llama.load(device=device)
    prompts = [[5, 6, 7], list(range(1, 34)), [9], [8, 9]]
    expected = [llama.expected(prompt, 2) for prompt in prompts]
    model.model.embed_tokens.weight[0] = model.model.embed_tokens.weight[255] = float("nan")
    engine = Engine(model)
    for count in (2, 4):
        # The second time, the good requests get the pages that the bad ones have filled.
        good = [submit(engine, prompt, max_new_tokens=2) for prompt in prompts[:count]]
        bad = [submit(engine, [255] * n) for n in (30, 31)]
        replies = drain(engine)
        assert all("finite logits, got nan" in str(replies[each]) for each in bad)
        assert [replies[each] for each in good] == expected[:count]


@pytest.mark.parametrize("architecture", ["Gemma3", "Mistral", "Phi3"])
def test_turns_beside_windows_and_long_rotations(architecture, tmp_path):
    options = {"max_position_embeddings": 700, "sliding_window": 40}
    if architecture == "Phi3":
        options |= {"rope_parameters": tiny.LONGROPE, "original_max_position_embeddings": 180}
    theirs = tiny.write(tmp_path, f"{architecture}ForCausalLM", **options)
    engine, text, cached = Engine(bn.models.load(tmp_path), draft="ngram"), [], []
    for length in (130, 40, 150):
        text += ids(length, size=50)
        request = submit(engine, text, max_new_tokens=6, stop_tokens=[], repetition_penalty=1.3)
        reply = drain(engine)[request]
        assert reply == greedy(theirs, text, 6, repetition_penalty=1.3, use_cache=False)
        text += reply
        cached.append(request.cached_tokens)
    assert cached == [0, 128, 181]


@pytest.fixture
def reads(monkeypatch):
    """The tokens that each call has read of its prompts."""
    counts, leave = [], Engine.__exit__

    def counted(engine, *error):
        counts.append(engine.stats()["prompt_tokens"] - engine.stats()["cached_tokens"])
        leave(engine, *error)

    monkeypatch.setattr(Engine, "__exit__", counted)
    return counts


def test_a_later_call_does_not_read_an_earlier_turn_again(llama, reads):
    model, first = llama.load(), ids(90)
    second = first + model.generate(first, max_new_tokens=20) + ids(5)
    assert next(model.stream(second)) == llama.expected(second, 1)[0]
    assert model.generate(second, max_new_tokens=8) == llama.expected(second, 8)
    for twin in (model.clone(), pickle.loads(pickle.dumps(model))):
        twin.generate(second, max_new_tokens=1)
    assert reads == [90, 6, 6, 115, 115]


def _stepped(model):
    optimizer = bn.optim.SGD(model.parameters(), lr=0.1)
    bn.jit(lambda: optimizer.update(bn.grad(lambda model: model([ids(9)]).var())(model)))()


def _projection(model):
    return model.model.layers[0].self_attn.k_proj


CHANGES = {
    "assigned": lambda model: _projection(model).weight.assign(-_projection(model).weight),
    "patched": lambda model: _projection(model).weight.__setitem__(0, 1.0),
    "stepped": _stepped,
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scale", 0.01),
    "layer": lambda model: setattr(model.model.layers[0], "mlp", nn.Identity().eval()),
    "adapters": lambda model: nn.add_lora(model, rank=2),
    "dtype": lambda model: model.to(bn.float64),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_reads_the_prompt_again(llama, reads, change):
    model = llama.load()
    model.generate(ids(70), max_new_tokens=2)
    CHANGES[change](model)
    for _ in range(2):
        model.generate(ids(70), max_new_tokens=2)
    assert reads == [70, 70, 6]


@pytest.mark.parametrize(
    "setting", [lambda: bn.autocast(bn.bfloat16), lambda: bn.precision(quantized="exact")]
)
def test_keys_of_another_precision_are_not_used(llama, reads, setting):
    model = llama.load()
    model.generate(ids(70), max_new_tokens=2)
    with setting():
        model.generate(ids(70), max_new_tokens=2)
    tokens = model.stream(ids(70), max_new_tokens=40)
    next(tokens)
    with setting():
        list(tokens)
    model.generate(ids(70), max_new_tokens=2)
    assert reads == [70] * 4


def test_calls_do_not_grow_the_cache_and_a_large_one_is_not_kept(
    llama, monkeypatch, no_old_garbage
):
    model, held = llama.load(), []
    for seed in range(6):
        model.generate(ids(200, seed), max_new_tokens=2)
        held.append(bn.memory_stats()["in_use"])
    assert len(set(held)) == 1
    monkeypatch.setattr("burnish.models._engine.decoder._KEPT", 0)
    model.generate(ids(200), max_new_tokens=2)
    assert bn.memory_stats()["in_use"] <= held[0] - 7 * PAGE


def test_empty_cache_frees_the_pages_that_a_model_has_kept(llama):
    model = llama.load()
    reply = model.generate(ids(200), max_new_tokens=2)
    held = bn.memory_stats()["in_use"]
    bn.empty_cache()
    assert bn.memory_stats()["in_use"] <= held - 7 * PAGE
    assert model.generate(ids(200), max_new_tokens=2) == reply
