"""Each family of models, and what its graph looks like."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from nn.twins import rng

from .runtime import Exported, assert_same, check_batches, in_python, normal

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64}
GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 50, "n_positions": 64}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1], "num_labels": 7}


def randomised(model):
    """No bias, norm or statistic stays neutral."""
    random = rng()
    for name, x in model.state_dict().items():
        if x.dtype.kind == "f":
            is_gain = x.ndim == 1 and name.endswith(("weight", "running_var"))
            values = random.uniform(0.5, 2, x.shape) if is_gain else random.normal(0, 0.2, x.shape)
            model.load_state_dict({name: values.astype(np.float32)}, strict=False)
    return model.eval()


def tokens(size):
    return [np.random.default_rng(size).integers(50, size=(size, 9))]


def padded_tokens(size):
    """The last text of a larger batch is all padding."""
    lengths = np.linspace(8, 0, size).astype(int)
    (ids,) = tokens(size)
    return [ids, (np.arange(9) < lengths[:, None]).astype(np.int64), ids % 2]


def bert(architecture):
    return bn.models.BERT({**SIZES, "architectures": [architecture], "num_labels": 3})


MODELS = {
    "gpt2": (lambda: bn.models.GPT2(GPT2), tokens),
    "llama": (lambda: bn.models.Llama({**SIZES, "num_key_value_heads": 2}), tokens),
    "llama-interleaved": (lambda: bn.models.Llama({**SIZES, "rope_interleaved": True}), tokens),
    "qwen2": (
        lambda: bn.models.Llama({**SIZES, "model_type": "qwen2", "num_key_value_heads": 1}),
        tokens,
    ),
    "bert": (lambda: bert("BertModel"), tokens),
    "bert-padded": (lambda: bert("BertForSequenceClassification"), padded_tokens),
    "resnet": (lambda: bn.models.ResNet(RESNET), normal((3, 37, 32))),
    "resnet-basic": (
        lambda: bn.models.ResNet({**RESNET, "layer_type": "basic"}),
        normal((3, 9, 9)),
    ),
}
# The operators that a runtime has fast kernels for, by their number, and those that it is spared.
EXPECTED = {
    "gpt2": {"LayerNormalization": 5, "Softmax": 2, "Gelu": 2, "Gather": 1, "Shape": 0},
    "llama": {"ReduceMean": 5, "Softmax": 2, "Sigmoid": 2, "Gather": 1, "Shape": 0},
    "bert-padded": {"LayerNormalization": 5, "Softmax": 2, "Gelu": 2, "If": 0},
    "resnet": {"Conv": 12, "Add": 3, "Sub": 0, "Mul": 0, "MaxPool": 1, "GlobalAveragePool": 1},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_other_batch_sizes(name, tmp_path):
    build, draw = MODELS[name]
    operators = check_batches(randomised(build()), draw, tmp_path, program=True).operators
    # Each input is expanded, to its own shape, if the batch sizes of several have to be checked.
    expected = {
        "Expand": 3 * (draw is padded_tokens),
        "GatherElements": 0,
        **EXPECTED.get(name, {}),
    }
    assert {op: operators[op] for op in expected} == expected


@pytest.mark.parametrize("dtype", [bn.float16, bn.bfloat16], ids=str)
def test_a_model_of_halves_keeps_them_in_the_file(dtype, tmp_path):
    model = randomised(nn.Sequential(nn.Embedding(50, 256), nn.Linear(256, 256), nn.LayerNorm(256)))
    model.to(dtype)

    def function(ids):
        return model(ids).astype(bn.float32)

    exported = Exported(function, tokens(4), tmp_path)
    # Each side may or may not round between the two layers, and rounds the result.
    roundings = 2 * bn.finfo(dtype).eps / bn.finfo(bn.float32).eps
    assert_same(exported(*tokens(7)), in_python(function, tokens(7)), roundings)
    weights = sum(x.size for x in model.parameters().values())
    assert (tmp_path / "model.onnx").stat().st_size < 2.1 * weights


@pytest.mark.parametrize("scheme", ["float16", "bfloat16"])
def test_weights_that_are_packed_as_halves(scheme, tmp_path):
    model = bn.quantize(randomised(bn.models.GPT2(GPT2)), scheme)
    check_batches(model, tokens, tmp_path, program=True)


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
@pytest.mark.usefixtures("unrounded")
def test_weights_in_int8(name, tmp_path):
    make, draw = MODELS[name]
    model = bn.quantize(randomised(make()), "int8", calibration=[tuple(draw(2))])
    check_batches(model, draw, tmp_path, program=True)


@pytest.mark.usefixtures("unrounded")
def test_int8_weights_take_a_byte_each(tmp_path):
    layers = nn.Conv1d(64, 128, 3), nn.Flatten(), nn.Linear(256, 200)
    check_batches(
        bn.quantize(nn.Sequential(*layers), "int8"), normal((64, 4)), tmp_path, program=True
    )
    for file in ("model.onnx", "model.burnish"):
        assert (tmp_path / file).stat().st_size < 1.2 * (64 * 128 * 3 + 256 * 200)


def test_a_model_with_lora(tmp_path):
    model = randomised(nn.add_lora(nn.Sequential(nn.Linear(6, 5), nn.Tanh()), rank=2))
    check_batches(model, normal((3, 6)), tmp_path, program=True)


def test_a_tied_weight_is_stored_once(tmp_path):
    model = randomised(bn.models.GPT2({**GPT2, "vocab_size": 999, "n_layer": 1}))
    stored = check_batches(model, tokens, tmp_path).graph.initializer
    assert [x.name for x in stored if 999 in x.dims] == ["transformer.wte.weight"]


def test_a_perceptron_is_its_layers_and_nothing_else(tmp_path):
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU6(), nn.Linear(8, 3), nn.Softmax(-1))
    graph = check_batches(model, normal((5,)), tmp_path).graph
    assert [node.op_type for node in graph.node] == ["Gemm", "Clip", "Gemm", "Softmax"]
    assert graph.node[2].input[1:] == ["2.weight", "2.bias"]


def test_a_convolution_that_is_read_twice_is_not_computed_twice(tmp_path):
    conv, norm = nn.Conv1d(2, 3, 2), randomised(nn.BatchNorm1d(3))
    exported = check_batches(lambda x: (y := conv(x)) + norm(y), normal((2, 5)), tmp_path)
    assert exported.operators["Conv"] == 1


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_batch_norm_after_a_convolution(kind, groups, tmp_path):
    model = randomised(nn.Sequential(kind(4, 4, 3, groups=groups), nn.BatchNorm2d(4)))
    operators = check_batches(model, normal((4, 5, 5)), tmp_path).operators
    assert operators.total() == (3 if (kind, groups) == (nn.ConvTranspose2d, 2) else 1)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_recurrent_layer_is_the_operator_of_that_name(name, bias, tmp_path):
    layer = getattr(nn, name)(3, 50, 2, bias, batch_first=True, bidirectional=True)
    operators = check_batches(layer, normal((6, 3)), tmp_path).operators
    assert (operators[name], operators["Scan"], operators["Gather"]) == (4, 0, 0)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_nan_reaches_the_later_steps_of_its_own_example(name, tmp_path):
    layer = getattr(nn, name)(3, 5, batch_first=True, bidirectional=True)

    def function(x, h):
        h = h.swapaxes(0, 1)
        return layer(x, (h, h) if name == "LSTM" else h)

    def draw(size):
        x, h = normal((6, 3), (2, 5))(size)
        x[0, 2, 1], h[2:3, 1, 4] = np.nan, np.nan
        return [x, h]

    exported = check_batches(function, draw, tmp_path)
    assert exported.operators[name] == 2
    assert np.isnan(exported(*draw(7))[0]).sum() == (4 + 3 + 6) * 5


def test_a_scan_of_the_users_own_cell_stays_a_scan(tmp_path):
    cell = nn.LSTMCell(3, 5)

    def function(x):
        start = (bn.zeros((x.shape[0], 5)),) * 2
        return bn.scan(lambda state, row: (cell(row, state), state[1]), start, x.swapaxes(0, 1))

    operators = check_batches(function, normal((6, 3)), tmp_path).operators
    assert (operators["Scan"], operators["LSTM"]) == (1, 0)


def test_an_activation_is_the_operator_of_that_name(tmp_path):
    def function(x):
        return F.leaky_relu(x, 0.2), bn.clip(x, -1, 0.5), F.gelu(x, "tanh"), F.log_softmax(x, 0)

    operators = check_batches(function, normal((5,)), tmp_path).operators
    assert operators == {"LeakyRelu": 1, "Clip": 1, "Gelu": 1, "LogSoftmax": 1}
