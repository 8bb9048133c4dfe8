"""`bn.quantize`: the blocks that it makes, and the layers that hold them."""

import copy
import pickle
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import burnish as bn
from burnish import nn
from ops.arrays import BFLOAT16, FLOAT16, FLOAT32, rng_for
from ops.compare import assert_close, assert_equal, raises
from quantize.blocks import dequantized, gguf_type

FORMATS = Path(__file__).parents[1] / "formats"
SCHEMES = ["q8_0", "q4_0", "q4_k", "float16", "bfloat16"]


def normal(*shape):
    return rng_for(*shape).standard_normal(shape).astype(FLOAT32)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.assign(weight)
    return layer


def as_floats(model, quantized):
    """A copy of `model` with the weights that `gguf` reads from the state of `quantized`."""
    twin = model.clone()
    parameters = twin._tied_parameters()
    for key, blocks in quantized.state_dict().items():
        for scheme in [*SCHEMES, "q5_0"]:
            if key.endswith(f"_{scheme}"):
                weight = parameters[key.removesuffix(f"_{scheme}")]
                weight.assign(dequantized(blocks, scheme).reshape(weight.shape))
    return twin


class Tied(nn.Module):
    def __init__(self, width=256):
        self.table, self.norm = nn.Embedding(11, width), nn.LayerNorm(width)
        self.head = nn.Linear(width, 11)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.norm(self.table(tokens)))


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) + nn.functional.linear(x, self.weight)


TOKENS = np.array([[3, 1, 4], [10, 0, 3]])


@pytest.mark.parametrize("scheme, stored", [("q8_0", "q8_0"), ("q4_0", "q4_0"), ("q4_k", "q5_0")])
def test_blocks_are_those_that_gguf_makes(scheme, stored):
    # More rows than are encoded at once, with ties in rounding, and rows that are flat or zero.
    weight = normal(1500, 96) * np.logspace(-9, 3, 1500, dtype=FLOAT32)[:, None]
    weight[0], weight[1], weight[2] = 0, -3, np.resize([127, 0.5, -2.5, 0.49999997, -127], 96)
    blocks = bn.quantize(linear(weight), scheme).state_dict()[f"weight_{stored}"]
    assert_equal(blocks, gguf.quantize(weight, gguf_type(stored)))


@pytest.mark.parametrize("scheme, dtype", [("float16", FLOAT16), (bn.bfloat16, BFLOAT16)])
def test_halves_are_the_weights_rounded(scheme, dtype):
    weight = normal(5, 7)
    layer = nn.Linear(5, 7, bias=False)
    layer.weight = nn.Parameter(bn.asarray(weight).T)
    (halves,) = bn.quantize(layer, scheme).state_dict().values()
    assert_equal(halves, weight.T, dtype)
    assert np.asarray(halves).flags.c_contiguous


def test_q4_k_of_flat_and_one_sided_weights():
    weight = np.stack([0 * normal(256), 0 * normal(256) - 3, 0 * normal(256) + 3, normal(256) + 9])
    blocks = bn.quantize(linear(weight), "q4_k").weight_q4_k
    errors = abs(dequantized(blocks, "q4_k") - weight).max(axis=1)
    # A flat row loses only the rounding of its unit; the last at most a step of a grid from zero.
    assert (errors <= [0, 3 * 2.0**-10, 3 * 2.0**-10, weight.max() / 15]).all()


@pytest.mark.parametrize(
    "scheme, width, stored",
    [
        ("q4_k", 512, "q4_k"),
        ("Q4_K", 576, "q5_0"),
        ("q4_k", 48, "float16"),
        ("q4_0", 48, "float16"),
        ("q8_0", 1, "float16"),
    ],
)
def test_a_scheme_falls_back_where_its_block_does_not_divide(scheme, width, stored):
    layer = bn.quantize(nn.Linear(width, 2), scheme)
    assert set(layer.state_dict()) == {"bias", f"weight_{stored}"}
    assert f"weight in {stored}," in layer.summary(bn.ones(width))
    assert f"scheme='{stored}'" in repr(layer)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.usefixtures("unrounded")
def test_a_copy_computes_with_the_rounded_weights(scheme):
    model = Tied()
    before = model(TOKENS).numpy()
    small = bn.quantize(model, scheme)
    expected = as_floats(model, small)(TOKENS).numpy()
    assert_close(small(TOKENS), expected, FLOAT32, 256)
    assert_close(bn.jit(small)(TOKENS), expected, FLOAT32, 256)
    assert_equal(model(TOKENS), before)
    assert type(model.head) is nn.Linear and isinstance(small.head, nn.Linear)
    assert small.head.bias is not model.head.bias


