"""What can be told of another library's loader, from the attributes that PyTorch's has."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from burnish.data._arrays import is_dataset


def dataset_of(loader: object) -> Any:
    """Return the dataset that a loader reads by position, or `None`."""
    dataset = getattr(loader, "dataset", None)
    return dataset if is_dataset(dataset) and not _is_streamed(dataset) else None


def reads_every_row(loader: Any) -> bool:
    """Tell whether a loader is known to sample as many rows as its dataset has."""
    dataset, sampler = dataset_of(loader), _sampler(loader)
    return dataset is not None and hasattr(sampler, "__len__") and len(sampler) == len(dataset)


def keeps_order(loader: Any) -> bool:
    """Tell whether a loader gives its rows in order and drops none, as far as can be seen."""
    sampler, workers = _sampler(loader), getattr(loader, "num_workers", 0)
    if any(getattr(each, "shuffle", None) is True for each in (loader, sampler)):
        return False
    if _is_streamed(getattr(loader, "dataset", None)):
        # Several workers take turns, each with its own part of the stream or a copy of it.
        return workers < 2 and not getattr(loader, "drop_last", False)
    if dataset_of(loader) is None or sampler is None or isinstance(sampler, Iterator):
        return True
    # A few rows may be drawn in order by chance.
    if "Random" in type(sampler).__name__ or (workers and not getattr(loader, "in_order", True)):
        return False
    batches = getattr(loader, "batch_sampler", None)
    if getattr(batches, "drop_last", False) and len(sampler) % batches.batch_size:  # type: ignore[union-attr]
        return False
    rows = (row for item in sampler for row in (item if isinstance(item, list) else [item]))
    return all(before < after for before, after in itertools.pairwise(rows))


def _sampler(loader: object) -> Any:
    """Return what chooses the rows, one at a time or as lists."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return getattr(loader, "sampler", None)
    is_plain = type(batches) is getattr(sys.modules.get("torch.utils.data"), "BatchSampler", None)
    return batches.sampler if is_plain else batches


def _is_streamed(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))
