"""Greedy decoding against `transformers`, and what a call may and may not leave behind."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import burnish as bn
from burnish import nn
from burnish._jit.call import Call

from .conftest import CONTEXT


def ids(length, seed=0):
    return np.random.default_rng([seed, length]).integers(256, size=length).tolist()


def count_traces(monkeypatch):
    """Count all traces but those of the small programs that choose tokens from their scores."""
    calls, original = [], Call.trace

    def trace(call, *args):
        first = call._args[0]
        if not (isinstance(first, bn.Tensor) and first.dtype == bn.float32):
            calls.append(1)
        return original(call, *args)

    monkeypatch.setattr(Call, "trace", trace)
    return calls


def test_a_batch_on_each_device(llama, device):
    prompts = [ids(9), ids(2)]
    got = llama.load(device=device).generate(prompts, max_new_tokens=12)
    assert got == [llama.expected(prompt, 12) for prompt in prompts]


@pytest.mark.parametrize("length", [1, 16, 17, 256, 257, 300])
def test_prompts_around_the_sizes_of_chunks(twins, length):
    expected = twins.expected(ids(length), 10)
    assert len(set(expected)) > 2
    assert twins.ours.generate(ids(length), max_new_tokens=10) == expected


def test_each_row_gives_what_it_gives_alone_and_ends_with_the_context(twins):
    prompts = [ids(n) for n in (3, CONTEXT - 5, 256, CONTEXT - 1, 70)]
    got = twins.ours.generate(prompts, max_new_tokens=12)
    assert got == [twins.expected(p, n) for p, n in zip(prompts, (12, 5, 12, 1, 12), strict=True)]


def test_a_large_batch_reads_shorter_chunks(llama):
    prompts = [ids(70 + i % 2) for i in range(33)]
    expected = [llama.expected(prompt, 3) for prompt in prompts[:2]]
    assert llama.ours.generate(prompts, max_new_tokens=3) == (expected * 17)[:33]


def test_the_last_token_fills_the_cache(twins):
    assert twins.ours.generate(ids(250), max_new_tokens=6) == twins.expected(ids(250), 6)


def test_every_form_of_ids(llama):
    prompt = ids(4)
    expected = llama.expected(prompt, 3)
    for single in (tuple(prompt), np.array(prompt, np.uint8), bn.asarray(prompt, bn.int32)):
        assert bn.models.generate(llama.ours, single, max_new_tokens=3) == expected
    for batch in (np.array([prompt]), bn.asarray([prompt]), [bn.asarray(prompt)]):
        assert bn.models.generate(llama.ours, batch, max_new_tokens=3) == [expected]
    assert llama.ours.generate([prompt, "a"], max_new_tokens=0) == [[], ""]


def test_stop_tokens_end_only_their_own_row(llama):
    prompts = [ids(5), ids(6)]
    first, second = (llama.expected(prompt, 8) for prompt in prompts)
    at = next(i for i in range(2, 7) if first[i] not in first[:i] + second)
    name = llama.ours.tokenizer.backend.id_to_token(first[at])
    for stop in (first[at], name):
        got = llama.ours.generate(prompts, max_new_tokens=8, stop_tokens=[stop])
        assert got == [first[:at], second]


def test_text_streams_in_whole_characters(llama):
    model, prompts = llama.ours, ["naïve", "€"]
    tokens = [llama.expected(model.tokenizer.encode(prompt), 80) for prompt in prompts]
    expected = [model.tokenizer.backend.decode(each) for each in tokens]
    assert any(ord(c) > 127 and c != "\ufffd" for c in expected[0] + expected[1])
    assert model.generate(prompts, max_new_tokens=80) == expected
    assert model.generate(np.array(prompts), max_new_tokens=80) == expected
    pieces = list(model.stream(prompts[0], max_new_tokens=80))
    assert len(pieces) > 20 and all(pieces) and "".join(pieces) == expected[0]
    pairs = list(model.stream(prompts, max_new_tokens=80))
    assert ["".join(p for row, p in pairs if row == i) for i in (0, 1)] == expected


def test_two_traces_serve_all_positions_settings_and_calls(llama, monkeypatch):
    model = llama.load()
    traces = count_traces(monkeypatch)
    model.generate(ids(5), max_new_tokens=100)
    model.generate(ids(12), max_new_tokens=30, temperature=0.7, top_p=0.9, seed=1)
    model.generate(ids(1), max_new_tokens=40, temperature=1.3, top_k=5, seed=2)
    assert len(traces) == 2


def test_few_serve_all_batches_chunks_and_sizes_of_the_cache(llama, monkeypatch):
    model, traces = llama.load(), count_traces(monkeypatch)
    for rows, length in (1, 5), (2, 20), (3, 40), (1, 70), (5, 3), (4, 300):
        got = model.generate([ids(length, row) for row in range(rows)], max_new_tokens=3)
        assert got[-1] == llama.expected(ids(length, rows - 1), 3)
    assert len(traces) <= 5


def test_each_of_many_models_replays(llama, monkeypatch):
    models, traces = [llama.load() for _ in range(6)], count_traces(monkeypatch)
    for model in models:
        model.generate([3], max_new_tokens=20)
    assert len(traces) == len(models)


def test_changes_between_calls_are_seen(llama):
    model, prompt = llama.load(), ids(5)
    before = model.generate(prompt, max_new_tokens=1)
    model.lm_head.weight.assign(-model.lm_head.weight)
    assert model.generate(prompt, max_new_tokens=1) == [int(model([prompt])[0, -1].argmax())]
    assert model.generate(prompt, max_new_tokens=1) != before
    model.lm_head = nn.Linear(32, 256).eval()
    model.lm_head.bias[7] = 1e4
    assert model.generate(prompt, max_new_tokens=2) == [7, 7]


def test_a_stream_goes_on_after_the_weights_change_their_dtype(llama):
    model = llama.load()
    tokens = model.stream(ids(5), max_new_tokens=8)
    first = [next(tokens) for _ in range(3)]
    model.to(bn.float64)
    assert first + list(tokens) == llama.expected(ids(5), 8)


@pytest.mark.parametrize("compiled", ["1", "0"])
def test_dropout_is_off_and_the_modes_stay(gpt2, compiled, monkeypatch):
    monkeypatch.setenv("BURNISH_JIT", compiled)
    model = gpt2.load().train()
    model.lm_head.eval()
    modes, tokens = [module.training for module in model.modules()], []
    for token in model.stream(ids(5), max_new_tokens=10):
        tokens.append(token)
        assert [module.training for module in model.modules()] == modes
    assert tokens == gpt2.expected(ids(5), 10)


def test_streams_and_threads_do_not_mix(gpt2):
    model, prompts = gpt2.load().train(), [ids(5, seed) for seed in range(4)]
    expected = [gpt2.expected(prompt, 20) for prompt in prompts]
    together = threading.Barrier(4)

    def run(prompt):
        together.wait()
        return model.generate(prompt, max_new_tokens=20)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, prompts)) == expected
    assert all(module.training for module in model.modules())
    steps = zip(*(model.stream(prompt, max_new_tokens=20) for prompt in prompts), strict=True)
    assert np.transpose(list(steps)).tolist() == expected


def test_traces_and_the_cache_keep_no_model(llama):
    gc.collect()
    empty = bn.memory_stats()["in_use"]
    model = llama.load().clone()
    loaded = bn.memory_stats()["in_use"]
    tokens = model.stream([ids(5)] * 8, max_new_tokens=3)
    next(tokens), next(tokens)
    # Each prompt has one page.
    cache = 8 * (2 * 2 * 2 * 32 * 8 * 4)
    assert loaded + cache <= bn.memory_stats()["in_use"] < loaded + 2 * cache
    del tokens
    dead = weakref.ref(model), weakref.ref(model.lm_head.weight)
    del model
    assert [each() for each in dead] == [None, None]
    assert bn.memory_stats()["in_use"] <= empty


def test_a_model_with_a_tokenizer_clones_and_pickles(llama):
    expected = llama.ours.generate("hi", max_new_tokens=6)
    for twin in (llama.ours.clone(), pickle.loads(pickle.dumps(llama.ours))):
        twin.tokenizer.chat_template = "{{ messages[0].content }}"
        assert twin.generate([{"role": "user", "content": "hi"}], max_new_tokens=6) == expected
    assert llama.ours.tokenizer.chat_template is None


def test_jit_knows_a_tokenizer_by_identity(llama, monkeypatch):
    model, traces = llama.load(), count_traces(monkeypatch)
    forward = bn.jit(lambda tokens: model(tokens))
    forward(np.array([[1]]))
    model.tokenizer.chat_template = "changed"
    forward(np.array([[1]]))
    assert len(traces) == 1


@pytest.mark.parametrize("call", [bn.models.generate, bn.models.stream])
@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([1] * (CONTEXT + 1), {}, bn.ShapeError, "401 tokens.*context length is 400"),
        (["a", "b" * CONTEXT], {}, bn.ShapeError, "prompt 1: .*400 tokens"),
        ("", {}, bn.ArgumentError, "at least one token"),
        ([], {}, bn.ArgumentError, "at least one token"),
        ([1, 256], {}, bn.IndexOutOfRange, r"\[0, 256\), got 256"),
        ([-1], {}, bn.IndexOutOfRange, "got -1"),
        ([1.5], {}, bn.DTypeError, "integer token ids"),
        ([1, [2]], {}, bn.ShapeError, "one sequence"),
        (np.ones((1, 1, 1), int), {}, bn.ShapeError, "one sequence"),
        ("\ud800", {}, bn.ArgumentError, "surrogate"),
        (None, {}, TypeError, "must be text"),
        (b"bytes", {}, TypeError, "must be text"),
        ([{"role": "user", "content": "a"}], {}, bn.ArgumentError, "no chat template"),
        ("a", {"max_new_tokens": -1}, bn.ArgumentError, "max_new_tokens"),
        ("a", {"temperature": float("nan")}, bn.ArgumentError, "temperature"),
        ("a", {"top_k": 0}, bn.ArgumentError, "top_k"),
        ("a", {"top_p": 1.5}, bn.ArgumentError, "top_p"),
        ("a", {"seed": -1}, bn.ArgumentError, "seed"),
        ("a", {"stop_tokens": 3}, TypeError, r"pass \[3\]"),
        ("a", {"stop_tokens": [256]}, bn.IndexOutOfRange, "stop_tokens"),
        ("a", {"stop_tokens": ["two"]}, bn.ArgumentError, "expected one token"),
    ],
)
def test_bad_input_raises_from_the_call(llama, call, prompt, options, error, message):
    with pytest.raises(error, match=f"^{call.__name__}: .*{message}"):
        call(llama.ours, prompt, **options)


def test_models_that_cannot_generate(llama):
    with pytest.raises(bn.ArgumentError, match=r"a language model.*got Linear"):
        bn.models.generate(nn.Linear(2, 2), [1])
    model = llama.load()
    with pytest.raises(bn.TraceError, match="outside jit"):
        bn.jit(lambda: model.generate([1]))()
    model.tokenizer = None
    with pytest.raises(bn.ArgumentError, match="needs a tokenizer"):
        model.generate("a")
    model.lm_head.weight[3] = float("nan")
    with pytest.raises(bn.ArgumentError, match="finite logits, got nan"):
        model.generate([1])


def test_the_padding_of_a_batch_is_not_continued(llama):
    model, texts = llama.load(), ["ab", "abcde"]
    expected = [llama.expected(model.tokenizer.encode(text), 4) for text in texts]
    model.tokenizer.special_tokens = {"pad_token": "~"}
    tokens, _ = model.tokenizer.encode_batch(texts)
    on_the_left = np.stack([np.roll(tokens[0].numpy(), 3), tokens[1].numpy()])
    for prompts in (tokens, tokens.tolist(), on_the_left):
        assert model.generate(prompts, max_new_tokens=4) == expected
    # These ids may also be part of a text.
    for special in ({}, {"eos_token": "~"}):
        model.tokenizer.special_tokens = special
        with pytest.raises(bn.ArgumentError, match=r"may be padded.*pass the texts"):
            model.generate(model.tokenizer.encode_batch(texts)[0])


def test_a_context_shorter_than_a_chunk():
    sizes = {"vocab_size": 9, "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 5}
    model, tokens = bn.models.GPT2(sizes).eval(), [3, 1, 4]
    for _ in range(2):
        tokens.append(model(tokens)[-1].argmax().item())
    assert model.generate(tokens[:3]) == tokens[3:]


@pytest.mark.parametrize("column", [iter, pa.array, lambda texts: pd.Series(texts, index=[7, 3])])
def test_prompts_in_a_column_or_an_iterator(llama, column):
    tokenizer, texts = llama.ours.tokenizer, ["One, two", "Hi"]
    replies = llama.ours.generate(column(texts), max_new_tokens=3, logprobs=True)
    assert [r.tokens for r in replies] == [llama.expected(tokenizer.encode(t), 3) for t in texts]
