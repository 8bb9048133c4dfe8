"""Each function of `nn.functional` gives PyTorch's values and gradients."""

import numpy as np
import pytest

import burnish as bn
from burnish.nn import functional as F
from nn.function_table import FUNCTIONS, oracle
from nn.twins import assert_close, assert_twins, dtypes, rng, to_torch
from ops.sampling import some


def test_the_table_has_every_function():
    assert sorted(FUNCTIONS) == sorted(F.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, device, subtests):
    calls = list(enumerate(FUNCTIONS[name]))
    for number, call in some(calls, keep=max(2, len(calls) // 3)):
        with subtests.test(call=number):
            for dtype in dtypes():
                assert_twins(getattr(F, name), oracle(name), call, dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arrays_and_lists_stand_for_tensors(name):
    call = FUNCTIONS[name][0]
    arrays = call.arrays(rng(), np.float32)
    expected = call(oracle(name), [to_torch(a) for a in arrays])
    for given in (arrays, [a.tolist() for a in arrays]):
        assert_close(call(getattr(F, name), given), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_is_on_the_device_of_the_input(name, gpu):
    call = FUNCTIONS[name][0]
    first, *rest = call.arrays(rng(), np.float32)
    x = bn.asarray(first)
    with bn.use_device("cpu"):
        assert call(getattr(F, name), [x, *rest]).device == x.device


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_is_a_loop(name):
    call, random = FUNCTIONS[name][0], rng()
    examples = [call.arrays(random, np.float32) for _ in range(3)]
    expected = [call(oracle(name), [to_torch(a) for a in arrays]).numpy() for arrays in examples]
    stacked = [bn.asarray(np.stack(arrays)) for arrays in zip(*examples, strict=True)]
    assert_close(bn.vmap(lambda *xs: call(getattr(F, name), xs))(*stacked), np.stack(expected))