def first(output):
    return output[0] if isinstance(output, tuple) else output


# A layer, the shapes of its inputs, and how many weights it has.
LAYERS = {
    "subclass": (lambda: Doubled(32, 3), [(2, 32)], 1),
    "convolution": (lambda: nn.Conv2d(8, 3, 2), [(1, 8, 4, 4)], 1),
    "transposed": (lambda: nn.ConvTranspose1d(3, 2, 3), [(1, 3, 4)], 1),
    "attention": (lambda: nn.MultiheadAttention(32, 2, kdim=8), [(3, 32), (4, 8), (4, 32)], 4),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 2, 64).eval(), [(3, 2, 32)], 4),
    "lstm": (lambda: nn.LSTM(32, 64, proj_size=32), [(3, 2, 32)], 3),
    "cell": (lambda: nn.GRUCell(32, 32), [(2, 32)], 2),
}


@pytest.mark.parametrize("make, shapes, count", LAYERS.values(), ids=LAYERS)
@pytest.mark.usefixtures("unrounded")
def test_other_layers_unpack_their_weights(make, shapes, count):
    model, inputs = make(), [bn.asarray(normal(*shape)) for shape in shapes]
    small = bn.quantize(model, "q4_0")
    assert len(model.parameters()) - len(small.parameters()) == count
    expected = first(as_floats(model, small)(*inputs)).numpy()
    for each in (small, bn.jit(small), pickle.loads(pickle.dumps(small))):
        assert_close(first(each(*inputs)), expected, FLOAT32, 64)


def test_what_stays_float():
    model = nn.Module()
    model.wpe, model.norm = nn.Embedding(4, 32), nn.LayerNorm((2, 32))
    model.shared = nn.Linear(32, 2, bias=False)
    model.own = model.shared.weight
    with np.errstate(divide="ignore"):
        model.empty = nn.Linear(32, 0, bias=False)
    small = bn.quantize(model, "q8_0")
    assert list(small.parameters()) == list(model.parameters())
    assert small.own is small.shared.weight


@pytest.mark.parametrize("scheme", ["q4_0", "float16"])
def test_ties_survive(scheme, tmp_path):
    small = bn.quantize(Tied(), scheme)
    expected = small(TOKENS).numpy()
    bn.save(tmp_path / "small", small)
    loaded = bn.quantize(Tied(), scheme)
    loaded.load_state_dict(bn.load(tmp_path / "small"))
    twins = [small.clone(), pickle.loads(pickle.dumps(small)), loaded, bn.quantize(small, scheme)]
    for twin in [*twins, small.clone().to(bn.float64).to(bn.float32)]:
        table, head = (getattr(layer, f"weight_{scheme}") for layer in (twin.table, twin.head))
        assert table is head is not getattr(small.head, f"weight_{scheme}")
        assert_close(twin(TOKENS), expected, FLOAT32, 256)


@pytest.mark.usefixtures("unrounded")
def test_moving_between_devices(device):
    with bn.use_device("cpu"):
        small = bn.quantize(Tied(32), "q8_0")
        expected = small(TOKENS).numpy()
    small.to(device)
    assert small.table.weight_q8_0 is small.head.weight_q8_0
    assert small.head.weight_q8_0.device == device
    assert_close(small(TOKENS), expected, FLOAT32, 64)
    assert bn.quantize(nn.Linear(32, 2), "q4_0").weight_q4_0.device == device


@pytest.mark.parametrize("scheme", ["q8_0", "float16"])
def test_dtypes_follow_the_model_and_the_input(scheme):
    small = bn.quantize(Tied(32), scheme)
    lookup = bn.jit(small.table)
    assert lookup(TOKENS).dtype == small.head.weight.dtype == bn.float32
    assert small.head(bn.ones(32, bn.float16)).dtype == bn.float16
    with bn.autocast(bn.bfloat16):
        assert small.head(bn.ones(32)).dtype == bn.bfloat16
    small.to(bn.bfloat16)
    assert lookup(TOKENS).dtype == small(TOKENS).dtype == small.head.weight.dtype == bn.bfloat16


def test_quantizing_again_starts_from_the_rounded_weights():
    once = bn.quantize(linear(normal(3, 64)), "q8_0")
    (blocks,) = bn.quantize(once, "q4_0").state_dict().values()
    assert_equal(blocks, gguf.quantize(dequantized(once.weight_q8_0, "q8_0"), gguf_type("q4_0")))


