"""Models go to GGUF files and come back; damaged and unsupported files are refused."""

import os
import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

import burnish as bn
from burnish import nn
from models.pretrained import tiny as oracle
from ops.arrays import FLOAT32
from ops.compare import assert_close, assert_equal, noting, raises
from quantize import tiny

TOKENS = np.arange(40)[None] * 17
TYPES = gguf.GGMLQuantizationType


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a quantized Llama with a byte-level tokenizer."""
    path = tmp_path_factory.mktemp("gguf") / "whole.gguf"
    bn.models.save(path, bn.quantize(tiny.model("llama3", layers=1), "q4_0"))
    return path.read_bytes()


@pytest.mark.parametrize("name", tiny.MODELS)
@pytest.mark.parametrize("scheme", [None, "q4_0", "bfloat16"])
@pytest.mark.usefixtures("unrounded")
def test_a_model_comes_back(name, scheme, path):
    model = tiny.model(name)
    model = bn.quantize(model, scheme) if scheme else model
    bn.models.save(path, model)
    loaded = bn.models.load(path, mmap=True)
    assert type(loaded) is type(model) and not loaded.training
    assert set(loaded.state_dict()) == set(model.state_dict())
    assert len(loaded.parameters()) == len(model.parameters())
    assert_close(loaded(TOKENS), model(TOKENS).numpy(), FLOAT32, 64)

    # Over the very file that it is mapped from.
    before = path.read_bytes()
    bn.models.save(path, loaded)
    assert_close(loaded(TOKENS), model(TOKENS).numpy(), FLOAT32, 64)
    assert_equal(bn.models.load(path)(TOKENS), loaded(TOKENS).numpy())
    assert abs(len(before) - path.stat().st_size) <= 64


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_tokenizer_comes_back(name, path):
    model = tiny.model(name, layers=1)
    bn.models.save(path, model)
    loaded = bn.models.load(path)
    ours, original = loaded.tokenizer, model.tokenizer
    assert ours.encode(tiny.TEXT) == original.encode(tiny.TEXT)
    assert ours.decode(ours.encode(tiny.TEXT[:70] + "</s>")) == tiny.TEXT[:70]
    assert ours.render_chat([{"role": "user", "content": "hi"}]) == "<s>hi<|end|>"
    assert loaded.config.stop_tokens == model.config.stop_tokens == ()

    # As another program writes it, the file has only GGUF's own keys.
    tiny.rewrite(path, {"burnish.tokenizer": None})
    plain = bn.models.load(path)
    assert plain.tokenizer.encode(tiny.TEXT) == original.encode(tiny.TEXT)
    assert plain.tokenizer.decode(original.encode(tiny.TEXT[:70])) == tiny.TEXT[:70]
    assert plain.config.stop_tokens == tuple(map(ours.backend.token_to_id, ["</s>", "<|end|>"]))


def test_what_ggufs_own_keys_cannot_hold_comes_back_too(path):
    model = tiny.model("llama", layers=1)
    original, backend = model.tokenizer, model.tokenizer.backend
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_tokens([AddedToken("<mask>", lstrip=True), AddedToken("ame", single_word=True)])
    original.special_tokens = {"mask_token": "<mask>", "eos_token": "</s>"}
    original.named_templates, original.model_max_length = {"tool_use": "{{ mask_token }}"}, 99
    bn.models.save(path, model)
    ours, text = bn.models.load(path).tokenizer, tiny.TEXT + "a</s>b  <mask> ame name"
    assert ours(text, "a") == original(text, "a") and ours.model_max_length == 99
    assert ours.render_chat([{"role": "user", "content": ""}], tools=[]) == "<mask>"
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.ggml.bos_token_id"].contents() == backend.token_to_id("<s>")


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_any_number_of_stop_tokens(has_tokenizer, path):
    sizes = {"vocab_size": tiny.VOCABULARY, "n_embd": 8, "n_head": 2, "n_layer": 1}
    model = bn.models.GPT2({**sizes, "eos_token_id": [9, 3, 5, 7, 1]})
    model.tokenizer = tiny.tokenizer("gpt-2") if has_tokenizer else None
    bn.models.save(path, model)
    loaded = bn.models.load(path)
    assert (loaded.tokenizer is not None, loaded.config.stop_tokens) == (
        has_tokenizer,
        (9, 3, 5, 7, 1),
    )
    # Another tool's edit comes before the record.
    tiny.rewrite(path, {"tokenizer.ggml.eos_token_id": 11})
    assert bn.models.load(path).config.stop_tokens[0] == 11


def test_padding_with_an_ordinary_token_does_not_hide_it(whole, path):
    path.write_bytes(whole)
    tiny.rewrite(path, {"tokenizer.ggml.padding_token_id": 0})
    bn.models.save(path.parent / "folder", bn.models.load(path))
    assert bn.models.load(path.parent / "folder").tokenizer.decode([0]) == "!"


def test_a_bias_that_a_file_lacks_is_zero(path):
    model = tiny.model("biased", layers=1)
    bn.models.save(path, model)
    tiny.rewrite(path, tensors={"blk.0.attn_q.bias": None, "blk.0.ffn_down.bias": None})
    model.model.layers[0].self_attn.q_proj.bias.assign(0)
    model.model.layers[0].mlp.down_proj.bias.assign(0)
    assert_close(bn.models.load(path)(TOKENS), model(TOKENS).numpy(), FLOAT32, 64)


@pytest.mark.usefixtures("unrounded")
def test_a_file_goes_on_to_a_folder_and_a_device(whole, path, device):
    path.write_bytes(whole)
    with bn.use_device("cpu"):
        model = bn.models.load(path)
        expected = model(TOKENS).numpy()
    bn.models.save(path.parent / "folder", model)
    for source in (path, path.parent / "folder"):
        loaded = bn.models.load(source, device=device)
        assert loaded.lm_head.weight_q4_0.device == device
        assert_close(loaded(TOKENS), expected, FLOAT32, 256)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "gemma3", "phi3"])
def test_transformers_reads_the_folder_that_a_file_becomes(name, path):
    model, tokens = tiny.model(name), np.arange(20)[None]
    bn.models.save(path, model)
    bn.models.save(path.parent / "folder", bn.models.load(path))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path.parent / "folder")
    oracle.assert_close(model(tokens), oracle.outputs(theirs, tokens).logits)


@pytest.mark.parametrize(
    "kind, options, mention",
    [
        ("Llama", {"model_type": "mistral", "sliding_window": 4}, "sliding window"),
        (
            "Qwen3",
            {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 3}},
            "scaling",
        ),
        ("Qwen3MoE", {"num_experts": 8, "moe_intermediate_size": 4}, "norm_topk_prob"),
        ("Gemma3", {}, "query_pre_attn_scalar"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_not_written(kind, options, mention, path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}
    model = getattr(bn.models, kind)({"num_hidden_layers": 1, **sizes, **options})
    with pytest.raises(bn.ArgumentError, match=f"{mention}.*save to a folder"):
        bn.models.save(path, model)


def test_halves_stay_packed_unless_a_dtype_is_given(path):
    model = bn.quantize(tiny.model("llama"), "float16")
    bn.models.save(path, model)
    assert "lm_head.weight_float16" in bn.models.load(path).state_dict()
    table = bn.models.load(path, dtype=bn.float32).parameters()["model.embed_tokens.weight"]
    assert_equal(table, model.lm_head.weight_float16.numpy(), FLOAT32)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be written")
@pytest.mark.parametrize("scheme", [None, "q8_0", "float16", "bfloat16"])
def test_only_mapped_weights_are_the_pages_of_the_file(scheme, path):
    model = tiny.model("llama", layers=1)
    bn.models.save(path, bn.quantize(model, scheme) if scheme else model)
    loaded, copied = bn.models.load(path, mmap=True), bn.models.load(path)
    table = next(t for t in gguf.GGUFReader(path).tensors if t.name == "token_embd.weight")
    before = loaded(TOKENS).numpy()
    assert before.any()
    with path.open("r+b") as file:
        file.seek(table.data_offset)
        file.write(bytes(table.n_bytes))
    assert not loaded(TOKENS).any()
    assert_equal(copied(TOKENS), before)
    with raises(bn.FormatError, "load", ["checksum"]):
        bn.models.load(path)


def test_training_leaves_the_file_alone(path):
    bn.models.save(path, tiny.model("llama", layers=1))
    before, model = path.read_bytes(), bn.models.load(path, mmap=True)
    start = model(TOKENS).numpy()
    bn.optim.SGD(model, lr=0.1).update(bn.grad(lambda m: m(TOKENS).mean())(model))
    assert (model(TOKENS) != start).any() and path.read_bytes() == before


def test_version_2_another_alignment_and_unused_metadata(whole, path):
    path.write_bytes(whole)
    expected = bn.models.load(path)(TOKENS).numpy()
    unused = {"a.nested": [[1, 2], [3]], "a.negative": -1, "a.wide": 2**40, "a.flags": [True]}
    tiny.rewrite(path, unused, alignment=256)
    (path.parent / "2.gguf").write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_equal(bn.models.load(path.parent / "2.gguf")(TOKENS), expected)


@pytest.mark.parametrize(
    "key, value, mention",
    [
        ("general.architecture", "mamba", "'mamba'"),
        ("tokenizer.ggml.pre", "tekken", "'tekken'"),
        ("tokenizer.ggml.pre", None, "tokenizer.ggml.pre"),
        ("tokenizer.ggml.model", "rwkv", "'rwkv'"),
        ("tokenizer.ggml.merges", ["a nonesuch"], "nonesuch"),
        ("tokenizer.ggml.tokens", ["a"], "1 tokens"),
        ("tokenizer.ggml.token_type", [1], "token_type"),
        ("llama.rope.scaling.type", "longrope", "'longrope'"),
        ("llama.rope.dimension_count", 8, "dimension_count"),
        ("llama.attention.sliding_window", 8, "sliding_window"),
        ("llama.attention.head_count", [4, 4], "head_count"),
        ("llama.attention.head_count", 0, "head_count"),
        ("llama.expert_count", 8, "expert_count"),
        ("llama.block_count", 2**40, "layers"),
        ("llama.block_count", 2, "'blk.1.attn_norm.weight'"),
        ("llama.feed_forward_length", 2**30, "'blk.0.ffn_gate.weight'"),
        ("split.count", 3, "llama-gguf-split"),
    ],
)
def test_metadata_that_cannot_be_followed_is_named(key, value, mention, whole, path):
    path.write_bytes(whole)
    tiny.rewrite(path, {key: value})
    with raises((bn.FormatError, bn.ShapeError), "load", [mention, str(path)]):
        bn.models.load(path)


@pytest.mark.parametrize(
    "name, entry, mention",
    [
        ("blk.0.attn_k.weight", None, "lacks"),
        ("output_norm.weight", (np.ones(63, FLOAT32), TYPES.F32), "(63,)"),
        ("blk.0.attn_q_norm.weight", (np.ones(32, FLOAT32), TYPES.F32), "no use"),
        ("output.weight", (np.zeros((800, 36), np.uint8), TYPES.IQ4_NL), "iq4_nl"),
    ],
)
def test_a_wrong_tensor_is_named(name, entry, mention, whole, path):
    path.write_bytes(whole)
    tiny.rewrite(path, tensors={name: entry})
    with raises((bn.FormatError, bn.ShapeError), "load", [repr(name), mention]):
        bn.models.load(path)


def test_truncated_files(whole, path):
    for size in [*range(4, 60, 5), *np.geomspace(60, len(whole) - 1, 40).astype(int)]:
        path.write_bytes(whole[:size])
        with noting(size), raises(bn.FormatError, "load", ["truncated"]):
            bn.models.load(path)


def header(tensors, entries, *rest, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, entries) + b"".join(rest) + bytes(512)


def name(text):
    return struct.pack("<Q", len(text)) + text


def tensor(text, *shape, kind=0, offset=0):
    return name(text) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


CLAIMS = {
    "tensors": (header(2**60, 0), "truncated"),
    "entries": (header(0, 2**27), "truncated"),
    "key": (header(0, 1, struct.pack("<Q", 2**64 - 1)), "truncated"),
    "string": (header(0, 1, name(b"k"), struct.pack("<IQ", 8, 2**28)), "truncated"),
    "numbers": (header(0, 1, name(b"k"), struct.pack("<IIQ", 9, 12, 2**61)), "truncated"),
    "strings": (header(0, 1, name(b"k"), struct.pack("<IIQ", 9, 8, 2**27)), "truncated"),
    "nesting": (header(0, 1, name(b"k"), b"\x09\0\0\0", struct.pack("<IQ", 9, 1) * 5000), "nests"),
    "value type": (header(0, 1, name(b"k"), struct.pack("<I", 13)), "type 13"),
    "alignment": (header(0, 1, name(b"general.alignment"), struct.pack("<II", 4, 0)), "alignment"),
    "axes": (header(1, 0, name(b"t"), struct.pack("<I", 2**31)), "axes"),
    "shape": (header(1, 0, tensor(b"t", 2**14, 2**14)), "truncated"),
    "wrapping shape": (header(1, 0, tensor(b"t", 2**32, 2**32)), "truncated"),
    "empty shape": (header(1, 0, tensor(b"t", 0, 2**63)), "shape"),
    "part of a block": (header(1, 0, tensor(b"t", 48, 2, kind=8)), "whole blocks"),
    "tensor type": (header(1, 0, tensor(b"t", 4, kind=99)), "type 99"),
    "offset": (header(1, 0, tensor(b"t", 4, offset=2**64 - 32)), "truncated"),
    "odd offset": (header(1, 0, tensor(b"t", 4, offset=2)), "aligned"),
    "overlap": (header(2, 0, tensor(b"t", 16), tensor(b"u", 4, offset=32)), "overlaps"),
    "same name": (header(2, 0, tensor(b"t", 4), tensor(b"t", 4, offset=32)), "twice"),
    "version": (header(0, 0, version=1), "version 1"),
    "byte order": (header(0, 0, version=3 << 24), "big-endian"),
    "magic": (b"GGML" + bytes(64), "GGUF"),
    "empty": (b"", "GGUF"),
}


@pytest.mark.parametrize("data, mention", CLAIMS.values(), ids=CLAIMS)
def test_a_header_that_claims_too_much_allocates_nothing(data, mention, whole, path):
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with raises(bn.FormatError, "load", [mention]):
            bn.models.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_mutated_headers_load_or_raise_typed_errors(whole, path):
    path.write_bytes(whole)
    reader, rng = gguf.GGUFReader(path), np.random.default_rng(0)
    # Most of a header is vocabulary, so the damage goes near where each entry starts.
    starts = [f.offset for f in [*reader.fields.values(), *(t.field for t in reader.tensors)]]
    refused = 0
    for attempt in range(300):
        data, at = bytearray(whole), rng.choice(starts) + rng.integers(64)
        data[at] = rng.choice([0, 1, 9, 127, 255, data[at] ^ 1 << rng.integers(8)])
        mutant = path.with_stem(str(attempt))
        mutant.write_bytes(data)
        with noting(at, data[at]):
            try:
                model = bn.models.load(mutant)
                model([model.tokenizer.encode("a name") if model.tokenizer else [1]])
            except bn.BurnishError:
                refused += 1
    assert 100 < refused < 300


def test_what_cannot_be_written_leaves_the_old_file(path, monkeypatch):
    path.write_bytes(b"old")
    adapted, headed, lowering, plain = (tiny.model("llama", layers=1) for _ in range(4))
    adapted.extra, headed.lm_head = nn.Linear(2, 2), nn.Linear(64, 3, bias=False)
    lowering.tokenizer.backend.normalizer = normalizers.Lowercase()
    for model, mention in [(adapted, "extra.weight"), (headed, "(3, 64)"), (lowering, "Lowercase")]:
        with raises((bn.ArgumentError, bn.ShapeError), "save", [mention]):
            bn.models.save(path, model)
    with raises(bn.FileError, "save", ["nowhere"]):
        bn.models.save(path.parent / "nowhere" / "tiny.gguf", plain)

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with raises(bn.FileError, "save", ["No space"]):
        bn.models.save(path, plain)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"
