"""The examples that use pretrained models."""

import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from tokenizers import Tokenizer, models, pre_tokenizers

import burnish as bn

from .tiny import write

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script, and returns its globals and the lines that it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return names, capsys.readouterr().out.splitlines()

    return run


def test_classify_image(run, tmp_path):
    theirs = write(tmp_path, "ResNetForImageClassification", id2label=dict(enumerate("abcde")))
    photo = Image.fromarray(load_sample_image("flower.jpg"))
    photo.save(tmp_path / "flower.png")
    processor = transformers.ConvNextImageProcessorPil(size=64)
    processor.save_pretrained(tmp_path)
    _, lines = run("classify_image.py", tmp_path / "flower.png", "--model", tmp_path)

    pixels = processor(photo, return_tensors="pt").pixel_values
    best = theirs(pixels).logits[0].softmax(0).topk(3)
    assert [line.split()[1] for line in lines] == ["abcde"[index] for index in best.indices]
    assert float(lines[0].split("%")[0]) == pytest.approx(100 * best.values[0].item(), abs=0.06)


def test_embed_sentences(run):
    question = "When can I catch a ride home tonight?"
    names, lines = run("embed_sentences.py", question)
    tokenizer = transformers.AutoTokenizer.from_pretrained(names["MODEL"])
    theirs = transformers.AutoModel.from_pretrained(names["MODEL"])

    def embed(text):
        return theirs(**tokenizer(text, return_tensors="pt"))[0][0].mean(0)

    assert "train" in lines[0] and len(lines) == 4
    for cosine, sentence in (line.split(maxsplit=1) for line in lines):
        expected = torch.cosine_similarity(embed(question), embed(sentence), 0).item()
        assert float(cosine) == pytest.approx(expected, abs=6e-4)


def test_chat_remembers(run, monkeypatch):
    turns = "What is the capital of France?\nAnd of Italy?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(turns))
    _, first, second, _ = "\n".join(run("chat.py")[1]).split("> ")
    assert "Paris" in first and "Rome" in second


def test_fine_tune_lora_learns_its_facts(run, tmp_path):
    facts = runpy.run_path(str(EXAMPLES / "fine_tune_lora.py"))["FACTS"]
    words = dict.fromkeys(
        ["<pad>", "<reply>", "<end>", *" ".join([*facts, *facts.values()]).split()]
    )
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    write(tmp_path, "LlamaForCausalLM", vocab_size=len(words), num_hidden_layers=1)
    bn.models.Tokenizer(backend, chat_template="{{ messages[0].content }} <reply>").save(tmp_path)

    options = "--model", tmp_path, "--epochs", 60, "--lr", 0.01, "--save", tmp_path / "tuned"
    names, lines = run("fine_tune_lora.py", *options)
    assert lines[-3:] == [f"{question} {answer}" for question, answer in facts.items()]
    tuned = bn.models.load(tmp_path / "tuned")
    assert tuned.generate([names["chat"](question) for question in facts]) == list(facts.values())