@pytest.mark.usefixtures("unrounded")
def test_gradients_pass_through_and_leave_out_the_weights():
    model = Tied(32)
    small = bn.quantize(model, "q4_0").unfreeze()

    def loss(model):
        return nn.functional.cross_entropy(model(TOKENS).reshape(6, 11), TOKENS.ravel()[::-1])

    grads, expected = bn.grad(loss)(small), bn.grad(loss)(as_floats(model, small))
    assert list(grads) == ["norm.weight", "norm.bias", "head.bias"]
    for name, grad in grads.items():
        assert_close(grad, expected[name].numpy(), FLOAT32, 256)


def test_binding_a_parameter_makes_a_layer_float_again():
    layer = bn.quantize(nn.Linear(32, 2), "q8_0")
    weight = dequantized(layer.weight_q8_0, "q8_0")
    with pytest.raises(TypeError, match="is quantized"):
        layer.weight = layer.weight * 2
    with pytest.raises(bn.BurnishError):
        layer.weight[0] = 0
    # While it is traced, as for coverage, Python 3.11 holds on to the object whose method it calls.
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        with pytest.raises(bn.BurnishError):
            layer.weight.assign(0)
    finally:
        sys.settrace(tracer)
    layer.weight = nn.Parameter(layer.weight)
    assert type(copy.deepcopy(layer)) is nn.Linear and not layer.buffers()
    assert_equal(layer.parameters()["weight"], weight)


def test_blocks_of_one_size_cannot_be_loaded_as_another_scheme():
    model = nn.Linear(256, 2)
    with raises(bn.FormatError, mentions=["weight_q4_0", "weight_q4_k"]):
        bn.quantize(model, "q4_k").load_state_dict(bn.quantize(model, "q4_0").state_dict())


def test_the_stored_formats_still_load():
    def model():
        return nn.Sequential(nn.Linear(256, 32), nn.Linear(32, 3), nn.Conv1d(2, 2, 1))

    state, small = bn.load(FORMATS / "quantized-v1.safetensors"), bn.quantize(model(), "q4_k")
    small.load_state_dict(state)
    for each in (small, pickle.loads((FORMATS / "quantized-v1.pickle").read_bytes())):
        for i, scheme in enumerate(["q4_k", "q5_0", "float16"]):
            expected = dequantized(state[f"{i}.weight_{scheme}"], scheme)
            assert_equal(each[i].weight, expected.reshape(model()[i].weight.shape))


def test_the_summary_counts_weights_and_bytes():
    lines = bn.quantize(Tied(64), "q4_0").summary(TOKENS).splitlines()
    assert lines[3].endswith("704  weight in q4_0, 396 bytes")
    assert lines[5].endswith("11  weight is table.weight")
    assert lines[-2:] == [
        "Parameters: 843 (139 trainable, 0 frozen, 704 quantized)",
        "Bytes: 952 (396 in q4_0, 556 not quantized)",
    ]


@pytest.mark.parametrize(
    "scheme, value, remedy",
    [
        *((scheme, value, "finite") for scheme in SCHEMES for value in (np.nan, -np.inf)),
        *((scheme, value, "bfloat16") for scheme in SCHEMES[:4] for value in (-1e8, 1e9, 3e38)),
    ],
)
def test_weights_that_do_not_fit_are_named(scheme, value, remedy):
    weight = normal(2, 256)
    weight[1, 77] = value
    with raises(bn.ArgumentError, "quantize", ["'1.weight'", remedy]):
        bn.quantize(nn.Sequential(nn.ReLU(), linear(weight)), scheme)


def test_bad_arguments():
    small = bn.quantize(Tied(32), "q8_0")
    with raises(bn.ArgumentError, "quantize", ["'q3_k'", "'q4_k'"]):
        bn.quantize(small, "q3_k")
    with pytest.raises(TypeError, match=r"nn\.Module"):
        bn.quantize(small.state_dict(), "q8_0")
    with raises(bn.TraceError, "quantize"):
        bn.jit(lambda: bn.quantize(small, "q4_0"))()
    with raises(bn.IndexOutOfRange, "embedding"):
        small([11])
    with raises(bn.DTypeError, "embedding"):
        small([1.0])
    with raises(bn.ShapeError, "linear", ["32", "31"]):
        small.head(bn.ones(31))
    with raises(bn.DTypeError, "linear"):
        small.head(bn.ones(32, bn.int32))
