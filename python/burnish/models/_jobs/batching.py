"""Telling one input from many, and grouping sequences so that little work goes to padding."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from burnish._core import Device, Tensor
from burnish.models._images import is_image

# The most tokens in a batch, and what one more batch costs, in tokens. Processors want their
# activations in the cache, and GPUs want much work in each launch.
_CPU_TOKENS, _GPU_TOKENS = (1024, 32), (16384, 1024)
# The cost of a padding token in a model that packs, where only attention sees it.
PACKED_PRICE = 0.125


def as_items(op: str, inputs: Any) -> tuple[list[Any], bool]:
    """Return a list of the inputs, and whether there was one alone and not a collection."""
    if isinstance(inputs, Mapping | Set) or hasattr(inputs, "columns"):
        got = type(inputs).__name__
        raise TypeError(f"{op}: expected a list of inputs, got a {got}; pass a list or one column")
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OUT":
        return (inputs.tolist(), False) if inputs.ndim else ([inputs.item()], True)
    # Iterating over a column of Arrow's gives its own scalars.
    if hasattr(inputs, "to_pylist"):
        return inputs.to_pylist(), False
    is_single = (
        isinstance(inputs, str)
        or is_image(inputs)
        or (isinstance(inputs, np.ndarray | Tensor) and inputs.ndim < 4 and inputs.size > 0)
        or not isinstance(inputs, Iterable)
    )
    return ([inputs] if is_single else list(inputs)), is_single


def by_length(
    lengths: Sequence[int], device: Device, batch_size: int | None = None, price: float = 1.0
) -> Iterator[list[int]]:
    """Yield the indices of each batch, longest first, so that memory runs out early if at all.

    A batch ends when it is full, or when its padding, at `price` a token, costs more than another.
    """
    most, overhead = _CPU_TOKENS if device.kind == "cpu" else _GPU_TOKENS
    batch: list[int] = []
    longest = padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += longest - lengths[index]
        is_full = len(batch) == batch_size or (len(batch) + 1) * longest > most
        if batch and (is_full or padding * price > overhead):
            yield batch
            batch = []
        if not batch:
            longest, padding = lengths[index], 0
        batch.append(index)
    if batch:
        yield batch
