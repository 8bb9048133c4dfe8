"""Attention to a pool of pages, against NumPy on each example's own keys."""

import numpy as np
import pytest

import burnish as bn
from burnish import _core
from ops.arrays import rng_for
from ops.compare import raises

pytestmark = pytest.mark.usefixtures("device")

HEADS, SHARED, WIDTHS = 6, 2, (24, 16)


def case(queries, starts, page_size, dtype):
    """Whatever no query sees is NaN. The first example's pages are in order, and the rest's not."""
    rng, count = rng_for(queries, *starts), -(-(max(starts) + queries) // page_size)
    pages = np.arange(1, 1 + len(starts) * count)
    rng.shuffle(pages[count:])
    pages = pages.reshape(len(starts), count)
    pools = [np.full((SHARED, (pages.size + 1) * page_size, n), np.nan, dtype) for n in WIDTHS]
    for own, start in zip(pages, starts, strict=True):
        slots = (own[:, None] * page_size + np.arange(page_size)).ravel()[: start + queries]
        for pool in pools:
            pool[:, slots] = rng.standard_normal(pool[:, slots].shape)
    return rng.standard_normal((len(starts), HEADS, queries, WIDTHS[0])).astype(dtype), pools, pages


def expected(query, pools, pages, starts, page_size, window):
    result = np.empty((*query.shape[:3], WIDTHS[1]))
    for example, head, at in np.ndindex(query.shape[:3]):
        seen = np.arange(starts[example] + at + 1)[-(window or 0) :]
        slots = pages[example, seen // page_size] * page_size + seen % page_size
        keys, values = (pool[head * SHARED // HEADS, slots].astype(float) for pool in pools)
        odds = np.exp(keys @ query[example, head, at].astype(float) / WIDTHS[0] ** 0.5)
        result[example, head, at] = odds @ values / odds.sum()
    return result


@pytest.mark.parametrize(
    ("queries", "starts", "page_size", "window", "dtype", "tolerance"),
    [
        (1, [0], 16, None, np.float32, 1e-5),
        (1, [600, 3, 530], 16, None, np.float32, 1e-5),
        (3, [70, 140], 5, 37, np.float32, 1e-5),
        (40, [290, 0, 250], 16, None, np.float32, 1e-5),
        (9, [20, 300], 8, 100, np.float32, 1e-5),
        (2, [90, 7], 16, None, np.float16, 2e-3),
    ],
)
def test_each_query_sees_its_own_pages(queries, starts, page_size, window, dtype, tolerance):
    query, pools, pages = case(queries, starts, page_size, dtype)
    step = bn.jit(lambda *tensors: _core.paged_attention(*tensors, page_size, None, window))
    found = step(*map(bn.asarray, (query, *pools, pages, starts)))
    assert found.dtype == bn.asarray(query).dtype
    wanted = expected(query, pools, pages, starts, page_size, window)
    np.testing.assert_allclose(found.numpy(), wanted, rtol=0, atol=tolerance)


def test_pools_may_have_their_heads_side_by_side():
    query, pools, pages = case(1, [80, 33], 16, np.float32)
    views = [bn.asarray(pool.swapaxes(0, 1).copy()).swapaxes(0, 1) for pool in pools]
    found = _core.paged_attention(query, *views, pages, [80, 33], 16, None, None)
    np.testing.assert_allclose(
        found.numpy(), expected(query, pools, pages, [80, 33], 16, None), atol=1e-5
    )


def test_nothing_outside_the_pool_is_read():
    query, pool = bn.ones((1, 1, 1, 8)), bn.ones((1, 64, 8))
    found = _core.paged_attention(query, pool, pool, [[-1, 2**40, 4, 0]], [2**62], 16, None, None)
    np.testing.assert_allclose(found.numpy(), 1, rtol=1e-6)
    with raises(bn.ShapeError, "paged_attention"):
        _core.paged_attention(query, pool, pool, [[0]], [0], 65, None, None)


@pytest.mark.parametrize("queries", [1, 20])
def test_where_pages_lie_changes_no_bit(queries):
    query, pools, pages = case(queries, [300], 16, np.float32)
    order = rng_for(queries).permutation(pages.size + 1)
    moved = [x.reshape(SHARED, len(order), -1)[:, order].reshape(x.shape) for x in pools]
    first, second = (
        _core.paged_attention(query, *own, table, [300], 16, None, None).numpy()
        for own, table in ((pools, pages), (moved, order.argsort()[pages]))
    )
    np.testing.assert_array_equal(first, second)
