"""Telling one set of data from another, by its sizes, the rows that it holds and a sample."""

import dis
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from burnish import _core, random
from burnish._base._devices import use_device
from burnish._core import Tensor
from burnish._trees import _names
from burnish.data._arrays import is_dataset
from burnish.data._frames import columns, is_frame, is_series, to_list
from burnish.data._sample import digest
from burnish.data._sources import Samples, Zipped
from burnish.data._split import Subset
from burnish.train import _foreign, _host_random
from burnish.train._attributes import named_by_class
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
# How many datasets and containers deep rows are looked for.
_DEPTH = 6
# Text that begins as an absolute path does, or ends as a file's name does.
_PATH = re.compile(r"([A-Za-z]:|~|\.*)[/\\].*|.*\.\w{1,12}")
# Shorter text is no corpus.
_FEWEST_LETTERS = 1000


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
    facts |= _held(name, dataset)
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


def _held(name: str, dataset: Any) -> dict[str, str]:
    """Return a checksum of each array, column and list that a dataset makes its samples of."""
    found = _stores(name, dataset, 1 if type(dataset) is list else len(dataset), _DEPTH)
    return {f"the whole of {where}": f"of checksum {_checksum(rows):08x}" for where, rows in found}


def _stores(name: str, value: Any, rows: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield what has at least so many rows, among the attributes that a dataset's code names."""
    parts: Iterable[tuple[object, Any]] = ()
    if is_frame(value):
        parts = columns(value)
    elif hasattr(value, "__array__") and hasattr(value, "shape"):
        # A lazy array, such as one of h5py's, would be read into memory.
        is_loaded = isinstance(value, np.ndarray | Tensor) or hasattr(value, "__dlpack__")
        if (is_loaded or is_series(value)) and value.shape and len(value) >= rows:
            yield name, value
    elif type(value) in (list, tuple, dict):
        if len(value) >= rows:
            yield name, value
        elif len(value) <= _FIELDS:
            parts = value.items() if type(value) is dict else enumerate(value)
    elif isinstance(value, str | bytes) and len(value) >= max(rows, _FEWEST_LETTERS):
        yield name, value
    elif is_dataset(value) and hasattr(value, "__dict__"):
        names, rows = named_by_class(type(value)) - _filled_by(type(value)), len(value)
        parts = [(key, item) for key, item in vars(value).items() if key in names]
    for key, part in parts if depth else ():
        yield from _stores(f"{name}.{key}", part, rows, depth - 1)


def _checksum(value: Any, total: int = 0, depth: int = _DEPTH) -> int:
    if is_series(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUST"):
        value = to_list(value)
    if isinstance(value, list | tuple | dict) and depth:
        items = value.values() if isinstance(value, dict) else value
        if {*map(type, items)} <= {int, float, bool}:
            return zlib.crc32(repr(list(items)).encode(), total)
        for item in items:
            total = _checksum(item, total, depth - 1)
        return total
    if isinstance(value, str | os.PathLike):
        # A file counts by its name alone, since a job may be given another folder each time.
        is_path = len(text := str(value)) < _FEWEST_LETTERS and _PATH.fullmatch(text)
        text = repr(os.path.basename(text) if is_path or not isinstance(value, str) else text)
    elif isinstance(value, int | float | bytes | np.number):
        text = str(value)
    else:
        text = _described(value) if hasattr(value, "__array__") else ""
    return zlib.crc32(text.encode(), total)


def _filled_by(kind: type) -> set[str]:
    """Return the attributes whose items a class's methods assign to, which are caches."""
    names = set()
    for key, method in (item for base in kind.__mro__ for item in vars(base).items()):
        if isinstance(method, FunctionType) and key != "__init__":
            steps = [
                (step, step.positions[::2])
                for step in dis.get_instructions(method)
                if step.positions
            ]
            # In `self.cache[row] = x`, the store and the load of `cache` begin in the same place.
            starts = {
                start for step, start in steps if step.opname in ("STORE_SUBSCR", "STORE_SLICE")
            }
            names |= {
                step.argval for step, at in steps if step.opname == "LOAD_ATTR" and at in starts
            }
    return names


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
