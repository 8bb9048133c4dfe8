"""Each function of `nn.functional` gives PyTorch's values and gradients."""

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("name", ["softplus", "logsigmoid", "mish"])
def test_a_smooth_activation_is_accurate_in_its_tails_and_curved_at_zero(name, device):
    x = np.float32([-60, -20, -3, -1e-4, 0, 1e-4, 3, 15, 60])
    ours, theirs = getattr(F, name), to_torch(x).requires_grad_()
    expected = oracle(name)(theirs)
    (slope,) = torch.autograd.grad(expected.sum(), theirs, create_graph=True)
    first = bn.grad(lambda x: ours(x).sum())
    np.testing.assert_allclose(ours(x).numpy(), expected.detach(), rtol=1e-5)
    np.testing.assert_allclose(first(x).numpy(), slope.detach(), rtol=1e-5)
    assert_close(bn.grad(lambda x: first(x).sum())(x), *torch.autograd.grad(slope.sum(), theirs))
    ends = np.float32([-np.inf, np.inf, np.nan])
    assert_close(ours(bn.asarray(ends)), oracle(name)(to_torch(ends)))
