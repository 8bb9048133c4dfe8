"""Matrix products at sizes that cross block edges.

The entries are small whole numbers, so every order of summation gives the same exact answer.
"""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import (
    COMPLEX128,
    COMPLEXES,
    FLOAT32,
    FLOAT64,
    INEXACT,
    INT64,
    NUMBERS,
    cast,
    rng_for,
    whole,
)
from ops.compare import assert_equal, noting
from ops.layouts import LAYOUTS, contiguous, cropped, lay_out, transposed
from ops.modes import compiled, in_both_modes
from ops.pytorch import burnish_vjp, functional, torch_vjp
from ops.row import Call, X
from ops.sampling import cases, some
from ops.table import BY_NAME
from plans import Plan

ENTRIES = whole(-3, 3)
EDGES = [1, 2, 3, 5, 6, 7, 8, 12, 13, 15, 16, 17, 24, 31, 32, 33, 47, 48, 49, 63, 64, 65, 97]
LARGE = [
    (127, 129, 131),
    (257, 255, 259),
    (601, 35, 513),
    (33, 599, 385),
    (513, 517, 3),
    (1, 601, 577),
    (601, 1, 577),
    (577, 601, 1),
    (1, 1, 20_000),
    (3, 5, 19_999),
    (32, 9, 20_000),
    (20_001, 10, 9),
]
BATCHED = [
    ((5, 17, 33), (5, 33, 19)),
    ((300, 3, 4), (300, 4, 2)),
    ((3, 130, 65), (65, 67)),
    ((67, 65), (3, 65, 130)),
    ((2, 1, 9, 31), (1, 3, 31, 18)),
    ((4, 1, 1, 70), (3, 70, 1)),
    ((70,), (2, 3, 70, 19)),
    ((2, 3, 19, 70), (70,)),
    ((5000,), (5000,)),
]


def check_product(left, right, dtype, layouts=(contiguous, contiguous)):
    rng = rng_for(left, right)
    a, x = lay_out(layouts[0], ENTRIES(rng, left, dtype))
    b, y = lay_out(layouts[1], ENTRIES(rng, right, dtype))
    wide = COMPLEX128 if dtype in COMPLEXES else FLOAT64
    exact = cast(a, wide) @ cast(b, wide)
    with noting(left, right, dtype, [layout.__name__ for layout in layouts]):
        assert_equal(x @ y, exact if dtype in INEXACT else cast(exact, INT64), dtype)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_every_pair_of_edge_sizes(dtype):
    rng = rng_for(dtype)
    for m, n in cases(EDGES, EDGES):
        k = int(rng.choice(EDGES))
        layouts = [(contiguous, transposed)[i] for i in rng.integers(2, size=2)]
        check_product((m, k), (k, n), dtype, layouts)


@pytest.mark.parametrize(("m", "n", "k"), LARGE)
def test_large_and_lopsided_products(m, n, k):
    for layouts in cases((contiguous, transposed), (contiguous, transposed)):
        check_product((m, k), (k, n), FLOAT32, layouts)
    check_product((m, k), (k, n), FLOAT64)


@pytest.mark.parametrize(("left", "right"), [((37, 70), (70, 51)), *BATCHED], ids=str)
def test_batches_and_vectors_in_every_pair_of_layouts(left, right):
    for layouts in cases(LAYOUTS, LAYOUTS, keep=4):
        check_product(left, right, FLOAT32, layouts)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_integers_wrap_and_halves_round_once(dtype):
    for left, right in [((67, 130), (130, 35)), ((3, 9001), (9001, 2)), *some(BATCHED, 1)]:
        check_product(left, right, dtype, (contiguous, transposed))


def test_int64_products_do_not_pass_through_floats():
    a = rng_for("large").integers(-(2**62), 2**62, (9, 17))
    assert_equal(bn.asarray(a) @ bn.asarray(a.T), a @ a.T)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_fractions_keep_their_precision(dtype):
    call = Call(X(65, 700), X(700, 33))
    arrays = call.draw(rng_for(dtype), dtype)
    BY_NAME["matmul"].check(bn.matmul(*arrays), call, arrays, dtype)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_reaches_its_own_row_and_no_other(special):
    a, b = (ENTRIES(rng_for(shape), shape, FLOAT32) for shape in [(19, 35), (35, 21)])
    a[18, 34] = b[0, 20] = special
    with np.errstate(invalid="ignore"):
        assert_equal(bn.matmul(a, b), (a[:, :, None] * b).sum(1))


def check_with_gradients(run, function, oracle, shapes):
    rng = rng_for(shapes)
    arrays = [ENTRIES(rng, shape, FLOAT32) for shape in shapes]
    cotangent, expected = torch_vjp(oracle, arrays, lambda shape: ENTRIES(rng, shape, FLOAT32))
    results = run(burnish_vjp(function), cotangent, *arrays)
    for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
        with noting(f"result {index}"):
            assert_equal(result, exact, FLOAT32)


