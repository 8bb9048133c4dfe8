"""An input that breaks a condition fails, and one that another case takes is right."""

import math

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import burnish as bn
from burnish import nn

from .runtime import Exported, assert_same, check_batches, in_python, normal

rows = normal((3,))
# A function, the batch sizes that it takes, and the condition that each of some others breaks.
CONDITIONAL = {
    "a branch": (lambda x: x * (2 if len(x) % 16 == 0 else 3), (1, 33), {32: "batch % 16 != 0"}),
    "a float": (lambda x: x * min(1, len(x) / 2048), (1, 2047), {4096: "batch / 2048 < 1"}),
    "a reshape": (lambda x: x.reshape(len(x) // 2, 6), (2, 4098), {5: "batch"}),
    "an index": (lambda x: x[2], (3, 9), {2: "batch"}),
    "a result that is constant": (lambda x: bn.asarray(len(x) < 9), (1, 8), {9: "batch < 9"}),
    "two conditions": (
        lambda x: x + (len(x) < 9) + (len(x) != 6),
        (1, 8),
        {9: "batch < 9", 6: "batch != 6", 0: "batch >= 1"},
    ),
    "a division by zero": (lambda x: x + 12 // (len(x) - 2), (1, 3, 7), {2: "batch"}),
    "a complex power": (lambda x: x * (len(x) - 3) ** 0.5, (3, 9), {2: r"pow\(.*batch.* real"}),
    "a root": (lambda x: x * math.sqrt(6.5 - len(x)), (1, 6), {7: r"sqrt\(.*batch.* real"}),
    "a power of zero": (lambda x: x * (len(x) - 3) ** -1, (1, 2, 9), {3: "finite"}),
    "a NaN that is compared": (lambda x: x + ((len(x) - 3) ** 0.5 != 5), (3, 9), {2: "real"}),
    "a product that overflows": (lambda x: x * (len(x) ** 8 / 1e18), (1, 200), {300: "abs"}),
    "a floor that overflows": (lambda x: x * (math.floor(2.0 ** len(x)) % 7), (1, 60), {70: "abs"}),
    "a size as int8": (lambda x: (x > 9) + bn.ones(3, bn.int8) * len(x), (1, 127), {128: "<= 127"}),
    "a size as uint32": (lambda x: bn.ones(3, bn.uint32) * (len(x) - 3), (3, 300), {2: ">= 0"}),
}


@pytest.mark.parametrize("name", CONDITIONAL)
def test_a_broken_condition_is_named(name, tmp_path):
    function, taken, refused = CONDITIONAL[name]
    exported = Exported(function, rows(4), tmp_path)
    for arrays in map(rows, taken):
        assert_same(exported(*arrays), in_python(function, arrays))
    for size, text in refused.items():
        with pytest.raises(InvalidArgument, match=f"Name:'expected [^']*{text}"):
            exported(*rows(size))


def test_what_has_a_value_for_every_usual_size_is_not_checked(tmp_path):
    def function(x):
        n = len(x)
        return x * n**-0.5 / math.sqrt(2 * n + 1) / (n * n), bn.ones(3, bn.int64) * (n - 6)

    exported = check_batches(function, rows, tmp_path)
    assert not [node for node in exported.graph.node if node.name.startswith("expected")]


def test_a_product_of_two_sizes_does_not_wrap_around(tmp_path):
    def function(a, b):
        return bn.full((), len(a) * len(b), bn.int32)

    axes = {"a": {0: "n"}, "b": {0: "m"}}
    exported = Exported(function, [*rows(4), *rows(5)], tmp_path, dynamic_axes=axes)
    assert exported(*rows(40_000), *rows(50_000))[0] == 2_000_000_000
    with pytest.raises(InvalidArgument, match="to be int32"):
        exported(*rows(50_000), *rows(50_000))


def test_axes_of_one_name_must_have_one_size(tmp_path):
    exported = Exported(lambda a, b: a.var(0) + b.var(0), [*rows(4), *rows(4)], tmp_path)
    with pytest.raises(InvalidArgument, match=r"expected b.shape\[0\] == a.shape\[0\]"):
        exported(*rows(4), *rows(5))


def test_a_size_of_one_has_its_own_case_and_shares_the_weights(tmp_path):
    layer = nn.Linear(200, 100)

    def function(x):
        return layer(x - x.mean() if len(x) > 1 else x), bn.arange(len(x))

    exported = check_batches(function, normal((2, 200)), tmp_path)
    assert exported.operators["If"] == 1
    assert [x.dims for x in exported.graph.initializer if 200 in x.dims] == [[200, 100]]


def test_cases_whose_results_have_other_sizes(tmp_path):
    def function(x):
        return x * sum(size > 1 for size in x.shape), x.sum(1)[: 1 if len(x) == 1 else -1]

    exported = Exported(function, rows(4), tmp_path, dynamic_axes={"x": [1]})
    for shape in [(1, 1), (1, 4), (4, 1), (2, 5)]:
        arrays = normal(shape[1:])(shape[0])
        assert_same(exported(*arrays), in_python(function, arrays))


def test_a_size_that_is_used_twice_at_each_step_does_not_double_the_graph(tmp_path):
    def function(x):
        for step in range(30):
            x = x[: len(x) - len(x) // (50 + step)]
        return x

    exported = Exported(function, rows(400), tmp_path)
    assert_same(exported(*(arrays := rows(5000))), in_python(function, arrays))
    assert exported.operators.total() < 3000


def test_formulas_are_worked_out_as_in_python(tmp_path):
    def numbers(n):
        return (n - 9) // 4, (n - 9) % 4, 7 // n, n % -3, n * n - 2 * n, n**0.5 / 3, math.sqrt(n)

    def function(x):
        return [bn.full((), number, bn.float64) for number in numbers(len(x))]

    exported = Exported(function, rows(4), tmp_path)
    for size in (1, 2, 8, 9, 10, 5000):
        np.testing.assert_allclose(exported(*rows(size)), numbers(size), rtol=1e-15)
