"""What the batcher reads from a graph agrees with running each row alone."""

import math
import random

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from burnish.serve import Batcher
from models.pretrained.tiny import IMAGES, TOKENS, write

from .common import FOR_EVER, program, results


def weights(*shape):
    return bn.asarray(np.random.default_rng(0).normal(size=shape), bn.float64)


def looped(x):
    return bn.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].cumsum(-1)), (0, x))[1]


def scanned(x):
    def step(carry, row):
        return bn.tanh(carry + row), carry * row

    return bn.scan(step, bn.ones_like(x[..., 0].T), x.T)[1].T


def updated(x):
    y = x.copy()
    y[..., :1] = x[..., -1:]
    return y


def as_images(layer):
    return lambda x: layer(x.reshape(-1, 1, x.shape[-1])).reshape(x.shape)


def attended(x):
    q = x.reshape(-1, x.shape[-1], 1)
    return F.scaled_dot_product_attention(q, q, q).reshape(x.shape)


def halved(x):
    first, second = bn.split(bn.sin(bn.concat([x, 2 * x], axis=-1)), 2, axis=-1)
    return first * second


# Each keeps the shape, and is given any axis as its last, whether that holds the batch or not.
STEPS = {
    "sum": lambda x: x * x.sum(axis=-1, keepdims=True),
    "mean": lambda x: x - x.mean(axis=-1, keepdims=True),
    "softmax": lambda x: F.softmax(x, -1),
    "cumsum": lambda x: x.cumsum(-1),
    "flip": lambda x: bn.flip(x, axis=-1),
    "roll": lambda x: bn.roll(x, 1, axis=-1),
    "sort": lambda x: bn.sort(x, axis=-1),
    "topk": lambda x: x * bn.topk(x, 1, axis=-1)[0],
    "take": lambda x: bn.take_along_axis(bn.cos(x), bn.argsort(x, axis=-1), axis=-1),
    "first": lambda x: x * x[..., :1],
    "update": updated,
    "position": lambda x: x * bn.arange(x.shape[-1]),
    "size": lambda x: x / x.shape[-1],
    "gram": lambda x: ((x[..., :, None] @ x[..., None, :]) @ x[..., None])[..., 0],
    "einsum": lambda x: bn.einsum("...i,...j->...i", x, x),
    "conv": as_images(lambda x: F.conv1d(x, weights(1, 1, 3), padding=1)),
    "transposed": as_images(lambda x: F.conv_transpose1d(x, weights(1, 1, 3), padding=1)),
    "pool": as_images(lambda x: F.avg_pool1d(x, 3, 1, 1)),
    "attention": attended,
    "fft": lambda x: abs(bn.fft.fft(x)),
    "scan": scanned,
    "while": looped,
    "cond": lambda x: bn.cond(weights(1)[0] > 9, lambda: -x, lambda: x.cumsum(-1)),
    "halves": halved,
    "zeros": lambda x: x + bn.zeros(x.shape, x.dtype),
}
ROW = (2, 3, 4)


def random_function(seed):
    """Its steps see the batch and the row's axes in any order, and merged in any way."""
    rng, plan = random.Random(seed), []
    for _ in range(rng.randint(1, 3)):
        order, cuts = rng.sample(range(4), 4), sorted(rng.sample([1, 2, 3], rng.randint(1, 3)))
        groups = [order[a:b] for a, b in zip([0, *cuts], [*cuts, 4], strict=True)]
        # Now and then the merged axes are taken apart in another order than they were joined in.
        back = rng.sample(order, 4) if rng.random() < 0.2 else order
        plan.append((rng.choice(list(STEPS)), order, groups, back))

    def function(x):
        sizes = x.shape
        for name, order, groups, back in plan:
            merged = [math.prod(sizes[axis] for axis in group) for group in groups]
            y = STEPS[name](bn.permute_dims(x, order).reshape(merged))
            y = y.reshape([sizes[axis] for axis in back])
            x = x + bn.sin(bn.permute_dims(y, np.argsort(back).tolist()))
        return x

    return function, plan


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_functions_are_merged_exactly_when_rows_alone_give_the_same(first, caplog):
    x, verdicts = np.random.default_rng(first).normal(size=(6, *ROW)), []
    for seed in range(first, first + 50):
        function, plan = random_function(seed)
        alone = np.concatenate([function(bn.asarray(row[None])) for row in x])
        verdicts.append(np.allclose(function(bn.asarray(x)), alone, rtol=0, atol=1e-9))
        caplog.clear()
        with Batcher(function, 6, FOR_EVER) as batcher:
            got = results([batcher.submit(row) for row in x])
        assert (not caplog.records) == verdicts[-1], (seed, plan, caplog.text)
        np.testing.assert_allclose(np.stack(got), alone, rtol=0, atol=1e-9)
    assert 10 < sum(verdicts) < 40


