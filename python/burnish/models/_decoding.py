"""Running a language model over a batch of sequences that grow, through one compiled function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._base._locks import lock
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._jit import Jitted
from burnish.nn._modes import in_mode

# The cache's length and a prompt's last chunk are rounded up, so that few programs serve all calls.
CAPACITY_STEP = 256
CHUNKS = (1, 16, 32, 64, 96, 128, 192, 256)
# A large batch reads shorter chunks, to bound the activations.
MAX_CHUNK_TOKENS = 2048

# The lock that is held while a model's modes are changed.
_MODES = "a decoder's modes"


@functools.partial(Jitted, warns=False)
def advance(
    model: Any, capacity: int, stores: list[Tensor], tokens: Tensor, starts: Tensor, lasts: Tensor
) -> Tensor:
    """Read (batch, length) `tokens`, and return the float32 logits at each row's index in `lasts`.

    The cache is passed, so a trace holds none, and serves any number of sequences at once.
    One token for each row comes as (batch,), so that its trace is apart from that of chunks.
    """
    chunk = tokens if tokens.ndim == 2 else tokens[:, None]
    with lock(_MODES):
        training = any(module.training for module in model.modules())
        with in_mode(model, training=False, private=True) if training else nullcontext():
            features = model.features(chunk, model._cache(stores, starts, capacity))
            batch, length, width = features.shape
            if tokens.ndim == 2:
                rows = lasts + _core.arange(batch, device=lasts.device) * length
                features = features.reshape(-1, width)[rows][:, None]
            logits: Tensor = model.logits(features)
    return logits[:, 0].astype(_core.float32)


class Decoder:
    """The cache of `batch` sequences, each of which stays shorter than `longest` tokens."""

    def __init__(self, op: str, model: Any, batch: int, longest: int) -> None:
        config = model.config
        self._model = model
        self._capacity = min(longest + -longest % CAPACITY_STEP, config.context)
        example = _activation_like(op, model)
        self._device, self._on_host = example.device, example.device.kind == "cpu"
        self._stores = [
            _core.zeros(shape, example.dtype, device=self._device)
            for shape in model._cache_shapes(batch, self._capacity)
        ]
        self._lengths = [0] * batch

    def read(self, rows: Sequence[Sequence[int]]) -> npt.NDArray[np.float32]:
        """Add tokens to each sequence. Return the logits after each, unless it got none."""
        longest = max(map(len, rows))
        if longest == 1:
            return self._run(rows, 1)
        chunk = max(n for n in CHUNKS if n <= max(MAX_CHUNK_TOKENS // len(rows), CHUNKS[1]))
        found: dict[int, npt.NDArray[np.float32]] = {}
        for first in range(0, longest, chunk):
            parts = [row[first : first + chunk] for row in rows]
            left = min(longest - first, chunk)
            logits = self._run(parts, min(n for n in CHUNKS if n >= left))
            found |= {i: logits[i] for i, part in enumerate(parts) if part or not first}
        return np.stack(list(found.values()))

    def _run(self, parts: Sequence[Sequence[int]], length: int) -> npt.NDArray[np.float32]:
        # Lists are quicker here: the weights have pushed NumPy out of the processor's caches.
        rows = [[*part] + [0] * (length - len(part)) for part in parts]
        tokens: Any = rows if length > 1 else [row[0] for row in rows]
        lasts = [max(len(part) - 1, 0) for part in parts]
        starts = self._lengths
        self._lengths = [start + len(part) for start, part in zip(starts, parts, strict=True)]
        inputs = [
            _core.asarray(x, _core.int64, device=self._device) for x in (tokens, starts, lasts)
        ]
        logits = advance(self._model, self._capacity, self._stores, *inputs)
        return np.asarray(logits if self._on_host else logits.to("cpu"))


def _activation_like(op: str, model: Any) -> Tensor:
    """Return a tensor with the activations' dtype and device: a norm's weight, if there is one."""
    found = None
    for _, tensor in model._tensors(unsaved=False):
        if tensor.dtype.kind == "f":
            found = tensor
            if tensor.ndim == 1:
                break
    if found is None:
        raise ArgumentError(op, f"expected a model with float weights, got {type(model).__name__}")
    return found  # type: ignore[no-any-return]
