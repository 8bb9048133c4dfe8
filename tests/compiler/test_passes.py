"""What the compiler makes of a function, as `explain` shows it, and turning it off."""

import copy
import pickle
import re

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim
from burnish.nn import functional as F


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def kernels(f, *args):
    return re.findall(r"^ +\d+\. (.*?): ", bn.jit(f).explain(*args), re.MULTILINE)


def check(f, oracle, *args):
    """Compare values, and return the kernels."""
    np.testing.assert_allclose(bn.jit(f)(*args).numpy(), oracle(*args), rtol=1e-12, atol=1e-12)
    return kernels(f, *args)


def test_a_common_subexpression_is_computed_once():
    plan = check(lambda x: bn.exp(x) + bn.exp(x), lambda x: 2 * np.exp(x), normal(5))
    assert plan == ["fused[exp add]"]


def test_constants_are_folded():
    table = normal(5)
    plan = check(
        lambda x: x * bn.sin(table).sum() + bn.sqrt(bn.full(5, 4.0)),
        lambda x: x * np.sin(table).sum() + 2,
        normal(5),
    )
    assert plan == ["fused[mul add]"]


def test_dead_code_is_dropped():
    assert check(lambda x: (bn.exp(x) @ x, -x)[1], np.negative, normal(4, 4)) == ["fused[neg]"]


def test_transposes_fold_into_matmul():
    plan = check(lambda a, b: (a.T @ b.T).T, lambda a, b: b @ a, normal(4, 3), normal(5, 4))
    assert plan == ["matmul"]


@pytest.mark.parametrize("batch", [(1,), (7,), (2, 7)])
def test_bias_and_relu_are_a_matmul_epilogue(batch):
    plan = check(
        lambda x, w, b: bn.relu(x @ w + b),
        lambda x, w, b: np.maximum(x @ w + b, 0),
        *(normal(*batch, 4), normal(4, 7), normal(7)),
    )
    assert plan == ["matmul+bias+relu"]


def test_a_bias_along_the_rows_is_not_taken_for_one_along_the_columns():
    plan = check(*[lambda x, b: x @ x + b] * 2, normal(4, 4), normal(4, 1))
    assert plan == ["matmul+fused[add]"]


def test_a_product_that_is_also_read_unchanged_keeps_its_value():
    plan = check(
        lambda x: bn.relu(x @ x) - x @ x, lambda x: np.maximum(x @ x, 0) - x @ x, normal(4, 4)
    )
    assert plan == ["matmul+fused[relu sub]"]


def test_a_convolution_chain_stays_channels_last():
    def chain(x, w):
        return F.conv2d(F.max_pool2d(bn.tanh(F.conv2d(x, w)), 2), w)

    assert kernels(chain, normal(2, 3, 12, 12), normal(3, 3, 3, 3)) == [
        "conv+fused[tanh]",
        "max_pool",
        "conv",
    ]


def test_a_normalisation_is_one_kernel():
    def normalise(x):
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / (centred * centred).mean(axis=-1, keepdims=True) ** 0.5

    assert len(check(normalise, normalise, normal(6, 50))) == 1


def test_buffers_are_reused():
    def power(x):
        y = x
        for _ in range(20):
            y = y @ x
        return y

    x = normal(16, 16) / 4
    assert len(check(power, power, x)) == 20
    assert f"memory: {2 * x.nbytes} bytes in 2 buffers" in bn.jit(power).explain(x)


def test_adam_updates_a_weight_and_its_slots_in_one_kernel_in_place():
    model = nn.Linear(30, 20, bias=False)
    opt = optim.Adam(model)
    step = bn.jit(lambda x: opt.update(bn.grad(lambda m: m(x).sum())(model)))
    last = step.explain(bn.ones((4, 30))).splitlines()[-1]
    assert re.search(r"fused\[.*sqrt.*-> (in\d+ float32\(20, 30\)(, |$)){3}", last)


def test_a_long_chain_and_a_wide_sum():
    def unrolled(x):
        for _ in range(5000):
            x = x[::-1] * 0.999 + 0.001
        return sum(x * n for n in range(1000))

    assert len(check(unrolled, unrolled, normal(3))) > 1


def test_burnish_jit_0_runs_the_python_each_time(monkeypatch):
    seen = []
    f = bn.jit(lambda x: seen.append(x.item()))
    monkeypatch.setenv("BURNISH_JIT", "0")
    f(np.array(1))
    f(np.array(2))
    assert seen == [1, 2]
    monkeypatch.setenv("BURNISH_JIT", "1")
    with pytest.raises(bn.TraceError):
        f(np.array(3))


@bn.jit
def double(x):
    return 2 * x


@pytest.mark.parametrize("f", [double, bn.jit(bn.negative)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_compiled_function_can_be_copied_after_use(f, clone):
    expected = f(np.arange(3)).tolist()
    assert clone(f)(np.arange(3)).tolist() == expected


def test_a_long_sum_of_products_does_not_keep_every_term():
    def accumulate(x):
        return sum((x + n) @ x for n in range(60))

    x = normal(128, 128) / 128
    np.testing.assert_allclose(bn.jit(accumulate)(x).numpy(), accumulate(x), rtol=0, atol=1e-10)
    planned = int(re.search(r"memory: (\d+) bytes", bn.jit(accumulate).explain(x))[1])
    assert planned <= 6 * x.nbytes