def assert_merged(model, inputs, caplog, tmp_path, **options):
    """Both as it is and as a program, whose first trace is of two rows."""
    alone = [model(*(bn.asarray(x[at : at + 1]) for x in inputs)) for at in range(3)]
    for served in (model, program(tmp_path, model, *(x[:2] for x in inputs), **options)):
        with Batcher(served, 3, FOR_EVER) as batcher:
            got = results([batcher.submit(*row) for row in zip(*inputs, strict=True)])
        assert not caplog.records
        for own, expected in zip(got, alone, strict=True):
            np.testing.assert_allclose(own, expected[0], rtol=0, atol=1e-4)


def sequential(*layers):
    return nn.Sequential(*layers).eval()


def recurrent(kind, **options):
    layer = kind(32, 4, 2, batch_first=True, **options).eval()
    return lambda x: layer(x)[0]


def padded_attention():
    layer = nn.MultiheadAttention(32, 4, batch_first=True).eval()
    return lambda x: layer(x, x, x, key_padding_mask=x[..., 0] > 1, need_weights=True)[1]


def solved(x):
    return bn.linalg.solve(x @ x.mT + bn.eye(4), x)


LAYERS = {
    "mlp": lambda: sequential(nn.Flatten(), nn.Linear(128, 8), nn.GELU(), nn.Dropout()),
    "quantized": lambda: bn.quantize(sequential(nn.Linear(32, 32)), "q8_0"),
    "norms": lambda: sequential(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(32)),
    "cnn": lambda: sequential(
        nn.Conv1d(4, 4, 3, groups=2), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(4)
    ),
    "resize": lambda: lambda x: F.interpolate(F.pad(x, (1, 1), "reflect"), 9, mode="linear"),
    "encoder": lambda: nn.TransformerEncoderLayer(32, 4, 8, batch_first=True).eval(),
    "masked attention": padded_attention,
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU),
    "solve": lambda: solved,
    "vmap": lambda: bn.vmap(lambda row: row - row.mean(axis=0)),
    "gradient": lambda: bn.grad(lambda x: F.scaled_dot_product_attention(x, x, x).sum()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_ordinary_layers_are_merged(name, caplog, tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 4, 32)).astype(np.float32)
    assert_merged(LAYERS[name](), [x], caplog, tmp_path)


@pytest.mark.parametrize(
    "architecture",
    [
        "BertForSequenceClassification",
        "GPT2LMHeadModel",
        "LlamaForCausalLM",
        "ResNetForImageClassification",
    ],
)
def test_pretrained_families_are_merged(architecture, caplog, tmp_path):
    write(tmp_path, architecture)
    model, inputs = bn.models.load(tmp_path).eval(), [TOKENS]
    if architecture.startswith("Bert"):
        inputs.append(np.arange(24) < np.array([[24], [5], [17]]))
    elif architecture.startswith("ResNet"):
        inputs = [IMAGES]
    names = ["x", "mask"][: len(inputs)]
    free = {name: {1: "length"} for name in names if inputs[0] is TOKENS}
    assert_merged(model, inputs, caplog, tmp_path, input_names=names, dynamic_axes=free)
