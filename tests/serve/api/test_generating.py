"""Chat and text completions, against `transformers`."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import scipy.stats

from .common import assert_refused, post, refusal, serving
from .conftest import END

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]


@pytest.fixture
def chat(server):
    return partial(server.api.chat.completions.create, model="model", messages=HELLO)


@pytest.fixture
def complete(server):
    return partial(server.api.completions.create, model="model", prompt="Once")


def test_a_chat_and_its_usage(chat, twins):
    answer = chat(temperature=0, max_completion_tokens=12)
    (choice,), read = answer.choices, len(twins.ids(HELLO))
    assert (choice.message.content, choice.finish_reason) == (twins.text(HELLO, 12), "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        read,
        12,
        read + 12,
    )
    happy = chat(temperature=0, max_tokens=9, extra_body={"chat_template_kwargs": {"mood": ":)"}})
    assert happy.choices[0].message.content == twins.text(HELLO, 9, mood=":)")


def test_a_second_turn_reads_only_what_is_new(chat, twins):
    first = [{"role": "user", "content": "A long question. " * 9}]
    second = [*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    assert chat(messages=first, max_tokens=1).usage.prompt_tokens_details.cached_tokens < 16
    answer = chat(messages=second, temperature=0, max_tokens=6)
    assert answer.usage.prompt_tokens_details.cached_tokens >= 128
    assert answer.choices[0].message.content == twins.text(second, 6)


def test_with_no_limit_a_chat_runs_to_the_context(chat, twins):
    messages = [{"role": "user", "content": "x" * (twins.context - 300)}]
    answer = chat(messages=messages, logit_bias={str(END): -100})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (twins.context, "length")


def test_a_stream_adds_up_to_the_whole_answer(server, chat):
    options = {"seed": -7, "n": 3, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = chat(**options)
    with server.api.chat.completions.stream(
        model="model", messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) == 3
    for ours, expected in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.finish_reason) == ("assistant", expected.finish_reason)
        assert ours.message.content == expected.message.content
        assert [x.bytes for x in ours.logprobs.content] == [
            x.bytes for x in expected.logprobs.content
        ]
    assert len({chunk.id for chunk in chunks}) == 1 and not any(x.usage for x in chunks[:-1])
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)


def test_no_text_breaks_the_events(server):
    text = "a\n\ndata: [DONE]\r\n\r\nevent: error\u2028\x85"
    reply = post(server, "completions", {"prompt": text, "echo": True, "stream": True})
    *events, last, rest = reply.body.decode("ascii").split("\n\n")
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (last, rest) == ("data: [DONE]", "") and all(len(x.splitlines()) == 1 for x in events)
    assert json.loads(events[0].removeprefix("data: "))["choices"][0]["text"].startswith(text)


def test_by_default_it_samples_at_temperature_one(complete, twins):
    expected = np.exp(twins.logprobs(twins.ids("Once"))[-1].astype(np.float64))
    answers = [complete(max_tokens=1, n=64, logprobs=0, seed=seed) for seed in range(8)]
    scores = [x.logprobs.token_logprobs for answer in answers for x in answer.choices]
    drawn = np.exp([each[0] for each in scores if each])
    # Tokens fall into four groups of about equal mass, by how likely they are.
    ranked = np.sort(expected)
    edges = ranked[np.searchsorted(ranked.cumsum(), [0.25, 0.5, 0.75])] * (1 - 1e-4)
    masses = np.bincount(np.searchsorted(edges, expected[:END]), expected[:END])
    counts = np.bincount(np.searchsorted(edges, drawn), minlength=4)
    assert scipy.stats.chisquare(counts, masses / masses.sum() * len(drawn)).pvalue > 1e-3
    assert complete().choices[0].text != complete().choices[0].text


@pytest.mark.parametrize("narrowing", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_each_way_to_narrow_the_draw(complete, twins, narrowing):
    assert complete(extra_body=narrowing).choices[0].text == twins.text("Once", 16)


@pytest.mark.parametrize("penalty", ["presence", "frequency", "repetition"])
def test_a_penalty_outweighs_a_small_bias(complete, twins, penalty):
    (token,), logprobs = twins.ids("e"), twins.logprobs(twins.ids("Once"))[-1]
    options = {"temperature": 0, "max_tokens": 40, "logprobs": 0}
    options["logit_bias"] = {str(token): float(logprobs.max() - logprobs[token]) + 1}
    plain, penalized = (
        Counter(complete(**options, extra_body=more).choices[0].logprobs.tokens)["e"]
        for more in ({}, {f"{penalty}_penalty": 2})
    )
    assert penalized < plain


def test_log_probabilities(chat, complete, twins):
    ids = twins.ids(HELLO)
    new = twins.greedy(ids, 8)
    expected = twins.logprobs(ids + new)[len(ids) - 1 : -1]
    options = {"temperature": 0, "max_tokens": 8}
    (choice,) = chat(logprobs=True, top_logprobs=3, **options).choices
    content = choice.logprobs.content
    assert bytes(x.bytes[0] for x in content).decode(errors="replace") == choice.message.content
    best = -np.sort(-expected)[:, :3]
    np.testing.assert_allclose([x.logprob for x in content], best[:, 0], atol=1e-4)
    tops = [[top.logprob for top in each.top_logprobs] for each in content]
    np.testing.assert_allclose(tops, best, atol=1e-4)
    older = complete(prompt=ids, logprobs=3, **options).choices[0].logprobs
    np.testing.assert_allclose(older.token_logprobs, best[:, 0], atol=1e-4)
    np.testing.assert_allclose([list(top.values()) for top in older.top_logprobs], best, atol=1e-4)


def test_offsets_count_characters_from_the_start_of_the_prompt(complete, twins):
    biases = dict.fromkeys(map(str, twins.ids("ab")), 100)
    (choice,) = complete(prompt="Grüß", logit_bias=biases, max_tokens=3, logprobs=0).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(choice.text), [4, 5, 6])
    tokenizer = twins.ours.tokenizer
    special = {str(next(iter(tokenizer.backend.get_added_tokens_decoder()))): 100}
    options = {"logit_bias": special, "max_tokens": 2, "extra_body": {"ignore_eos": True}}
    (choice,) = complete(prompt="a", logprobs=0, **options).choices
    assert (choice.text, choice.logprobs.text_offset) == ("", [1, 1])


def test_several_prompts_with_echo_in_a_stream(server, complete, twins):
    options = {"prompt": ["Once", twins.ids("upon a")], "n": 2, "temperature": 0, "echo": True}
    expected = [text + twins.text(text, 16) for text in ("Once", "Once", "upon a", "upon a")]
    answer = complete(**options)
    assert [(x.index, x.text) for x in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, 64)
    texts = [""] * 4
    for chunk in server.lenient.completions.create(model="model", stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    assert complete(max_tokens=0, echo=True).choices[0].text == "Once"


def test_stop_strings_and_the_end_token(chat, twins):
    options = {"logit_bias": dict.fromkeys(map(str, twins.ids("abcd")), 100), "seed": 1}
    text = chat(max_tokens=40, **options).choices[0].message.content
    stop = text[20:24]
    chunks = [x.choices[0] for x in chat(max_tokens=40, stop=[stop, "z"], stream=True, **options)]
    assert "".join(x.delta.content or "" for x in chunks) == text.partition(stop)[0]
    assert [x.finish_reason for x in chunks if x.finish_reason] == ["stop"]
    ending = partial(chat, logit_bias={str(END): 100}, max_tokens=3)
    assert ending().choices[0].finish_reason == "stop"
    assert ending(extra_body={"ignore_eos": True}).usage.completion_tokens == 3


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Köln"]
    is_raining: bool


def test_a_schema_holds_even_a_random_model(server, chat, twins):
    parse = partial(server.api.chat.completions.parse, model="model", messages=HELLO)
    answer = parse(response_format=Weather, n=8, seed=0)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Weather] * 8
    closing = {str(twins.ids("}")[0]): 100}
    answer = chat(response_format={"type": "json_object"}, logit_bias=closing)
    assert json.loads(answer.choices[0].message.content) == {}


def test_a_tool_is_called_and_its_result_is_read(server, chat):
    tools = [openai.pydantic_function_tool(Weather, description="Rain")]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    (choice,) = chat(**options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    with server.api.chat.completions.stream(model="model", messages=HELLO, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name == call.function.name == "Weather" and streamed.id
    assert streamed.function.parsed_arguments == Weather.model_validate_json(
        call.function.arguments
    )

    def after(result):
        told = {"role": "tool", "tool_call_id": call.id, "content": result}
        return chat(messages=[*HELLO, choice.message, told], max_tokens=1).usage.prompt_tokens

    assert after("It pours.") == after("It") + 7


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_clients_that_come_together_get_their_own_answers(twins, draft):
    prompts = [f"{'A shared opening. ' * (i % 3)}Client {i}" for i in range(12)]
    with (
        serving(twins.ours, draft=draft, max_batch_size=4) as server,
        ThreadPoolExecutor(12) as pool,
    ):
        ask = partial(server.api.completions.create, model="model", temperature=0, max_tokens=5)
        texts = pool.map(lambda prompt: ask(prompt=prompt).choices[0].text, prompts)
        assert list(texts) == [twins.text(prompt, 5) for prompt in prompts]


def test_what_asks_for_nothing_is_accepted(chat, complete):
    labels = {
        "user": "u",
        "metadata": {"a": "b"},
        "safety_identifier": "s",
        "prompt_cache_key": "k",
    }
    neutral = {"store": False, "modalities": ["text"], "service_tier": "auto", "stop": [], "n": 1}
    neutral |= {"tools": [], "logit_bias": {}, "response_format": {"type": "text"}, "audio": None}
    assert chat(max_tokens=1, **labels, **neutral).choices
    assert complete(max_tokens=1, best_of=1, suffix=None, echo=False, user="u").choices


IMAGE = [{"type": "image_url", "image_url": {"url": "picture.png"}}]
BAD_CHATS = {
    "store": True,
    "audio": {"voice": "alloy", "format": "wav"},
    "modalities": ["text", "audio"],
    "prediction": {"type": "content", "content": "x"},
    "web_search_options": {},
    "reasoning_effort": "high",
    "functions": [{"name": "f"}],
    "temprature": 1,
    "temperature": 2.5,
    "top_p": "1",
    "frequency_penalty": float("nan"),
    "n": 0,
    "seed": 2**63,
    "max_tokens": 0,
    "max_completion_tokens": True,
    "top_logprobs": 21,
    "stop": ["a", ""],
    "logit_bias": {"257": 1},
    "stream": "yes",
    "messages": None,
    "tool_choice": "required",
}


@pytest.mark.parametrize("name", BAD_CHATS)
def test_a_bad_or_unimplemented_parameter_is_named(server, name):
    reply = post(server, "chat/completions", {"messages": HELLO, name: BAD_CHATS[name]})
    assert_refused(reply, 400, name, name)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("suffix", {"suffix": "the end"}),
        ("best_of", {"best_of": 3}),
        ("echo", {"echo": True, "logprobs": 0}),
        ("prompt", {"prompt": [1, "a"]}),
        ("prompt", {"prompt": []}),
        ("prompt", {"prompt": ["a"] * 40, "n": 2}),
        ("stream_options.pad", {"stream_options": {"pad": 1}}),
    ],
)
def test_the_same_for_text_completions(server, name, fields):
    assert_refused(post(server, "completions", {"prompt": "a"} | fields), 400, name, name)


def test_bad_prompts_and_schemas(server, chat, complete, twins):
    with refusal(f"context length is {twins.context}", code="context_length_exceeded"):
        chat(messages=[{"role": "user", "content": "x" * twins.context}], stream=True)
    with refusal("characters", code="context_length_exceeded", param="prompt"):
        complete(prompt="x" * 300_000)
    with refusal("257"):
        complete(prompt=[1, 257])
    with refusal("image_url"):
        chat(messages=[{"role": "user", "content": IMAGE}])
    with refusal("nonsense", param="response_format"):
        schema = {"name": "x", "schema": {"type": "nonsense"}}
        chat(response_format={"type": "json_schema", "json_schema": schema})
    assert_refused(post(server, "completions", {"prompt": "\ud800"}), 400, "surrogate")
    assert_refused(server.send("POST", "/v1/completions", b"{"), 400, "not valid JSON")
    assert_refused(server.send("POST", "/v1/completions", b"[" * 10**5), 400, "too deeply")
