"""`embed` and its command, against sentence-transformers."""

import io
import itertools
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import burnish as bn
from burnish._cli import main
from burnish._jit.call import Call
from burnish.models._jobs import batching, progress

from ..pretrained.tiny import assert_close, outputs
from .texts import LONG, TEXTS, put, write

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def save(folder, *after, architecture="BertModel", tokenizer=None, **options):
    write(folder / "body", architecture, tokenizer)
    body = modules.Transformer(str(folder / "body"))
    SentenceTransformer(modules=[body, *after], device="cpu", **options).save(
        str(folder / "whole"), create_model_card=False
    )
    return folder / "whole"


def both(folder):
    return bn.models.load(folder), SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    layers = [modules.Dense(32, 16), modules.Dropout(), modules.LayerNorm(16)]
    layers += [modules.Dense(16, 8, False, torch.nn.GELU(), use_residual=True), modules.Normalize()]
    prompts = {"query": "the cat: ", "passage": "sat "}
    options = {"prompts": prompts, "default_prompt_name": "passage"}
    return save(tmp_path_factory.mktemp("embedder"), modules.Pooling(32), *layers, **options)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_modules_and_prompts_on_each_device_and_after_saving(folder, device, tmp_path):
    ours, theirs = both(folder)
    ours, texts = ours.to(device), [*TEXTS, LONG]
    vectors = bn.models.embed(ours, texts)
    assert vectors.device == bn.Device(device)
    assert_close(vectors, theirs.encode(texts))
    assert_close(ours.embed(LONG, prompt_name="query"), theirs.encode(LONG, prompt_name="query"))
    bn.models.save(tmp_path / "saved", ours)
    assert_close(vectors, both(tmp_path / "saved")[1].encode(texts))


def test_options_and_kinds_of_collections(folder):
    ours, theirs = both(folder)
    expected = theirs.encode(TEXTS, prompt="", truncate_dim=5, normalize_embeddings=True)
    for texts in (TEXTS, iter(TEXTS), np.array(TEXTS), pd.Series(TEXTS, index=TEXTS[::-1])):
        got = ours.embed(texts, prompt="", truncate_dim=5, normalize=True, batch_size=4)
        assert_close(got, expected)
    assert_close(ours.embed(TEXTS * 40), np.tile(theirs.encode(TEXTS), (40, 1)))
    assert ours.embed([]).shape == (0, 8)


@pytest.mark.parametrize("modes", [MODES, ["cls"]])
@pytest.mark.parametrize("includes_prompt", [True, False])
def test_each_pooling_with_and_without_the_prompt(modes, includes_prompt, tmp_path):
    ours, theirs = both(save(tmp_path, modules.Pooling(32, modes, includes_prompt)))
    for texts in (TEXTS, TEXTS[2]):
        assert_close(ours.embed(texts, prompt="the cat "), theirs.encode(texts, prompt="the cat "))


@pytest.mark.parametrize("stem", ["DistilBert", "Roberta", "MPNet", "ModernBert"])
def test_each_family_packs_and_needs_no_recipe(stem, tmp_path):
    ours, theirs = both(save(tmp_path, modules.Pooling(32, "cls"), architecture=f"{stem}Model"))
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    ours, theirs = both(tmp_path / "body")
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    with pytest.raises(bn.ShapeError, match=r"index 1 has 92 tokens.*truncation=True"):
        ours.embed(["a", LONG])
    assert_close(ours.embed(LONG, truncation=True), theirs.encode(LONG))


def test_the_older_files_with_a_limit_and_lower_case(tmp_path):
    write(tmp_path, "BertModel", {"do_lower_case": False})
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    listing = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    put(tmp_path, "modules.json", listing)
    flags = {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "max_tokens", "cls_token")}
    put(tmp_path, "1_Pooling/config.json", {"word_embedding_dimension": 32, **flags})
    put(tmp_path, "sentence_bert_config.json", {"max_seq_length": 12, "do_lower_case": True})
    ours, theirs = both(tmp_path)
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    with pytest.raises(bn.ShapeError, match="takes 64"):
        ours.embed(LONG, truncation=False)


def test_a_model_in_training_is_run_without_dropout_and_stays_so(folder):
    ours, theirs = both(folder)
    assert_close(ours.train().embed(TEXTS), theirs.encode(TEXTS))
    assert all(module.training for module in ours.modules())
    assert ours.to(bn.bfloat16).embed(TEXTS).dtype == bn.float32


@pytest.mark.parametrize("stem", ["Bert", "DistilBert", "Roberta", "MPNet", "ModernBert"])
def test_new_lengths_run_no_python(stem, tmp_path, monkeypatch):
    write(tmp_path, f"{stem}ForSequenceClassification")
    model = bn.models.load(tmp_path)

    def run(texts):
        for job in (model.embed, model.classify):
            job(texts), job(texts[-1])

    for count in range(3, 7):
        run(TEXTS[:count])
    monkeypatch.setattr(Call, "trace", None)
    run(TEXTS[1:])
    monkeypatch.undo()
    assert bn.jit(model).explain(np.ones((1, 3), int)).startswith("python: not run again")


