"""The one freedom that Vulkan and Metal have with subnormal numbers: to take them for zero.

A driver may do so for any operand and any result. Every other answer is still wrong, and so is
that one on the CPU and on CUDA.
"""

import itertools

import numpy as np

import burnish as bn
from ops.arrays import BFLOAT16, COMPLEXES, FLOAT32, FLOAT64, from_parts, real_part
from ops.compare import WrongValues, assert_all

# Halves are computed in float32, where float16's subnormals are normal numbers.
SMALLEST_NORMAL = {BFLOAT16: 2.0**-126, FLOAT32: 2.0**-126, FLOAT64: 2.0**-1022}


def flushed(values, dtype):
    """`values`, with a zero of the same sign for each that is subnormal in `dtype`."""
    if values.dtype in COMPLEXES:
        parts = (flushed(part, real_part(dtype)) for part in (values.real, values.imag))
        return from_parts(*parts, values.dtype)
    dtype = real_part(dtype)
    if dtype not in SMALLEST_NORMAL or values.dtype not in SMALLEST_NORMAL:
        return values
    with np.errstate(invalid="ignore"):
        tiny = np.abs(values.astype(FLOAT64)) < SMALLEST_NORMAL[dtype]
        return np.where(tiny, np.copysign(np.zeros_like(values), values), values)


def check_or_flushed(check, arrays):
    """Each element has to pass `check(arrays, finish)`, in one of the ways open to the device.

    `check` is for an elementwise op, and applies `finish(exact, dtype)` to the oracle's result.
    """
    __tracebackhide__ = True
    ways = [lambda values, dtype: values]
    if bn.default_device().kind in ("vulkan", "metal"):
        ways.append(flushed)
    failures = []
    for finish, *starts in itertools.product(ways, repeat=1 + len(arrays)):
        try:
            check([start(a, a.dtype) for start, a in zip(starts, arrays, strict=True)], finish)
        except WrongValues as failure:
            failures.append(failure)
        else:
            return
    good = np.any([failure.good for failure in failures], axis=0)
    assert_all(good, failures[0].actual, failures[0].expected)
