"""`bn.quantize(model, "int8")`: its weights, its layers, and calibration."""

import pickle

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from burnish.nn._quantized import Quantized
from ops.arrays import FLOAT32
from ops.compare import assert_close, assert_equal, raises
from quantize.test_layers import TOKENS, Tied, first, linear, normal


def as_floats(model, small):
    """The state of `model`, with each weight that `small` has in int8 read as the docs say."""
    state, found = {k: x.numpy() for k, x in small.state_dict().items()}, {}
    for name, old in model.state_dict().items():
        if name in state:
            found[name] = state[name]
            continue
        rows = state[f"{name}_int8"] * state[f"{name}_scales"][:, None]
        rows = rows.reshape(len(rows), *old.shape[2:], -1) * state.get(f"{name}_input_scales", 1)
        found[name] = np.moveaxis(rows, -1, 1).astype(FLOAT32)
    return found


def error(got, expected):
    return np.linalg.norm(np.asarray(got) - expected) / np.linalg.norm(expected)


def test_levels_and_scales_are_those_of_pytorch():
    # More rows than are encoded at once.
    weight = normal(1500, 96) * np.logspace(-5, 20, 1500, dtype=FLOAT32)[:, None]
    state = bn.quantize(linear(weight), "int8").state_dict()
    scales = torch.tensor(weight).abs().amax(1) / 127
    zeros = torch.zeros(1500, dtype=torch.int32)
    rounded = torch.fake_quantize_per_channel_affine(
        torch.tensor(weight), scales, zeros, 0, -127, 127
    )
    assert_equal(state["weight_scales"], scales.numpy())
    assert_equal(
        state["weight_int8"], (rounded / scales[:, None]).round().numpy(), np.dtype("int8")
    )


def test_rows_of_zeros_and_of_subnormals():
    weight = np.zeros((8, 16), FLOAT32)
    weight[1] = 1e-42
    for calibration in (None, [normal(2, 16)], [np.zeros((2, 16))]):
        small = bn.quantize(linear(weight), "int8", calibration=calibration)
        assert abs(small(bn.ones(16))).max() < 1e-38


def same(*shape):
    return lambda kind: [kind(normal(*shape))] * 3


def memory(kind):
    return [kind(normal(3, 2, 32)), *[kind(normal(5, 2, 32))] * 2]


# A layer of either library, the shapes of its inputs or a way to make them, and its int8 weights.
LAYERS = {
    "linear": (lambda nn: nn.Linear(200, 19), [(2, 3, 200)], 1),
    "vector": (lambda nn: nn.Linear(16, 8, bias=False), [(16,)], 1),
    "conv1d": (lambda nn: nn.Conv1d(20, 9, 3, 2, 1), [(2, 20, 11)], 1),
    "conv2d": (lambda nn: nn.Conv2d(16, 8, (2, 3), dilation=(2, 1), padding=2), [(16, 5, 6)], 1),
    "conv3d": (lambda nn: nn.Conv3d(16, 8, (1, 2, 3), bias=False), [(1, 16, 2, 3, 4)], 1),
    "reflect": (lambda nn: nn.Conv1d(16, 8, 4, 1, "same", padding_mode="reflect"), [(2, 16, 7)], 1),
    "same": (lambda nn: nn.Conv2d(32, 16, 3, padding="same"), [(2, 32, 4, 5)], 1),
    "self-attention": (lambda nn: nn.MultiheadAttention(32, 2), same(3, 2, 32), 2),
    "cross-attention": (lambda nn: nn.MultiheadAttention(32, 2), memory, 2),
    "narrow-keys": (lambda nn: nn.MultiheadAttention(32, 2, kdim=8), [(3, 32), (4, 8), (4, 32)], 3),
    "encoder": (lambda nn: nn.TransformerEncoderLayer(32, 2, 64), [(3, 2, 32)], 4),
}


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("make, shapes, count", LAYERS.values(), ids=LAYERS)
def test_layers_match_pytorch_and_unpack_nothing(make, shapes, count, calibrated, monkeypatch):
    draw = shapes if callable(shapes) else lambda kind: [kind(normal(*s)) for s in shapes]
    model, theirs, inputs = make(nn).eval(), make(torch.nn).eval(), tuple(draw(bn.asarray))
    small = bn.quantize(model, "int8", calibration=[inputs] if calibrated else None)
    assert sum(name.endswith("_int8") for name in small.state_dict()) == count
    assert sum(name.endswith("_input_scales") for name in small.state_dict()) == count * calibrated
    floats = as_floats(model, small)
    for name, weight in model.state_dict().items():
        layer, _, key = name.rpartition(".")
        assert_close(getattr(dict(small.named_modules())[layer], key), floats[name], FLOAT32, 4)
        assert abs(weight - floats[name]).max() <= abs(weight).max() / 64
    theirs.load_state_dict({name: torch.tensor(x.copy()) for name, x in floats.items()})
    expected = first(theirs(*draw(torch.tensor))).detach().numpy()

    monkeypatch.delattr(Quantized, "_unpacked")
    for each in (small, bn.jit(small), pickle.loads(pickle.dumps(small))):
        # Rounding a normal input to 8 bits adds noise of under 1% to each product.
        assert error(first(each(*inputs)), expected) < 0.01 * count
        with bn.precision(quantized="exact"):
            assert_close(first(each(*inputs)), expected, FLOAT32, 256)


