"""Products of halves on a GPU, which reads and writes them as they are, against NumPy.

The entries are whole numbers whose sums are exact in float32, and mostly too long for a half. So a
rounding that is missing, or one too many, shows. Where the device has tensor cores for a dtype,
products with more than 32 rows and 16 columns run on them.
"""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT16, FLOAT32, FLOAT64, HALVES, cast, rng_for, whole
from ops.compare import assert_equal
from ops.layouts import contiguous, cropped, flipped, lay_out, transposed
from plans import Plan

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore:invalid value encountered"),
]
each_half = pytest.mark.parametrize("half", HALVES, ids=str)


def draw(dtype, *shapes):
    rng = rng_for(shapes)
    return [whole(-25, 25)(rng, shape, dtype) for shape in shapes]


def wide(array):
    return cast(array, FLOAT64)


def check(function, tensors, expected, dtype):
    """Returns the launches."""
    assert_equal(bn.jit(function)(*tensors), expected, dtype)
    return Plan(function, *tensors).launches


@pytest.mark.parametrize(
    ("left", "right", "layouts"),
    [
        ((32, 33), (33, 17), (contiguous, contiguous)),
        ((33, 31), (31, 17), (contiguous, transposed)),
        ((2, 67, 70), (2, 70, 35), (transposed, cropped)),
        ((35, 300), (300, 67), (flipped, contiguous)),
    ],
    ids=["too few rows for cores", "just enough", "a batch", "cut along the depth"],
)
def test_ragged_products_with_special_values(left, right, layouts):
    a, b = draw(FLOAT16, left, right)
    a.flat[0], a.flat[-1], b.flat[-1] = np.nan, np.inf, -np.inf
    tensors = [lay_out(layout, x)[1] for layout, x in zip(layouts, (a, b), strict=True)]
    exact = (wide(a)[..., None] * wide(b)[..., None, :, :]).sum(-2)
    (launch,) = check(bn.matmul, tensors, exact, FLOAT16)
    assert {x.dtype for x in launch.reads + launch.writes} == {"float16"}


@each_half
@pytest.mark.parametrize("depth", [40, 300])
def test_a_layer_rounds_once_before_its_tail(half, depth):
    def layer(x, w, b, skip):
        return bn.relu(bn.nn.functional.linear(x, w, b)).astype("float32") + skip

    (x, w, b), (skip,) = draw(half, (35, depth), (19, depth), (19,)), draw(FLOAT32, (35, 19))
    x[3, 5] = np.nan
    exact = np.maximum(wide(cast(wide(x) @ wide(w).T + wide(b), half)), 0) + skip
    (launch,) = check(layer, (x, w, b, skip), exact, FLOAT32)
    assert launch.kind == "matmul+bias+relu+fused"


@each_half
def test_what_is_added_to_a_rounded_product_is_not_taken_for_its_bias(half):
    a, b, c = draw(half, (9, 40), (40, 7), (7,))
    exact = wide(cast(wide(a) @ wide(b), half)) + wide(c)
    (launch,) = check(lambda a, b, c: a @ b + c, (a, b, c), exact, half)
    assert launch.kind == "matmul+fused"


def test_factors_of_different_dtypes_keep_their_own_precision():
    (a,), (b,) = draw(FLOAT16, (35, 20)), draw(FLOAT32, (20, 19))
    b += 2**-10
    (launch,) = check(bn.matmul, (a, b), wide(a) @ wide(b), FLOAT32)
    assert [x.dtype for x in launch.reads] == ["float16", "float32"]


@each_half
def test_a_widened_half_is_not_stored_for_its_views_and_gathers(half):
    def function(table, w, index):
        table = table.astype("float32")
        return table[::-1].T @ table[index] * w.astype("float32")

    (table, w), index = draw(half, (9, 7), (7, 7)), np.arange(9) * 4 % 7 - 2
    exact = wide(table)[::-1].T @ wide(table)[index] * wide(w)
    *others, product = check(function, (table, w, index), exact, FLOAT32)
    assert product.kind == "matmul+fused"
    assert {x.dtype for launch in others for x in launch.writes} == {half.name}


def test_a_bitcast_sees_the_widened_half():
    def bits(x):
        return bn._core.bitcast(x.astype("float32"), "int32")

    (x,) = draw(FLOAT16, (9, 7))
    assert_equal(bn.jit(bits)(x), x.astype(FLOAT32).view(np.int32))
