"""Small problems, and a run that has every kind of state."""

import numpy as np

import burnish as bn
from burnish import nn, optim


def classes(rows=50, count=3, seed=0):
    """Return four features and a label that mostly follows from them."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    return x, (x[:, :count] + rng.normal(size=(rows, count)) / 2).argmax(1)


def mlp(n=nn, outputs=3):
    return n.Sequential(n.Linear(4, 8), n.Tanh(), n.Linear(8, outputs))


def stateful(seed=0):
    """Return a model with dropout and batch norm, and an optimizer with a schedule."""
    bn.random.seed(seed)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3)
    model = nn.Sequential(*layers)
    return model, optim.AdamW(model, lr=optim.cosine(0.05, 100, warmup_steps=3))


def fit(model, data=None, **options):
    """`bn.train.fit`, with defaults for all that a test does not care about."""
    defaults = {"loss": "cross_entropy", "epochs": 2, "batch_size": 8, "verbose": False}
    if "optimizer" not in options:
        defaults["optimizer"] = optim.SGD(model, lr=0.1)
    return bn.train.fit(model, classes() if data is None else data, **defaults | options)


def bits(*objects):
    """Return the state of modules and optimizers in a form that compares exactly."""
    states = [each.state_dict() for each in objects]
    return bn.tree.map(lambda x: x.tobytes() if isinstance(x, bn.Tensor) else x, states)


class Crash(Exception):
    pass


class At(bn.train.Callback):
    """Calls `action(run)` after the step `step`. By default that is a crash."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_step_end(self, run, loss):
        if run.step == self.step:
            if self.action is None:
                raise Crash
            self.action(run)
