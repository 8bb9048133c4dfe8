"""A run with every kind of state, for stopping and resuming."""

import numpy as np

import burnish as bn
from burnish import nn, optim
from train.common import bits, classes, fit, mlp, stateful

# On two ranks, an epoch has seven steps, and the last has three rows.
ROWS = 51


class Noise(nn.Module):
    def __init__(self):
        self.generator = bn.random.Generator(3)

    def forward(self, x):
        return x + self.generator.normal(x.shape, scale=0.1) if self.training else x


def run(folder, *callbacks, seed_of_model=0, **options):
    """Train from new objects, and return all that the run leaves."""
    model = nn.Sequential(Noise(), stateful(seed_of_model)[0])
    opt = optim.AdamW(model, lr=optim.cosine(0.05, 100, warmup_steps=3))
    options = {"epochs": 3, "batch_size": 4, "metrics": ["f1"], "checkpoint": folder} | options
    callbacks = [bn.train.ReduceOnPlateau(patience=1, min_delta=0.1), *callbacks]
    history = fit(
        model, classes(ROWS), optimizer=opt, validation=classes(9), callbacks=callbacks, **options
    )
    return dict(history), bits(model, opt)


def plain(folder, batch_size, *callbacks, lr=0.1, **options):
    """Train a model that draws nothing, and return its numbers as one array."""
    bn.random.seed(0)
    model = mlp()
    options = {"metrics": ["accuracy"], "checkpoint": folder, "seed": 0} | options
    opt = optim.SGD(model, lr=lr, momentum=0.9)
    history = fit(
        model, classes(ROWS), optimizer=opt, batch_size=batch_size, callbacks=callbacks, **options
    )
    weights = [x.numpy().ravel() for x in model.state_dict().values()]
    return np.concatenate([*history.values(), *weights])
