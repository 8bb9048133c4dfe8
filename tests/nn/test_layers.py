"""Each layer loads PyTorch's state dict, and then gives its values and gradients."""

import inspect
import pickle

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from nn.layer_table import LAYERS, WEIGHTED
from nn.twins import assert_close, assert_twins, dtypes, flat, rng, to_torch, twin_layers
from ops.sampling import cases

# These have tests of their own.
NOT_LAYERS = {
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "functional",
    "init",
    "add_lora",
    "merge_lora",
}
# The losses on an empty batch are in test_losses.py. This softmax is over the first axis.
UNBATCHED = {name for name in LAYERS if name.endswith(("Loss", "Softmax"))}


def test_the_table_has_every_layer():
    assert sorted(LAYERS) == sorted(set(nn.__all__) - NOT_LAYERS)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAYERS)
def test_values_gradients_and_state(name, device, subtests):
    rows = list(enumerate(LAYERS[name]))
    for (number, row), training in cases(rows, [True, False], keep=max(1, len(rows) // 3)):
        with subtests.test(row=number, training=training):
            for dtype in dtypes():
                ours, theirs = twin_layers(row.build, dtype)
                assert_twins(ours.train(training), theirs.train(training), row.call, dtype)


@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"RoPE", "SwiGLU", "Identity", "Sequential"}))
def test_an_argument_has_the_place_and_the_default_that_it_has_in_pytorch(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    if name in ("LSTM", "GRU"):
        # They pass their arguments on, after a first one of their own.
        wanted = list(inspect.signature(torch.nn.RNNBase).parameters.values())[1:]
    else:
        wanted = list(inspect.signature(theirs).parameters.values())
    assert_alike(inspect.signature(ours).parameters.values(), wanted)
    calls = [inspect.signature(kind.forward).parameters.values() for kind in (ours, theirs)]
    # `lengths` stands for PyTorch's packing.
    assert_alike(*([p for p in call if p.name != "lengths"][2:] for call in calls))


@pytest.mark.parametrize("name", [n for n in nn.functional.__all__ if n not in ("rope", "swiglu")])
def test_so_has_the_argument_of_a_function(name):
    ours, theirs = getattr(nn.functional, name), getattr(torch.nn.functional, name)
    if name.startswith(("max_pool", "adaptive_max")):
        theirs = getattr(torch.nn.functional, f"_{name}")
    if inspect.isfunction(theirs) and "softmax" not in name:
        assert_alike(*(inspect.signature(f).parameters.values() for f in (ours, theirs)))


def assert_alike(ours, theirs):
    places = {parameter.name: (place, parameter) for place, parameter in enumerate(theirs)}
    for place, parameter in enumerate(ours):
        their_place, their_parameter = places[parameter.name]
        assert parameter.kind == parameter.KEYWORD_ONLY or place == their_place, parameter.name
        default = their_parameter.default
        assert parameter.default == ("relu" if default is torch.nn.functional.relu else default)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_is_the_same_layer(name):
    row = LAYERS[name][-1]
    ours, theirs = twin_layers(row.build)
    arrays, twin = row.call.arrays(rng(), np.float32), pickle.loads(pickle.dumps(ours))
    expected = flat(row.call(theirs, [to_torch(a) for a in arrays]))
    outputs = flat(row.call(twin, [bn.asarray(a) for a in arrays]))
    for y, wanted in zip(outputs, expected, strict=True):
        assert_close(y, wanted)
    assert repr(twin) == repr(ours) and repr(ours).startswith(f"{name}(")


@pytest.mark.parametrize("name", sorted(set(LAYERS) - UNBATCHED))
def test_an_empty_batch_gives_an_empty_output_and_no_gradient(name):
    row = LAYERS[name][0]
    axis = int(name.startswith(("Multihead", "Transformer")) or name in ("LSTM", "GRU"))
    ours, arrays = row.build(nn), row.call.arrays(rng(), np.float32)
    shape = list(flat(row.call(ours, arrays))[0].shape)
    shape[axis] = 0
    # Masks of positions have no batch axis, and those of padding have it first.
    axes = [axis if a.dtype != bool else 0 if len(a) == 3 else None for a in arrays]
    empty = [a if at is None else a.take([], at) for a, at in zip(arrays, axes, strict=True)]

    def total(layer):
        y = flat(row.call(layer, empty))[0]
        return y.sum(), y

    for wrap in (lambda f: f, bn.jit):
        grads, y = wrap(bn.grad(total, has_aux=True))(ours)
        assert list(y.shape) == shape and not any(g.any() for g in grads.values())


@pytest.mark.parametrize("name", WEIGHTED)
def test_an_array_joins_the_device_of_the_layer(name, gpu):
    row = LAYERS[name][0]
    layer = row.build(nn)
    with bn.use_device("cpu"):
        outputs = flat(row.call(layer, row.call.arrays(rng(), np.float32)))
    assert {str(y.device) for y in outputs} == {str(gpu)}
