"""Telling one set of data from another, by its sizes and a bounded sample."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from burnish import _core, _names, random
from burnish._core import Tensor
from burnish._devices import use_device
from burnish.data._frames import columns, is_frame
from burnish.data._sample import digest
from burnish.data._sources import Samples, Zipped
from burnish.data._split import Subset
from burnish.train import _foreign, _host_random
from burnish.train._batches import Batches

# The samples to look at: where they are stored, and where a dataset's code has to make them.
_STORED, _MADE = 256, 8
# A field that comes out alike so many times is taken not to be augmented at random.
_FETCHES = 3
# A stream that shuffles a few files often begins alike by chance, so it is doubted for longer.
_FETCHES_TO_REFUSE = 20
# A `collate_fn` may toss one coin for a whole batch.
_COLLATIONS = 8
_FIELDS = 16


def data_facts(batches: Batches) -> dict[str, str]:
    """Return texts, by name, of which one differs if the data plainly does."""
    name, source = batches.name, batches.source
    if arrays := batches.arrays():
        sums = {f"{name}[{position}]": digest(array) for position, array in enumerate(arrays)}
        return {name: f"{len(arrays[0])} rows of {len(arrays)} arrays", **sums}
    is_ours = isinstance(source, Samples)
    dataset = (
        source.dataset if isinstance(source, Samples) else _foreign.dataset_of(batches.iterable)
    )
    if dataset is None:
        return {name: f"an iterable of {batches.count or 'some'} batches"}
    facts = {name: f"a dataset of {len(dataset)} rows", **_sampled(name, dataset)}
    for position, array in enumerate(_foreign.tensors_of(dataset)):
        facts[f"tensor {position} of {name}"] = _described(array)
    if isinstance(source, Samples) and source.collate_fn is not None:
        # Only this size is known to suit the function, and another size is another fact.
        size = min(len(dataset), batches.loader.batch_size if batches.loader else 1)
        first = partial(source.batch, range(size), _core.float32, None)
        facts |= _stable(
            f"a collated batch of {size} of {name}", lambda: [first()], _COLLATIONS, dataset
        )
    # A split is told exactly by its rows: those of `bn.data.split`, or of PyTorch's kinds.
    holders = [dataset] if is_ours else [dataset, getattr(batches.iterable, "sampler", None)]
    for holder in holders:
        rows = holder._rows if isinstance(holder, Subset) else getattr(holder, "indices", None)
        if isinstance(rows, list | range | np.ndarray):
            facts[f"the choice of rows for {name}"] = _described(np.sort(rows))
    return facts


def first_batch_facts(name: str, batch: Any) -> dict[str, str]:
    """Describe the batch that an iterable has begun with."""
    return _stable(f"the first batch of {name}", lambda: [batch], 1)


def probed_first_batch(batches: Batches, saved: Mapping[str, str]) -> dict[str, str]:
    """Do `first_batch_facts` by starting the iterable, for the fields that are always the same."""
    name = f"the first batch of {batches.name}"
    probe = partial(_stable, name, lambda: islice(batches.iterable, 1), data=batches.iterable)
    facts = probe(_FETCHES)
    is_same = all(saved.get(key, text) == text for key, text in facts.items())
    return facts if is_same else probe(_FETCHES_TO_REFUSE)


def _sampled(name: str, dataset: Any) -> dict[str, str]:
    is_stored = type(dataset) in (list, Zipped)
    rows = range(0, len(dataset), -(-len(dataset) // (_STORED if is_stored else _MADE)) or 1)
    fetches = 1 if is_stored else _FETCHES
    return _stable(f"a sample of {name}", lambda: (dataset[row] for row in rows), fetches, dataset)


def _stable(
    name: str, fetch: Callable[[], Iterable[Any]], times: int, data: object = None
) -> dict[str, str]:
    """Return a checksum of each field that comes out alike each time, and disturb no stream."""
    with use_device("cpu"), random._using(random.Generator(0)), _host_random.rewound(data):
        first, *rest = (_fields(fetch()) for _ in range(times))
    return {
        f"{name}{f'[{field}]' * bool(field)}": f"of checksum {total:08x}"
        for field, total in first.items()
        if all(other.get(field) == total for other in rest)
    }


def _fields(samples: Iterable[Any]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for sample in samples:
        if isinstance(sample, Mapping):
            sample = dict(sample)
        elif type(sample) is list and len(sample) <= _FIELDS:
            # PyTorch's batches are lists of fields. A longer list is one array.
            sample = tuple(sample)
        for field, leaf in islice(_names.named_leaves(sample, stop=(list,)), _FIELDS):
            text = _described(leaf).encode(errors="replace")
            totals[field] = zlib.crc32(text, totals.get(field, 0))
    return totals


def _described(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return digest(leaf)
    if is_frame(leaf):
        return repr([(name, _described(column)) for name, column in columns(leaf)])
    if isinstance(leaf, str | bytes):
        return repr(leaf)
    try:
        array = np.asarray(leaf)
    except (TypeError, ValueError, RuntimeError):
        # Rows of unequal lengths, or another library's array on a GPU.
        return type(leaf).__name__
    if array.dtype.kind in "US":
        return repr(array.tolist())
    return digest(array) if array.dtype.kind in "biufc" else type(leaf).__name__
