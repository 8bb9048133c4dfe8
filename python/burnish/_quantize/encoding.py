"""From floats to blocks, on the CPU and a piece at a time.

Each encoder takes float32 of (blocks, weights in a block), and gives the fields of the blocks in
their order. The first field is always the scale, as float16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._quantize.packed import BLOCKS, HALF_DTYPES, Packed, as_matrix
from burnish._quantize.search import fit_grids
from burnish.nn._quantized import INT8

_Array = npt.NDArray[Any]

# The weights in a piece, which with its temporaries should stay in cache.
_PIECE = 2**17
# The least peak that smoothing takes a feature to have, as a share of the features' mean.
_QUIETEST = 0.25


def encode(name: str, weight: Tensor, scheme: str) -> Tensor:
    """Return `weight` as the `blocks` of a `Packed`. Errors call it `name`."""
    rows, columns = as_matrix(weight.shape)
    if scheme in HALF_DTYPES:
        # Flattening lays out a transposed weight row by row, as the kernels want it.
        narrowed = weight.astype(_core.as_dtype(scheme)).reshape(-1).reshape(rows, columns)
        if not _core.isfinite(narrowed).all():
            raise _unfit(name, weight, scheme)
        return narrowed

    length, size = BLOCKS[scheme]
    blocks = np.empty((rows, columns // length * size), np.uint8)
    for where, piece in _pieces(weight):
        with np.errstate(all="ignore"):
            fields = _ENCODERS[scheme](piece.reshape(-1, length))
        if not (np.isfinite(piece).all() and np.isfinite(fields[0]).all()):
            raise _unfit(name, weight, scheme)
        joined = np.concatenate([field.view(np.uint8) for field in fields], axis=1)
        blocks[where] = joined.reshape(len(piece), -1)
    return _core.asarray(blocks, device="cpu")


def encode_int8(name: str, weight: Tensor, input_peaks: _Array | None) -> Packed:
    """Return `weight` in int8. `input_peaks` are its input features' largest magnitudes."""
    rows, columns = as_matrix(weight.shape)
    levels, scales = np.empty((rows, columns), np.int8), np.empty(rows, np.float32)
    channels_last = _core.permute_dims(weight, (0, *range(2, weight.ndim), 1))
    with np.errstate(all="ignore"):
        smoothing = [] if input_peaks is None else [_smoothing(channels_last, input_peaks)]
        for where, piece in _pieces(channels_last):
            for each in smoothing:
                piece = piece / np.resize(each, columns)
            scales[where] = np.maximum(piece.max(axis=1), -piece.min(axis=1)) / 127
            levels[where] = np.rint(piece * _inverse(scales[where, None]))
    if not np.isfinite(scales).all():
        raise _unfit(name, weight, INT8)
    blocks, *rest = (_core.asarray(x, device="cpu") for x in (levels, scales, *smoothing))
    return Packed(blocks, INT8, weight.shape, tuple(rest))


def _smoothing(channels_last: Tensor, input_peaks: _Array) -> _Array:
    """Return the factor for each input feature, which its weights are then divided by.

    It leaves both with the same peak. That is SmoothQuant's rule, with a strength of a half.
    """
    peaks = np.zeros_like(input_peaks)
    for _, piece in _pieces(channels_last):
        peaks = np.maximum(peaks, abs(piece).reshape(-1, len(peaks)).max(axis=0))
    if not (peaks.any() and input_peaks.any()):
        return np.ones_like(peaks)
    # A feature that the examples happened to leave quiet must not be magnified without bound.
    weights, inputs = (np.sqrt(np.maximum(x, x.mean() * _QUIETEST)) for x in (peaks, input_peaks))
    factors: _Array = weights / inputs
    return factors


