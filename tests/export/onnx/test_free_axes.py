"""Layers and models whose lengths, heights and widths are free, against PyTorch or eager code."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from nn.layer_table import Made
from nn.twins import flat, twin_layers

from .runtime import Exported, assert_same, in_python, normal
from .test_functions import OF_IMAGES
from .test_models import MODELS, randomised

PLANE = {"dynamic_axes": {"x": {2: "height", 3: "width"}}, "input_names": ["x"]}
LENGTH = {"dynamic_axes": {"x": {1: "length"}}, "input_names": ["x"]}
# Between them, they have every remainder by the strides.
IMAGES = [(1, 7, 12), (3, 8, 11), (2, 9, 10), (1, 10, 9), (1, 7, 4100)]

# A layer, and the one operator that it has to be.
WINDOWS = [
    (Made("Conv2d", 4, 6, 3, stride=(2, 3), padding=1, groups=2), "Conv"),
    (Made("Conv2d", 4, 2, (2, 4), padding="same", dilation=(3, 1)), "Conv"),
    (Made("ConvTranspose2d", 4, 2, 3, stride=2, padding=1, output_padding=1), "ConvTranspose"),
    (Made("MaxPool2d", 3, 2, 1), "MaxPool"),
    (Made("MaxPool2d", 2, 3, 1, ceil_mode=True), "MaxPool"),
    (Made("MaxPool2d", 2, 3, 0, 4, ceil_mode=True), None),
    (Made("AvgPool2d", 3, 2, 1), "AveragePool"),
    (Made("AvgPool2d", 3, 2, 1, count_include_pad=False), "AveragePool"),
    (Made("AvgPool2d", 4, 3, 1, ceil_mode=True), None),
    (Made("AdaptiveAvgPool2d", 1), None),
    (Made("AdaptiveAvgPool2d", (3, 4)), None),
    (Made("AdaptiveMaxPool2d", (3, 4)), None),
    (Made("Upsample", (5, 8), mode="bilinear"), None),
    (Made("Upsample", scale_factor=1.5), None),
    (Made("Upsample", scale_factor=2), None),
    (Made("Upsample", scale_factor=2, mode="bilinear"), None),
    (Made("GroupNorm", 2, 4), None),
]


def images(batch, height, width):
    return normal((4, height, width))(batch)


def in_pytorch(layer, arrays):
    results = flat(layer(*(torch.from_numpy(x).double() for x in arrays)))
    return [y.detach().float().numpy() for y in results]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("made", "operator"), WINDOWS)
def test_a_layer_of_any_height_and_width(made, operator, tmp_path):
    ours, theirs = twin_layers(made)
    exported = Exported(ours, images(2, 9, 8), tmp_path, **PLANE)
    for sizes in IMAGES:
        assert_same(exported(*images(*sizes)), in_pytorch(theirs, images(*sizes)))
    if operator:
        assert exported.operators[operator] == 1
        assert not {"Slice", "Concat", "If"} & {*exported.operators}


@pytest.mark.parametrize("name", OF_IMAGES)
def test_a_function_of_any_height_and_width(name, tmp_path):
    exported = Exported(OF_IMAGES[name], images(2, 9, 8), tmp_path, **PLANE)
    for sizes in IMAGES[:4]:
        assert_same(exported(*images(*sizes)), in_python(OF_IMAGES[name], images(*sizes)))


@pytest.mark.parametrize("proj_size", [0, 2])
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_recurrent_layer_of_any_length(name, proj_size, tmp_path):
    extra = {"proj_size": proj_size} if name == "LSTM" else {"bias": not proj_size}
    ours, theirs = twin_layers(Made(name, 3, 5, 2, batch_first=True, bidirectional=True, **extra))
    exported = Exported(ours, normal((6, 3))(2), tmp_path, **LENGTH)
    for batch, length in [(1, 1), (3, 1), (2, 300)]:
        arrays = normal((length, 3))(batch)
        assert_same(exported(*arrays), in_pytorch(theirs, arrays))
    assert exported.operators["Scan" if extra.get("proj_size") else name] == 4
    assert not [node.name for node in exported.graph.node if node.name.startswith("expected")]


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_recurrent_layer_whose_input_may_be_empty(name, tmp_path):
    layer = getattr(nn, name)(3, 5, batch_first=True)

    def function(x):
        return layer(x[1:, 1:])

    exported = Exported(function, normal((6, 3))(4), tmp_path, **LENGTH)
    for batch, length in [(1, 1), (3, 1), (1, 3), (2, 2)]:
        arrays = normal((length, 3))(batch)
        assert_same(exported(*arrays), in_python(function, arrays))


def test_padded_sequences_of_any_length(tmp_path):
    layer = nn.LSTM(3, 5, batch_first=True, bidirectional=True)

    def function(x, lengths):
        return layer(x, lengths=lengths)

    def draw(batch, length):
        return [*normal((length, 3))(batch), np.arange(length, length + batch) % (length + 1)]

    exported = Exported(function, draw(2, 6), tmp_path, dynamic_axes={"x": [1]})
    for arrays in (draw(1, 1), draw(4, 9)):
        assert_same(exported(*arrays), in_python(function, arrays))


@pytest.mark.parametrize("masked", [False, True])
def test_attention_of_any_queries_and_keys(masked, tmp_path):
    def attend(functional, q, k, bias):
        mask = bias if masked else None
        return functional.scaled_dot_product_attention(q, k, k * 2, mask, enable_gqa=True)

    def draw(batch, queries, keys):
        return normal((4, queries, 8), (2, keys, 8), (1, queries, keys))(batch)

    axes = {"q": {2: "queries"}, "k": {2: "keys"}, "bias": {2: "queries", 3: "keys"}}
    options = {"dynamic_axes": axes, "input_names": list(axes)}
    exported = Exported(lambda *x: attend(F, *x), draw(2, 3, 5), tmp_path, **options)
    for arrays in (draw(1, 1, 1), draw(3, 7, 1), draw(2, 4, 4), draw(1, 2, 4100)):
        expected = in_pytorch(lambda *x: attend(torch.nn.functional, *x), arrays)
        assert_same(exported(*arrays), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_a_model_of_any_length(name, tmp_path):
    def ids(batch, length):
        return [np.random.default_rng(length).integers(50, size=(batch, length))]

    model = randomised(MODELS[name][0]())
    exported = Exported(model, ids(2, 9), tmp_path, **LENGTH)
    for arrays in (ids(1, 1), ids(3, 1), ids(1, 5), ids(2, 64)):
        assert_same(exported(*arrays), in_python(model, arrays))
    assert (exported.operators["Softmax"], exported.operators["If"]) == (2, 0)
    assert exported.session.get_outputs()[0].shape[:2] == ["batch", "length"]
    if name != "llama":
        with pytest.raises(Exception, match=r"expected length <= 64|indices element out of"):
            exported(*ids(1, 65))


def test_a_resnet_of_any_height_and_width(tmp_path):
    model = randomised(MODELS["resnet"][0]())
    exported = Exported(model, normal((3, 37, 32))(2), tmp_path, **PLANE)
    for arrays in (normal((3, 1, 1))(1), normal((3, 18, 43))(2)):
        assert_same(exported(*arrays), in_python(model, arrays))
    assert exported.operators["Conv"] == 12 and exported.operators["Slice"] == 0


def test_a_free_axis_beside_a_fixed_batch(tmp_path):
    options = {"dynamic_batch": False, **LENGTH}
    exported = Exported(lambda x: bn.flip(x[:, 1:], 1), normal((5,))(2), tmp_path, **options)
    assert exported.session.get_outputs()[0].shape == [2, "length - 1"]
    for (x,) in (normal((1,))(2), normal((9,))(2)):
        np.testing.assert_array_equal(exported(x)[0], x[:, :0:-1], strict=True)