def test_what_int8_would_slow_down_stays_as_it_is():
    model = nn.Module()
    model.layers = [nn.LSTM(32, 32), nn.ConvTranspose2d(32, 32, 2), nn.Conv2d(32, 32, 3, groups=2)]
    model.small = [nn.Conv2d(3, 64, 7), nn.Linear(15, 64), nn.Linear(64, 7)]
    model.wpe = nn.Embedding(32, 32)
    for source in (model, bn.quantize(model, "float16")):
        assert list(bn.quantize(source, "int8").state_dict()) == list(source.state_dict())


@pytest.mark.parametrize("calibration", [None, [TOKENS]])
@pytest.mark.usefixtures("unrounded")
def test_ties_and_scales_survive(calibration, tmp_path):
    model = Tied()
    small = bn.quantize(model, "int8", calibration=calibration)
    model.load_state_dict(as_floats(model, small))
    expected = model(TOKENS).numpy()
    bn.save(tmp_path / "small", small)
    loaded = bn.quantize(Tied(), "int8", calibration=calibration)
    loaded.load_state_dict(bn.load(tmp_path / "small"))
    twins = [small.clone(), pickle.loads(pickle.dumps(small)), loaded, bn.quantize(small, "int8")]
    for twin in [*twins, small.clone().to(bn.float64).to(bn.float32)]:
        assert twin.table.weight_int8 is twin.head.weight_int8 is not small.head.weight_int8
        assert twin.table.weight_scales is twin.head.weight_scales
        assert_close(twin(TOKENS), expected, FLOAT32, 256)
    narrow = small.clone().to(bn.bfloat16)
    assert narrow(TOKENS).dtype == narrow.head.weight.dtype == bn.bfloat16
    assert_equal(narrow.head.weight_scales, small.head.weight_scales.numpy())


class Mixed(nn.Module):
    def __init__(self):
        self.table, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.conv, self.head = nn.Conv1d(16, 24, 2), nn.Linear(24, 8)

    def forward(self, tokens):
        return self.head(self.conv(self.norm(self.table(tokens)).mT).mT)


@pytest.mark.usefixtures("unrounded")
def test_transforms_on_each_device(device):
    with bn.use_device("cpu"):
        model = Mixed()
        small = bn.quantize(model, "int8", calibration=[TOKENS])
        model.load_state_dict(as_floats(model, small))

    def loss(model):
        return (model(TOKENS) ** 2).mean()

    small.to(device), model.to(device)
    assert bn.quantize(model, "int8", calibration=[TOKENS]).conv.weight_scales.device == device
    assert_close(bn.vmap(small)(bn.asarray(TOKENS)), model(TOKENS).numpy(), FLOAT32, 64)
    grads, expected = bn.jit(bn.grad(loss))(small), bn.grad(loss)(model)
    assert list(grads) == ["norm.weight", "norm.bias", "conv.bias", "head.bias"]
    for name, grad in grads.items():
        assert_close(grad, expected[name].numpy(), FLOAT32, 256)


def test_dtypes_follow_the_input():
    small = bn.quantize(Mixed(), "int8", calibration=[TOKENS])
    for layer, shape in ((small.head, (24,)), (small.conv, (1, 16, 3))):
        assert layer(bn.ones(shape, bn.float16)).dtype == bn.float16
        assert layer(bn.ones(shape, bn.float64)).dtype == bn.float64
        with bn.autocast(bn.bfloat16):
            assert layer(bn.ones(shape)).dtype == bn.bfloat16


@pytest.mark.usefixtures("unrounded")
def test_lora_on_top_saves_and_merges(tmp_path):
    small = bn.quantize(Mixed(), "int8", calibration=[TOKENS])
    tuned = nn.add_lora(small.clone(), rank=2)
    tuned.head.lora_b.assign(normal(8, 2))
    expected = tuned(TOKENS).numpy()
    assert error(small(TOKENS), expected) > 0.1
    bn.models.save_adapter(tmp_path, tuned)
    assert_equal(bn.models.load_adapter(small, tmp_path)(TOKENS), expected)
    assert_close(nn.merge_lora(tuned)(TOKENS), expected, FLOAT32, 64)
    assert type(tuned.head) is nn.Linear and not tuned.head.buffers()


def test_calibration_tames_an_outlier_and_spares_a_feature_that_it_did_not_see():
    weight, x = normal(32, 128), normal(64, 128)
    weight[:, 5] /= 100
    x[:, 5] *= 100
    examples = x[:32].copy()
    examples[:, 9] = 0
    plain, calibrated = (
        error(bn.quantize(linear(weight), "int8", calibration=given)(x[32:]), x[32:] @ weight.T)
        for given in (None, iter(np.split(examples, 4)))
    )
    assert calibrated < min(plain / 5, 0.02)


