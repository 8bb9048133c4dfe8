"""Forward mode transposes a `custom_vjp` rule, which is right only if the rule is linear."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnish as bn

X = np.array([0.5, -1.0, 2.0], np.float32)
NOT_LINEAR = {
    "clipped": lambda g: g.clip(-1, 1),
    "normalised": lambda g: g / (abs(g) + 1e-8),
    "guided": bn.relu,
    "signs": bn.sign,
    "shifted": lambda g: g + 1,
    "largest only": lambda g: bn.where(abs(g) == abs(g).max(), g, 0),
}
AROUND = {
    "plain": lambda f: f,
    "checkpoint": bn.checkpoint,
    "vmap": lambda f: lambda x: bn.vmap(f)(x[None])[0],
}


def with_rule(rule):
    f = bn.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda saved, g: (rule(g),))
    return f


@pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("rule", NOT_LINEAR)
def test_a_rule_that_is_not_linear_raises(wrap, around, rule):
    f = AROUND[around](with_rule(NOT_LINEAR[rule]))
    with pytest.raises(bn.BurnishError, match="not linear"):
        wrap(lambda x: bn.jvp(f, (x,), (x,))[1])(bn.asarray(X))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("gain", [0.0, 2.0**-20, -1.0, 4096.0])
def test_a_linear_rule_of_any_gain_is_transposed(dtype, gain):
    f = with_rule(lambda g: gain * (g - g[::-1] / 2))
    expected = gain * (np.eye(3) - np.eye(3)[::-1] / 2)
    assert_allclose(bn.jacfwd(f)(bn.asarray(X, dtype)).astype(bn.float64), expected, rtol=1e-6)
