"""Each layer and function keeps its sizes free, with its gradients."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from nn.function_table import FUNCTIONS
from nn.layer_table import LAYERS, WEIGHTED
from nn.twins import flat, rng
from ops.free_sizes import assert_stays_free, with_gradients
from ops.sampling import IS_FULL

pytestmark = pytest.mark.no_cover


def fixed(name, shapes):
    """The sizes that a function has to know."""
    if name.startswith("conv"):
        # A kernel's size is a setting of the operation.
        return shapes[1][2:]
    if name == "scaled_dot_product_attention":
        # A head's width gives the scale, and heads that share a key take another way.
        q, k = shapes[:2]
        return q[-1:] + (k[-3:-2] if q[:-2] != k[:-2] else ())
    # The width gives the table of frequencies.
    return shapes[0][-1:] if name.lower() == "rope" else ()


def sample(rows):
    return rows if IS_FULL else rows[:: len(rows) // 2 + 1]


def stays_free(name, function, call, folder, module=None):
    random = rng()
    arrays = call.arrays(random, np.float64)

    def like(array, shape):
        """Labels and masks repeat, so that they stay valid. Floats are mixed, and have no ties."""
        if array.dtype.kind == "f" and array.size:
            return np.asarray(random.choice(array.ravel(), shape) * random.uniform(0.9, 1, shape))
        for axis, size in enumerate(shape):
            array = array.take(range(size), axis, mode="wrap") if size else array
        return array.reshape(shape)

    def results(*tensors):
        # Copies, since a program cannot assign to its inputs, as norms do to running statistics.
        return flat(call(function, [x.copy() for x in tensors]))

    places = [i for i, a in enumerate(arrays) if a.dtype.kind == "f" and call.drawn[i].has_gradient]
    shapes = [array.shape for array in arrays]
    return assert_stays_free(
        with_gradients(results, places, module),
        lambda shapes: list(map(like, arrays, shapes)),
        shapes,
        folder,
        fixed(name, shapes),
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name, tmp_path):
    function = getattr(nn.functional, name)
    assert sum(stays_free(name, function, call, tmp_path) for call in sample(FUNCTIONS[name]))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, tmp_path):
    checked = 0
    for row in sample(LAYERS[name]):
        layer = row.build(nn).to(np.float64)
        checked += stays_free(name, layer, row.call, tmp_path, layer if name in WEIGHTED else None)
    assert checked


def test_resizing_a_free_size_to_itself_spreads_no_infinity(tmp_path):
    def resize(x):
        return nn.functional.interpolate(x, 3, mode="linear")

    bn.export(resize, bn.ones((1, 1, 5)), tmp_path / "resize.burnish", dynamic_axes={"x": [2]})
    x = [[[1.0, np.inf, 2.0]]]
    assert bn.load_program(tmp_path / "resize.burnish")(x).tolist() == x


@pytest.mark.parametrize("family", ["BERT", "GPT2", "Llama"])
def test_a_model_of_text(family, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = getattr(bn.models, family)({**sizes, "num_hidden_layers": 1}).eval()
    random, shapes = rng(), [(3, 5)] * (2 if family == "BERT" else 1)

    def draw(shapes):
        return [random.integers(9, size=shape) for shape in shapes]

    assert assert_stays_free(with_gradients(model, [], model), draw, shapes, tmp_path)
