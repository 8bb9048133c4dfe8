"""The CPU's attention for few queries, on both sides of its limits: 6 queries, and 512 keys."""

import numpy as np
import pytest

import burnish as bn
from burnish.nn.functional import scaled_dot_product_attention as attend
from nn.test_attention_kernels import (
    assert_close,
    causal_case,
    check_mask,
    draw,
    expected,
    with_gradients,
)

LONG = (6, 2, 3, 1100, 64, 48)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 1, 1, 15, 7, 5),
        (3, 3, 2, 512, 47, 64),
        (4, 2, 6, 513, 49, 130),
        (2, 2, 7, 40, 64, 64),
        LONG,
    ],
    ids=str,
)
def test_ragged_sizes(sizes, dtype):
    arrays, (options, seen) = draw(sizes, dtype), causal_case(sizes)
    assert_close(bn.jit(with_gradients)(*arrays, **options), expected(arrays, seen))
    y = attend(*arrays[:3], enable_gqa=True)
    assert_close([y], expected(arrays, np.ones_like(seen))[:1])


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks(kind):
    arrays, rng = draw(LONG), np.random.default_rng(0)
    seen = rng.random((2, 1, 3, 1100)) < 0.5
    # No key at all, and none among the first that are taken together.
    seen[:, :, 0], seen[:, :, 1, :600] = False, False
    check_mask(arrays, seen, kind, rng)


def test_any_strides():
    arrays, (options, seen) = draw(LONG), causal_case(LONG)
    views = [bn.asarray(x[:, :, ::-1].repeat(2, axis=3))[:, :, ::-1, ::2] for x in arrays]
    assert_close(with_gradients(*views, **options), expected(arrays, seen))


def test_keys_past_their_length_may_hold_anything():
    arrays, (options, seen) = draw(LONG), causal_case(LONG)
    wanted, length = expected(arrays, seen), options["kv_lengths"][1]
    arrays[1][1, :, length:], arrays[2][1, :, length:] = np.inf, np.nan
    assert_close([attend(*arrays[:3], enable_gqa=True, **options)], wanted[:1])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_spoils_just_the_queries_that_see_it(bad):
    q, k, v, _ = draw((2, 2, 3, 600, 64, 64))
    q[..., 0], k[0, 1, 598, 0] = 1, bad
    y = attend(q, k, v, is_causal=True, q_offset=597).numpy()
    spoilt = np.zeros(y.shape, bool)
    spoilt[0, 1, 1:] = True
    np.testing.assert_array_equal(np.isnan(y), spoilt)
