"""The schemes, and a weight in one of them."""

import math
from dataclasses import dataclass

from burnish import _core
from burnish._core import Tensor

# For each block scheme: the weights in a block, and the bytes that they take.
BLOCKS = {
    "q8_0": (32, 34),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
}
HALF_DTYPES = ("float16", "bfloat16")


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight of `shape`, as a matrix with a row for each index of its first axis.

    `blocks` is uint8 of (rows, bytes in a row), or for a half scheme that dtype of (rows, columns).
    For int8 it is int8 of (rows, columns), and `scales` has float32 of (rows,) and, if it was
    calibrated, of `shape[1:2]`.
    """

    blocks: Tensor
    scheme: str
    shape: tuple[int, ...]
    scales: tuple[Tensor, ...] = ()

    def unpacked(self) -> Tensor:
        """Return a weight of one of GGUF's schemes as float32."""
        if self.scheme in HALF_DTYPES:
            return self.blocks.astype(_core.float32).reshape(self.shape)
        return _core.dequantize(self.blocks, self.scheme).reshape(self.shape)

    def equals(self, other: "Packed") -> bool:
        """Tell whether both hold the same bits."""
        ours, theirs = (self.blocks, *self.scales), (other.blocks, *other.scales)
        if (self.scheme, [x.shape for x in ours]) != (other.scheme, [x.shape for x in theirs]):
            return False
        return all(a is b or a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True))


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the rows and columns that a weight of `shape` is packed as."""
    return shape[0], math.prod(shape[1:])
