"""llama.cpp runs the files that Burnish writes, and Burnish runs those that it quantizes."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import burnish as bn
from ops.compare import assert_equal, assert_within
from quantize import tiny
from quantize.blocks import dequantized

_FOLDERS = [str(Path(__file__).parents[2] / "build" / "llama" / "bin"), os.environ["PATH"]]
find = functools.partial(shutil.which, path=os.pathsep.join(_FOLDERS))

pytestmark = pytest.mark.skipif(not find("llama-quantize"), reason="llama.cpp is not installed")


def llama(tool, *arguments):
    command = [find(f"llama-{tool}"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def their_tokens(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(llama("tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape"))


def their_logits(path):
    """The tokens of a prompt, and the logits after the last, with all attention in float32."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256, "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", path.parent]
    llama("debug", "-m", path, "-p", "the value of an object is bound to a name", *exact, *saving)
    stem = path.parent / f"llamacpp-{path.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def assert_alike(model, path):
    """Compare with llama.cpp on the weights as it unpacks them, and return its logits."""
    unpacked = path.with_stem("unpacked")
    llama("quantize", "--allow-requantize", path, unpacked, "f32", 1)
    tokens, logits = their_logits(unpacked)
    # Its GELU is a table of float16.
    bound = (1e-3 if isinstance(model, bn.models.GPT2 | bn.models.Gemma3) else 1e-5) * abs(
        logits
    ).max()
    assert_within(model(tokens[None])[0, -1], logits, logits.dtype, bound)
    return logits


@pytest.mark.parametrize("name", tiny.MODELS)
def test_it_computes_and_tokenizes_alike(name, tmp_path):
    model, path = tiny.model(name), tmp_path / "tiny.gguf"
    bn.models.save(path, model)
    assert_alike(model, path)
    assert_alike(bn.models.load(path), path)
    assert their_tokens(path, tiny.TEXT) == model.tokenizer.encode(tiny.TEXT)


@pytest.mark.parametrize(
    "name, scheme",
    [("gpt2", "q4_k"), ("llama", "q4_0"), ("qwen2", "q8_0"), ("biased", "bfloat16")],
)
@pytest.mark.usefixtures("unrounded")
def test_it_runs_quantized_models(name, scheme, tmp_path):
    model, path = bn.quantize(tiny.model(name, 256, 1), scheme), tmp_path / "tiny.gguf"
    bn.models.save(path, model)
    exact = assert_alike(model, path)
    # On the blocks themselves, it rounds the input of each of five products in a row to eight bits.
    assert np.std(their_logits(path)[1] - exact) < 5 / 2**8 * abs(exact).max()


@pytest.mark.parametrize("mix", ["q4_k_m", "q5_k_m", "q4_1", "q5_1"])
@pytest.mark.usefixtures("unrounded")
def test_its_mixes_of_types_load(mix, tmp_path):
    source, path = tmp_path / "source.gguf", tmp_path / "mixed.gguf"
    bn.models.save(source, tiny.model("llama3", 256, 1))
    llama("quantize", source, path, mix, 1)
    model = bn.models.load(path)
    assert len({key.rpartition("weight_")[2] for key in model.buffers() if "weight_" in key}) > 1
    assert_alike(model, path)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
@pytest.mark.usefixtures("unrounded")
def test_other_architectures_that_it_quantizes_load_and_are_saved_so(name, tmp_path):
    source, path = tmp_path / "source.gguf", tmp_path / "small.gguf"
    bn.models.save(source, tiny.model(name))
    llama("quantize", source, path, "q8_0", 1)
    model = bn.models.load(path)
    assert_alike(model, path)
    bn.models.save(source, model)
    assert_alike(model, source)


def test_the_markers_of_phi3_swallow_white_space(tmp_path):
    path, prefix = tmp_path / "tiny.gguf", "tokenizer.ggml."
    bn.models.save(path, tiny.model("phi3", layers=1))
    tokens = gguf.GGUFReader(path).fields[prefix + "tokens"].contents()
    tokens[-1] = "<|endoftext|>"
    tiny.rewrite(path, {"general.name": "Phi-3-mini", prefix + "tokens": tokens})
    text = "the<|end|>\n name<|endoftext|>\n a"
    assert bn.models.load(path).tokenizer.encode(text) == their_tokens(path, text)


