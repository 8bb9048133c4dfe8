"""Each rank's part of the data. All ranks make every step, and one with no batch gets `None`."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import tree
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.data._arrays import Array, as_array
from burnish.data._sample import spread
from burnish.data._shard import Shard
from burnish.data._sources import Samples
from burnish.data._split import Subset
from burnish.distributed._notes import Facts
from burnish.train import _foreign
from burnish.train._batches import Batches, count_rows
from burnish.train._data_facts import data_facts
from burnish.train._ranks.team import Ranks, checksum

# What the ranks compare: rows of an array or samples of a list, and values in each.
_ROWS_PROBED, _SAMPLES_PROBED, _VALUES_PROBED = 64, 8, 16


class Shards(Batches):
    """Batches that are shared out among the ranks."""

    team: Ranks

    def __init__(self, op: str, name: str, *arguments: Any, **options: Any) -> None:
        self.team, self._rows, self._is_whole = Ranks(), 0, False
        super().__init__(op, name, *arguments, **options)
        if self.loader is not None:
            agree = partial(self.team.share, f"is shuffling {name}")
            self.loader = Shard(self.loader, self.team.rank, self.team.size, agree)
            self.count = len(self.loader)
            if not self.count:
                raise ShapeError(
                    op,
                    f"expected at least one batch, but with drop_last {self.team.size} ranks need "
                    f"{self.loader.batch_size} rows, and {name} has {len(self.loader._source)}; "
                    "lower batch_size",
                )

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            with super().opened():
                yield
        finally:
            if isinstance(self.loader, Shard):
                self.loader.hand_back()

    def rows_in(self, batch: Any) -> int:
        return self.loader.latest_rows() if isinstance(self.loader, Shard) else self._rows

    def facts(self) -> Facts:
        """Return what decides which rows are in which step."""
        if not isinstance(self.loader, Shard):
            return {self.name: "an iterable of batches"}
        layout = self.loader._whole._layout()
        return {self.name: "arrays, a dataset or a Loader"} | {
            f"{key} of {self.name}": str(value) for key, value in layout.items()
        }

    def require_same_rows(self) -> None:
        """Raise if the ranks plainly hold different data, as after a split with no seed."""
        if self.loader is None:
            self._is_whole = self._has_every_row()
            return
        source = self.source
        arrays = _stored(source.dataset) if isinstance(source, Samples) else self.arrays()
        first, *rest = self.team.collect(f"is checking {self.name}", list(map(_probe, arrays)))
        for rank, probes in enumerate(rest, 1):
            if len(probes) != len(first) or not all(map(_are_close, first, probes)):
                raise ArgumentError(
                    self.op,
                    f"{self.name} has other rows on rank {rank} than on rank 0; pass the same on "
                    "every rank, since fit shards it, and give a seed to whatever splits or "
                    "shuffles it. For shards of your own, pass an iterable of batches",
                    {"ranks": [0, rank]},
                )

    def _has_every_row(self) -> bool:
        """Tell whether another library's loader reads all of one dataset on each rank."""
        own = data_facts(self) if _foreign.reads_every_row(self.iterable) else {}
        first, *rest = self.team.collect(f"is checking {self.name}", own)
        # Its size alone does not show that a dataset is the same.
        return len(first) > 1 and all(other == first for other in rest)

    def _count(self) -> int | None:
        # How many steps another library's batches make is known only as they come.
        return None

    def _foreign(self) -> Generator[Any, None, None]:
        """If the ranks have the same batches, deal them out. Otherwise each has its own shard."""
        team, doing, source = self.team, f"is reading {self.name}", iter(self.iterable)
        head = list(islice(source, 1))
        starts = set(team.collect(doing, self._checksum(head) if head else None))
        if starts == {None}:
            raise self._empty()
        is_dealt, source = len(starts) == 1, chain(head, source)
        if self._is_whole and not is_dealt:
            raise ArgumentError(
                self.op,
                f"{self.name} goes through the same dataset on every rank, in other orders or with "
                "other random numbers, so each row would count once for each rank; pass its "
                "dataset, or give it a DistributedSampler",
            )
        while True:
            taken = list(islice(source, team.size if is_dealt else 1))
            own = [self._converted(b) for b in (taken[team.rank :][:1] if is_dealt else taken)]
            report = is_dealt and self._checksum(taken), len(own), sum(map(count_rows, own))
            checksums, counts, rows = zip(*team.collect(doing, report), strict=True)
            if len(set(checksums)) > 1:
                raise ArgumentError(
                    self.op,
                    f"{self.name} began with the same batch on every rank, so fit has been dealing "
                    "its batches out, but now they differ; give all ranks the same batches, or "
                    "each its own from the first",
                )
            if not any(counts):
                return
            self._rows = sum(rows)
            yield own[0] if own else None

    def _checksum(self, batches: list[Any]) -> int:
        leaves, what = tree.leaves(batches), f"a batch of {self.name}"
        arrays = (as_array(self.op, what, leaf) for leaf in leaves if hasattr(leaf, "__array__"))
        plain = repr([leaf for leaf in leaves if isinstance(leaf, str | bytes | int | float)])
        return checksum(chain(arrays, [plain]))


def _stored(dataset: object) -> list[Array]:
    """Return some of what a dataset holds. Its own code is not run, since that may be random."""
    if isinstance(dataset, Subset):
        return [dataset._rows]
    samples = dataset[:: max(len(dataset) // _SAMPLES_PROBED, 1)] if type(dataset) is list else []
    leaves = (leaf for sample in samples for leaf in tree.leaves(sample)[:_VALUES_PROBED])
    arrays = (np.asarray(x) if isinstance(x, int | float | np.number) else x for x in leaves)
    numeric = (x for x in arrays if isinstance(x, Tensor | np.ndarray) and x.dtype.kind in "biufc")
    return [x.reshape(1, -1) for x in numeric if x.size]


def _probe(array: Array) -> npt.NDArray[np.complex128]:
    return spread(array, _ROWS_PROBED, _VALUES_PROBED).astype(np.complex128)


def _are_close(a: npt.NDArray[np.complex128], b: npt.NDArray[np.complex128]) -> bool:
    """Hosts with different processors may round the same preprocessing differently."""
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=scale / 100, equal_nan=True)
