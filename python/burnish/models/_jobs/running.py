"""Running one of a model's job functions over many inputs, batch by batch, compiled."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from burnish import _core, nn
from burnish._base import _arguments
from burnish._core import Device, Tensor
from burnish._errors import ArgumentError
from burnish.models._compiled import compiled_for
from burnish.models._evaluating import evaluating
from burnish.models._jobs.batching import PACKED_PRICE, by_length
from burnish.models._jobs.hook import Output, TextBatch
from burnish.models._jobs.progress import Progress
from burnish.models._jobs.texts import Row

# The indices of some inputs, and a row of results for each.
Part = tuple[list[int], Tensor]
# What follows the model in its program. It gets the model's output, the batch, and more arguments.
Finish = Callable[..., Tensor]

_CPU_IMAGES, _GPU_IMAGES = 8, 64


def _compute(model: Any, output: Output, batch: Any, finish: Finish | None, *more: Any) -> Tensor:
    with evaluating(model):
        x: Tensor = model._job_functions()[output](batch)
    x = x.astype(_core.result_type(x.dtype, _core.float32))
    return x if finish is None else finish(x, batch, *more)


class Runner:
    """One call of a job. Results are in float32, or in float64 if the model is."""

    def __init__(self, op: str, model: Any, batch_size: int | None, verbose: bool) -> None:
        if batch_size is not None:
            batch_size = _arguments.integer(op, "batch_size", batch_size, low=1)
        if (weight := _first_tensor(model)) is None:
            raise ArgumentError(op, f"expected a model with weights, got {type(model).__name__}")
        self.op, self.model, self.device = op, model, weight.device
        self._batch_size, self._verbose = batch_size, verbose
        self._compute: Callable[..., Tensor] = compiled_for(model, _compute)

    def texts(
        self, output: Output, rows: Sequence[Row], finish: Finish | None = None, *more: Any
    ) -> Iterator[Part]:
        lengths = [len(row.ids) for row in rows]
        price = PACKED_PRICE if self.model._packs else 1.0
        with Progress(self.op, sum(lengths), "tokens", self._verbose) as progress:
            for indices in by_length(lengths, self.device, self._batch_size, price):
                batch = self._padded([rows[i] for i in indices])
                yield indices, self._compute(self.model, output, batch, finish, *more)
                progress.advance(sum(lengths[i] for i in indices))

    def images(self, output: Output, images: Sequence[Any]) -> Iterator[Part]:
        """Images are read as their batches come due. Neighbours of one size run together."""
        size = self._batch_size or (_CPU_IMAGES if self.device.kind == "cpu" else _GPU_IMAGES)
        read = enumerate(self.model._pixels(self.op, images))
        with Progress(self.op, len(images), "images", self._verbose) as progress:
            for _, alike in itertools.groupby(read, key=lambda each: each[1].shape):
                while found := dict(itertools.islice(alike, size)):
                    pixels = self._tensor(np.stack(list(found.values())))
                    yield list(found), self._compute(self.model, output, pixels, None)
                    progress.advance(len(found))

    def _padded(self, rows: Sequence[Row]) -> TextBatch:
        if len(rows) == 1:
            ids, *kinds = (self._tensor(x[None].astype(np.int64)) for x in rows[0] if x is not None)
            return TextBatch(ids, None, *kinds)
        lengths = [len(row.ids) for row in rows]
        mask = np.arange(lengths[0]) < np.array(lengths)[:, None]

        def spread(values: list[Any], padding: int) -> Tensor:
            array = np.full(mask.shape, padding, np.int64)
            array[mask] = np.concatenate(values)
            return self._tensor(array)

        # The tokenizer's pad token may be one that the model lacks, and the mask hides any.
        tokens, types = spread([row.ids for row in rows], 0), None
        if any(row.types is not None for row in rows):
            types = spread([0 * row.ids if row.types is None else row.types for row in rows], 0)
        real = self._tensor(np.flatnonzero(mask)) if self.model._packs else None
        return TextBatch(tokens, self._tensor(mask), types, real)

    def _tensor(self, array: Any) -> Tensor:
        return _core.asarray(array, _core.as_dtype(array.dtype), device=self.device)


def on_host(x: Tensor) -> Any:
    return np.asarray(x.to("cpu"))


def gathered(parts: Iterable[Part], count: int, device: Device) -> Tensor:
    """Return the rows of all the parts, of which there is one at least, in the inputs' order."""
    table = None
    for indices, rows in parts:
        if count == 1:
            return rows
        if table is None:
            table = np.empty((count, *rows.shape[1:]), rows.dtype.name)
        table[indices] = on_host(rows)
    assert table is not None
    return _core.asarray(table, rows.dtype, device=device)


def _first_tensor(holder: Any) -> Tensor | None:
    """A model's `parameters()` would take as long as embedding a short text."""
    if isinstance(holder, Tensor):
        return holder
    inside = vars(holder) if isinstance(holder, nn.Module) else holder
    values = inside.values() if isinstance(inside, dict) else inside
    found = map(_first_tensor, values) if isinstance(inside, dict | list) else ()
    return next((x for x in found if x is not None), None)
