"""What a folder may look like, what is refused, and what loading costs."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn

from .tiny import TOKENS, assert_close, build, edit_config, edit_weights, outputs, write

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "bert": "BertForSequenceClassification",
    "resnet": "ResNetForImageClassification",
}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return root, {kind: write(root / kind, name) for kind, name in ARCHITECTURES.items()}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals[0] / kind, tmp_path / kind)


@pytest.fixture
def sharded(originals, tmp_path):
    originals[1]["llama"].save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    return tmp_path / "sharded"


def assert_is(folder, theirs):
    assert_close(bn.models.load(folder)(TOKENS), outputs(theirs, TOKENS)[0])


def test_shards(sharded, originals):
    files = sorted(sharded.glob("*.safetensors"))
    assert len(files) > 2
    assert_is(sharded, originals[1]["llama"])
    shutil.copy(files[0], files[1])
    with pytest.raises(bn.FormatError, match=f"{files[1].name} repeats"):
        bn.models.load(sharded)
    files[1].unlink()
    with pytest.raises(bn.FileError, match=files[1].name):
        bn.models.load(sharded)


@pytest.mark.parametrize("place", ["../{}", "{outside}/{}", "..\\{}", "C:{}", "{}.bin"])
def test_an_index_stays_inside_its_folder(sharded, place):
    path = sharded / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    for file in sharded.glob("*.safetensors"):
        shutil.copy(file, sharded.parent)
    files = {k: place.format(v, outside=sharded.parent) for k, v in index["weight_map"].items()}
    path.write_text(json.dumps({"weight_map": files}))
    with pytest.raises(bn.FormatError, match="a safetensors file in the same folder"):
        bn.models.load(sharded)


def test_older_names_and_extra_buffers(copy_of, originals):
    def older(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    extras = {
        "bert": {"bert.embeddings.position_ids": torch.arange(64)},
        "gpt2": {"h.0.attn.bias": torch.ones(4, 4).bool(), "h.0.attn.masked_bias": torch.ones(())},
        "llama": {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    }
    for kind, extra in extras.items():
        folder = copy_of(kind)
        edit_weights(folder, lambda w, extra=extra: {older(k): x for k, x in w.items()} | extra)
        edit_config(folder, use_cache=False, pretraining_tp=2, trained_by={"team": "any"})
        assert_is(folder, originals[1][kind])


def test_a_tied_weight_under_both_names(copy_of, originals):
    folder = copy_of("gpt2")
    edit_weights(folder, lambda w: w | {"lm_head.weight": w["transformer.wte.weight"]})
    assert_is(folder, originals[1]["gpt2"])
    edit_weights(folder, lambda w: w | {"lm_head.weight": -w["lm_head.weight"]})
    with pytest.raises(bn.FormatError, match=r"lm_head\.weight.*tie_word_embeddings"):
        bn.models.load(folder)


def test_stop_tokens_come_from_both_configs(copy_of):
    folder = copy_of("llama")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 2, 9]}')
    assert bn.models.load(folder).config.stop_tokens == (2, 7, 9)


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float32"])
def test_dtypes(stored, tmp_path):
    theirs = build("LlamaForCausalLM").to(getattr(torch, stored))
    theirs.save_pretrained(tmp_path)
    expected = outputs(type(theirs).from_pretrained(tmp_path, dtype=torch.float32), TOKENS)[0]
    assert_close(bn.models.load(tmp_path)(TOKENS), expected)
    logits = bn.models.load(tmp_path, dtype=bn.float16)(TOKENS)
    assert logits.dtype == bn.float16
    # Some twenty roundings to 11 bits lie on the way.
    assert_close(logits.astype(bn.float32), expected, 20 * 2**-11)
    with pytest.raises(bn.DTypeError, match="float type, got int8"):
        bn.models.load(tmp_path, dtype=bn.int8)


def test_a_weight_that_overflows_the_dtype_is_named(copy_of):
    edit_weights(folder := copy_of("llama"), lambda w: w | {UP: w[UP] * 1e6})
    with pytest.raises(bn.DTypeError, match=f"{UP}.*float16"):
        bn.models.load(folder, dtype=bn.float16)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_are_mapped_and_the_file_is_never_written(dtype, tmp_path):
    build("GPT2LMHeadModel").to(getattr(torch, dtype)).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    content, before = file.read_bytes(), bn.memory_stats()["in_use"]
    bn.random.seed(0)
    model = bn.models.load(tmp_path, dtype=dtype, mmap=True)
    assert bn.memory_stats()["in_use"] - before < len(content) / 20
    assert bn.random.uniform(()).item() == bn.random.Generator(0).uniform(()).item()

    untouched, logits = bn.models.load(tmp_path, dtype=dtype, mmap=True), model(TOKENS).tobytes()
    options = {"loss": "cross_entropy", "epochs": 2, "verbose": False}
    bn.train.fit(model, (TOKENS, TOKENS), optimizer=bn.optim.SGD(model, lr=0.1), **options)
    edited = untouched.clone()
    edited.lm_head.weight[0] = 0
    assert model(TOKENS).tobytes() != logits and file.read_bytes() == content
    bn.models.save(tmp_path, model)
    assert untouched(TOKENS).tobytes() == logits
    assert bn.models.load(tmp_path, dtype=dtype)(TOKENS).tobytes() == model(TOKENS).tobytes()


def test_a_loaded_model_does_not_depend_on_its_file(copy_of, originals):
    file = copy_of("llama") / "model.safetensors"
    model = bn.models.load(file.parent)
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_close(model(TOKENS), outputs(originals[1]["llama"], TOKENS)[0])


def test_a_flipped_bit_in_a_saved_weight_is_noticed(copy_of):
    bn.models.save(folder := copy_of("llama"), bn.models.load(folder))
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-5] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(bn.FormatError, match=r"model\.safetensors.*checksum"):
        bn.models.load(folder)


def test_a_file_whose_tensors_are_not_aligned(copy_of, originals):
    file = copy_of("llama") / "model.safetensors"
    content = file.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = content[8 : 8 + length] + b" "
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[8 + length :])
    expected = outputs(originals[1]["llama"], TOKENS)[0]
    assert_close(bn.models.load(file.parent, mmap=True)(TOKENS), expected)


REFUSED = [
    ("llama", "model_type", "mamba"),
    ("llama", "model_type", ["llama"]),
    ("llama", "architectures", ["LlamaForSequenceClassification"]),
    ("llama", "auto_map", {"AutoModelForCausalLM": "modeling.Custom"}),
    ("llama", "quantization_config", {"quant_method": "gptq"}),
    ("llama", "hidden_act", "gelu"),
    ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
    ("llama", "rope_parameters", {"rope_type": "yarn", "factor": -2.0}),
    ("llama", "rope_parameters", {"rope_type": "llama3"}),
    ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
    ("llama", "partial_rotary_factor", 0.5),
    ("llama", "rope_factors", [1.0]),
    ("llama", "num_key_value_heads", 3),
    ("llama", "head_dim", 7),
    ("llama", "hidden_size", "32"),
    ("llama", "vocab_size", 2**70),
    ("llama", "rms_norm_eps", -1),
    ("llama", "tie_word_embeddings", "no"),
    ("llama", "eos_token_id", "</s>"),
    ("llama", "is_causal", False),
    ("llama", "per_layer_config", {"0": {"rms_norm_eps": 0.5}}),
    ("llama", "transformers_weights", "other.safetensors"),
    ("llama", "rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
    ("llama", "rope_parameters", {"rope_type": "longrope", "long_factor": [2.0] * 4}),
    ("gpt2", "is_causal", False),
    ("bert", "is_causal", True),
    ("mistral", "sliding_window", 0),
    ("mistral", "layer_types", ["chunked_attention"] * 2),
    ("gpt2", "activation_function", "relu"),
    ("gpt2", "scale_attn_weights", False),
    ("gpt2", "scale_attn_by_inverse_layer_idx", True),
    ("gpt2", "add_cross_attention", True),
    ("gpt2", "attn_pdrop", 2),
    ("bert", "architectures", ["BertForMultipleChoice"]),
    ("bert", "position_embedding_type", "relative_key"),
    ("bert", "is_decoder", True),
    ("bert", "pruned_heads", {"0": [1]}),
    ("resnet", "layer_type", "preactivation"),
    ("resnet", "hidden_act", "silu"),
    ("resnet", "depths", [1]),
]


@pytest.mark.parametrize(("kind", "option", "value"), REFUSED)
def test_an_option_that_is_lacking_or_malformed_is_named(copy_of, kind, option, value):
    folder = copy_of(kind)
    edit_config(folder, **{option: value})
    with pytest.raises(bn.FormatError, match=f"the config's {option}"):
        bn.models.load(folder)


@pytest.mark.parametrize(
    "layers",
    [{"layer_types": None, "max_window_layers": 1}, {"layer_types": ["sliding_attention"] * 2}],
)
def test_qwen2s_window_counts_once_a_layer_slides(copy_of, originals, layers):
    edit_config(folder := copy_of("qwen2"), sliding_window=8, use_sliding_window=True)
    assert_is(folder, originals[1]["qwen2"])
    edit_config(folder, **layers)
    assert_is(folder, type(originals[1]["qwen2"]).from_pretrained(folder))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"
WIDE = {"hidden_size": 64, "num_attention_heads": 32}


@pytest.mark.parametrize(
    ("kind", "built", "changes", "absent"),
    [
        ("llama", {}, {"rope_interleaved": True}, "eos_token_id"),
        ("llama", {}, {"rope_parameters": LLAMA3}, None),
        ("llama", {}, {"rope_parameters": LLAMA3 | {TRAINED: 8}, TRAINED: 40}, None),
        ("mistral", WIDE | {"num_key_value_heads": 8}, {}, "num_key_value_heads"),
        ("gpt2", {}, {"num_attention_heads": 2}, "eos_token_id"),
    ],
)
def test_a_key_means_what_it_does_in_transformers(kind, built, changes, absent, tmp_path):
    model = write(tmp_path, ARCHITECTURES[kind], **built)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text()) | changes
    config.pop(absent, None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = type(model).from_pretrained(tmp_path)
    assert_is(tmp_path, theirs)
    assert bn.models.load(tmp_path).config.stop_tokens == (theirs.config.eos_token_id,)


@pytest.mark.parametrize(("kind", "pad"), [("llama", 3), ("llama", -1), ("bert", 0)])
def test_the_padding_token_gets_no_gradient(kind, pad, tmp_path):
    theirs, tokens = write(tmp_path, ARCHITECTURES[kind], pad_token_id=pad), [[0, 3, 49, 7]]
    theirs(torch.tensor(tokens)).logits.sum().backward()
    grads = bn.grad(lambda model: model(tokens).sum())(bn.models.load(tmp_path))
    assert_close(next(iter(grads.values())), theirs.get_input_embeddings().weight.grad)


def test_a_config_that_claims_too_much_allocates_nothing(copy_of):
    edit_config(folder := copy_of("llama"), vocab_size=2**31 - 1, hidden_size=2**20)
    with pytest.raises(bn.ShapeError, match=r"\(2147483647, 1048576\).*embed_tokens"):
        bn.models.load(folder)
    edit_config(folder, num_hidden_layers=10**9)
    with pytest.raises(bn.FormatError, match="1000000000 layers"):
        bn.models.load(folder)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: {k: x for k, x in w.items() if k != UP}, bn.FormatError, f"missing '{UP}'"),
        (lambda w: w | {"model.q_norm": w[UP]}, bn.FormatError, "unexpected 'model.q_norm'"),
        (lambda w: w | {UP[6:]: w[UP]}, bn.FormatError, "are the same weight"),
        (lambda w: w | {UP: w[UP][:-1]}, bn.ShapeError, rf"\(64, 32\) for '{UP}'.*\(63, 32\)"),
        (lambda w: w | {UP: w[UP].to(torch.int8)}, bn.DTypeError, f"floats for '{UP}', got int8"),
    ],
)
def test_a_wrong_weight_is_named(copy_of, change, error, message):
    edit_weights(folder := copy_of("llama"), change)
    with pytest.raises(error, match=message):
        bn.models.load(folder)


def test_a_classifier_needs_its_pooler(copy_of):
    edit_weights(folder := copy_of("bert"), lambda w: {k: w[k] for k in w if "pooler" not in k})
    with pytest.raises(bn.FormatError, match=r"missing 'pooler\.dense\.weight'"):
        bn.models.load(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda b: b[:-4], "truncated"),
        ("model.safetensors", lambda b: b + b"more", "not a whole"),
        ("model.safetensors", lambda b: b"", "only 0 bytes"),
        ("model.safetensors", lambda b: b"\xff" * 7 + b[7:], "announcing a header"),
        ("model.safetensors", lambda b: b.replace(b"[50,32]", b"[99,32]"), "bad header"),
        ("model.safetensors", lambda b: b.replace(b"[50,32]", b"[-1,32]"), "bad header"),
        ("model.safetensors", lambda b: b.replace(b"[0,", b"[4,"), "bad header"),
        ("model.safetensors", lambda b: b"version https://git-lfs", "git lfs pull"),
        ("config.json", lambda b: b[:-9], "not JSON"),
        ("config.json", lambda b: b"[]", "a JSON object"),
    ],
)
def test_a_damaged_file_is_named(copy_of, file, damage, message):
    path = copy_of("llama") / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(bn.FormatError, match=f"{file}.*{message}"):
        bn.models.load(path.parent)


def test_a_pickle_is_refused_with_the_way_to_convert_it(copy_of):
    folder = copy_of("llama")
    (folder / "model.safetensors").unlink()
    with pytest.raises(bn.FileError, match=r"expected model\.safetensors in"):
        bn.models.load(folder)
    torch.save({}, folder / "pytorch_model.bin")
    shutil.copy(folder / "pytorch_model.bin", folder / "renamed.gguf")
    (folder / "old.pkl").write_bytes(pickle.dumps({}))
    for path in (folder, folder / "renamed.gguf", folder / "old.pkl"):
        with pytest.raises(bn.FormatError, match=r"pickle checkpoint.*save_pretrained"):
            bn.models.load(path)


def test_paths_that_hold_no_model(copy_of, tmp_path):
    with pytest.raises(bn.FileError, match=r"expected config\.json in .* found nothing"):
        bn.models.load(tmp_path)
    with pytest.raises(bn.FormatError, match="pass the folder"):
        bn.models.load(copy_of("llama") / "model.safetensors")
    with pytest.raises(bn.ArgumentError, match="revision"):
        bn.models.load(tmp_path / "llama", revision="main")


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize("scheme", ["q4_0", "bfloat16"])
def test_a_quantized_model_saves_and_loads(copy_of, kind, scheme, tmp_path):
    model = bn.quantize(bn.models.load(copy_of(kind)), scheme)
    bn.models.save(tmp_path / "small", model)
    again = bn.models.load(tmp_path / "small")
    assert again(TOKENS).tobytes() == model(TOKENS).tobytes()
    assert again.buffers().keys() == model.buffers().keys()


def test_the_stored_format_of_version_2():
    model = bn.models.load(Path(__file__).parents[2] / "formats" / "model-v2")
    # The table's levels count up from -64, with scales of 1 to 8. Odd inputs have a scale of 1/2.
    table = np.arange(-64, 64).reshape(8, 16) * np.arange(1, 9)[:, None] * np.tile([1, 0.5], 8)
    np.testing.assert_array_equal(model.transformer.wte(np.arange(8)).numpy(), table)
    assert model.lm_head(bn.ones(16)).tolist() == pytest.approx(table.sum(1), rel=1e-2)


def test_the_stored_format_of_version_1():
    folder = Path(__file__).parents[2] / "formats" / "model-v1"
    model = bn.models.load(folder)
    # Each row of the table is one q8_0 block, of -127 and 1 to 31 with a scale of 1/2.
    rows = model.transformer.wte([0, 1]).numpy()
    np.testing.assert_array_equal(rows, np.tile([-127, *range(1, 32)], (2, 1)) / 2)
    assert model.lm_head(bn.ones(32)).tolist() == pytest.approx([184.5] * 2, rel=1e-2)


@pytest.mark.parametrize(
    ("name", "stop_tokens"),
    [
        ("model-v1-tokenizer", ()),
        ("model-plain.gguf", (5,)),
        ("model-record-v1.gguf", (5, 0, 1, 2)),
    ],
)
def test_stored_models_with_a_tokenizer(name, stop_tokens):
    model = bn.models.load(Path(__file__).parents[2] / "formats" / name)
    assert model.model.embed_tokens([1]).tolist() == [[4, 5, 6, 7]]
    assert (model.config.rope_factors, model.config.stop_tokens) == ((1, 4), stop_tokens)
    assert model.tokenizer.encode("ab a<e>") == [4, 2, 3, 0, 5]
    assert model.tokenizer.render_chat([{"role": "user", "content": "b"}]) == "b<e>"


def test_a_later_format_is_refused(copy_of):
    bn.models.save(folder := copy_of("llama"), bn.models.load(folder))
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"burnish.model":"1"', b'"burnish.model":"3"'))
    with pytest.raises(bn.FormatError, match=r"version 3.*upgrade"):
        bn.models.load(folder)


def test_save_refuses_what_load_could_not_read(copy_of, tmp_path):
    model = bn.models.load(copy_of("llama"))
    with pytest.raises(bn.FileError, match="cannot write"):
        bn.models.save(tmp_path / "llama" / "config.json", model)
    with pytest.raises(bn.ArgumentError, match="merge_lora"):
        bn.models.save(tmp_path / "new.gguf", nn.add_lora(model.clone()))
    model.lm_head = nn.Linear(32, 3, bias=False)
    with pytest.raises(bn.ArgumentError, match=r"bn\.save.*lm_head\.weight"):
        bn.models.save(tmp_path / "new", model)
    with pytest.raises(TypeError, match=r"bn\.save"):
        bn.models.save(tmp_path / "new", nn.ReLU())
    assert not (tmp_path / "new").exists()


def test_models_load_lazily_and_need_no_extra_for_a_bare_folder(copy_of):
    code = """
import sys
for name in ("torch", "transformers", "huggingface_hub", "tokenizers", "jinja2"):
    sys.modules[name] = None
import burnish as bn
assert not {"burnish.models", "burnish._quantize"} & set(sys.modules) and "models" in dir(bn)
bn.models.load(sys.argv[1])([[1]])
try:
    bn.models.load("owner/model")
except bn.MissingExtra as error:
    print(error)
"""
    command = [sys.executable, "-c", code, copy_of("llama")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "huggingface_hub" in result.stdout and "[models]" in result.stdout, result.stderr
