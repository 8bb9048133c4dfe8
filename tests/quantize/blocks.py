"""Random weights in each scheme, with their values according to the `gguf` package."""

import gguf
import numpy as np

from ops.arrays import BFLOAT16, FLOAT16, FLOAT32, rng_for

# Where each scheme keeps its float16 scales. Any value of the other bytes is valid.
SCALES = {
    "q8_0": [0],
    "q4_0": [0],
    "q4_1": [0, 2],
    "q5_0": [0],
    "q5_1": [0, 2],
    "q4_k": [0, 2],
    "q5_k": [0, 2],
    "q6_k": [208],
}
HALVES = {"float16": FLOAT16, "bfloat16": BFLOAT16}
SCHEMES = [*SCALES, *HALVES]


def gguf_type(scheme):
    return gguf.GGMLQuantizationType[scheme.upper()]


def dequantized(blocks, scheme):
    blocks = np.asarray(blocks)
    if scheme in HALVES:
        return blocks.astype(FLOAT32)
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf_type(scheme))


def random_weight(scheme, rows, count, scales=None):
    """The blocks and the values of `rows` rows of `count` blocks. A half's block is 13 wide."""
    rng = rng_for(scheme, rows, count)
    if scheme in HALVES:
        blocks = rng.standard_normal((rows, 13 * count)).astype(HALVES[scheme])
        return blocks, dequantized(blocks, scheme)
    size = gguf.GGML_QUANT_SIZES[gguf_type(scheme)][1]
    blocks = rng.integers(0, 256, (rows, count, size), np.uint8)
    for at in SCALES[scheme]:
        shape = (rows, count, 1)
        values = rng.normal(0, 0.01, shape) if scales is None else rng.choice(scales, shape)
        blocks[..., at : at + 2] = values.astype(FLOAT16).view(np.uint8)
    blocks = blocks.reshape(rows, count * size)
    return blocks, dequantized(blocks, scheme)
