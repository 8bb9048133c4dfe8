"""Long, wide and deeply nested computations, each on a thread with a small stack."""

import concurrent.futures
import functools
import threading

import numpy as np
import pytest

import burnish as bn
from abuse.cage import IS_LONG

# The long run's largest graph has half a million kernels, whose compilation may not fit.
REFUSALS = (bn.OutOfMemory,) if IS_LONG else ()
STACK = 512 << 10
STEPS = 50_000 if IS_LONG else 4_000
NESTING = 32
# Small whole numbers, which every order of summing leaves exact.
X = np.arange(4, dtype=np.float32).reshape(2, 2)
SWAP = np.array([[0, 1], [1, 0]], np.float32)


def repeated(step):
    def function(x):
        for _ in range(STEPS):
            x = step(x)
        return x

    return function


def swapped_rows(x):
    y = x.copy()
    y[0], y[1] = x[1], x[0]
    return y


# Each gives back its argument, since STEPS is even.
IDENTITIES = {
    "elementwise": repeated(lambda x: 1 - x),
    "products": repeated(lambda x: x @ SWAP),
    "views": repeated(lambda x: x[::-1]),
    "diamonds": repeated(lambda x: (x + x) / 2),
    "joins": repeated(lambda x: bn.concat([x[1:], x[:1]])),
    "writes": repeated(swapped_rows),
    "wide": lambda x: bn.stack([x + i for i in range(STEPS)])[0],
    "fan": lambda x: x + sum((x * (i // 2 * (-1) ** i)).sum() for i in range(STEPS)),
}


def values_under_jit(f):
    return bn.jit(f)(X)


def gradient_under_jit(f):
    return bn.jit(bn.grad(lambda x: (f(x) ** 2).sum() / 2))(X)


def backward(f):
    x = bn.asarray(X, requires_grad=True)
    # This tape is dropped unused.
    f(x)
    return ((f(x) ** 2).sum() / 2).backward()[x]


def batched(f):
    return bn.vmap(f)(np.stack([X + 1, X]))[1]


def exported(f):
    bn.export(f, (X,), "long.burnish", dynamic_batch=False)
    return bn.load_program("long.burnish")(X)


def gives_x(mode, f):
    assert np.array_equal(mode(f), X)


WRAPPERS = {
    "checkpoint": bn.checkpoint,
    "cond": lambda f: lambda x: bn.cond(x.sum() > 0, f, bn.sin, x),
    "scan": lambda f: lambda x: bn.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "while_loop": lambda f: (
        lambda x: bn.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]
    ),
}


def nests_up_to_the_limit(name):
    f = bn.positive
    for _ in range(NESTING):
        f = WRAPPERS[name](f)
    with pytest.raises(bn.TraceError, match=f"{name}: .* at most {NESTING} deep"):
        WRAPPERS[name](f)(bn.asarray(X))
    gives_x(values_under_jit, f)
    if name != "while_loop":
        gives_x(gradient_under_jit, f)


def a_chain_of_loans_is_dropped(lend):
    x = bn.asarray(X)
    for _ in range(50_000):
        x = lend(x)
    assert np.array_equal(x, X)


LOANS = {
    "asarray": lambda x: bn.asarray(np.asarray(x), copy=False),
    "dlpack": lambda x: bn.from_dlpack(np.from_dlpack(x)),
}


def on_a_small_stack(*job):
    threading.stack_size(STACK)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(*job).result()


def cases():
    modes = [values_under_jit, gradient_under_jit, backward, batched, exported]
    jobs = {
        f"{name} {mode.__name__}": (gives_x, mode, f)
        for name, f in IDENTITIES.items()
        for mode in modes
    }
    jobs |= {f"nested {name}": (nests_up_to_the_limit, name) for name in WRAPPERS}
    jobs |= {f"loans by {name}": (a_chain_of_loans_is_dropped, f) for name, f in LOANS.items()}
    for label, job in jobs.items():
        yield label, functools.partial(on_a_small_stack, *job)
