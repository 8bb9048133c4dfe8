"""The same programs under the same nests of transforms, in Burnish and in JAX."""

import functools
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import burnish as bn
from ops.sampling import some

pytestmark = pytest.mark.no_cover

JAX = SimpleNamespace(
    **{name: getattr(jax, name) for name in ("grad", "vmap", "jit", "checkpoint", "jacrev")},
    **{name: getattr(jax.lax, name) for name in ("scan", "cond", "while_loop", "stop_gradient")},
    **{name: getattr(jax.numpy, name) for name in ("sin", "cos", "tanh", "log", "stack", "ones")},
    custom_vjp=jax.custom_vjp,
)
WEIGHT = np.random.default_rng(0).normal(size=(3, 3)).astype("float32") / 2


def recurrence(xp, x):
    def turn(carry, row):
        state, count = carry
        state = xp.tanh(state @ (WEIGHT * x[0]) + row)
        return (state, count + 1), {"y": state * x, "n": count}

    (last, _), ys = xp.scan(turn, (x, 0), xp.stack([x, x * x, xp.sin(x), x / 2]))
    return last + (ys["y"] * ys["n"][:, None]).sum(axis=0)


def backwards(xp, x):
    return xp.scan(lambda c, e: (c * e + 1, xp.sin(c)), 1.0, x, reverse=True)[1]


def loop_in_loop(xp, x):
    def outer(carry, _):
        return xp.scan(lambda c, e: (xp.sin(c * e) + x, None), carry, x)[0], None

    return xp.scan(outer, xp.ones(3), length=2)[0]


def branch(xp, x):
    return xp.cond(x.sum() > 0, lambda v: xp.sin(v) * x, lambda v: v * v - x[0], 2 * x)


def branch_in_loop(xp, x):
    def turn(carry, e):
        return xp.cond(e > 0, lambda: xp.tanh(carry) * e, lambda: carry + x), None

    return xp.scan(turn, x, x)[0]


def recomputed(xp, x):
    inner = xp.checkpoint(lambda v: xp.sin(v) * x)
    return xp.checkpoint(lambda v: inner(inner(v)) * xp.stop_gradient(v))(x)


def recomputed_in_loop(xp, x):
    return xp.scan(xp.checkpoint(lambda c, e: (xp.sin(c * e) + x, None)), x, x)[0]


def crooked(xp):
    """A function whose stated derivative is not its true one, so that using the true one shows."""

    @xp.custom_vjp
    def f(a, b):
        return xp.sin(a) * b

    f.defvjp(
        lambda a, b: (f(a, b), (a, b)),
        lambda saved, g: (3 * g * xp.cos(saved[0]) * saved[1], (g * saved[0]).sum()),
    )
    return f


def custom(xp, x):
    return crooked(xp)(x, x[1]) + crooked(xp)(x * x, xp.ones(()))


def custom_in_loop(xp, x):
    return xp.scan(lambda c, e: (crooked(xp)(c, e) + x, None), x, x)[0]


def gradient_in_loop(xp, x):
    slope = xp.grad(lambda v: xp.sin(v * x).sum())
    return xp.scan(lambda c, _: (c - slope(c) / 2, None), x, length=3)[0]


def batch_in_branch(xp, x):
    return xp.cond(x[0] > 0, xp.vmap(lambda e: xp.sin(e * x).sum()), xp.cos, x)


def halving(xp, x):
    def step(state):
        return state[0] / 2 + xp.sin(x) / 100, state[1] + 1

    rest, turns = xp.while_loop(lambda s: (s[0] * s[0]).sum() > 0.1, step, (x, 0))
    return rest + turns


DIFFERENTIABLE = [
    recurrence,
    backwards,
    loop_in_loop,
    branch,
    branch_in_loop,
    recomputed,
    recomputed_in_loop,
    custom,
    custom_in_loop,
    gradient_in_loop,
    batch_in_branch,
]
WRAPPERS = {
    "grad": lambda xp, f: xp.grad(lambda x: xp.sin(f(x)).sum()),
    "vmap": lambda xp, f: xp.vmap(f, in_axes=-1, out_axes=-1),
    "jit": lambda xp, f: xp.jit(f),
}
# From the innermost transform.
NESTS = [
    (),
    ("jit",),
    ("grad",),
    ("vmap",),
    ("grad", "grad"),
    ("vmap", "vmap"),
    ("grad", "vmap"),
    ("vmap", "grad"),
    ("grad", "vmap", "grad", "jit"),
    ("jit", "vmap", "grad", "vmap", "jit"),
]


def nested(xp, program, nest):
    f = functools.partial(program, xp)
    return functools.reduce(lambda f, name: WRAPPERS[name](xp, f), nest, f)


@functools.cache
def problem(program, nest):
    shape = (3, *[4, 2][: nest.count("vmap")])
    xs = np.random.default_rng(1).normal(size=(2, *shape)).astype("float32")
    xs[1] = -xs[0]
    with jax.default_device(jax.devices("cpu")[0]):
        oracle = jax.jit(nested(JAX, program, nest))
        return [(x, np.asarray(oracle(x))) for x in xs]


def check(program, nest):
    ours = nested(bn, program, nest)
    for x, expected in problem(program, nest):
        got = ours(bn.asarray(x)).numpy()
        bound = 2e-5 * np.abs(expected).max()
        np.testing.assert_allclose(
            got, expected, rtol=0, atol=bound, err_msg=str(nest), strict=True
        )


@pytest.mark.parametrize("program", DIFFERENTIABLE)
def test_nests_match_jax(program, device):
    for nest in some(NESTS, keep=2):
        check(program, nest)


def test_while_loop_matches_jax(device):
    for nest in itertools.filterfalse(lambda nest: "grad" in nest, NESTS):
        check(halving, nest)
    check(halving, ("vmap", "jit"))


@pytest.mark.parametrize("program", DIFFERENTIABLE)
def test_jacobians_match_jax(program):
    x, tangent = np.random.default_rng(2).normal(size=(2, 3)).astype("float32")
    theirs, ours = functools.partial(program, JAX), functools.partial(program, bn)
    expected = np.asarray(jax.jit(jax.jacrev(theirs))(x))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    for jacobian in (bn.jacrev(ours), bn.jacfwd(ours), bn.jit(bn.jacfwd(ours))):
        close(jacobian(bn.asarray(x)).numpy(), expected)
    close(bn.jvp(ours, (x,), (tangent,))[1].numpy(), expected @ tangent)
    close(bn.hessian(ours)(x).numpy(), jax.jit(jax.jacrev(jax.jacrev(theirs)))(x))
