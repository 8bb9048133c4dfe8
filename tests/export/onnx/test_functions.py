"""Array functions, loops, branches and gradients, with a free batch size."""

import math

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.nn import functional as F

from .runtime import Exported, assert_same, check_batches, in_python, normal

WEIGHT = np.random.default_rng(1).normal(size=(6, 2, 3, 2)).astype(np.float32)


def indices(x, size):
    return (x * 100).astype(bn.int64) % size


def written(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def slope(function):
    return bn.grad(lambda x: bn.sin(function(x)).sum())


def curvature(function):
    return slope(slope(function))


def weight_slope(x, **options):
    return slope(lambda w: F.conv2d(x, w, groups=2, **options))(bn.asarray(WEIGHT))


def halved_until_small(x):
    return bn.while_loop(
        lambda s: abs(s[0]).max() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, bn.asarray(0))
    )


def nested(x):
    def turn(total, row):
        return bn.cond(row.sum() > 0, lambda: total + x[:, 0], lambda: bn.ones_like(total)), total

    return bn.scan(turn, bn.zeros(x.shape[0]), x.T, reverse=True)


# Functions of (batch, 6).
OF_ROWS = {
    "itself": lambda x: (x, x, bn.arange(3), bn.ones_like(x)),
    "mean over the batch": lambda x: (x.mean(), x.mean(0), x.var(0), x / math.sqrt(x.shape[0])),
    "batch as numbers": lambda x: (bn.arange(x.shape[0]), bn.full((2,), x.size + 1)),
    "square of the batch": lambda x: ((x @ x.T).reshape(-1), bn.eye(x.shape[0]), bn.tril(x @ x.T)),
    "attention across the batch": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "slices of the batch": lambda x: (x[::-1], x[-1], x[0], x[1:], x[:-1, ::-2]),
    "joined batches": lambda x: bn.concat([x, x[:1], -x]).reshape(2, -1),
    "tiles": lambda x: (bn.tile(x, (2, 2)), bn.repeat(x, 2, axis=0), bn.roll(x, 2, axis=1)),
    "updates": lambda x: (written(x, np.s_[:, 1:5:2], 7), written(x, np.s_[-1, ::-1], x[0])),
    "take": lambda x: (x[:, indices(x[0], 12) - 6], bn.take(x[0], indices(x, 6))),
    "take along": lambda x: bn.take_along_axis(x, indices(x[:, :4], 12) - 6, axis=1),
    "two index arrays": lambda x: x[bn.arange(x.shape[0]), indices(x[:, 0], 6)],
    "the last write stays": lambda x: written(x, (slice(None), indices(x[0], 2)), x),
    "adding scatter": slope(lambda x: bn.take_along_axis(x, indices(x, 3), axis=1)),
    "dynamic slices": lambda x: bn.dynamic_slice(x[0], [indices(x[0, 0], 4)], [3]),
    "sort": lambda x: (bn.sort(x, axis=0), bn.argsort(bn.round(x), descending=True)),
    "positions": lambda x: (x.argmax(0), x.argmin(1), x.argmax()),
    "running": lambda x: (bn.cumulative_sum(x, axis=0), bn.cumulative_prod(x, axis=0), x.prod(1)),
    "counts": lambda x: ((x > 0).sum(), indices(x, 9).sum(0), F.one_hot(indices(x, 3), 3)),
    "totals of nothing": lambda x: [
        f(indices(x, 2)[1:].reshape(-1) + 1) for f in (bn.sum, bn.prod)
    ],
    "trigonometry": lambda x: (bn.sin(x), bn.cos(x), bn.atan2(x, x[:, ::-1]), bn.logsumexp(x, 0)),
    "a reciprocal times a factor of one": lambda x: (slope(bn.atan)(x), slope(F.softplus)(x)),
    "fourier": lambda x: (abs(bn.fft.fft(x)), bn.fft.irfft(bn.fft.rfft(x) * 2j)),
    "real fourier": lambda x: (
        abs(bn.fft.ihfft(x, 5) + 1j),
        bn.fft.irfft(x + 1j * x[:, ::-1], 7),
        bn.fft.hfft(x * (1 + 2j), 14),
    ),
    "scan over the batch": lambda x: bn.scan(lambda c, row: (c * 0.5 + row, c.sum()), x[0], x),
    "scan of no sequence": lambda x: bn.scan(lambda c, _: (c * x, c), x, None, length=3),
    "scan of no turns": lambda x: bn.scan(lambda c, row: (c + row, c), x[:, 0], x.T[:0]),
    "cond": lambda x: [bn.cond(s * x.sum() > 0, lambda y: y, bn.exp, x) for s in (1, -1)],
    "cond in a scan": nested,
    "while": lambda x: (*halved_until_small(x), *halved_until_small(x / 100)),
    "while for each example": bn.vmap(halved_until_small),
    "gradient of a scan": slope(lambda x: nested(x)[1]),
    "checkpoint": slope(bn.checkpoint(bn.tanh)),
    "a norm with free terms": lambda x: (F.layer_norm(x, 6, x[0], x[-1]), F.rms_norm(x, 6, x[0])),
    "a norm over the batch": lambda x: (F.layer_norm(x, x.shape, x), F.rms_norm(x, x.shape)),
    "softmax of a broadcast": lambda x: F.softmax(bn.broadcast_to(x[:, :1], x.shape), -1),
    "clips": lambda x: (bn.clip(x, 1, -1), bn.clip(x, x[0], 1), bn.clip(x, max=len(x) / 9)),
    "scan that may have no turns": lambda x: bn.scan(lambda c, row: (c + row, c), x[0], x[1:]),
}
# Functions of (batch, 4, 7, 6).
OF_IMAGES = {
    "pooling after zeros": lambda x: F.max_pool2d(F.pad(-abs(x), (1, 1, 1, 1)), 3),
    "pooling past the end": lambda x: F.max_pool2d(x, 2, 3, 1, 4, ceil_mode=True),
    "pooling of 16 channels": lambda x: F.avg_pool2d(bn.tile(x, (1, 4, 1, 1)), 2, 2, 0, True),
    "averages past the end": lambda x: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
    "long output padding": lambda x: F.conv_transpose2d(x, WEIGHT[:4], None, 1, 0, 2, dilation=3),
    "gradient of max pooling": slope(
        lambda x: F.max_pool2d(bn.round(x) + x * 0, 3, 2, 1) + x.mean()
    ),
    "curvature of max pooling": curvature(lambda x: F.max_pool2d(x, 2, 3, 1, 4, ceil_mode=True)),
    "gradient of averages": slope(lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "curvature of a convolution": curvature(lambda x: F.conv2d(x, WEIGHT, None, 3, 1, groups=2)),
    "gradient by a weight": lambda x: (
        weight_slope(x, stride=3),
        weight_slope(x, padding=2, dilation=2),
    ),
    "gradient of attention": slope(
        lambda x: F.scaled_dot_product_attention(
            x, x[:, :2] * 2, x[:, 2:], x[..., :1] > 0, is_causal=True, scale=0.4, enable_gqa=True
        )
    ),
}


@pytest.mark.parametrize("name", OF_ROWS)
def test_a_function_of_rows(name, tmp_path):
    check_batches(OF_ROWS[name], normal((6,)), tmp_path)


@pytest.mark.parametrize("name", OF_IMAGES)
def test_a_function_of_images(name, tmp_path):
    check_batches(OF_IMAGES[name], normal((4, 7, 6)), tmp_path)


def test_float64_keeps_its_digits(tmp_path):
    def function(x):
        attended = F.scaled_dot_product_attention(x, x, x, scale=0.9)
        smooth = F.layer_norm(x, 7, eps=0.1), F.gelu(x), F.softmax(x, 0), x.mean(0)
        return attended, *smooth, bn.real(bn.fft.ifft(x))

    check_batches(function, normal((3, 7), dtype=np.float64), tmp_path)


@pytest.mark.parametrize("shared", [4, 2, 1])
@pytest.mark.parametrize("mask", [None, "bools", "floats"])
def test_attention_ignores_hidden_keys_and_gives_zeros_for_none(mask, shared, tmp_path):
    def draw(size):
        q, k, v, bias = normal((4, 3, 8), (shared, 5, 8), (shared, 5, 2), (1, 3, 5))(size)
        lengths = np.arange(4, 4 + size) % 6
        for x in (k, v):
            x.swapaxes(1, 2)[np.arange(5) >= lengths[:, None]] = np.nan
        bias[:, :, 1], bias[bias < -0.5] = -np.inf, -np.inf
        offsets = np.arange(4 * size).reshape(size, 4) % 5 - 2
        return [q, k, v, bias, lengths, offsets]

    def function(q, k, v, bias, lengths, offsets):
        given = {None: None, "bools": bias > -1, "floats": bias}[mask]
        return tuple(
            F.scaled_dot_product_attention(
                q, k, v, given, enable_gqa=True, kv_lengths=lengths, **how
            )
            for how in ({}, {"is_causal": True, "q_offset": offsets, "scale": 0.9})
        )

    exported = check_batches(function, draw, tmp_path)
    assert all(np.isfinite(y).all() for y in exported(*draw(7)))


@pytest.mark.parametrize(
    "function",
    [
        nn.Embedding(3, 2),
        lambda ids: F.one_hot(ids, 3),
        lambda ids: F.cross_entropy(bn.ones((ids.shape[0], 3)), ids),
        lambda ids: F.binary_cross_entropy(ids / 2, ids * 0.25),
        lambda ids: bn.pow(2, bn.where(ids > 2, -1, ids)),
    ],
    ids=["embedding", "one_hot", "cross_entropy", "probabilities", "power"],
)
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_value_that_burnish_refuses_fails_in_the_runtime_too(function, bad, tmp_path):
    good = np.array([0, 2, 1, 1])
    exported = Exported(function, [good], tmp_path)
    assert_same(exported(good[:3]), in_python(function, [good[:3]]))
    with pytest.raises(bn.BurnishError):
        in_python(function, [np.array([1, bad])])
    with pytest.raises(Exception, match=r"(?i)indices element out of|out of range"):
        exported(np.array([1, bad]))


def test_a_branch_that_is_not_taken_does_not_fail(tmp_path):
    def function(x, place):
        return bn.cond(place[0] < 6, lambda: x[:, place[0]], lambda: x[:, 0])

    x = np.float32([[1, 2, 3, 4, 5, 6]] * 2)
    exported = Exported(function, [x, np.array([2, 2])], tmp_path)
    assert [exported(x, np.array([at, 0]))[0][0] for at in (2, 9)] == [3, 1]