def _pieces(weight: Tensor) -> Iterator[tuple[slice, _Array]]:
    """Yield some rows of `weight` at a time, as a float32 matrix."""
    (rows, columns), weight = as_matrix(weight.shape), weight.to("cpu")
    step = max(_PIECE // columns, 1)
    for start in range(0, rows, step):
        where = slice(start, start + step)
        yield where, np.ascontiguousarray(weight[where].astype(_core.float32)).reshape(-1, columns)


def _unfit(name: str, weight: Tensor, scheme: str) -> ArgumentError:
    largest = abs(weight).max().item()
    if np.isfinite(largest):
        reason = f"{name!r} reaches {largest:.3g}, which overflows {scheme}"
        reason += "" if scheme == "bfloat16" else "; use bfloat16"
    else:
        reason = f"expected finite weights, and {name!r} holds {largest}; check how it was trained"
    return ArgumentError("quantize", reason, {"name": name, "scheme": scheme, "largest": largest})


def _inverse(x: _Array) -> _Array:
    """Return `1 / x`, or 0 where that is too large."""
    inverse = 1 / x
    return np.where(np.isfinite(inverse), inverse, 0)


def _nibbles(levels: _Array, run: int) -> _Array:
    """Pair each `run` of 4-bit levels, as low nibbles, with the next, as high nibbles."""
    pairs = levels.reshape(len(levels), -1, 2, run)
    packed: _Array = pairs[:, :, 0] | pairs[:, :, 1] << 4
    return packed.reshape(len(levels), -1)


def _q8_0(x: _Array) -> list[_Array]:
    scale = abs(x).max(axis=1, keepdims=True) / 127
    scaled = x * _inverse(scale)
    # Ties round away from zero. Adding 0.5 itself would also carry the float just below a half.
    scaled += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled)
    return [scale.astype(np.float16), scaled.astype(np.int8)]


def _centred(x: _Array, zero: int) -> tuple[_Array, _Array]:
    """Return scales, and levels below `2 * zero`, of which 0 is the weight furthest from zero."""
    scale = np.take_along_axis(x, abs(x).argmax(axis=1, keepdims=True), axis=1) / -zero
    levels = (x * _inverse(scale) + (zero + 0.5)).astype(np.uint8)
    return scale.astype(np.float16), np.minimum(levels, 2 * zero - 1)


def _q4_0(x: _Array) -> list[_Array]:
    scale, levels = _centred(x, 8)
    return [scale, _nibbles(levels, 16)]


def _q5_0(x: _Array) -> list[_Array]:
    scale, levels = _centred(x, 16)
    return [scale, np.packbits(levels >> 4, axis=1, bitorder="little"), _nibbles(levels & 15, 16)]


def _six_bits(values: _Array) -> tuple[_Array, _Array]:
    """Return a float16 unit for each row, and its values as multiples of that up to 63."""
    largest = values.max(axis=1, keepdims=True)
    multiples = np.rint(values * (63 * _inverse(largest))).clip(0, 63)
    return (largest / 63).astype(np.float16), multiples.astype(np.uint8)


def _q4_k(x: _Array) -> list[_Array]:
    """Each of eight groups of 32 weights is `step * level - drop`, with 6-bit steps and drops."""
    groups = x.reshape(-1, 8, 32)
    (step_unit, steps), (drop_unit, drops) = (
        _six_bits(fitted.reshape(-1, 8)) for fitted in fit_grids(x.reshape(-1, 32))
    )
    # The levels are chosen last, for the steps and drops as they will be read.
    step, drop = step_unit * steps.astype(np.float32), drop_unit * drops.astype(np.float32)
    levels = np.rint((groups + drop[..., None]) * _inverse(step)[..., None]).clip(0, 15)
    return [
        np.concatenate([step_unit, drop_unit], axis=1),
        # The first four of each have a byte. Its two spare bits are the top ones of the last four.
        steps[:, :4] | steps[:, 4:] >> 4 << 6,
        drops[:, :4] | drops[:, 4:] >> 4 << 6,
        steps[:, 4:] & 15 | drops[:, 4:] << 4,
        _nibbles(levels.astype(np.uint8), 32),
    ]


_ENCODERS: dict[str, Callable[[_Array], list[_Array]]] = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q5_0": _q5_0,
    "q4_k": _q4_k,
}