@in_both_modes
@pytest.mark.parametrize("shapes", BATCHED, ids=str)
def test_gradients_of_batches(shapes, run):
    check_with_gradients(run, bn.matmul, lambda a, b: a @ b, shapes)


@in_both_modes
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (5, 17, 3), (65, 10, 129), *LARGE[1:8]])
def test_a_bias_and_an_activation_after_a_product(m, n, k, run):
    def layer(namespace):
        return lambda x, weight, bias: namespace.relu(namespace.linear(x, weight, bias))

    check_with_gradients(run, layer(bn.nn.functional), layer(functional), [(m, k), (n, k), (n,)])


def check_endings(left, right, dtype, layouts):
    """A product alone, with a bias and a ReLU, and with a tail. Each factor has a special value."""
    rng = rng_for(left, right)
    a, b = ENTRIES(rng, left, dtype), ENTRIES(rng, right, dtype)
    if min(left[-2], right[-1]) > 1:
        a.flat[-1], b.flat[0] = np.nan, np.inf
    (a, x), (b, y) = lay_out(layouts[0], a), lay_out(layouts[1], b)
    with np.errstate(invalid="ignore"):
        exact = np.einsum("...ik,...kj->...ij", cast(a, FLOAT64), cast(b, FLOAT64))
    bias, offset_bias = lay_out(cropped, ENTRIES(rng, right[-1:], dtype))
    skip = ENTRIES(rng, exact.shape, dtype)
    endings = [
        ("matmul", lambda z, bias, skip: [z], [exact]),
        ("matmul+bias+relu", lambda z, bias, skip: [bn.relu(z + bias)], [(exact + bias).clip(0)]),
        ("matmul+fused", lambda z, bias, skip: [2 * z - skip, z], [2 * exact - skip, exact]),
    ]
    # A batch of products with a depth of 1 is a plain multiplication.
    is_plain = len(left) > 2 and left[-1] == 1
    for kind, ending, expected in some(endings, 1):

        def function(x, y, *others, ending=ending):
            return ending(x @ y, *others)

        with noting(left, right, dtype, [layout.__name__ for layout in layouts], kind):
            assert Plan(function, x, y, offset_bias, skip).kinds == ["fused" if is_plain else kind]
            results = compiled(function, x, y, offset_bias, skip)
            for result, array in zip(results, expected, strict=True):
                assert_equal(result, array, dtype)


def rows_apart(array):
    """Contiguous along the first axis, with gaps."""
    base, view = cropped(array.T)
    return base, lambda xp, base: view(xp, base).T


# Each lies on one side of a limit of the CPU's kernels: rows, columns, depth, and the layouts.
SKINNY = {
    "dot products": [
        (m, n, k, layouts)
        for m, n in [
            (1, 1),
            (1, 37),
            (2, 4),
            (7, 5),
            (8, 131),
            (9, 131),
            (131, 3),
            (37, 8),
            (37, 9),
        ]
        for k, layouts in [
            (47, (contiguous, transposed)),
            (48, (contiguous, transposed)),
            (77, (cropped, rows_apart)),
        ]
    ],
    "a small batch": [
        (m, n, k, (layout, rows_apart))
        for m, n, k in [(9, 17, 128), (9, 18, 127), (9, 18, 128), (96, 193, 131), (97, 195, 131)]
        for layout in (contiguous, transposed, cropped)
    ],
    "few columns": [
        (m, n, k, (rows_apart, layout))
        for m, n, k in [
            (16, 1, 16),
            (63, 4, 17),
            (64, 4, 15),
            (64, 4, 16),
            (131, 3, 70),
            (83, 5, 17),
        ]
        for layout in (contiguous, transposed)
    ],
    "shared among threads": [
        (3, 1301, 301, (contiguous, transposed)),
        (1301, 5, 301, (contiguous, transposed)),
        (5, 7, 4099, (contiguous, transposed)),
        (17, 35, 2051, (contiguous, transposed)),
        (301, 203, 33, (contiguous, contiguous)),
        (13, 4099, 9, (contiguous, contiguous)),
        (101, 35, 1031, (transposed, contiguous)),
    ],
}


@pytest.mark.parametrize("name", SKINNY)
def test_skinny_products_and_their_endings(name):
    for (m, n, k, layouts), dtype in cases(SKINNY[name], [FLOAT32, FLOAT64], keep=2):
        check_endings((m, k), (k, n), dtype, layouts)


@pytest.mark.parametrize("depth", [1, 3, 70])
def test_a_batch_of_single_columns_shares_one_bias(depth):
    """With the batch innermost, this looks like a depthwise convolution, whose bias differs."""
    for rows in some([1, 5], 1):
        check_endings((37, rows, depth), (37, depth, 1), FLOAT32, (transposed, contiguous))
