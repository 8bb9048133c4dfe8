"""Ways to lay the same array out in memory.

A layout takes an array and gives `(base, view)`. `base` is a contiguous array, and
`view(xp, base)` has the first array's shape, whether `xp` is NumPy or Burnish.
"""

import numpy as np

import burnish as bn


def contiguous(array):
    return array, lambda xp, base: base


def transposed(array):
    return array.T.copy(), lambda xp, base: base.transpose(tuple(reversed(range(array.ndim))))


def channels_last(array):
    if array.ndim < 3:
        return transposed(array)
    return np.moveaxis(array, 1, -1).copy(), lambda xp, base: xp.moveaxis(base, -1, 1)


def flipped(array):
    return np.array(np.flip(array), order="C"), lambda xp, base: xp.flip(base)


def _inside(array, shape, key):
    # The surroundings are loud, so that a read outside the view shows in the result.
    base = np.full(shape, 101).astype(array.dtype)
    base[key] = array
    return base, lambda xp, base: base[key]


def cropped(array):
    """An offset start, and gaps between rows that are themselves contiguous."""
    key = (1, *(slice(1, n + 1) for n in array.shape))
    return _inside(array, (2, *(n + 2 for n in array.shape)), key)


def stepped(array):
    return _inside(array, (*array.shape, 3), (..., 1))


def _repeated(array, key):
    return np.array(array[key]), lambda xp, base: xp.broadcast_to(base, array.shape)


def broadcast_first(array):
    """Stride 0 on the first axis. Like `broadcast_last`, it keeps only some of the values."""
    return _repeated(array, (slice(1), ...) if array.ndim else ...)


def broadcast_last(array):
    return _repeated(array, (..., slice(1)) if array.ndim else ...)


STRIDED = (transposed, channels_last, flipped, cropped, stepped, broadcast_first, broadcast_last)
LAYOUTS = (contiguous, *STRIDED)


def keeping_values(layout):
    return flipped if layout in (broadcast_first, broadcast_last) else layout


def lay_out(layout, array):
    """The values that the layout holds, and a tensor of them."""
    base, view = layout(array)
    return np.array(view(np, base), order="C"), view(bn, bn.asarray(base))
