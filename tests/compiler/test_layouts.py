"""What follows a convolution keeps its channels last, and has PyTorch's values and gradients."""

import functools

import numpy as np
import pytest
import torch

import burnish as bn
from ops.arrays import FLOAT32, rng_for, whole
from ops.compare import assert_equal, noting
from ops.layouts import LAYOUTS, lay_out
from ops.modes import compiled, in_both_modes
from ops.pytorch import burnish_vjp, torch_vjp
from plans import Plan

ENTRIES = whole(-2, 2)
ROWS = np.array([4, 0, 4, 2])


def doubled(xp, x):
    n, c, h, w = x.shape
    spread = xp.broadcast_to(x[:, :, :, None, :, None], (n, c, h, 2, w, 2))
    return spread.reshape(n, c, 2 * h, 2 * w)


MOVES = {
    "a reshape that copies": doubled,
    "a reshape of a slice": lambda xp, x: x[:, :, 1:5, :6].reshape(len(x), 6, 3, 8),
    "concat": lambda xp, x: xp.concat([x, x * 2], 2),
    "concat after a constant": lambda xp, x: xp.concat([xp.ones_like(x[..., :1]), x], 3),
    "pad": lambda xp, x: xp.nn.functional.pad(x, (1, 2, 0, 3)),
    "a slice": lambda xp, x: x[:, :, 1::2, :-1],
    "a gather": lambda xp, x: x[:, :, ROWS],
}


@in_both_modes
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("move", MOVES)
def test_values_and_gradients_in_each_layout(move, batch, run):
    rng = rng_for(move)
    for layout in LAYOUTS:
        array, tensor = lay_out(layout, ENTRIES(rng, (batch, 6, 5, 7), FLOAT32))
        cotangent, expected = torch_vjp(
            functools.partial(MOVES[move], torch),
            [array],
            functools.partial(ENTRIES, rng, dtype=FLOAT32),
        )
        both = burnish_vjp(functools.partial(MOVES[move], bn))
        results = run(both, lay_out(LAYOUTS[2], cotangent)[1], tensor)
        for result, exact in zip(results, expected, strict=True):
            with noting(layout.__name__):
                assert_equal(result, exact, FLOAT32)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("move", MOVES)
def test_nothing_between_two_convolutions_is_turned(move, batch):
    def network(x, w):
        convolve = bn.nn.functional.conv2d
        return convolve(bn.relu(MOVES[move](bn, convolve(x, w))), w)

    lines = Plan(network, bn.ones((batch, 6, 5, 7)), bn.ones((6, 6, 1, 1))).text.splitlines()
    read = lines[-1].partition(": ")[2].partition(", in1")[0]
    assert "channels-last" in read, "\n".join(lines)


def test_a_batch_norm_in_evaluation_is_the_epilogue_of_its_convolution():
    rng = rng_for("norm")
    x, w = (ENTRIES(rng, shape, FLOAT32) for shape in [(2, 6, 5, 7), (9, 6, 1, 1)])
    mean, scale, shift = ENTRIES(rng, (3, 9), FLOAT32)
    arrays = [x, w, mean, rng.choice(np.float32([0, 3, 15]), 9), scale, shift]

    def block(xp, x, w, *statistics):
        f = xp.nn.functional
        return f.relu(f.batch_norm(f.conv2d(x, w), *statistics, eps=1.0))

    ours = functools.partial(block, bn)
    assert Plan(ours, *arrays).kinds[-1] == "conv+fused"
    assert_equal(compiled(ours, *arrays), block(torch, *map(torch.tensor, arrays)).numpy())
