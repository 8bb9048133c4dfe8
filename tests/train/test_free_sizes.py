"""Batches whose sizes keep changing end up on one replay, which gives what plain code does."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish._jit.call import Call
from train.common import fit

# One length is the number of classes, which must not raise the question of their axis again.
SHAPES = [(4, 5), (3, 7), (5, 9), (2, 6), (6, 6), (7, 3), (1, 11), (9, 2)]
CLASSES = 6
TASKS = {
    "labels": ("cross_entropy", ["accuracy", "f1", "top2"]),
    "shares": ("cross_entropy", ["accuracy", "recall"]),
    "flags": ("binary_cross_entropy_with_logits", ["accuracy", "precision"]),
    "values": ("mse", ["mae", "rmse"]),
}


def tagger():
    bn.random.seed(0)
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 8), block, nn.Linear(8, CLASSES))


class Batches:
    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)


def pairs(task):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        shares = rng.dirichlet(np.ones(CLASSES), shape).astype(np.float32)
        targets = {"labels": shares.argmax(-1), "flags": shares.round()}.get(task, shares)
        yield rng.integers(9, size=shape), targets


@pytest.fixture
def traces(monkeypatch):
    calls, original = [], Call.trace
    monkeypatch.setattr(Call, "trace", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.parametrize("task", TASKS)
def test_fit_and_evaluate(task, traces):
    (loss, metrics), data, scores = TASKS[task], Batches(pairs(task)), []
    for compile in (False, True):
        model, options = tagger(), {"loss": loss, "metrics": metrics, "compile": compile}
        fit(model, data, epochs=1, **options)
        scores.append(bn.train.evaluate(model, data, **options))
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)
    # For each of the two: the call that makes the totals, one with fixed sizes, and a free one.
    assert len(traces) == 2 * 3


def test_predict(traces):
    model = nn.Sequential(tagger(), nn.AdaptiveMaxPool2d((2, None)))
    data = Batches(x for x, _ in pairs("labels"))
    expected = bn.train.predict(model, data, compile=False)
    np.testing.assert_allclose(bn.train.predict(model, data), expected, atol=1e-5)
    assert len(traces) == 2
