"""Products of bfloat16 factors, and batches of tiny matrices. Small whole numbers add exactly."""

import functools
import itertools

import numpy as np
import pytest

import burnish as bn
from cpu.common import thread_count
from ops.arrays import BFLOAT16, FLOAT32, FLOAT64, cast, rng_for, whole, widen
from ops.compare import assert_close, assert_equal, noting
from ops.layouts import LAYOUTS, contiguous, lay_out, transposed
from ops.modes import compiled, in_both_modes
from ops.pytorch import burnish_vjp, functional, torch_vjp

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
ENTRIES = whole(-2, 2)


def check_with_gradients(network, shapes, run, layout=contiguous):
    """Each result is the exact one, rounded once to bfloat16."""
    rng = rng_for(shapes)
    arrays, tensors = zip(
        *(lay_out(layout, ENTRIES(rng, s, BFLOAT16)) for s in shapes), strict=True
    )
    cotangent, expected = torch_vjp(
        functools.partial(network, functional), arrays, lambda shape: ENTRIES(rng, shape, BFLOAT16)
    )
    results = run(burnish_vjp(functools.partial(network, bn.nn.functional)), cotangent, *tensors)
    for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
        with noting(f"result {index}", shapes):
            assert_equal(result, exact, BFLOAT16)


@in_both_modes
@pytest.mark.parametrize("depth", [1, 2, 3, 31, 64, 257, 1025, 2051, 9001])
def test_bfloat16_layers_of_each_depth(depth, run):
    for rows, columns in (13, 17), (67, 70):
        shapes = [(rows, depth), (columns, depth), (columns,)]
        check_with_gradients(lambda f, *inputs: f.linear(*inputs), shapes, run)


@in_both_modes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_bfloat16_factors(layout, run):
    check_with_gradients(lambda f, a, b: a @ b, [(3, 41, 67), (3, 67, 35)], run, layout)


@in_both_modes
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(2, 19, 13, 12), (35, 19, 3, 3)], {"stride": 2, "padding": 1}),
        ("conv2d", [(2, 3, 21, 20), (17, 3, 5, 5)], {"stride": 2}),
        ("conv2d", [(2, 33, 9, 9), (35, 33, 1, 1)], {}),
        ("conv2d", [(2, 21, 9, 9), (51, 7, 3, 3)], {"groups": 3}),
        ("conv1d", [(3, 151, 43), (18, 151, 7)], {"dilation": 2}),
        ("conv_transpose2d", [(2, 17, 7, 6), (17, 19, 4, 3)], {"stride": 2}),
    ],
    ids=str,
)
def test_bfloat16_convolutions(name, shapes, options, run):
    check_with_gradients(lambda f, *inputs: getattr(f, name)(*inputs, **options), shapes, run)


@in_both_modes
@pytest.mark.parametrize("depth", [33, 1025])
def test_special_bfloat16_values_stay_in_their_rows_and_columns(depth, run):
    """With an odd depth, the last of each row is paired with a zero, and not with what follows."""
    a, b = (ENTRIES(rng_for(shape), shape, BFLOAT16) for shape in [(41, depth), (35, depth)])
    a[3, 0], a[20, -1], b[7, 0], b[34, -1] = np.nan, np.inf, -np.inf, np.nan
    exact = np.einsum("ik,jk->ij", widen(a), widen(b))
    assert_equal(run(lambda a, b: a @ b.T, a, b), exact, BFLOAT16)
    assert_equal(run(bn.matmul, a, b.T.copy()), exact, BFLOAT16)


@in_both_modes
def test_autocast_rounds_the_factors_to_the_nearest(run):
    rng = rng_for("autocast")
    # Half of these round up, so cutting their low bits off would give other products.
    a, b = (cast(rng.integers(257, 512, shape) / 256, FLOAT32) for shape in [(41, 67), (67, 35)])

    def product(a, b):
        with bn.autocast(bn.bfloat16):
            return a @ b

    assert_equal(run(product, a, b), widen(cast(a, BFLOAT16)) @ widen(cast(b, BFLOAT16)), BFLOAT16)


def test_a_factor_with_more_digits_than_bfloat16_keeps_them():
    rng = rng_for("digits")
    a, b = ENTRIES(rng, (41, 67), BFLOAT16), cast(rng.integers(-999, 999, (67, 35)), FLOAT32)
    assert_equal(compiled(bn.matmul, a, b), widen(a) @ b, FLOAT32)
    shifted = compiled(lambda a: (a.astype(FLOAT32) + 1001) @ a.astype(FLOAT32).T, a)
    assert_equal(shifted, (widen(a) + 1001) @ widen(a).T, FLOAT32)


def test_bfloat16_sums_are_kept_in_float32():
    a, b = (cast(rng_for(s).normal(size=s), BFLOAT16) for s in [(41, 1301), (1301, 35)])
    result = compiled(lambda a, b: a.astype(FLOAT32) @ b.astype(FLOAT32), a, b)
    assert_close(result, widen(a) @ widen(b), FLOAT32, 16)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("layouts", [*itertools.product([contiguous, transposed], repeat=2)])
def test_tiny_matrices_of_each_size(layouts, dtype):
    rng = rng_for("tiny")
    for (rows, depth), columns in itertools.product(
        [(1, 1), (1, 16), (16, 1), (2, 3), (4, 4), (4, 16), (16, 4), (7, 9), (8, 8), (5, 13)],
        [1, 3, 4, 5, 8, 9, 16, 17],
    ):
        shapes = (5, rows, depth), (5, depth, columns)
        (a, x), (b, y) = (
            lay_out(layout, ENTRIES(rng, shape, dtype))
            for layout, shape in zip(layouts, shapes, strict=True)
        )
        with noting(shapes):
            assert_equal(x @ y, a @ b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_tiny_matrices_with_broadcasts_tails_and_special_values(layout):
    rng = rng_for("many")
    a, b = ENTRIES(rng, (701, 3, 3, 4), FLOAT32), ENTRIES(rng, (701, 1, 4, 5), FLOAT32)
    a[5, 1, 0, 0], b[700, 0, 3, 4], b[9, 0, 1, 0] = np.nan, np.inf, np.nan
    (a, x), (b, y), bias = lay_out(layout, a), lay_out(layout, b), ENTRIES(rng, 5, FLOAT32)
    exact = np.einsum("...ij,...jk->...ik", a, b)
    with thread_count(3):
        assert_equal(x @ y, exact)
        assert_equal(y.mT @ x.mT, exact.swapaxes(2, 3))
        assert_equal(
            compiled(lambda x, y: x @ y * 2 + y[..., :3, :], x, y), exact * 2 + b[..., :3, :]
        )
        assert_equal(compiled(lambda x, y: x @ y + bias, x, y), exact + bias)
        assert_equal(compiled(lambda x, y: bn.relu(x @ y), x, y), np.maximum(exact, 0))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("depth", [1, 15, 16, 17, 67, 1031])
def test_a_matrix_by_a_few_vectors(depth, dtype):
    rng = rng_for("vectors", depth)
    for rows, count in itertools.product([1, 3, 4, 9, 131], [1, 2, 3, 4, 5]):
        a, b = (ENTRIES(rng, (size, depth), dtype) for size in (rows, count))
        a[rows // 2, 0] = np.nan if rows > 1 else 1
        exact = np.einsum("ik,jk->ij", a, b)
        with noting(rows, count):
            assert_equal(bn.asarray(a) @ bn.asarray(b).T, exact)
            assert_equal(bn.asarray(b) @ bn.asarray(a).T, exact.T)
