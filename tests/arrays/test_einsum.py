"""`einsum` against NumPy's on random subscripts, and the order in which it multiplies."""

import string

import numpy as np
import pytest
from hypothesis import strategies as st

import burnish as bn
from ops.arrays import BOOL, COMPLEX64, FLOAT16, FLOAT32, FLOAT64, INT64, rng_for, whole
from ops.compare import assert_equal, noting, raises
from ops.modes import MODES
from ops.sampling import searching

LETTERS = "abcAB"


@st.composite
def problems(draw):
    """Subscripts, and a shape for each operand."""
    size_of = {label: draw(st.sampled_from([2, 3, 2, 3, 1, 0])) for label in [*LETTERS, -2, -1]}
    texts, shapes = [], []
    for _ in range(draw(st.integers(1, 4))):
        labels = draw(st.lists(st.sampled_from(LETTERS), max_size=4))
        text = "".join(labels)
        if draw(st.booleans()):
            at = draw(st.integers(0, len(labels)))
            text = f"{text[:at]}...{text[at:]}"
            labels[at:at] = range(-draw(st.integers(0, 2)), 0)
        broadcast = draw(st.sets(st.sampled_from(list(size_of)), max_size=2))
        texts.append(text)
        shapes.append(tuple(1 if label in broadcast else size_of[label] for label in labels))
    subscripts = ", ".join(texts)
    if draw(st.booleans()):
        used = [letter for letter in LETTERS if letter in subscripts and draw(st.booleans())]
        subscripts += " -> " + "".join(draw(st.permutations([*used, "..."])))
    return subscripts, shapes


@pytest.mark.slow
@searching(400, keep=8)
def test_random_subscripts(device, data):
    subscripts, shapes = data.draw(problems())
    dtype = data.draw(st.sampled_from([FLOAT32, INT64, np.dtype("uint8"), BOOL, COMPLEX64]))
    run = data.draw(st.sampled_from(MODES))
    # Small whole numbers add up exactly in any order.
    arrays = [whole(-2, 2)(rng_for(i), shape, dtype) for i, shape in enumerate(shapes)]
    with noting(subscripts, shapes):
        result = run(lambda *operands: bn.einsum(subscripts, *operands), *arrays)
        assert_equal(result, np.einsum(subscripts, *arrays))


def test_integers_beyond_float64_are_exact(device):
    a = np.array([[2**31 + 1, 3], [5, 2**30 + 7]])
    assert_equal(bn.einsum("ij,jk", a, a), a @ a)


def test_halves_are_rounded_once(device):
    large, small = np.full((2, 2), 1000, FLOAT16), np.full((2, 2), 2.0**-14, FLOAT16)
    expected = np.full((2, 2), 4e6 * 2.0**-14)
    assert_equal(bn.einsum("ij,jk,kl", large, large, small), expected, FLOAT16)


def test_operands_promote_as_in_arithmetic():
    assert_equal(bn.einsum("i,i", [1, 2], np.array([0.5, 0.25])), 1, FLOAT64)
    assert_equal(bn.einsum(",i->i", 2, bn.ones(2, bn.float16), optimize="greedy"), [2, 2], FLOAT16)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "power"),
    [
        ("i,j,i,j", [(-1,)] * 4, 2),
        ("ia,ja,j->", [(-1, 1), (-1, 1), (-1,)], 2),
        ("ia,aj,jb,bk,k->", [(-1, 2), (2, -1), (-1, 2), (2, -1), (-1,)], 3),
        ("i,j->", [(-1,), (-1,)], 2),
    ],
)
def test_no_large_product_is_built(subscripts, shapes, power):
    """Any product with two of the long axes would take terabytes."""
    n = 2**20
    operands = [bn.ones([n if k < 0 else k for k in shape], bn.float64) for shape in shapes]
    assert bn.einsum(subscripts, *operands).item() == n**power * (4 if power == 3 else 1)


def test_a_long_chain_in_any_order():
    letters = string.ascii_letters
    texts = rng_for().permutation([letters[i : i + 2] for i in range(51)])
    step = np.array([[1, 1], [1, 0]])
    result = bn.einsum(",".join(texts) + "->aZ", *[step] * 51)
    assert_equal(result, np.linalg.matrix_power(step, 51))


def test_more_operands_than_numpy_takes():
    assert bn.einsum(",".join("i" * 101), *[bn.asarray([1, -1, 1])] * 101).item() == 1


def test_a_huge_result_is_refused():
    with raises(bn.OutOfMemory, "einsum"):
        bn.einsum("i,j", *[bn.ones(2**22)] * 2)


def test_subscripts_must_be_text():
    with pytest.raises(TypeError, match="subscripts"):
        bn.einsum(bn.ones(2), [0])
