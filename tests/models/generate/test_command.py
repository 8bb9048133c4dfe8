"""`burnish generate` and `burnish chat`, and a real model against `transformers`."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import burnish as bn
from burnish._cli import main
from burnish.models._engine import Engine

from .conftest import SMOL, greedy

LONG = "A line that leaves no room for the turns before it. " * 7 + "Does it?"
FIGURES = r"(\d+) prompt tokens, (\d+) new tokens in [\d.]+ s, [\d.]+ tokens/s\n"


@pytest.mark.slow
def test_a_real_model_gives_the_same_50_tokens_and_the_same_answer(capsys, monkeypatch):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ours = bn.models.load(SMOL, dtype=bn.float32)
    prompt = tokenizer.encode("Once upon a time,")
    assert ours.generate(prompt, max_new_tokens=50, stop_tokens=[]) == greedy(theirs, prompt, 50)

    question = "What is the capital of France?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = greedy(theirs, prompt, 12)
    answer = answer[: answer.index(tokenizer.eos_token_id)]
    capsys.readouterr()
    monkeypatch.setattr(bn.models, "load", lambda name, device: {SMOL: ours}[name])
    assert main(["generate", SMOL, question]) == 0
    out, err = capsys.readouterr()
    assert "Paris" in out and out == tokenizer.decode(answer) + "\n"
    assert re.fullmatch(FIGURES, err).groups() == (str(len(prompt)), str(len(answer)))


@pytest.fixture
def folder(llama, tmp_path):
    model = llama.load()
    model.tokenizer.chat_template = "<{{ messages[0].content }}>"
    bn.models.save(tmp_path / "model", model)
    return str(tmp_path / "model")


def test_the_flags(llama, folder, capsys, monkeypatch):
    def run(*flags):
        assert main(["generate", folder, *flags, "-n", "30", "--device", "cpu"]) == 0
        return capsys.readouterr().out[:-1]

    def expected(prompt, model=llama.ours, **options):
        return model.generate(prompt, max_new_tokens=30, **options)

    assert run("hi") == expected("<hi>") != expected("hi") == run("hi", "--raw")
    sampled = expected("<hi>", temperature=3.0, top_k=9, top_p=0.8, seed=4)
    assert run("hi", "--temperature=3", "--top-k=9", "--top-p=0.8", "--seed=4") == sampled
    shrunk = expected("<hi>", bn.quantize(llama.ours, "q4_0"))
    assert run("hi", "--quantize", "q4_0") == shrunk != expected("<hi>")
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi"))
    assert run("-") == expected("<hi>")
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("hi".encode("utf-8-sig")), "utf-8")
    )
    assert run("-") == expected("<hi>")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é".encode("cp1252")), "utf-8"))
    assert main(["generate", folder, "-"]) == 1 and "save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a" * 500], "context length"),
        (["a", "--quantize=q3"], "q3"),
        (["a", "--top-p=2"], "top_p"),
    ],
)
def test_an_error_is_one_line(folder, flags, message, capsys):
    assert main(["generate", folder, *flags]) == 1
    out, err = capsys.readouterr()
    assert not out and re.fullmatch(f"error: .*{message}.*\n", err)


def test_ctrl_c(folder, monkeypatch, capsys):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "step", interrupt)
    assert main(["generate", folder, "a"]) == 130
    assert capsys.readouterr() == ("", "\n")


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe gives another error there")
def test_a_closed_pipe(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "burnish", "generate", folder, "a"]
    child = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (child.returncode, child.stderr) == (141, b"")


def test_chat_remembers_clears_and_forgets_what_does_not_fit(llama, tmp_path, capsys, monkeypatch):
    model = llama.load()
    model.tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] + m.content }}|{% endfor %}"
    )
    bn.models.save(tmp_path, model)
    lines = ["hi", "", "more", "x" * 500, LONG, "/clear", "hi", "/exit", "unread"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", str(tmp_path), "--system=S", "-n6", "--repetition-penalty=1.5"]) == 0

    def reply(text):
        ids = greedy(llama.theirs, model.tokenizer.encode(text), 6, repetition_penalty=1.5)
        return model.tokenizer.decode(ids)

    first = reply("sS|uhi|")
    replies = [first, reply(f"sS|uhi|a{first}|umore|"), reply(f"sS|u{LONG}|"), first]
    out, err = capsys.readouterr()
    assert out == "".join(f"{each}\n" for each in replies)
    assert re.fullmatch(r"error: .*context length.*\n.*forgotten: 2\)\n", err)


def test_chat_samples_as_its_checkpoint_asks(llama, folder, capsys, monkeypatch):
    recipe = {"do_sample": True, "temperature": 3.0, "top_k": 9}
    (Path(folder) / "generation_config.json").write_text(json.dumps(recipe))
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi"))
    assert main(["chat", folder, "-n9", "--seed=1"]) == 0
    sampled = llama.ours.generate("<hi>", max_new_tokens=9, temperature=3.0, top_k=9, seed=1)
    assert capsys.readouterr().out == f"{sampled}\n"


def test_chat_needs_a_template(llama, capsys):
    assert main(["chat", str(llama.folder)]) == 1
    assert "chat template" in capsys.readouterr().err


def test_a_draft_changes_no_text(folder, capsys):
    texts = []
    for flags in ([], ["--draft", "ngram"], ["--draft", folder]):
        assert main(["generate", folder, "abab", "-n", "20", *flags]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0].strip() and texts == texts[:1] * 3
