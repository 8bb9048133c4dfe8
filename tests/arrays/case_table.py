"""The cases of `test_cases.py` that come in lists."""

import numpy as np

import burnish as bn
from ops.arrays import FLOAT32, INT64

nan, inf = np.nan, np.inf


def floats(values):
    return np.array(values, FLOAT32)


def ones(*shape):
    return np.ones(shape, FLOAT32)


def ints(values, dtype=INT64):
    return np.array(values, dtype)


# Each is a function, its operands and its result, all repeated to the size under test.
ELEMENTWISE = {
    "relu keeps nan": (bn.relu, [floats([nan, -1, 2])], floats([nan, 0, 2])),
    "maximum keeps nan": (bn.maximum, [floats([nan, 1]), floats([1, nan])], floats([nan, nan])),
    "clip keeps nan": (lambda x: x.clip(0, 1), [floats([nan, 5, -5])], floats([nan, 1, 0])),
    "nan is not itself": (lambda x: x == x, [floats([nan, 1, inf])], [False, True, True]),
    "nan is not ordered": (lambda x: ~(x < 1), [floats([nan, 0, 2])], [True, False, True]),
    "x - x is not zero": (lambda x: x - x, [floats([nan, inf, 1])], floats([nan, nan, 0])),
    "x / x is not one": (lambda x: x / x, [floats([0, inf, 2])], floats([nan, nan, 1])),
    "where drops nan": (lambda x: bn.where(x > 0, x, 0), [floats([nan, 2])], floats([0, 2])),
    "tanh saturates": (bn.tanh, [floats([44, 50, -1e30])], floats([1, 1, -1])),
    "sigmoid saturates": (bn.sigmoid, [floats([200, -200, -inf])], floats([1, 0, 0])),
    "exp leaves the range": (bn.exp, [floats([89, -200, -inf])], floats([inf, 0, 0])),
    "log at its edge": (bn.log, [floats([0, -1, inf])], floats([-inf, nan, inf])),
    "log1p of little": (bn.log1p, [floats([1e-20, -1])], floats([1e-20, -inf])),
    "expm1 of little": (bn.expm1, [floats([1e-20, -inf])], floats([1e-20, -1])),
    "cosh overflows late": (
        lambda x: bn.cosh(x) < inf,
        [floats([89, -89, 90])],
        [True, True, False],
    ),
    "hypot squares nothing": (
        bn.hypot,
        [floats([3 * 2.0**100]), floats([2.0**102])],
        floats([5 * 2.0**100]),
    ),
    "logaddexp of extremes": (
        bn.logaddexp,
        [floats([1e4, -inf]), floats([0, -inf])],
        floats([1e4, -inf]),
    ),
    "erfinv at its edge": (bn.erfinv, [floats([1, -1, 2])], floats([inf, -inf, nan])),
    "cube root of a negative": (bn.cbrt, [floats([-8, 0, -inf])], floats([-2, 0, -inf])),
    "round to even": (bn.round, [floats([0.5, 1.5, -2.5])], floats([0, 2, -2])),
    "floor division": (lambda x: x // 3, [ints([-7, 7, -6])], [-3, 2, -2]),
    "remainder": (lambda x: x % 3, [ints([-7, 7, -6])], [2, 1, 0]),
    "remainder of a negative divisor": (lambda x: x % -3, [ints([-7, 7, 6])], [-1, -2, 0]),
    "float remainder": (lambda x: x % 5, [floats([-1, 6, -5])], floats([4, 1, 0])),
    "division by zero": (lambda x, y: x // y + x % y, [ints([7, -7]), ints([0])], [0]),
    "overflowing division": (lambda x: x // -1, [ints([-(2**63), 4])], [-(2**63), -4]),
    "int64 stays exact": (lambda x: x + 0, [ints([2**53 + 1])], [2**53 + 1]),
    "int64 compares exactly": (lambda x: x > 2**53, [ints([2**53, 2**53 + 1])], [False, True]),
    "uint64 is unsigned": (lambda x: x > 1, [ints([2**63, 1], "u8")], [True, False]),
    "uint8 wraps": (lambda x: (x + 200) // 2, [ints([100, 1], "u1")], ints([22, 100], "u1")),
    "odd power": (lambda x: x**3, [floats([-2, 2, -1])], floats([-8, 8, -1])),
    "odd float power": (bn.pow, [floats([-2]), floats([3, 2, -1])], floats([-8, 4, -0.5])),
    "root of a negative": (lambda x: x**0.2, [floats([-1, 1, 0])], floats([nan, 1, 0])),
    "zeroth power": (lambda x: x**0, [floats([0, nan, inf])], floats([1])),
    "integer power stays exact": (lambda x: x**39, [ints([3, -1, 0])], [3**39, -1, 0]),
    "huge integer power ends": (lambda x: x ** (2**62 + 1), [ints([1, -1, 2])], [1, -1, 0]),
}


VIEWS = {
    "sum of a slice of a transpose": lambda x: x.T[:2].sum(axis=0),
    "reshape of a transpose": lambda x: x.T.reshape(2, -1),
    "slice of a reversal": lambda x: x[::-1, ::-1][1:, ::2] + 1,
    "argmax of a reversal": lambda x: x[::-1].argmax(axis=0),
    "product of overlapping slices": lambda x: x[1:] * x[:-1],
    "matmul of offset views": lambda x: x[1:, 1:3].T @ x[:-1, ::3],
    "cast of a column": lambda x: x[:, 2].astype("int16"),
}


TOO_LARGE = {
    "creation": lambda x: bn.ones(2**50) + x[0],
    "broadcasting": lambda x: bn.broadcast_to(x[:, None], (2**18, 2**16, 1)) + x,
    "a product": lambda x: bn.broadcast_to(x[0], (2**25, 1)) @ bn.broadcast_to(x[0], (1, 2**25)),
}


FORKING = """
import os, signal, threading
import burnish as bn

bn.set_num_threads(2)
x = bn.ones((600, 600), device="cpu")
work = lambda x: ((x * 2 + 1) @ x).max()
compiled = bn.jit(work)

def check():
    return work(x).item() == compiled(x).item() == 1800

def keep_busy():
    while not done.is_set():
        work(x)

assert check()
done = threading.Event()
busy = threading.Thread(target=keep_busy, daemon=True)
if {busy}:
    busy.start()
for _ in range(5):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
done.set()
if {busy}:
    busy.join()
assert check()
"""
