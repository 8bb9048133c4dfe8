"""Callbacks that write the history to a file.

A file may be ahead of the checkpoint that a run resumes from, or end in half a row. So each call
of `fit` writes it anew from the history, and only then appends.
"""

import csv
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from burnish._base._extras import import_extra
from burnish._io._paths import PathLike, as_path, prepare, writing
from burnish.train import _layouts
from burnish.train._callbacks import Callback, Run

__all__ = ["CSVLog", "TensorBoardLog"]

_EVENTS = "events.out.tfevents.burnish"


class _Log(Callback):
    _goes_last = True

    def __init__(self, path: Path) -> None:
        self._op, self._path = type(self).__name__, path
        # The names and the number of epochs that are in the file.
        self._names: list[str] = []
        self._written = 0

    def on_start(self, run: Run) -> None:
        if run._team.rank == 0:
            prepare(self._op, self._path)
            self._names, self._written = [], 0
            self._catch_up(run)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if run._team.rank == 0:
            self._catch_up(run)

    def _catch_up(self, run: Run) -> None:
        rows = run.history._rows
        if any(name not in self._names for row in rows[self._written :] for name in row):
            self._names, self._written = list(run.history), 0
        if rows:
            with writing(self._op, self._path):
                self._write(rows, self._written)
            self._written = len(rows)

    def _write(self, rows: list[dict[str, float]], start: int) -> None:
        """Append `rows[start:]`, or begin the file if `start` is 0."""
        raise NotImplementedError


class CSVLog(_Log):
    """Keep the history in the CSV file `path`, with a row for each epoch. A new run replaces it.

    A name that a spreadsheet would take for a formula gets an apostrophe before it.

    >>> model, data = nn.Linear(1, 1, bias=False), (np.zeros((4, 1)), np.ones(4))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=2, verbose=False)
    >>> _ = bn.train.fit(model, data, callbacks=[bn.train.CSVLog("run.csv")], **options)
    >>> with open("run.csv") as file:
    ...     file.read().split()
    ['epoch,loss,lr', '1,1.0,0.001', '2,1.0,0.001']
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__(as_path("CSVLog", "path", path))

    def _write(self, rows: list[dict[str, float]], start: int) -> None:
        with self._path.open("a" if start else "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            if not start:
                writer.writerow(["epoch", *map(_as_text, self._names)])
            for epoch, row in enumerate(rows[start:], start + 1):
                writer.writerow([epoch, *(row.get(name, "") for name in self._names)])


def _as_text(name: str) -> str:
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


class TensorBoardLog(_Log):
    """Keep the history as TensorBoard scalars in `folder`. A new run replaces it, also on screen.

    This needs the package `tensorboard`.

    >>> import os
    >>> model, data = nn.Linear(1, 1), (np.ones((4, 1)), np.ones(4))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=2, verbose=False)
    >>> _ = bn.train.fit(model, data, callbacks=[bn.train.TensorBoardLog("logs")], **options)
    >>> os.listdir("logs")
    ['events.out.tfevents.burnish.000001']
    """

    def __init__(self, folder: PathLike) -> None:
        super().__init__(as_path("TensorBoardLog", "folder", folder) / _EVENTS)
        self._events, self._records = (
            import_extra(self._op, f"tensorboard.{module}", "tensorboard")
            for module in ("compat.proto.event_pb2", "summary.writer.record_writer")
        )
        # When each epoch ended.
        self._times: list[float] = []

    def state_dict(self) -> dict[str, Any]:
        return {"times": self._times}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        _layouts.check("TensorBoardLog", state_dict, {"times": [float]})
        self._times = list(state_dict["times"])

    def on_start(self, run: Run) -> None:
        del self._times[len(run.history._rows) :]
        super().on_start(run)

    def _write(self, rows: list[dict[str, float]], start: int) -> None:
        self._times += [time.time()] * (len(rows) - len(self._times))
        event = self._events.Event
        events, earlier = [], []
        if not start:
            # A running TensorBoard reads on where it left off, and then in files that sort later.
            earlier = list(self._path.parent.glob(f"{_EVENTS}*"))
            numbers = [int(file.suffix[1:]) for file in earlier if file.suffix[1:].isdecimal()]
            self._path = self._path.with_name(f"{_EVENTS}.{max(numbers, default=0) + 1:06}")
            begun = partial(event, wall_time=self._times[0])
            # The start of a session makes it forget the steps that it has shown.
            events = [begun(file_version="brain.Event:2"), begun(session_log={"status": "START"})]
        for index, row in enumerate(rows[start:], start):
            values = [{"tag": name, "simple_value": value} for name, value in row.items()]
            time_and_step = {"wall_time": self._times[index], "step": index + 1}
            events.append(event(**time_and_step, summary={"value": values}))
        with self._path.open("ab" if start else "wb") as file:
            writer = self._records.RecordWriter(file)
            for each in events:
                writer.write(each.SerializeToString())
        for old in earlier:
            # It would never get past a file that has been deleted under it.
            os.truncate(old, 0)
