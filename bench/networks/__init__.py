"""Kinds of network that people train, each written once for Burnish and PyTorch.

A kind is a function of a library, which is the module `in_burnish` or `in_torch`, and of a `Draw`
for its shapes.
"""

from draws import Draw
from networks import (
    audio,
    dense,
    generative,
    graphs,
    recurrent,
    science,
    tables,
    transformers,
    vision,
    volumes,
)
from networks.network import Library, Network

_FAMILIES = (
    *(dense, vision, generative, audio, volumes),
    *(recurrent, transformers, graphs, tables, science),
)
KINDS = {kind.__name__.replace("_", "-"): kind for each in _FAMILIES for kind in each.KINDS}
# Sizes are drawn within this factor of those that are written, either way.
SPREAD = 1.3


def build(name: str, seed: int, xp: Library) -> Network:
    return KINDS[name](xp, Draw(f"{seed} {name}", SPREAD))
