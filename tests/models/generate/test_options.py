"""Penalties, a checkpoint's own settings, stop strings and log-probabilities."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import burnish as bn
from burnish.models._options import read_options

from .conftest import byte_tokenizer, greedy

PROMPTS = [[7, 7, 9, 7, 7, 200, 31], [5]]


@pytest.fixture
def with_recipe(llama, tmp_path):
    """Return a function that loads the model with a generation config."""

    def load(recipe, name="generation_config.json"):
        shutil.copytree(llama.folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").unlink()
        old = json.loads((tmp_path / name).read_text()) if (tmp_path / name).exists() else {}
        (tmp_path / name).write_text(json.dumps(old | recipe))
        model = bn.models.load(tmp_path)
        model.tokenizer = byte_tokenizer()
        return model

    return load


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1},
    ],
)
def test_repetition_as_in_transformers(llama, options, device):
    expected = [greedy(llama.theirs, prompt, 40, **options) for prompt in PROMPTS]
    assert expected != [llama.expected(prompt, 40) for prompt in PROMPTS]
    assert llama.load(device=device).generate(PROMPTS, max_new_tokens=40, **options) == expected


@pytest.mark.parametrize(("presence", "frequency"), [(2.0, 0.0), (-3.0, 0.7)])
def test_presence_and_frequency_count_only_the_reply(llama, presence, frequency):
    prompt = [*PROMPTS[0], *llama.expected(PROMPTS[0], 20)]

    def penalized(ids, scores):
        counts = torch.bincount(ids[0, len(prompt) :], minlength=256)
        return scores - presence * (counts > 0) - frequency * counts

    expected = greedy(llama.theirs, prompt, 40, logits_processor=[penalized])
    options = {"presence_penalty": presence, "frequency_penalty": frequency}
    assert llama.ours.generate(prompt, max_new_tokens=40, **options) == expected
    assert expected != llama.expected(prompt, 40)


def recipes(plain):
    """Each changes the tokens `plain`, which follow the last prompt."""
    yield {"repetition_penalty": 0.4, "max_new_tokens": 12}
    yield {"eos_token_id": plain[2], "min_length": 6, "max_length": 14}
    yield {"eos_token_id": plain[2], "min_new_tokens": 3, "max_new_tokens": 12}
    yield {"eos_token_id": 3, "forced_bos_token_id": 4, "forced_eos_token_id": 3, "max_length": 11}
    yield {"suppress_tokens": plain[3:5], "begin_suppress_tokens": plain[:1], "max_new_tokens": 9}
    yield {"bad_words_ids": [plain[1:4], plain[6:7]], "max_new_tokens": 12}


@pytest.mark.parametrize("index", range(6))
def test_a_checkpoints_settings_mean_what_they_do_in_transformers(
    llama, with_recipe, index, tmp_path
):
    plain = llama.expected(PROMPTS[-1], 12)
    recipe = list(recipes(plain))[index]
    ours, theirs = with_recipe(recipe), transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    expected = []
    for prompt in PROMPTS:
        ids = theirs.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
        expected.append(ids[:-1] if ids[-1] == recipe.get("eos_token_id") else ids)
    assert ours.generate(PROMPTS) == expected and expected[-1] != plain[: len(expected[-1])]
    assert ours.generate([5], max_new_tokens=12, generation_config={}, stop_tokens=[]) == plain


def test_the_caller_comes_before_the_checkpoint_whose_config_may_hold_the_settings(
    llama, with_recipe
):
    model = with_recipe({"repetition_penalty": 0.4, "max_new_tokens": 9}, "config.json")
    assert model.generate([5]) == greedy(llama.theirs, [5], 9, repetition_penalty=0.4)
    assert model.generate([5], repetition_penalty=1, max_new_tokens=11) == llama.expected([5], 11)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (0, None, 1, 4)),
        ({"do_sample": True}, (0.6, 50, 0.9, 1)),
        ({"top_k": 5}, (0.6, 5, 0.9, 1)),
        ({"temperature": 2}, (2, None, 0.9, 1)),
        ({"do_sample": True, "temperature": 0}, (0, None, 1, 4)),
        ({"do_sample": False, "top_p": 0.5}, (0, None, 1, 4)),
    ],
)
def test_only_the_call_turns_sampling_on(llama, given, expected):
    recipe = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "num_beams": 4}
    got = read_options("test", llama.ours, given | {"generation_config": recipe})
    assert (got.temperature, got.top_k, got.top_p, got.num_beams) == expected


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ({"sequence_bias": [[[1], 2.0]]}, {}),
        ({"typical_p": 0.5}, {"top_k": 3}),
        ({"repetition_penalty": "high"}, {}),
        ({"suppress_tokens": [256]}, {}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(with_recipe, recipe, options):
    model = with_recipe(recipe)
    with pytest.raises(bn.FormatError, match=f"{next(iter(recipe))}.*generation_config={{}}"):
        model.generate([5], **options)
    assert len(model.generate([5], max_new_tokens=2, generation_config={}, **options)) == 2


def test_stop_strings_end_their_own_row_and_never_show(llama):
    model, prompts = llama.ours, ["naïve", "€"]
    first, second = model.generate(prompts, max_new_tokens=60)
    at = next(i for i in range(9, 40) if first[i : i + 3] not in first[: i + 2] + second)
    # The others only begin to match, one of them as the reply ends.
    stops = [first[2:5] + "\0\0", first[at : at + 3], second[-2:] + "\0\0"]
    assert model.generate(prompts, max_new_tokens=60, stop=stops) == [first[:at], second]
    pieces = list(model.stream(prompts[0], max_new_tokens=60, stop=stops[1]))
    assert len(pieces) > 2 and all(pieces) and "".join(pieces) == first[:at]
    ids = model.generate(model.tokenizer.encode(prompts[0]), max_new_tokens=60, stop=stops[1])
    assert model.tokenizer.decode(ids).startswith(first[: at + 3]) and len(ids) < 60


def test_a_stop_string_may_be_a_special_token(llama):
    model, expected = llama.load(), llama.expected([5], 6)
    marker = model.tokenizer.backend.id_to_token(expected[-1])
    model.tokenizer.backend.add_special_tokens([marker])
    assert model.generate([5], stop=marker) == expected[: expected.index(expected[-1])]


def test_log_probabilities_are_the_models_own(llama, device):
    model = llama.load(device=device)
    options = {"max_new_tokens": 6, "temperature": 2.0, "repetition_penalty": 2.0, "seed": 0}
    replies = model.generate(PROMPTS, top_logprobs=3, **options)
    assert [reply.tokens for reply in replies] == model.generate(PROMPTS, **options)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        with torch.no_grad():
            logits = llama.theirs(torch.tensor([prompt + reply.tokens])).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        np.testing.assert_allclose(reply.logprobs, expected[range(6), reply.tokens], atol=2e-4)
        values, ids = expected.topk(3)
        assert [list(top) for top in reply.top_logprobs] == ids.tolist()
        np.testing.assert_allclose(
            [[*top.values()] for top in reply.top_logprobs], values, atol=2e-4
        )
        assert (reply.text, reply.finish_reason) == (model.tokenizer.decode(reply.tokens), "length")


def test_a_stream_of_scored_pieces_says_why_it_ends(llama):
    *tokens, stop = llama.expected([5], 3)
    pieces = list(llama.ours.stream([5], logprobs=True, stop_tokens=[stop]))
    assert [piece.tokens for piece in pieces] == [tokens[:1], tokens[1:], []]
    assert [piece.finish_reason for piece in pieces] == [None, None, "stop"]
    assert pieces[0].top_logprobs == [{}] and pieces[0].logprobs[0] < 0


def test_no_logits_leave_their_device(llama, device, monkeypatch):
    model, sizes = llama.load(device=device), []

    def noted(read):
        return lambda x, *args, **options: sizes.append(x.size) or read(x, *args, **options)

    for name in ("tolist", "numpy", "to", "__array__"):
        monkeypatch.setattr(bn.Tensor, name, noted(getattr(bn.Tensor, name)))
    model.generate(PROMPTS, max_new_tokens=3, top_p=0.5, presence_penalty=1, top_logprobs=4)
    assert max(sizes) == len(PROMPTS) * 4


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"min_p": 2}, bn.ArgumentError),
        ({"repetition_penalty": 0}, bn.ArgumentError),
        ({"presence_penalty": float("nan")}, bn.ArgumentError),
        ({"frequency_penalty": "1"}, TypeError),
        ({"stop": ""}, bn.ArgumentError),
        ({"stop": [3]}, TypeError),
        ({"logprobs": 5}, TypeError),
        ({"top_logprobs": -1}, bn.ArgumentError),
        ({"num_beams": 2, "top_k": 3}, bn.ArgumentError),
        ({"generation_config": "file.json"}, TypeError),
    ],
)
def test_a_bad_option_is_named(llama, options, error):
    with pytest.raises(error, match=f"^stream: .*{next(iter(options))}"):
        llama.ours.stream("a", **options)
