"""The seeded sizes of the operands."""

from dataclasses import dataclass

import numpy as np

SIZES = ("small", "middling", "large")


@dataclass(frozen=True)
class Lengths:
    """The lengths of axes, by the names that statements use for them."""

    # The rows and columns of a matrix, which has `n` elements
    r: int
    c: int
    n: int
    # The sides of a product of matrices, and of a matrix that is decomposed
    m: int
    k: int
    p: int
    d: int
    # A batch of images
    batch: int
    channels: int
    h: int
    w: int
    # Attention
    heads: int
    tokens: int
    features: int


# For each size, the values about which the lengths are drawn.
_CENTRES = {
    "r": (6, 256, 1450),
    "c": (8, 256, 1450),
    "m": (6, 256, 700),
    "k": (6, 256, 700),
    "p": (6, 256, 700),
    "d": (5, 96, 350),
    "batch": (1, 4, 8),
    "channels": (4, 16, 64),
    "h": (5, 32, 64),
    "w": (5, 32, 64),
    "heads": (2, 4, 8),
    "tokens": (4, 100, 400),
    "features": (8, 32, 64),
}
_MULTIPLES = {"c": 2, "channels": 4, "features": 8}


def lengths(size: str, seed: int) -> Lengths:
    """Draw each length within a fifth of its centre."""
    at = SIZES.index(size)
    rng, drawn = np.random.default_rng([seed, at]), {}
    for name, centres in _CENTRES.items():
        step = _MULTIPLES.get(name, 1)
        drawn[name] = step * round(centres[at] * rng.uniform(0.8, 1.2) / step)
    return Lengths(n=drawn["r"] * drawn["c"], **drawn)
