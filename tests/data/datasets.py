"""What the loader's tests share."""

import numpy as np

import burnish as bn


class Made:
    """A dataset whose sample at each position is what `make` returns for it."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, position):
        return self.make(position)


def noisy(length):
    """Return a dataset of pairs: a position, and two numbers from `bn.random`."""
    return Made(length, lambda i: (i, bn.random.uniform(2, device="cpu")))


def plain(batches):
    """Return the batches as nested lists, which hold every bit of a float32."""
    return [bn.tree.map(lambda x: np.asarray(x).tolist(), batch) for batch in batches]
