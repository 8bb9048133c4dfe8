"""Rows for `burnish.fft`."""

import numpy as np

import burnish as bn
from ops.arrays import COMPLEX64, COMPLEX128, DTYPES, FLOAT32, FLOAT64, FLOATS, REALS, real_part
from ops.row import TESTED, Bad, Call, Op, X


def spectrum(dtype):
    return COMPLEX128 if real_part(dtype) == FLOAT64 else COMPLEX64


def signal(dtype):
    return real_part(spectrum(dtype))


def of_largest(result, *args, **kwargs):
    """Each term mixes all the points, so its error is relative to the whole transform."""
    return np.max(np.abs(result), initial=0)


ONE_AXIS = [
    Call(X(3, 8)),
    Call(X(7), norm="ortho"),
    Call(X(5, 2), n=9, axis=0, norm="forward"),
    Call(X(2, 9, 2), n=4, axis=-2),
    Call(X(3), n=1),
    Call(X(0, 4)),
]
SEVERAL_AXES = [
    Call(X(3, 4)),
    Call(X(2, 3, 5), axes=(2, 0), norm="ortho"),
    Call(X(4, 2, 3), s=(3, 7), axes=(0, -1), norm="forward"),
    Call(X(3, 4), s=(-1, 2), axes=(1, 0)),
    Call(X(0, 3), axes=(1,)),
]
BAD_NORM = Bad(bn.ArgumentError, Call(X(4), norm="unit"), ["'unit'", "'ortho'"])
BAD_FOR_ONE = [
    BAD_NORM,
    Bad(bn.ShapeError, Call(X())),
    Bad(bn.ShapeError, Call(X(4), axis=1)),
    Bad(bn.ShapeError, Call(X(2, 0)), ["(2, 0)"]),
    Bad(bn.ArgumentError, Call(X(4), n=0), ["n", "0"]),
    Bad(bn.ArgumentError, Call(X(4), n=-1), ["n", "-1"]),
]
BAD_FOR_SEVERAL = [
    BAD_NORM,
    Bad(bn.ShapeError, Call(X(4, 4), axes=(0, 2))),
    Bad(bn.ShapeError, Call(X(0, 4)), ["(0, 4)"]),
    Bad(bn.ArgumentError, Call(X(4, 4), s=(4,), axes=(0, 1)), ["(4,)", "2 axes"]),
    Bad(bn.ArgumentError, Call(X(4, 4), s=(4, 0), axes=(0, 1)), ["(4, 0)"]),
]


def transform(name, result, dtypes=DTYPES):
    several = name.endswith("n")
    return Op(
        f"fft.{name}",
        getattr(np.fft, name),
        SEVERAL_AXES if several else ONE_AXIS,
        BAD_FOR_SEVERAL if several else BAD_FOR_ONE,
        sized=(lambda n: Call(X(n))) if name in ("fft", "rfft", "irfft") else None,
        dtypes=dtypes,
        result=result,
        ulps=4,
        scale=of_largest,
        sums=True,
    )


def frequencies(name):
    return Op(
        f"fft.{name}",
        lambda n, d=1.0, dtype=None: getattr(np.fft, name)(n, d),
        [Call(8, dtype=TESTED), Call(7, d=0.3, dtype=TESTED), Call(1).giving(FLOAT32)],
        [Bad(bn.ArgumentError, Call(0), ["n", "0"]), Bad(bn.ArgumentError, Call(4, d=0.0), ["d"])],
        dtypes=FLOATS,
        ulps=3,
    )


def shift(name):
    return Op(
        f"fft.{name}",
        getattr(np.fft, name),
        [Call(X(4, 5)), Call(X(3, 5), axes=0), Call(X(3, 2, 5), axes=(-1, 0)), Call(X(0, 3))],
        [Bad(bn.ShapeError, Call(X(4), axes=1))],
    )


ROWS = [
    *(transform(name, spectrum) for name in ("fft", "ifft", "fftn", "ifftn")),
    *(transform(name, spectrum, REALS) for name in ("rfft", "rfftn", "ihfft")),
    *(transform(name, signal) for name in ("irfft", "irfftn", "hfft")),
    *map(frequencies, ("fftfreq", "rfftfreq")),
    *map(shift, ("fftshift", "ifftshift")),
]
