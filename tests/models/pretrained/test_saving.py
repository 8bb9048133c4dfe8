"""A saved folder holds all that was loaded, and nothing of the model that was there before."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import burnish as bn
from burnish import nn
from burnish.models import _folder

from .tiny import IMAGES, SIZES, TOKENS, assert_close, build, input_for, outputs, write

MODULES = [{"path": path, "type": kind} for path, kind in [("", "T"), ("1_Pooling", "m.Pooling")]]
COMPANIONS = {
    "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nA\n",
    "tokenizer_config.json": '{"do_lower_case": false}',
    "generation_config.json": '{"temperature": 0.6, "do_sample": true, "eos_token_id": 9}',
    "preprocessor_config.json": '{"size": 8}',
    "modules.json": json.dumps([*MODULES, {"path": "2_Dense", "type": "m.Dense"}]),
    "sentence_bert_config.json": '{"max_seq_length": 16}',
    "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "weights",
}
OWN = {"README.md": "mine", "optimizer.safetensors": "mine", "1_Pooling/notes.txt": "mine"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def content(folder):
    files = filter(os.path.isfile, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def folder(tmp_path):
    """A classifier in shards, with files of each kind beside it."""
    options = {"id2label": {0: "no", 1: "yes"}, "problem_type": "multi_label_classification"}
    model = build("BertForSequenceClassification", **options)
    model.save_pretrained(tmp_path / "model", max_shard_size="50KB")
    put(tmp_path / "model", COMPANIONS | OWN)
    return tmp_path / "model"


def test_what_was_loaded_is_written_back(folder, tmp_path):
    model, before = bn.models.load(folder), transformers.AutoConfig.from_pretrained(folder)
    shutil.rmtree(folder)
    bn.models.save(folder, model.clone())
    saved = content(folder)
    assert saved.keys() == {*COMPANIONS, "config.json", "model.safetensors"}
    assert {name: saved[name].decode() for name in COMPANIONS} == COMPANIONS
    assert transformers.AutoConfig.from_pretrained(folder).to_dict() == before.to_dict()


def test_a_tokenizer_that_cannot_be_run_is_written_back_too(tmp_path):
    write(tmp_path, "LlamaForCausalLM")
    put(tmp_path, {"tokenizer.model": "pieces", "tokenizer_config.json": "{}"})
    bn.models.save(tmp_path, model := bn.models.load(tmp_path))
    assert model.tokenizer is None and (tmp_path / "tokenizer.model").read_text() == "pieces"


def test_the_heads_of_pretraining_are_written_back(tmp_path):
    theirs = write(tmp_path, "BertForPreTraining")
    bn.models.save(tmp_path, bn.models.load(tmp_path))
    saved = transformers.AutoModelForPreTraining.from_pretrained(tmp_path)
    for got, expected in zip(*(outputs(m, TOKENS).values() for m in (saved, theirs)), strict=True):
        assert_close(got, expected)


def test_half_weights_stay_half_until_they_are_trained(tmp_path):
    build("GPT2LMHeadModel").bfloat16().save_pretrained(tmp_path)
    model = bn.models.load(tmp_path)
    for dtype in (torch.bfloat16, torch.float32):
        bn.models.save(tmp_path, model)
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == dtype
        assert bn.models.load(tmp_path)(TOKENS).tobytes() == model(TOKENS).tobytes()
        model.transformer.ln_f.bias.assign(0.123456)


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "ResNetForImageClassification"])
def test_transformers_reads_packed_halves(architecture, tmp_path):
    theirs, x = write(tmp_path, architecture), input_for(architecture)
    bn.models.save(tmp_path, model := bn.quantize(bn.models.load(tmp_path), "float16"))
    assert_close(model(x), outputs(type(theirs).from_pretrained(tmp_path), x)[0])
    assert bn.models.load(tmp_path)(x).tobytes() == model(x).tobytes()


def test_transformers_refuses_what_it_would_fill_with_random_weights(folder):
    unpooled = bn.models.load(folder)
    quantized, unpooled.pooler = bn.quantize(unpooled, "q8_0"), None
    for model, why in [(quantized, "quantized"), (unpooled, "no pooler")]:
        bn.models.save(folder, model)
        assert bn.models.load(folder)(TOKENS).tobytes() == model(TOKENS).tobytes()
        with pytest.raises(ValueError, match=f"only Burnish.*{why}"):
            transformers.BertForSequenceClassification.from_pretrained(folder)


def test_a_new_model_inherits_nothing_and_the_users_files_stay(folder):
    put(folder, {"adapter_config.json": "{}", "additional_chat_templates/rag.jinja": "old"})
    (folder / "config.json").chmod(0o600)
    bn.models.save(folder, bn.models.GPT2(SIZES["gpt2"]))
    assert content(folder).keys() == {*OWN, "config.json", "model.safetensors"}
    assert not (folder / "2_Dense").exists()
    assert os.name == "nt" or (folder / "config.json").stat().st_mode & 0o777 == 0o600


def test_a_tokenizer_that_was_saved_ahead_of_its_model_stays(folder, tmp_path):
    bn.models.load(folder).tokenizer.save(tmp_path / "new")
    bn.models.save(tmp_path / "new", bn.models.BERT(SIZES["bert"]))
    assert bn.models.load(tmp_path / "new").tokenizer.encode("A") == [2, 6, 3]


def test_names_and_task_belong_to_the_head(folder):
    def saved():
        bn.models.save(folder, model)
        config = transformers.AutoConfig.from_pretrained(folder)
        assert list(config.id2label.values()) == bn.models.load(folder).labels == model.labels
        return model.labels, config.problem_type

    model = bn.models.load(folder)
    model.classifier = old = model.classifier.clone()
    assert saved() == (["no", "yes"], "multi_label_classification")
    model.classifier = nn.Linear(32, 2)
    assert saved() == (["LABEL_0", "LABEL_1"], None) and not (folder / "modules.json").exists()
    model.labels = ["ham", "spam"]
    assert saved() == (["ham", "spam"], None)
    model.classifier = nn.Sequential(nn.Dropout(), old).eval()
    assert saved() == (["no", "yes"], "multi_label_classification")
    assert_close(bn.models.load(folder)(TOKENS), model(TOKENS))
    with pytest.raises(bn.ArgumentError, match="2 classes, got 1"):
        model.labels = ["one"]


def test_text_labels_mean_the_same_to_fit_and_to_the_saved_config(folder, tmp_path):
    def fit(model, labels, epochs=1, **options):
        options |= {"optimizer": bn.optim.SGD(model, lr=0.1), "verbose": False}
        bn.random.seed(0)
        bn.train.fit(model, (TOKENS, labels), loss="cross_entropy", epochs=epochs, **options)
        return model

    def loaded():
        model = bn.models.load(folder)
        model.labels = ["yes", "no"]
        return model

    by_name = fit(loaded(), np.array(["yes", "no", "no"]))
    assert_close(by_name(TOKENS), fit(loaded(), np.array([0, 1, 1]))(TOKENS))
    for epochs in (1, 2):
        model = fit(loaded(), np.array(["b", "a", "a"]), epochs, checkpoint=tmp_path / "run")
    bn.models.save(folder, model)
    assert transformers.AutoConfig.from_pretrained(folder).id2label == {0: "a", 1: "b"}
    assert bn.train.schema(bn.models.load(folder)).labels == ["a", "b"]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("kind", "place", "value", "mention"),
    [
        ("ResNet", "classifier", nn.Sequential(nn.Tanh(), nn.Linear(32, 2)), "Tanh"),
        ("ResNet", "classifier", nn.Softmax(-1), "missing 'classifier"),
        ("ResNet", "resnet.embedder.pooler", nn.AvgPool2d(3, 2, 1), "AvgPool2d"),
        ("ResNet", "resnet.embedder.pooler.stride", 1, "stride"),
        ("BERT", "pooler.activation", nn.Identity(), "Tanh"),
        ("BERT", "pooler.dense", Doubled(32, 32), "Doubled"),
        ("GPT2", "transformer.ln_f.eps", 0.5, "eps"),
        ("Llama", "forward", print, "code of its own"),
    ],
)
def test_a_change_that_a_config_cannot_describe_raises(kind, place, value, mention, tmp_path):
    model = getattr(bn.models, kind)(SIZES[kind.lower()])
    parent, _, name = place.rpartition(".")
    setattr(dict(model.named_modules())[parent], name, value)
    for path in ["model", "model.gguf"][: 1 + hasattr(model, "lm_head")]:
        with pytest.raises(bn.ArgumentError, match=rf"bn\.save.*{mention}"):
            bn.models.save(tmp_path / path, model)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_save_that_fails_or_is_killed_at_any_step_leaves_the_old_model(folder, monkeypatch):
    old, before, replace = bn.models.load(folder)(TOKENS).tobytes(), content(folder), os.replace
    new, killed = bn.models.ResNet(SIZES["resnet"]).eval(), folder.with_name("killed")
    for step in itertools.count():
        calls = itertools.count()

        def fail(*paths, step=step, calls=calls):
            if next(calls) == step:
                shutil.copytree(folder, killed)
                raise OSError(28, "No space left on device")
            replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", fail)
            try:
                bn.models.save(folder, new)
                break
            except bn.FileError as error:
                assert "No space" in str(error)
        assert content(folder) == before
        left = bn.models.load(killed)
        assert left(TOKENS).tobytes() == old and left.tokenizer.encode("A") == [2, 6, 3]
        bn.models.save(killed, new)
        assert content(killed).keys() == {*OWN, "config.json", "model.safetensors"}
        assert not list(killed.glob(".*"))
        shutil.rmtree(killed)
    assert step > len(COMPANIONS)
    assert_close(bn.models.load(folder)(IMAGES), new(IMAGES))


def test_saves_into_one_folder_take_turns(tmp_path):
    models = [bn.models.GPT2(SIZES["gpt2"] | {"n_inner": 8 * n}).eval() for n in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: bn.models.save(tmp_path, model), models * 2))
    assert bn.models.load(tmp_path)(TOKENS).tobytes() in [m(TOKENS).tobytes() for m in models]
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_a_load_does_not_mix_two_saves(tmp_path, monkeypatch):
    first, second = (bn.models.GPT2(SIZES["gpt2"] | {"n_head": n}) for n in (2, 4))
    bn.models.save(tmp_path, first)
    parse = _folder.parse_json

    def parse_then_save(*arguments):
        monkeypatch.undo()
        bn.models.save(tmp_path, second)
        return parse(*arguments)

    monkeypatch.setattr(_folder, "parse_json", parse_then_save)
    with pytest.raises(bn.FileError, match="written to while it was read"):
        bn.models.load(tmp_path)


def test_names_in_files_do_not_lead_out_of_the_folder(folder):
    put(folder.parent, {"outside/config.json": "mine"})
    put(folder, {"modules.json": '[{"path": "../outside"}]'})
    with pytest.raises(bn.FormatError, match=r"modules\.json.*in its folder"):
        bn.models.load(folder)
    bn.models.save(folder, model := bn.models.GPT2(SIZES["gpt2"]))
    put(folder, {".burnish-save/journal.json": '{"old": [], "new": ["../outside/config.json"]}'})
    with pytest.raises(bn.FormatError, match=r"journal\.json"):
        bn.models.save(folder, model)
    assert (folder.parent / "outside" / "config.json").read_text() == "mine"
