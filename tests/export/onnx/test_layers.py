"""Every layer, with each of its settings, gives the same from ONNX and from a program file."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from nn.layer_table import LAYERS
from nn.twins import flat, rng

from .runtime import check_batches

# They have no forward pass of their own.
CONTAINERS = {nn.Module, nn.ModuleDict, nn.ModuleList}
CLASSES = {name: getattr(nn, name) for name in nn.__all__}
PUBLIC = [
    name
    for name, kind in CLASSES.items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and kind not in CONTAINERS
]


def disturbed(layer, random):
    """Ones and zeros would hide a weight in the wrong place."""
    state = {
        name: x + random.uniform(0, 0.2, x.shape).astype(np.float32) if x.dtype.kind == "f" else x
        for name, x in layer.state_dict().items()
    }
    layer.load_state_dict(state)
    return layer.eval()


def batch_axes(name, layer, arrays):
    """Return where each argument has its batch, if at all, or `None` if the row has no free one."""
    if name in ("LSTM", "GRU"):
        return [int(not layer.batch_first)] + [1] * len(arrays[1:]) if arrays[0].ndim == 3 else None
    if name.startswith(("Multihead", "Transformer")):
        # These rows have a batch of 3. A mask of three axes has that times the heads on its first.
        axes = [x.shape.index(3) if 3 in x.shape else None for x in arrays]
        is_tied = any(axis is None and x.ndim == 3 for axis, x in zip(axes, arrays, strict=True))
        return None if axes[0] is None or is_tied else axes
    least = int(name[-2]) + 2 if name.startswith(("Conv", "Instance")) else 2
    return [0] * len(arrays) if arrays[0].ndim >= least else None


def batched(name, row, random):
    """Return the row as a function of arguments whose first axis is the batch, and their `draw`."""
    layer, arrays = disturbed(row.build(nn), random), row.call.arrays(random, np.float32)
    axes = batch_axes(name, layer, arrays)

    def call(*tensors):
        return tuple(flat(row.call(layer, tensors)))

    def draws(count):
        return zip(*(row.call.arrays(random, np.float32) for _ in range(count)), strict=True)

    if axes is None:
        return bn.vmap(call), lambda size: [np.stack(each) for each in draws(size)]

    def function(*given):
        rest = iter(given)
        pairs = zip(arrays, axes, strict=True)
        return call(*(x if axis is None else bn.moveaxis(next(rest), 0, axis) for x, axis in pairs))

    def draw(size):
        pairs = zip(draws(size), axes, strict=True)
        return [
            np.stack([x.take(0, axis) for x in each]) for each, axis in pairs if axis is not None
        ]

    return function, draw


@pytest.mark.parametrize("name", PUBLIC)
def test_a_layer_at_other_batch_sizes(name, tmp_path, subtests):
    assert LAYERS.get(name), "a public layer needs a row in the table"
    for number, row in enumerate(LAYERS[name]):
        with subtests.test(row=number):
            check_batches(*batched(name, row, rng()), tmp_path, program=True)
