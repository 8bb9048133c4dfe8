"""Layers and functions in half floats, under `autocast`, and given the wrong dtype."""

import numpy as np
import pytest

import burnish as bn
from burnish.nn import functional as F
from nn.function_table import FUNCTIONS, oracle
from nn.layer_table import LAYERS, WEIGHTED
from nn.twins import assert_close, flat, rng, to_torch, twin_layers

halves = pytest.mark.parametrize("half", [bn.float16, bn.bfloat16], ids=str)
PRODUCTS = [name for name in FUNCTIONS if name.startswith(("linear", "conv", "scaled"))]
SENSITIVE = [n for n in FUNCTIONS if any(word in n for word in ("norm", "loss", "entropy", "kl_"))]
FAMILIES = ["Conv2d", "BatchNorm2d", "Embedding", "GRU", "TransformerEncoderLayer"]


def rounded(call, dtype):
    """Return the call's arguments with floats in `dtype`, and the same numbers for PyTorch."""
    arrays = call.arrays(rng(), np.float32)
    given = [bn.asarray(a, dtype if a.dtype.kind == "f" else None) for a in arrays]
    exact = [x.astype(bn.float32) if x.dtype == dtype else x for x in given]
    return given, [to_torch(x.numpy()) for x in exact]


@halves
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_rounds_half_floats_about_once(name, half):
    for call in FUNCTIONS[name]:
        given, exact = rounded(call, half)
        result, expected = call(getattr(F, name), given), call(oracle(name), exact)
        assert result.dtype == (half if expected.is_floating_point() else bn.int64)
        assert_close(result, expected, roundings=1)


@halves
@pytest.mark.parametrize("name", PRODUCTS)
def test_autocast_narrows_a_product(name, half):
    call = FUNCTIONS[name][0]
    given, exact = rounded(call, half)
    with bn.autocast(half):
        result = call(getattr(F, name), [x.astype(bn.float32) for x in given])
        double = call(getattr(F, name), [x.astype(bn.float64) for x in given])
    assert (result.dtype, double.dtype) == (half, bn.float64)
    assert_close(result, call(oracle(name), exact), roundings=1)


@halves
@pytest.mark.parametrize("name", SENSITIVE)
def test_autocast_keeps_a_norm_or_a_loss_in_float32(name, half):
    for call in FUNCTIONS[name]:
        given, exact = rounded(call, half)
        with bn.autocast(half):
            result = call(getattr(F, name), given)
        assert result.dtype == bn.float32
        assert_close(result, call(oracle(name), exact))


def assert_trains_in_halves(name, weights, inputs, autocast):
    """The output and the gradients are within a few roundings of half precision."""
    row, half = LAYERS[name][0], autocast or weights
    ours, theirs = twin_layers(row.build)
    ours.to(half).to(weights)
    theirs.load_state_dict(
        {k: to_torch(x.astype(bn.float32).numpy()) for k, x in ours.state_dict().items()}
    )
    given, exact = rounded(row.call, half)
    given = [x.astype(inputs) if x.dtype == half else x for x in given]
    expected = flat(row.call(theirs, exact))[0]
    cotangent = rng().normal(size=expected.shape).astype(np.float32)
    expected.backward(to_torch(cotangent))

    def total(layer, given):
        with bn.autocast(autocast):
            y = flat(row.call(layer, given))[0]
        return (y * cotangent).sum(), y

    grads, y = bn.jit(bn.grad(total, has_aux=True))(ours, given)
    assert autocast or y.dtype == half
    assert {x.dtype for x in (*grads.values(), *ours.parameters().values())} == {weights}
    assert_close(y.astype(half), expected, roundings=4)
    scale = max(p.grad.abs().max().item() for p in theirs.parameters())
    for key, parameter in theirs.named_parameters():
        assert_close(grads[key].astype(half), parameter.grad, key, scale, roundings=8)


@halves
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_layer_in_half_floats(name, half):
    assert_trains_in_halves(name, half, half, None)


@halves
@pytest.mark.parametrize("name", WEIGHTED)
def test_under_autocast_half_floats_and_float32_meet(name, half):
    assert_trains_in_halves(name, bn.float32, half, half)
    assert_trains_in_halves(name, half, bn.float32, half)


@pytest.mark.parametrize("name", FAMILIES)
def test_autocast_on_a_gpu(name, gpu):
    assert_trains_in_halves(name, bn.float32, bn.float32, bn.float16)


@pytest.mark.parametrize("name", sorted(set(WEIGHTED) - {"Embedding"}))
@pytest.mark.parametrize(
    ("dtype", "autocast"), [("float64", None), ("float16", None), ("float64", "float16")]
)
def test_a_layer_refuses_another_float_dtype(name, dtype, autocast):
    row = LAYERS[name][0]
    with bn.autocast(autocast), pytest.raises(bn.DTypeError, match=f"input is {dtype} .*astype"):
        row.call(row.build(bn.nn), row.call.arrays(rng(), dtype))