def test_calibration_takes_texts_and_changes_nothing_in_the_model():
    from tokenizers import Tokenizer, models

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = bn.models.BERT({"vocab_size": 2, "num_hidden_layers": 1, **sizes})
    model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    by_text, by_ids = (bn.quantize(model, "int8", calibration=[x]) for x in ("abb", [[0, 1, 1]]))
    assert model.training and by_text.training
    assert_equal(by_text.embed("ba"), by_ids.embed("ba").numpy())
    assert any(name.endswith("_input_scales") for name in by_text.state_dict())


@pytest.mark.usefixtures("unrounded")
def test_a_masked_head_multiplies_by_the_packed_table(monkeypatch):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = bn.models.BERT({"vocab_size": 11, **sizes}).set_head("fill-mask").eval()
    small = bn.quantize(model, "int8")
    assert small(TOKENS).shape == (2, 3, 11)
    model.load_state_dict(as_floats(model, small))
    monkeypatch.delattr(Quantized, "_shaped")
    assert_close(small(TOKENS), model(TOKENS).numpy(), FLOAT32, 256)


def test_the_summary_counts_the_scales_with_their_weight():
    lines = bn.quantize(Tied(64), "int8").summary(TOKENS).splitlines()
    assert lines[3].endswith("704  weight in int8, 748 bytes")
    assert lines[-1] == "Bytes: 1,304 (748 in int8, 556 not quantized)"


def llama(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return bn.models.Llama({"vocab_size": 11, "num_hidden_layers": 1, **sizes, **options}).eval()


@pytest.mark.usefixtures("unrounded")
def test_a_folder_reorders_rows_with_their_scales(tmp_path):
    small = bn.quantize(llama(rope_interleaved=True), "int8", calibration=[TOKENS])
    bn.models.save(tmp_path, small)
    assert_close(bn.models.load(tmp_path, mmap=True)(TOKENS), small(TOKENS).numpy(), FLOAT32, 64)


def test_gguf_needs_another_scheme(tmp_path):
    small = bn.quantize(llama(), "int8")
    with raises(bn.ArgumentError, "save", ["int8", "q8_0"]):
        bn.models.save(tmp_path / "model.gguf", small)
    bn.models.save(tmp_path / "model.gguf", bn.quantize(small, "q8_0"))
    assert error(bn.models.load(tmp_path / "model.gguf")(TOKENS), small(TOKENS).numpy()) < 0.05


@pytest.mark.parametrize(
    "end, change, kind",
    [
        ("scales", None, bn.FormatError),
        ("scales", lambda x: x[:-1], bn.ShapeError),
        ("input_scales", lambda x: x[:1], bn.ShapeError),
        ("int8", lambda x: x.astype(np.uint8), bn.FormatError),
    ],
)
def test_a_damaged_folder_is_refused(end, change, kind, tmp_path):
    from safetensors.numpy import load_file, save_file

    bn.models.save(tmp_path, bn.quantize(llama(), "int8", calibration=[TOKENS]))
    state = load_file(file := tmp_path / "model.safetensors")
    old = state.pop(name := f"lm_head.weight_{end}")
    save_file(state | ({name: change(old)} if change else {}), file)
    with raises(kind, "load", ["lm_head.weight"]):
        bn.models.load(tmp_path)


def test_bad_arguments():
    model = Mixed()
    small = bn.quantize(model, "int8", calibration=[TOKENS])
    for one in (TOKENS, "text", (TOKENS,), 3):
        with pytest.raises(TypeError, match="in a list"):
            bn.quantize(model, "int8", calibration=one)
    with raises(bn.ArgumentError, "quantize", ["at least one"]):
        bn.quantize(model, "int8", calibration=[])
    with raises(bn.ArgumentError, "quantize", ["calibration", "'q8_0'"]):
        bn.quantize(model, "q8_0", calibration=[TOKENS])
    with raises(bn.ArgumentError, "quantize", ["'weight'", "not finite"]):
        bn.quantize(model.head, "int8", calibration=[np.full(24, np.nan)])
    with raises(bn.FormatError, mentions=["weight_input_scales"]):
        bn.quantize(model, "int8").load_state_dict(small.state_dict())
    # One feature would broadcast against the input scales.
    with raises(bn.ShapeError, "linear", ["24"]):
        small.head(bn.ones(1))
    with raises(bn.ShapeError, "conv1d", ["16"]):
        small.conv(bn.ones((2, 1, 4)))
    with raises(bn.DTypeError, "conv1d"):
        small.conv(bn.ones((2, 16, 4), bn.int32))
    with raises(bn.ShapeError, "MultiheadAttention", ["(L, batch, 32)"]):
        bn.quantize(nn.MultiheadAttention(32, 2), "int8")(*[bn.ones((2, 31))] * 3)
    for value in (np.nan, -np.inf):
        model.conv.weight[3, 2, 1] = value
        with raises(bn.ArgumentError, "quantize", ["'conv.weight'", "finite"]):
            bn.quantize(model, "int8")
