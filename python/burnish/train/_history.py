"""The numbers of each epoch."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from burnish._base._arguments import listed
from burnish._base._extras import import_extra
from burnish._errors import ArgumentError
from burnish._io._paths import PathLike, as_path, writing

__all__ = ["History"]

_PANELS_IN_A_ROW = 3


class History(Mapping[str, list[float]]):
    """What `fit` returns: for each name, a list with a number for every epoch.

    The names are `"loss"` and each metric's, the same after `"val_"`, and `"lr"`. An epoch that
    did not record a name has NaN.

    >>> model, data = nn.Linear(1, 1), (np.ones((4, 1)), np.ones(4))
    >>> opt = optim.SGD(model, lr=0.25)
    >>> history = bn.train.fit(model, data, loss="mse", optimizer=opt, epochs=2, verbose=False)
    >>> list(history), history["lr"]
    (['loss', 'lr'], [0.25, 0.25])
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []

    def __getitem__(self, name: str) -> list[float]:
        if not any(name in row for row in self._rows):
            raise _UnknownName("History", f"expected one of {listed(self, 20)}, got {name!r}")
        return [row.get(name, math.nan) for row in self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for row in self._rows for name in row))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        last = f"; last {describe(self._rows[-1])}" if self._rows else ""
        return f"<History of {len(self._rows)} epoch{'s' * (len(self._rows) != 1)}{last}>"

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw each number against the epoch, training beside validation, and return the figure.

        With a `path`, such as `"run.png"`, it is saved there. Without, it stays open in pyplot, for
        a notebook or `pyplot.show()`. This needs matplotlib.

        >>> model, data = nn.Linear(1, 1), (np.ones((4, 1)), np.ones(4))
        >>> opt = optim.SGD(model)
        >>> history = bn.train.fit(model, data, loss="mse", optimizer=opt, epochs=2, verbose=False)
        >>> [axes.get_title() for axes in history.plot("run.png").axes]
        ['loss', 'lr']
        """
        file = None if path is None else as_path("plot", "path", path)
        if not self._rows:
            raise ArgumentError("plot", "the history is empty, since no epoch has ended")
        pyplot = import_extra("plot", "matplotlib.pyplot", "plot")
        panels = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        columns = min(len(panels), _PANELS_IN_A_ROW)
        rows = math.ceil(len(panels) / columns)
        figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for place, name in enumerate(panels, 1):
            self._draw(figure.add_subplot(rows, columns, place), name)
        if file is not None:
            pyplot.close(figure)
            with writing("plot", file):
                figure.savefig(file)
        return figure

    def _draw(self, axes: Any, name: str) -> None:
        epochs = range(1, len(self._rows) + 1)
        for label, key in (("training", name), ("validation", f"val_{name}")):
            if key in self:
                axes.plot(epochs, self[key], marker=".", label=label)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if f"val_{name}" in self:
            axes.legend()


class _UnknownName(ArgumentError, KeyError):
    """A mapping has to raise `KeyError`."""


def describe(numbers: Mapping[str, float]) -> str:
    """Return the numbers as one line of text."""
    return ", ".join(f"{name} {value:.4g}" for name, value in numbers.items())
