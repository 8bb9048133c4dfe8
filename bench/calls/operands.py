"""The tensors that statements name."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from calls.sizes import Lengths
from calls.table import X, arrays, complex_floating

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
Domain = Callable[[np.random.Generator, Shape, np.dtype[Any]], Array]

UNIT, POSITIVE = arrays.between(0.02, 0.98), arrays.between(0.5, 2)


def operands(s: Lengths) -> dict[str, X]:
    """Return each operand by its name. A statement may write only to `out`."""
    r, c, n, d, channels = s.r, s.c, s.n, s.d, s.channels
    side = round((s.h * s.w) ** (1 / 3))
    few = max(n // 64, 2)
    return {
        **{name: X(r, c) for name in ("x", "y", "out")},
        **{name: X(n) for name in ("u", "v")},
        **{name: X(c) for name in ("row", "shift")},
        **{name: X(r, c, values=UNIT) for name in ("unit", "chances")},
        "column": X(r, 1),
        "vector": X(r),
        "scalar": X(),
        "cube": X(s.batch * channels, s.h, s.w),
        "odd": X(r, c + 1),
        "positive": X(r, c, values=POSITIVE),
        "factors": X(r, c, values=arrays.factors),
        "ties": X(r, c, values=arrays.whole(0, 99)),
        "sparse": X(r, c, values=arrays.whole(0, 1)),
        "twin": X(r, c, values=arrays.whole(1, 1)),
        "ones": X(r, c, values=arrays.whole(1, 1)),
        "wanted": X(c, values=arrays.whole(0, 400)),
        "ascending": X(c, values=_then(lambda a: np.sort(a))),
        "z": X(r, c, values=_complex),
        "radix2": X(r, 2 ** round(np.log2(c))),
        "signal": X(2 ** round(np.log2(n))),
        # Masks and indices
        "mask": X(r, c, dtype=arrays.BOOL),
        "kept": X(r, dtype=arrays.BOOL),
        "ints": X(r, c, dtype=arrays.INT64),
        "naturals": X(r, c, values=arrays.whole(0, 2**20), dtype=arrays.INT32),
        "rows": _indices(r, below=r),
        "columns": _indices(c, below=c),
        "labels": _indices(r, below=c),
        "picks": _indices(r, c, below=c),
        "places": _indices(n, below=n),
        "bins": _indices(n, below=c),
        "ids": _indices(max(n // 16, 2), below=few),
        "counts": _indices(r, below=3),
        "shuffled": X(n, values=_permutations, dtype=arrays.INT64),
        "shuffled_rows": X(r, values=_permutations, dtype=arrays.INT64),
        "orders": X(r, c, values=_permutations, dtype=arrays.INT64),
        "table": X(few, 16),
        "patch": X(r // 2, c // 2),
        # Matrices
        "a": X(s.m, s.k),
        "b": X(s.k, s.p),
        "weight": X(s.p, s.k),
        "bias": X(s.p),
        "depth": X(s.k),
        "square": X(d, d, values=_then(_near_identity)),
        "general": X(d, d),
        "tall": X(2 * d, d),
        "targets": X(2 * d, 3),
        "sides": X(d, d),
        "definite": X(d, d, values=_then(_definite)),
        "threes": X(n // 9, 3, 3, values=_then(_near_identity)),
        "definite_threes": X(n // 36 + 1, 3, 3, values=_then(_definite)),
        **{name: X(n // 16, 4, 4) for name in ("fours", "other_fours")},
        **{name: X(n // 3, 3) for name in ("points", "normals")},
        # Layers
        "sequence": X(s.batch, channels, s.h * s.w),
        "image": X(s.batch, channels, s.h, s.w),
        "volume": X(s.batch, channels, side, side, side),
        **{f"filters{rank}": X(channels, channels, *[3] * rank) for rank in (1, 2, 3)},
        "pointwise": X(channels, channels, 1, 1),
        "depthwise": X(channels, 1, 3, 3),
        "grouped": X(channels, channels // 4, 3, 3),
        **{name: X(channels) for name in ("gain", "offset", "means")},
        "variances": X(channels, values=POSITIVE),
        **{
            name: X(s.batch, s.heads, s.tokens, s.features, values=arrays.between(-1, 1))
            for name in ("query", "key", "value")
        },
        "scores": X(s.tokens, s.tokens),
    }


def _indices(*shape: int, below: int) -> X:
    return X(*shape, values=arrays.whole(0, below - 1), dtype=arrays.INT64)


def _permutations(rng: np.random.Generator, shape: Shape, dtype: np.dtype[Any]) -> Array:
    return rng.permuted(np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape), axis=-1)


def _complex(rng: np.random.Generator, shape: Shape, dtype: np.dtype[Any]) -> Array:
    return arrays.ordinary(rng, shape, complex_floating(dtype))


def _then(change: Callable[[Array], Array]) -> Domain:
    return lambda rng, shape, dtype: change(rng.uniform(-1, 1, shape)).astype(dtype)


def _near_identity(a: Array) -> Array:
    """Well conditioned, and with a determinant near 1 at any size."""
    return np.eye(a.shape[-1]) + a / (2 * np.sqrt(a.shape[-1]))


def _definite(a: Array) -> Array:
    return np.eye(a.shape[-1]) + a @ a.mT / a.shape[-1]
