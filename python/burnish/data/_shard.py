"""One rank's part of each of a loader's batches."""

from collections.abc import Callable

from burnish.data._arrays import Rows
from burnish.data._loader import Loader, _mixed


class Shard(Loader):
    """A loader whose batches are `ranks` times as large as `whole`'s, of which it reads one part.

    So its length and its state are those of one process with the same global batches. A rank with
    no part in a short batch gets `None`. `agree` turns each rank's key for an epoch into one.
    """

    def __init__(self, whole: Loader, rank: int, ranks: int, agree: Callable[[int], int]) -> None:
        vars(self).update(vars(whole))
        self._whole, self._rank, self._ranks, self._agree = whole, rank, ranks, agree
        self._batch_size = whole.batch_size * ranks
        if whole._resumes and whole._position is not None:
            self._skip_to(whole._position.batches * whole.batch_size)

    def hand_back(self) -> None:
        """Count the epochs so far as the whole loader's, so that its next has a new order."""
        whole = self._whole
        whole._seed, whole._epochs_begun = self._seed, self._epochs_begun
        whole._position, whole._resumes = None, False

    def latest_rows(self) -> int:
        """Return the rows of all ranks in the batch that was handed over last."""
        assert self._position is not None
        end = self._position.batches * self._batch_size
        return min(end, self._examples) - max(end - self._batch_size, self._position.first_row)

    def _own(self, rows: Rows | range) -> Rows | range:
        # Batch norm cannot train on one row, so a short batch goes to fewer ranks, two rows each.
        fewest = -(-len(rows) // self._whole.batch_size)
        ranks = max(min(len(rows) // 2, self._ranks), fewest)
        size, larger = divmod(len(rows), ranks)
        start, end = (rank * size + min(rank, larger) for rank in (self._rank, self._rank + 1))
        return rows[start:end]

    def _next_key(self) -> int:
        return self._agree(super()._next_key())

    def _batch_seed(self, index: int, key: int) -> int:
        return _mixed([index, key, self._rank])
