"""`burnish generate`, and a real model against `transformers`."""

import io
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

import burnish as bn
from burnish._cli import main
from burnish.models._sampling import Sampler

from .conftest import SMOL, greedy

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

    monkeypatch.setattr(Sampler, "choose", interrupt)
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
