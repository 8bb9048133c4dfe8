"""The numbers that a GGUF file uses for its types."""

import math

from burnish._quantize.packed import BLOCKS

MAGIC = b"GGUF"
ALIGNMENT = 32
# A saved file ends with this, and the CRC-32 of its tensors' section as a uint32. It is not in the
# metadata, since tools that change the tensors copy those.
CHECKSUM = b"BNCRC32\1"

# The types of metadata: numbers, by their code for `struct` and NumPy, and the two others.
NUMBERS = {
    0: "<B",
    1: "<b",
    2: "<H",
    3: "<h",
    4: "<I",
    5: "<i",
    6: "<f",
    7: "<?",
    10: "<Q",
    11: "<q",
    12: "<d",
}
STRING, ARRAY = 8, 9

TENSOR_TYPES = {
    0: "float32",
    1: "float16",
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    12: "q4_k",
    13: "q5_k",
    14: "q6_k",
    30: "bfloat16",
}
# Types that are not read, so that an error can name them.
OTHER_TENSOR_TYPES = {
    9: "q8_1",
    10: "q2_k",
    11: "q3_k",
    15: "q8_k",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    19: "iq1_s",
    20: "iq4_nl",
    21: "iq3_s",
    22: "iq2_s",
    23: "iq4_xs",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    29: "iq1_m",
    34: "tq1_0",
    35: "tq2_0",
    39: "mxfp4",
}
# For `general.file_type`, which says what most of a file's weights are.
FILE_TYPES = {
    "float32": 0,
    "float16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q8_0": 7,
    "q5_0": 8,
    "q5_1": 9,
    "q4_k": 14,
    "q5_k": 16,
    "q6_k": 18,
    "bfloat16": 32,
}

# For every type of tensor: the weights in a block, and the bytes that they take.
SIZES = {"float32": (1, 4), "float16": (1, 2), "bfloat16": (1, 2), **BLOCKS}


def byte_count(kind: str, shape: tuple[int, ...]) -> int:
    """Return the size of a tensor whose rows are whole blocks."""
    length, size = SIZES[kind]
    return math.prod(shape) // length * size
