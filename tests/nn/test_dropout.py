"""Dropout has the right rate, is new in each call, and happens only in training."""

import numpy as np
import pytest
from scipy import stats

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from nn.layer_table import Made
from nn.twins import Call, X, assert_close, assert_twins, flat, rng, to_torch, twin_layers

ROWS = [
    Made("Dropout").on(X(40)),
    Made("Dropout2d").on(X(4, 10, 2, 2)),
    Made("MultiheadAttention", 8, 2, 0.5).on(*[X(5, 3, 8)] * 3),
    Made("MultiheadAttention", 8, 2, 0.5).on(*[X(5, 3, 8)] * 3, need_weights=False),
    Made("TransformerEncoderLayer", 8, 2, 12).on(X(5, 3, 8)),
    Made("TransformerDecoderLayer", 8, 2, 12).on(X(5, 3, 8), X(6, 3, 8)),
    Made("LSTM", 3, 5, 2, dropout=0.5).on(X(6, 2, 3)),
    Made("GRU", 3, 5, 2, dropout=0.5).on(X(6, 2, 3)),
]


def assert_rate(kept, p):
    assert stats.binomtest(np.count_nonzero(kept), kept.size, 1 - p).pvalue > 1e-4


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.build.name)
def test_a_seed_gives_the_same_masks_with_and_without_jit_and_evaluation_none(row):
    ours, theirs = twin_layers(row.build)
    arrays = row.call.arrays(rng(), np.float32)

    def outputs(function):
        bn.random.seed(0)
        return [flat(row.call(function, arrays))[0] for _ in range(3)]

    eager, compiled = outputs(ours), outputs(bn.jit(ours))
    assert len({y.tobytes() for y in eager}) == 3
    for y, wanted in zip(compiled, eager, strict=True):
        assert_close(y, wanted)
    assert_twins(ours.eval(), theirs.eval(), row.call)


@pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", [bn.float32, bn.float16])
def test_dropout_keeps_the_mean_and_masks_the_gradient(wrap, dtype, device):
    bn.random.seed(0)

    def total(x):
        out = F.dropout(x, 0.75)
        return out.sum(), out

    dx, out = wrap(bn.grad(total, has_aux=True))(bn.ones(10_000, dtype))
    assert out.dtype == dtype
    assert set(out.tolist()) == {0, 4}
    assert_rate(out.numpy(), 0.75)
    np.testing.assert_array_equal(dx.numpy(), out.numpy())


def test_dropout_at_the_extremes():
    x = bn.asarray([1.0, float("nan")])
    np.testing.assert_array_equal(nn.Dropout(0)(x).numpy(), [1, np.nan])
    np.testing.assert_array_equal(nn.Dropout(1)(x).numpy(), [0, np.nan])
    assert np.isnan(nn.Dropout(0.5)(bn.full(64, float("nan"))).numpy()).all()


def test_whole_channels_are_dropped(device):
    bn.random.seed(0)
    y, pull = bn.vjp(nn.Dropout2d(0.75), bn.ones((40, 50, 2, 3)))
    kept = y.numpy()[:, :, :1, :1]
    np.testing.assert_array_equal(y.numpy(), np.broadcast_to(kept, y.shape))
    np.testing.assert_array_equal(pull(bn.ones_like(y))[0].numpy(), y.numpy())
    assert set(kept.flat) == {0, 4} and len(np.unique(kept, axis=0)) == 40
    assert_rate(kept, 0.75)


def test_attention_drops_each_weight_of_each_head_apart(device):
    # With equal scores and the identity as values, the output is the weights.
    bn.random.seed(0)
    q, k = bn.zeros((3, 4, 8, 2)), bn.zeros((3, 2, 32, 2))
    v = bn.broadcast_to(bn.eye(32), (3, 2, 32, 32))
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.75, enable_gqa=True).numpy()
    assert set(y.flat) == {0, 4 / 32} and len(np.unique(y.reshape(12, -1), axis=0)) == 12
    assert_rate(y, 0.75)


def test_the_gradient_of_attention_uses_the_mask_of_its_output():
    def dropped(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    bn.random.seed(0)
    kept = dropped(bn.zeros((2, 5, 8)), bn.zeros((2, 7, 8)), bn.eye(7)).numpy() > 0
    arrays = Call(X(2, 5, 8), X(2, 7, 8), X(2, 7, 3)).arrays(rng(), np.float32)
    q, k, v = (to_torch(x).requires_grad_() for x in arrays)
    (2 * to_torch(kept) * (q @ k.mT / 8**0.5).softmax(-1) @ v).sum().backward()
    bn.random.seed(0)
    grads = bn.grad(lambda *xs: dropped(*xs).sum(), argnums=(0, 1, 2))(*arrays)
    for ours, theirs in zip(grads, (q, k, v), strict=True):
        assert_close(ours, theirs.grad)
