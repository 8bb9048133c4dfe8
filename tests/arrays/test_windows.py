"""`reduce_window` against JAX's, and what long windows cost."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import burnish as bn
from ops.arrays import BFLOAT16, BOOL, FLOAT32, INT32, INTEGERS, rng_for, whole
from ops.compare import assert_equal, noting, raises
from ops.modes import MODES, in_both_modes
from ops.sampling import searching, some


def in_jax(x, op, window, strides, padding, dilation):
    import jax

    start, combine = {
        "sum": (0, jax.lax.add),
        "max": (-np.inf, jax.lax.max),
        "min": (np.inf, jax.lax.min),
    }[op]
    with jax.default_device(jax.devices("cpu")[0]):
        result = jax.lax.reduce_window(
            x, np.float32(start), combine, window, strides, padding, window_dilation=dilation
        )
    return np.asarray(result)


@pytest.mark.slow
@searching(80, keep=5)
def test_random_settings_match_jax(device, data):
    rank = data.draw(st.integers(1, 3))

    def per_axis(values):
        return st.tuples(*[values] * rank)

    shape = data.draw(per_axis(st.integers(1, 40 // rank)))
    margins = per_axis(st.tuples(st.integers(0, 6), st.integers(0, 6)))
    settings = (
        data.draw(st.sampled_from(["sum", "max", "min"])),
        data.draw(per_axis(st.integers(1, 13 // rank))),
        data.draw(per_axis(st.integers(1, 6))),
        data.draw(margins | st.sampled_from(["same", "VALID"])),
        data.draw(per_axis(st.integers(1, 3))),
    )
    x = whole(-99, 99)(rng_for(shape), shape, FLOAT32)
    result = data.draw(st.sampled_from(MODES))(lambda x: bn.reduce_window(x, *settings), x)
    assert_equal(result, in_jax(x, *settings))


def test_every_short_window_along_one_axis():
    x = 2 ** np.arange(26)
    for size, step, gap in np.ndindex(12, 8, 3):
        reach = size * (gap + 1) + 1
        expected = [x[i : i + reach : gap + 1].sum() for i in range(0, 27 - reach, step + 1)]
        with noting(size, step, gap):
            result = bn.reduce_window(x, "sum", size + 1, step + 1, dilation=gap + 1)
            assert result.tolist() == expected


def test_padding_never_wins(device):
    for dtype in some([BOOL, *INTEGERS], 2):
        low, high = (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for op, value in [("max", low), ("min", high)]:
            result = bn.reduce_window(np.array([value], dtype), op, 2, padding=1)
            assert_equal(result, np.array([value, value], dtype))


@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_nan_and_infinity_stay_in_their_windows(op, device):
    x = np.array([1, np.nan, 2, 3, 4, np.inf, 5, 6, 7], FLOAT32)
    expected = getattr(np, op)(np.lib.stride_tricks.sliding_window_view(x, 3), axis=1)
    assert_equal(bn.reduce_window(x, op, 3), expected)


def test_halves_are_summed_in_float32(device):
    x = np.array([256, 1, 1, 0], BFLOAT16)
    assert_equal(bn.reduce_window(x, "sum", 4), [258], BFLOAT16)


def test_complex_numbers_have_no_order():
    with raises(bn.DTypeError, "reduce_window", ["complex64"]):
        bn.reduce_window([1j, 2], "max", 2)


@in_both_modes
def test_the_first_of_equal_elements_takes_the_gradient(run, device):
    x = whole(0, 2)(rng_for(), (1, 7, 8), FLOAT32)
    theirs = torch.tensor(x, requires_grad=True)
    torch.nn.functional.max_pool2d(theirs, (2, 5), 1).sum().backward()
    gradient = run(bn.grad(lambda x: bn.reduce_window(x, "max", (1, 2, 5)).sum()), x)
    assert_equal(gradient, theirs.grad.numpy())


@in_both_modes
@pytest.mark.parametrize("op", ["sum", "max"])
def test_a_long_window_is_not_visited_element_by_element(op, run):
    """That would take 10**11 steps."""
    n, size = 1_000_000, 333_333
    x = np.arange(n, dtype=INT32) % 1000
    totals = np.concatenate([[0], np.cumsum(x)])
    expected = totals[size:] - totals[:-size] if op == "sum" else np.full(n - size + 1, 999)
    assert_equal(run(lambda x: bn.reduce_window(x, op, size), x), expected, INT32)


def test_huge_settings_cost_nothing_or_are_refused():
    x = bn.ones(4)
    assert bn.reduce_window(x, "sum", 2**70).shape == (0,)
    assert bn.reduce_window(x, "sum", 2, 2**70).tolist() == [2.0]
    with raises(bn.OutOfMemory, "reduce_window"):
        bn.reduce_window(x, "sum", 2, padding=2**50)
