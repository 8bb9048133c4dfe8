"""Every kind of NumPy index, for an array of one shape."""

import numpy as np

from ops.arrays import FLOAT32, rng_for

s_ = np.s_
SHAPE = (4, 5, 6)
ROWS, COLUMNS = np.array([[0], [3], [-1]]), np.array([4, 0, 0, -2])

BASIC = [
    *[s_[()], s_[...], s_[2], s_[-1], s_[1, 2], s_[1, -2, 3], s_[np.int64(1), np.uint8(2)]],
    *[s_[1:3], s_[:, 1:], s_[::2, ::3], s_[::-1], s_[3:0:-2, :, ::-4], s_[-2:, -99:99]],
    *[s_[2:2], s_[3:1], s_[9:], s_[:, -9::-1], s_[:: 2**62], s_[-(2**70) : 2**70]],
    *[s_[None], s_[:, None, 1], s_[..., None], s_[..., 2], s_[1, ..., ::-1], s_[1, 2, 3, ...]],
]
ADVANCED = [
    *[s_[[2, 0, 2]], s_[[]], s_[[[0, 1], [3, 2]]], s_[:, (1, 0)], s_[np.array(2)]],
    *[s_[ROWS], s_[:, COLUMNS], s_[..., COLUMNS], s_[ROWS, COLUMNS], s_[:, ROWS, COLUMNS]],
    *[s_[ROWS, :, COLUMNS], s_[ROWS, None, COLUMNS], s_[:, ROWS, ..., COLUMNS]],
    *[s_[1, :, COLUMNS], s_[:, 1, COLUMNS], s_[::-1, COLUMNS, 1:4], s_[None, ROWS, 2]],
    *[s_[ROWS, COLUMNS, COLUMNS], s_[:, np.zeros((0, 2), int)], s_[2:2, COLUMNS]],
]
MASKS = [
    *[s_[[True, False, True, True]], s_[np.zeros(4, bool)], s_[True], s_[False], s_[1, True]],
    *[s_[rng_for(rank).random(SHAPE[:rank]) < 0.5] for rank in (1, 2, 3)],
    s_[:, rng_for(0).random(SHAPE[1:]) < 0.5],
    s_[np.array([True, False, False, True]), :, [5, 1]],
    s_[1:, np.arange(5) % 2 == 0, None, -1],
]


def counting(shape=SHAPE, dtype=FLOAT32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def parts_of(key):
    return key if isinstance(key, tuple) else (key,)


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


OUT_OF_RANGE = [s_[4], s_[-5], s_[0, 5], s_[..., 6], s_[2**63], s_[0, 0, 0, 0], s_[..., 0, ...]]
BAD_READS = [
    *[s_[[0, 4]], s_[:, [-6]], s_[[0, 0], [0, 5]], s_[np.array([2**64 - 1], "u8")]],
    *[s_[[0, 1], [0, 1, 2]], s_[np.ones(3, bool)], s_[np.ones((4, 6), bool)]],
]
