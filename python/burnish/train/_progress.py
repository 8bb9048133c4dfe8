"""Showing progress: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from typing import Any

from burnish.train._callbacks import Run
from burnish.train._history import describe

# How often a log gets a line within an epoch.
LINE_SECONDS = 30.0


class Progress:
    """`batches` is the length of an epoch, if it is known. Unless `verbose`, nothing is shown."""

    def __init__(self, run: Run, batches: int | None, verbose: bool) -> None:
        self._run, self._batches, self.verbose = run, batches, verbose
        self._bar: Any = None
        self._began = self._epoch_began = self._last_line = time.monotonic()
        # Of this call of `fit`, and of its part of this epoch.
        self._steps = self._rows = 0

    def say(self, text: str) -> None:
        """Write a line that stays."""
        if self.verbose:
            self.close()
            # A metric's name must not end a run because the log's encoding lacks a letter.
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def start_epoch(self) -> None:
        """Begin to count an epoch."""
        self._epoch_began, self._rows = time.monotonic(), 0
        self._last_line = self._epoch_began
        if not self._steps:
            self._began = self._epoch_began
        if self.verbose and sys.stdout is not None and sys.stdout.isatty():
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}|" if self._batches else "{desc} {n} batches"
            self._bar = tqdm(
                desc=self._epoch(),
                total=self._batches,
                initial=self._run._batch,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format=layout + "{postfix}",
            )

    def count(self, rows: int) -> None:
        """Note one step."""
        self._steps += 1
        self._rows += rows

    def show(self, loss: float) -> None:
        """Show how the epoch is going."""
        text = f"loss {loss:.4g}, {self._pace(time.monotonic())}"
        if self._bar is not None:
            self._bar.n = self._run._batch
            self._bar.set_postfix_str(text)
        elif time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            total = f"/{self._batches}" if self._batches else ""
            self.say(f"{self._epoch()}, batch {self._run._batch}{total}: {text}")

    def end_epoch(self, logs: dict[str, float], trained_at: float) -> None:
        """Write the line of an epoch whose last step ended at the time `trained_at`."""
        self.say(f"{self._epoch()}: {describe(logs)}, {self._pace(trained_at)}")

    def close(self) -> None:
        """Take the bar away."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _epoch(self) -> str:
        return f"Epoch {self._run.epoch}/{self._run.epochs}"

    def _pace(self, until: float) -> str:
        run = self._run
        text = f"{self._rows / max(until - self._epoch_began, 1e-6):,.0f} samples/s"
        if not (self._batches and self._steps) or run._stopped:
            return text
        steps_left = (run.epochs - len(run.history._rows)) * self._batches - run._batch
        seconds = round((time.monotonic() - self._began) / self._steps * max(steps_left, 0))
        hours = f"{seconds // 3600}:" if seconds >= 3600 else ""
        return f"{text}, {hours}{seconds // 60 % 60:02}:{seconds % 60:02} left"