@pytest.mark.parametrize(
    ("file", "changes", "mention"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling/config.json"),
        ("2_Dense/model.safetensors", None, "lacks 2_Dense/model.safetensors"),
        ("2_Dense/config.json", {"out_features": 3}, "2_Dense/model.safetensors is damaged"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "activation_function"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "a"}, "default_prompt_name"),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": 0.5}}, "do_lower_case"),
    ],
)
def test_a_recipe_that_cannot_be_followed_raises(folder, file, changes, mention):
    if changes is None:
        (folder / file).unlink()
    else:
        put(folder, file, json.loads((folder / file).read_text()) | changes)
    with pytest.raises(bn.FormatError, match=mention):
        bn.models.load(folder).embed("a")


def test_an_unknown_module_raises(folder):
    listing = (folder / "modules.json").read_text().replace(".LayerNorm", ".CNN")
    (folder / "modules.json").write_text(listing)
    with pytest.raises(bn.FormatError, match="CNN"):
        bn.models.load(folder).embed("a")


def test_bad_input(folder):
    model = bn.models.load(folder)
    for given, mention in [
        (["a", float("nan")], "index 1, got float nan"),
        (pd.DataFrame({"text": ["a"]}), "DataFrame"),
        ({"a", "b"}, "set"),
        (b"a", "bytes"),
    ]:
        with pytest.raises(TypeError, match=mention):
            model.embed(given)
    with pytest.raises(bn.ArgumentError, match=r"'passage'.*not 'title'"):
        model.embed("a", prompt_name="title")
    with pytest.raises(TypeError, match=r"bn\.models\.load"):
        bn.models.embed(str(folder), "a")
    with pytest.raises(bn.TraceError, match="outside jit"):
        bn.jit(lambda: model.embed("a"))()
    model.tokenizer = None
    with pytest.raises(bn.ArgumentError, match="no tokenizer"):
        model.embed("a")


def test_batches_hold_little_padding():
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 2000).astype(int).clip(1, 512).tolist()
    batches = list(batching.by_length(lengths, bn.Device("cpu")))
    assert sorted(itertools.chain(*batches)) == list(range(2000))
    padded = sum(len(batch) * max(lengths[i] for i in batch) for batch in batches)
    assert padded < 1.03 * sum(lengths) and len(batches) < 120


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_long_work_shows_progress(folder, is_terminal, capsys, monkeypatch):
    model = bn.models.load(folder)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for seconds, verbose in [(1e9, True), (0, False), (0, True)]:
        monkeypatch.setattr(progress, "BAR_SECONDS", seconds)
        monkeypatch.setattr(progress, "LINE_SECONDS", seconds)
        model.embed(TEXTS, batch_size=2, verbose=verbose)
        out, err = capsys.readouterr()
        assert (out, "embed" in err) == ("", verbose and not seconds)


def test_the_command(folder, tmp_path, capsys, monkeypatch):
    theirs, output = both(folder)[1], tmp_path / "vectors.npy"
    assert main(["embed", str(folder), *TEXTS[1:3], "--prompt-name", "query"]) == 0
    printed = np.array([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert_close(printed, theirs.encode(TEXTS[1:3], prompt_name="query"))

    saved_on_windows = "".join(f"{text}\r\n" for text in TEXTS).encode("utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved_on_windows), "utf-8"))
    assert main(["embed", str(folder), "-o", str(output)]) == 0
    assert_close(np.load(output), theirs.encode(TEXTS))
    for flags, mention in [(["-o", "absent/a.npy"], "no folder"), (["--images"], "no images")]:
        assert main(["embed", str(folder), "a", *flags]) == 1
        assert mention in capsys.readouterr().err


@pytest.mark.slow
def test_a_published_model():
    ours, theirs = both("sentence-transformers/all-MiniLM-L6-v2")
    assert_close(ours.embed([*TEXTS, LONG * 4]), theirs.encode([*TEXTS, LONG * 4]), 1e-3)


def test_the_command_drops_carriage_returns_that_a_tokenizer_would_read(tmp_path, monkeypatch):
    write(tmp_path, "BertModel")
    vocabulary = {"a": 5, "b": 6, "\r": 7, "[PAD]": 0}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    tokenizer.save_pretrained(tmp_path)
    # As on Linux and macOS, this standard input leaves line ends as they are.
    lines = io.TextIOWrapper(io.BytesIO(b"ab\r\nb\r\n"), "utf-8", newline="\n")
    monkeypatch.setattr(sys, "stdin", lines)
    assert main(["embed", str(tmp_path), "-o", str(tmp_path / "vectors.npy")]) == 0
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    expected = [outputs(theirs, [ids])[0][0].mean(0) for ids in ([5, 6], [6])]
    assert_close(np.load(tmp_path / "vectors.npy"), torch.stack(expected))


def test_columns_of_arrow_and_of_numpys_strings(folder):
    ours, theirs = both(folder)
    columns = [pa.array(TEXTS), pa.chunked_array([TEXTS[:2], TEXTS[2:]])]
    for column in (*columns, np.array(TEXTS, "T")):
        assert_close(ours.embed(column), theirs.encode(TEXTS))
