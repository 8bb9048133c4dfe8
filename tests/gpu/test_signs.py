"""A kernel converts an integer by its own sign, whatever else it does with the same bits."""

import numpy as np
import pytest

import burnish as bn


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_one_value_as_signed_and_unsigned(gpu, dtype, reduces, order):
    twin = dtype.removeprefix("u") if dtype.startswith("u") else f"u{dtype}"
    uses = [
        lambda v: v + v,
        lambda v: v.astype(twin).astype("float32"),
        lambda v: v.astype(twin).astype("int64"),
        lambda v: v.astype("float32"),
        lambda v: v.astype("int64"),
    ][::order]

    def results(x):
        value = x.max(0) if reduces else x ^ 1
        return [use(value) for use in uses]

    # The top bit is set in each.
    x = np.array([[-3, -7], [-4, -6]]).astype(dtype)
    for got, expected in zip(bn.jit(results)(bn.asarray(x, device=gpu)), results(x), strict=True):
        np.testing.assert_array_equal(got.to("cpu").numpy(), expected, strict=True)
