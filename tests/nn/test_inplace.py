"""`inplace=True` changes the input, as in PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn
from burnish.nn import functional as F

X = np.linspace(-7, 7, 8, dtype=np.float32).reshape(1, 2, 2, 2)
LAYERS = [
    "ReLU",
    "ReLU6",
    "LeakyReLU",
    "ELU",
    "SELU",
    "SiLU",
    "Mish",
    "Hardtanh",
    "Hardsigmoid",
    "Hardswish",
]


@pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", [*LAYERS, "Dropout", "Dropout2d"])
def test_a_layer_leaves_its_input_as_pytorchs_does(wrap, inplace, name):
    settings = {"inplace": inplace} | ({} if name in LAYERS else {"p": 1.0})
    ours, theirs = bn.asarray(X), torch.tensor(X)
    layer = getattr(nn, name)(**settings)
    expected = getattr(torch.nn, name)(**settings)(theirs)
    assert_allclose(wrap(layer)(ours), expected, atol=1e-6)
    assert_allclose(ours, theirs, atol=1e-6)
    assert (layer(ours) is ours) == inplace


def test_the_gradient_passes_through_the_write():
    def loss(f, x):
        y = 2 * x
        f.leaky_relu(y, 0.25, True)
        return (y * f.silu(x + 1, inplace=True)).sum()

    theirs = torch.tensor(X, requires_grad=True)
    loss(torch.nn.functional, theirs).backward()
    assert_allclose(bn.grad(lambda x: loss(F, x))(X), theirs.grad, rtol=1e-5)


def test_a_write_that_would_vanish_raises():
    x, array = bn.asarray(X), X.copy()
    with pytest.raises(bn.ArgumentError, match="vanish"):
        F.relu(x[0], inplace=True)
    with pytest.raises(bn.ArgumentError, match="vanish"):
        F.relu(array, inplace=True)
    x[0] = F.relu(x[0], inplace=True)
    assert x.tolist() == np.maximum(X, 0).tolist()


def test_what_is_being_trained_is_not_overwritten():
    with pytest.raises(bn.ArgumentError, match="being trained"):
        bn.grad(lambda m: F.relu(m.weight, inplace=True).sum())(nn.Linear(2, 2))
    leaf = bn.asarray(X, requires_grad=True)
    with pytest.raises(bn.ArgumentError, match="being trained"):
        F.relu(leaf, inplace=True)
