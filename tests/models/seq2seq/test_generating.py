"""Generating with encoder-decoders, and beam search with any model, against `transformers`."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import burnish as bn
from burnish import nn
from burnish._jit.call import Call
from burnish.models import _encoder_decoder
from burnish.models._families.t5 import _buckets
from burnish.models._tokenizer import TextStream

from ..families.rows.seq2seq import BART_SIZES, CLASSIFIER, T5_SIZES
from ..pretrained import tiny

KINDS = {
    "t5": ("T5ForConditionalGeneration", T5_SIZES),
    "bart": ("BartForConditionalGeneration", BART_SIZES),
    "gpt2": ("GPT2LMHeadModel", {}),
}
PROMPTS = [[5, 9, 33, 7], list(range(3, 43)), [11]]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    @functools.cache
    def pair(kind):
        folder, (architecture, sizes) = tmp_path_factory.mktemp(kind), KINDS[kind]
        theirs = tiny.write(folder, architecture, **sizes)
        return bn.models.load(folder), theirs, folder

    return pair


def expected(theirs, prompt, stop_tokens=None, **options):
    stops = stop_tokens or [theirs.config.eos_token_id]
    ids = torch.tensor([prompt])
    found = theirs.generate(
        ids, attention_mask=torch.ones_like(ids), eos_token_id=stops, pad_token_id=0, **options
    )
    new = found[0, 1 if theirs.config.is_encoder_decoder else len(prompt) :].tolist()
    return new[:-1] if new[-1] in stops else new


def likely_stops(ours):
    """Return tokens that the model often makes, so that beams end at many lengths."""
    replies = ours.generate(PROMPTS, max_new_tokens=8, no_repeat_ngram_size=1, stop_tokens=[])
    return sorted({replies[0][3], replies[1][5]})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "min_new_tokens": 4},
        {"num_beams": 3, "length_penalty": 3.0, "early_stopping": "never"},
        {"num_beams": 3, "length_penalty": -0.5, "repetition_penalty": 1.5},
    ],
    ids=lambda options: "-".join(map(str, options.values())) or "greedy",
)
def test_a_batch_gives_the_tokens_of_each_prompt_in_transformers(pairs, kind, options):
    ours, theirs, _ = pairs(kind)
    options = {"max_new_tokens": 12, "no_repeat_ngram_size": 2, **options}
    options["stop_tokens"] = likely_stops(ours)
    assert ours.generate(PROMPTS, **options) == [expected(theirs, p, **options) for p in PROMPTS]


def test_a_checkpoint_asks_for_beams_on_each_device(pairs, tmp_path, device):
    theirs = pairs("bart")[1]
    theirs.save_pretrained(tmp_path)
    recipe = {"num_beams": 4, "max_length": 14, "min_length": 6, "no_repeat_ngram_size": 2}
    recipe |= {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "suppress_tokens": [4, 8]}
    recipe |= {"decoder_start_token_id": 7, "length_penalty": 2.0, "eos_token_id": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(recipe))
    ours, theirs = bn.models.load(tmp_path, device=device), type(theirs).from_pretrained(tmp_path)
    wanted = expected(theirs, PROMPTS[0])
    assert wanted != expected(theirs, PROMPTS[0], num_beams=1)
    assert ours.generate(PROMPTS[0]) == wanted == list(ours.stream(PROMPTS[0]))


def test_beams_fork_beside_a_window(tmp_path):
    sizes = {"sliding_window": 8, "max_position_embeddings": 512}
    theirs = tiny.write(tmp_path, "MistralForCausalLM", **sizes)
    # The ring has 264 slots, so it comes round during the reply.
    prompt, options = [*tiny.TOKENS.ravel().tolist()] * 4, {"num_beams": 4, "max_new_tokens": 20}
    wanted = expected(theirs, prompt[:256], min_new_tokens=20, **options)
    assert bn.models.load(tmp_path).generate(prompt[:256], min_new_tokens=20, **options) == wanted


def test_beams_report_the_models_own_log_probabilities(pairs):
    ours, theirs, _ = pairs("t5")
    reply = ours.generate(PROMPTS[0], num_beams=3, max_new_tokens=6, top_logprobs=2)
    inputs = {"input_ids": [PROMPTS[0]], "decoder_input_ids": [[0, *reply.tokens[:-1]]]}
    scores = tiny.outputs(theirs, **inputs).logits[0].log_softmax(-1)
    tiny.assert_close(np.array(reply.logprobs), scores[range(len(scores)), reply.tokens])
    assert [list(each) for each in reply.top_logprobs] == scores.topk(2).indices.tolist()


def test_a_stop_string_ends_a_beam_as_a_stop_token_does(pairs):
    ours, theirs, folder = pairs("gpt2")
    stop, ours = ours.generate(PROMPTS[0], max_new_tokens=2)[1], bn.models.load(folder)
    ours.tokenizer = bn.models.Tokenizer(
        Tokenizer(models.BPE({f"<{i}>": i for i in range(50)}, []))
    )
    # With no reward for length, a beam that ends early wins.
    options = {"num_beams": 3, "max_new_tokens": 12, "length_penalty": 0.0}
    replies = ours.generate(PROMPTS, stop=f"<{stop}>", stop_tokens=[], **options)
    assert any(stop in reply for reply in replies)
    wanted = [expected(theirs, prompt, [stop], **options) for prompt in PROMPTS]
    assert [[token for token in reply if token != stop] for reply in replies] == wanted


def test_many_prompts_are_split_by_length_and_draw_the_same(pairs, monkeypatch):
    ours, prompts = pairs("t5")[0], [*PROMPTS, PROMPTS[0], PROMPTS[0]]
    options = {"max_new_tokens": 6, "temperature": 5.0, "seed": 1}
    together = ours.generate(prompts, **options)
    monkeypatch.setattr(_encoder_decoder, "_SEQUENCES", 2)
    assert ours.generate(prompts, **options) == together
    assert together[0] != together[3] != together[4]


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_new_lengths_need_no_new_trace(pairs, kind, monkeypatch):
    model = bn.models.load(pairs(kind)[2])
    model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 3}, [])))
    options = {"max_new_tokens": 4, "stop_tokens": []}
    for length in (5, 40, 6, 41, 7, 42):
        model.generate([3] * length, **options)
    monkeypatch.setattr(Call, "trace", None)
    assert len(model.generate([3] * 19, **options)) == 4


def test_a_model_in_training_generates_without_dropout(pairs):
    ours, _, folder = pairs("bart")
    model = bn.models.load(folder).train()
    assert model.generate(PROMPTS, max_new_tokens=6) == ours.generate(PROMPTS, max_new_tokens=6)
    assert model.training


def test_training_skips_layers_as_the_config_says():
    sizes = BART_SIZES | {"dropout": 0.0, "encoder_layerdrop": 1.0}
    model = bn.models.BART(sizes)
    embedded = model.model.encoder._embedded(tiny.TOKENS)
    tiny.assert_close(model.encode(tiny.TOKENS), embedded)
    assert not np.allclose(model.eval().encode(tiny.TOKENS), embedded, atol=1e-2)


def test_shift_right_gives_the_loss_of_transformers(pairs):
    ours, theirs, _ = pairs("bart")
    targets = np.array([[4, 9, 2, -100], [7, 7, 8, 2], [2, -100, -100, -100]])
    logits = ours(tiny.TOKENS, None, ours.shift_right(targets))
    loss = nn.functional.cross_entropy(logits.reshape(-1, 50), targets.reshape(-1))
    tiny.assert_close(loss, tiny.outputs(theirs, tiny.TOKENS, labels=targets).loss)


@pytest.mark.parametrize(("count", "far"), [(16, 128), (32, 128), (8, 16), (32, 256), (6, 81)])
def test_each_distance_has_the_bucket_of_transformers(count, far):
    bucket = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    assert list(_buckets(count, far)) == bucket(-torch.arange(far + 1), False, count, far).tolist()


def test_t5_keeps_a_head_of_its_own_through_both_libraries(tmp_path):
    theirs = tiny.build("T5ForConditionalGeneration", **T5_SIZES, tie_word_embeddings=False)
    theirs.lm_head.weight = torch.nn.Parameter(torch.randn(50, 32))
    theirs.save_pretrained(tmp_path / "theirs")
    inputs = {"input_ids": tiny.TOKENS, "decoder_input_ids": tiny.TOKENS}
    ours, wanted = bn.models.load(tmp_path / "theirs"), tiny.outputs(theirs, **inputs).logits
    tiny.assert_close(ours(tiny.TOKENS, None, tiny.TOKENS), wanted)
    bn.models.save(tmp_path / "ours", ours)
    again = type(theirs).from_pretrained(tmp_path / "ours")
    tiny.assert_close(tiny.outputs(again, **inputs).logits, wanted)


def test_bart_classifies_texts_and_pairs_from_its_older_files(tmp_path):
    theirs = CLASSIFIER.write(tmp_path)
    names = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        "<mask>",
        *"abc\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}",
    ]
    (tmp_path / "vocab.json").write_text(json.dumps({name: i for i, name in enumerate(names)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    tokenizer, texts = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        [("ab c", "ba"), ("c",)],
    )
    found = bn.models.load(tmp_path).classify([texts[0], *texts[1]])
    for text, scores in zip(texts, found, strict=True):
        wanted = tiny.outputs(theirs, [tokenizer(*text).input_ids]).logits[0].softmax(-1)
        tiny.assert_close(np.array([scores[f"LABEL_{i}"] for i in range(3)]), wanted)


def test_a_stream_cleans_up_spaces_as_decode_does():
    pieces = ["_", "_do", "_n", "'", "t", ".", "_it", "s", "_re"]
    backend = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}))
    backend.decoder = decoders.Metaspace("_")
    tokenizer = bn.models.Tokenizer(backend)
    tokenizer.clean_up_tokenization_spaces = True
    for ids in np.random.default_rng(0).integers(0, len(pieces), (300, 10)).tolist():
        stream = TextStream(tokenizer)
        assert "".join(map(stream.push, ids)) + stream.rest() == tokenizer.decode(ids)


def test_bad_input_is_named(pairs):
    bart = pairs("bart")[0]
    with pytest.raises(bn.ShapeError, match=r"prompt 1: .* 65 tokens.* encoder takes 64"):
        bart.generate([[3], [3] * 65])
    with pytest.raises(bn.ShapeError, match=r"decoder tokens with the batch \(3,\)"):
        bart(tiny.TOKENS, None, tiny.TOKENS[:1])
    with pytest.raises(bn.ArgumentError, match="allow some token"):
        bart.generate([3], num_beams=2, generation_config={"suppress_tokens": list(range(50))})
    with pytest.raises(bn.ArgumentError, match="a head that classifies"):
        bart.classify("text")
    with pytest.raises(bn.FormatError, match="feed_forward_proj"):
        bn.models.T5(T5_SIZES | {"feed_forward_proj": "gated-cube"})
    broken = bart.clone()
    broken.final_logits_bias = bn.full((1, 50), np.nan)
    with pytest.raises(bn.ArgumentError, match="finite logits, got nan"):
        broken.generate([3], num_beams=2, max_new_tokens=3)