def test_q4_k_is_as_close_to_the_weights_as_its_own(tmp_path):
    model, source, path = tiny.model("gpt2", 256, 1), tmp_path / "f32.gguf", tmp_path / "q.gguf"
    table = model.transformer.wte.weight
    # Heavy tails, and groups of unequal size, as in trained weights.
    table.assign(table**3 * np.linspace(1, 9, 256, dtype=np.float32))
    bn.models.save(source, model)
    llama("quantize", "--pure", source, path, "q4_k", 1)
    theirs = next(t for t in gguf.GGUFReader(path).tensors if t.name == "token_embd.weight").data
    ours = bn.quantize(model, "q4_k").transformer.wte.weight_q4_k
    errors = [np.std(dequantized(blocks, "q4_k") - table.numpy()) for blocks in (ours, theirs)]
    assert errors[0] < 1.002 * errors[1]
    assert_equal(bn.models.load(path).lm_head.weight, dequantized(theirs, "q4_k"))


@pytest.mark.parametrize(
    "name, alias",
    [
        ("biased", "starcoder"),
        ("llama3", "llama3"),
        ("llama3", "llama-v3"),
        ("qwen2", "deepseek-r1-qwen"),
        ("llama3", "dbrx"),
        ("llama3", "gpt-4o"),
    ],
)
def test_other_names_of_pre_tokenizers(name, alias, tmp_path):
    path = tmp_path / "tiny.gguf"
    bn.models.save(path, tiny.model(name, layers=1))
    tiny.rewrite(path, {"tokenizer.ggml.pre": alias, "tokenizer.ggml.add_bos_token": None})
    assert bn.models.load(path).tokenizer.encode(tiny.TEXT) == their_tokens(path, tiny.TEXT)


def test_it_has_the_same_defaults_and_stop_tokens(tmp_path):
    path, prefix = tmp_path / "tiny.gguf", "tokenizer.ggml."
    bn.models.save(path, tiny.model("llama", layers=1))
    tokens = gguf.GGUFReader(path).fields[prefix + "tokens"].contents()
    tokens[-5:] = "<end_of_turn>", "<|file_sep|>", "<|fim_pad|>", "<|im_start|>", "<|im_end|>"
    absent = {prefix + key: None for key in ("bos_token_id", "eos_token_id", "scores")}
    tiny.rewrite(path, absent | {prefix + "tokens": tokens})
    model, text = bn.models.load(path), "the name<|im_end|>"
    assert model.tokenizer.encode(text) == their_tokens(path, text)
    command = [find("llama-tokenize"), "-m", path, "-p", "a"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(model.config.stop_tokens) == set(map(int, re.findall(r"EOG token += (\d+)", log)))


@pytest.mark.parametrize("prefix", [None, False])
def test_sentencepiece_follows_the_scores(prefix, tmp_path):
    path = tmp_path / "tiny.gguf"
    bn.models.save(path, tiny.model("llama", layers=1))
    scores = np.random.default_rng(0).permutation(tiny.VOCABULARY).astype(float).tolist()
    tiny.rewrite(path, {"tokenizer.ggml.scores": scores, "tokenizer.ggml.add_space_prefix": prefix})
    text = tiny.TEXT + tiny.topics["assignment"][:2000]
    assert bn.models.load(path).tokenizer.encode(text) == their_tokens(path, text)


@pytest.mark.parametrize("scheme", ["q8_0", "q4_0"])
def test_rounding_the_inputs_costs_what_it_does_there(scheme, tmp_path):
    model, path = bn.quantize(tiny.model("llama", 256, 1), scheme), tmp_path / "tiny.gguf"
    bn.models.save(path, model)
    tokens, theirs = their_logits(path)
    with bn.precision(quantized="exact"):
        exact = assert_alike(model, path)
    assert np.std(model(tokens[None])[0, -1].numpy() - exact) < 1.5 * np.std(theirs - exact)
