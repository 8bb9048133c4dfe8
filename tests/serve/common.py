"""Models with NumPy oracles, and a way to hold a batcher's thread still."""

import threading

import numpy as np

import burnish as bn
from burnish import nn

# No test waits this long unless something hangs.
PATIENCE = 60
# A `max_wait_ms` that never passes, so only a full batch or closing runs anything.
FOR_EVER = 1e9


def mlp():
    """Return a module from 4 numbers to 3 that is in training mode, and NumPy's version of it."""
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in [(8, 4), (3, 8)])
    model = nn.Sequential(nn.Linear(4, 8, False), nn.Dropout(), nn.Tanh(), nn.Linear(8, 3, False))
    model.load_state_dict({"0.weight": a, "3.weight": b})
    return model, lambda x: np.tanh(np.float64(x) @ a.T) @ b.T


def embedding():
    """Return a module that looks up 10 rows, and its table."""
    table = np.arange(30, dtype=np.float32).reshape(10, 3)
    model = nn.Embedding(10, 3)
    model.load_state_dict({"weight": table})
    return model, table


def rows(count, seed=1):
    return np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)


def assert_close(got, expected):
    """For sums of 8 float32 terms that are each of the order of 1."""
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


def exported(folder, model, *examples, name="model", **options):
    path = folder / f"{name}.burnish"
    bn.export(model, tuple(map(bn.asarray, examples)), path, **options)
    return path


def program(folder, model, *examples, **options):
    return bn.load_program(exported(folder, model, *examples, **options))


def results(futures):
    return [future.result(PATIENCE) for future in futures]


class Gate:
    """Wraps a function, whose calls wait until the gate is opened."""

    def __init__(self, function):
        self.function, self.reached, self.opened = function, threading.Event(), threading.Event()

    def __call__(self, *args):
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        return self.function(*args)


class Recorded:
    """Wraps a function, and keeps the first argument of each call."""

    def __init__(self, function):
        self.function, self.batches = function, []

    def __call__(self, x, *rest):
        self.batches.append(x.numpy())
        return self.function(x, *rest)

    def sizes(self):
        return [len(batch) for batch in self.batches]
