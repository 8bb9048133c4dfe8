"""Showing how long work goes, on standard error: a bar on a terminal, and lines anywhere else."""

import sys
import time
from typing import Any, Self

# Shorter work shows nothing.
BAR_SECONDS, LINE_SECONDS = 1.0, 30.0


class Progress:
    """Counts up to `total` of some `unit`, in a `with` block. Unless `verbose`, it is silent."""

    def __init__(self, op: str, total: float, unit: str, verbose: bool) -> None:
        self._op, self._total, self._unit = op, total, unit
        self._is_shown = verbose and sys.stderr is not None
        self._began = self._last_line = time.monotonic()
        self._done: float = 0
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(amount)
        elif not self._is_shown or self._done >= self._total or now - self._began < BAR_SECONDS:
            return
        elif sys.stderr.isatty():
            from tqdm import tqdm

            options: dict[str, Any] = {"unit_scale": True, "leave": False, "dynamic_ncols": True}
            self._bar = tqdm(
                desc=self._op, total=self._total, initial=self._done, unit=self._unit, **options
            )
        elif now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            left = (now - self._began) * (self._total / max(self._done, 1) - 1)
            count = f"{self._done:,.0f} of {self._total:,.0f} {self._unit}"
            print(f"{self._op}: {count}, {left:,.0f} s left", file=sys.stderr, flush=True)
