"""The loop over epochs and batches: when to look at the device, validate, call back and save."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from burnish import _core, random
from burnish._errors import BurnishError
from burnish._jit import Jitted, jit
from burnish.nn._modes import Mode
from burnish.train._batches import Batches, count_rows, first_where
from burnish.train._callbacks import Callback, Run
from burnish.train._checkpoint import Checkpoint
from burnish.train._inference import Evaluation
from burnish.train._interrupts import Interrupts
from burnish.train._progress import Progress
from burnish.train._setup import Setup
from burnish.train._step import Step
from burnish.train._tables import Tables

__all__ = ["Diverged"]

_T = TypeVar("_T")
_END = object()

# Looking at the device waits for all its work. No result depends on when that happens.
LOOK_SECONDS = 0.25
# The most that a long epoch loses, unless `checkpoint_every` says otherwise.
SAVE_SECONDS = 600.0
# The step after which a metric that cannot read the outputs says so, not to waste a long epoch.
_METRICS_TRIED = 100


class Diverged(BurnishError, FloatingPointError):
    """The loss or its gradient became NaN or infinite. `details` has the `"step"` and `"history"`.

    The model is as it was before that step, and no checkpoint is from after it.

    >>> model, x = nn.Linear(1, 1), np.array([[1.0], [np.nan]])
    >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=1, verbose=False)
    >>> try:
    ...     bn.train.fit(model, (x, np.ones(2)), batch_size=1, shuffle=False, **options)
    ... except bn.train.Diverged as error:
    ...     error.details["step"]
    2
    """

    __module__ = "burnish.train"


@dataclass
class Loop:
    """One call of `fit`, whose arguments have been checked."""

    run: Run
    step: Step
    batches: Batches
    validation: Evaluation | None
    callbacks: list[Callback]
    checkpoint: Checkpoint | None
    checkpoint_every: int | None
    progress: Progress
    compile: bool
    # As it was given. It may be a module with parameters.
    loss: object
    mode: Mode
    tables: Tables
    setup: Setup

    def __post_init__(self) -> None:
        self.compile = self.compile and os.environ.get("BURNISH_JIT") != "0"
        learn, update = self.step.learn, self.step.update
        self._learn, self._update = (jit(learn), jit(update)) if self.compile else (learn, update)
        self._interrupts = Interrupts()
        # The loader's state after the latest step.
        self._position: dict[str, Any] | None = None
        self._looked = self._saved = time.monotonic()

    def train(self) -> None:
        """Run the epochs that are left."""
        run = self.run
        self._dry_run()
        if self.checkpoint is not None:
            with self.mode.turn():
                self.checkpoint.resume()
            if run.epoch:
                where = (
                    f"step {run.step}, {'in' if run._within_epoch else 'after'} epoch {run.epoch}"
                )
                self.progress.say(f"Resumed {self.checkpoint.path} at {where}")
        with self.tables.attached(lambda: run.step > 0):
            self._train()

    def _train(self) -> None:
        run = self.run
        for callback in self.callbacks:
            callback.on_start(run)
        self._agree_to_stop()
        with closing(self.progress), self._interrupts.held() if self.checkpoint else nullcontext():
            while len(run.history._rows) < run.epochs and (run._within_epoch or not run._stopped):
                self._epoch()
        if run._stopped and run.epoch < run.epochs:
            self.progress.say(f"Stopped by a callback after epoch {run.epoch}")
        for callback in self.callbacks:
            callback.on_end(run)

    def _dry_run(self) -> None:
        """Raise now what the short last batch or the validation would raise after an epoch."""
        loader, held_out = self.batches.loader, self.validation
        is_uneven = loader is not None and len(loader) > 1 and loader._examples % loader.batch_size
        tries_last = is_uneven and self.compile
        if tries_last or held_out is not None:
            with self.mode.turn(), self.setup.dry_running():
                if tries_last:
                    self._try_last_batch()
                if held_out is not None:
                    with held_out.batches.forked_rng():
                        held_out.dry_run()

    def _try_last_batch(self) -> None:
        assert isinstance(self._learn, Jitted)
        first, batch = self.batches.sample(), self.batches.sample(last=True)
        self.step.scores.meet(first)
        # An error that every batch would raise should not be put down to the last.
        self._learn.explain(first)
        try:
            self._learn.explain(batch)
        except BurnishError as error:
            error.add_note(
                f"fit: each epoch ends with a batch of {count_rows(batch)}; choose another "
                "batch_size, or pass a Loader with drop_last=True"
            )
            raise

    def _epoch(self) -> None:
        run = self.run
        if not run._within_epoch:
            run.epoch += 1
            for callback in self.callbacks:
                callback.on_epoch_start(run)
            self._agree_to_stop()
        self.progress.start_epoch()
        if self.batches.loader is None:
            # Workers that the loader forks branch off the stream. Moving it on makes their numbers
            # follow from the saved state alone, and not from the forks of earlier epochs.
            random.integers((), high=2, device="cpu")
            random.set_state(random.get_state())
        with closing(self.batches.epoch()) as batches:
            self._note_position()
            self._steps(batches)
        if run._gathered:
            self._update()
            run._gathered = 0
        self._check()
        if not run._batch:
            # A callback stopped the run before this epoch's first step.
            run.epoch -= 1
            return

        self._end_steps()
        trained_at, logs = time.monotonic(), self.step.scores.results()
        if self.validation is not None:
            logs |= {f"val_{k}": value for k, value in self._undoably(self._validate).items()}
        logs["lr"] = run.optimizer._next_lr()
        run.history._rows.append(logs)
        run._batch = 0
        self.step.scores.reset()
        for callback in self.callbacks:
            callback.on_epoch_end(run, logs)
            _make_floats(logs)
        self._end_callbacks(logs)
        self._note_position()
        if self._position is not None:
            # An epoch that was cut short is over too.
            self._position |= {"key": None, "batches": 0}
        self._save()
        self.progress.end_epoch(logs, trained_at)

    def _steps(self, batches: Iterator[Any]) -> None:
        run, accumulate = self.run, self.step.settings.accumulate
        fetch = partial(next, batches, _END)
        while not run._stopped and (batch := self._undoably(fetch)) is not _END:
            self.step.scores.meet(batch)
            try:
                with self.mode.turn():
                    loss = self._learn(batch)
            except KeyboardInterrupt:
                # The core leaves a long `scan` at the first Ctrl-C, and has then written nothing.
                if self.compile and self._interrupts.ctrl_c_count == 1:
                    self._save_interrupted()
                raise
            run.step += 1
            run._batch += 1
            run._gathered = (run._gathered + 1) % accumulate
            if accumulate > 1 and not run._gathered:
                self._update()
            self._note_position()
            self.progress.count(self.batches.rows_in(batch))
            for callback in self.callbacks:
                callback.on_step_end(run, loss)
            if run.step == _METRICS_TRIED:
                self._check()
                self.step.scores.results()
            self._end_step()

    def _end_step(self) -> None:
        look, save = self._due()
        if look:
            self._check()
            if self.progress.verbose:
                self.progress.show(self.step.scores.loss())
        if save:
            self._save()

    def _due(self) -> tuple[bool, bool]:
        """Tell whether it is time to look at the device, and to save."""
        now, every = time.monotonic(), self.checkpoint_every
        save = self.run.step % every == 0 if every else now - self._saved >= SAVE_SECONDS
        return now - self._looked >= LOOK_SECONDS, save

    def _agree_to_stop(self) -> None:
        """With several ranks, stop all if a callback has stopped any."""

    def _end_steps(self) -> None:
        """With several ranks, make their models the same before validation."""

    def _end_callbacks(self, logs: dict[str, float]) -> None:
        """With several ranks, settle what the callbacks have done at the end of an epoch."""

    def _validate(self) -> dict[str, float]:
        """Score the validation data, in the same order each time, without affecting training."""
        assert self.validation is not None
        loader = self.validation.batches.loader
        position = loader and loader.state_dict()
        try:
            with self.validation.batches.forked_rng():
                return self.validation.run()
        finally:
            if loader and position:
                loader.load_state_dict(position | {"key": None, "batches": 0})

    def _undoably(self, action: Callable[[], _T]) -> _T:
        """Do what a signal may cut short. The run is then saved as it was just before."""
        if self.checkpoint is None:
            return action()
        stream = random.get_state()
        try:
            return self._interrupts.allowing(action)
        except KeyboardInterrupt:
            random.set_state(stream)
            self._save_interrupted()
            raise

    def _save_interrupted(self) -> None:
        self._save()
        if self.checkpoint is not None and (step := self.checkpoint.saved_step) is not None:
            self.progress.say(f"Interrupted. The same call resumes from step {step}")

    def _note_position(self) -> None:
        if self.checkpoint is not None and self.batches.loader is not None:
            self._position = self.batches.loader.state_dict()

    def _save(self) -> None:
        run = self.run
        if self.checkpoint is None or (run._within_epoch and self.batches.loader is None):
            return
        self._check()
        # An update can spoil the weights although its loss and gradient were finite.
        if any(_core.isnan(p).any() for p in self.step._trained().values()):
            raise self._diverged("a weight became NaN", run.step, is_intact=False)
        with self.mode.turn():
            self.checkpoint.save(self._position)
        self._saved = time.monotonic()

    def _check(self) -> None:
        if fault := self.step.fault():
            raise self._diverged(f"the {fault[0]} became NaN or infinite", fault[1], is_intact=True)
        self._looked = time.monotonic()

    def _diverged(self, what: str, step: int, *, is_intact: bool) -> Diverged:
        run = self.run
        batch = run._batch - (run.step - step)
        place = f"batch {batch} of epoch {run.epoch}" if batch else f"the end of epoch {run.epoch}"
        parts = [f"{what} at step {step} ({place})"]
        if is_intact:
            parts.append("the model is as it was before that step")
        if self.checkpoint is not None and self.checkpoint.saved_step is not None:
            parts.append(f"{self.checkpoint.path} holds step {self.checkpoint.saved_step}")
        parts.append(_missing_value(self.batches) or "try a lower lr, clip_norm, or scaled inputs")
        details = {"step": step, "epoch": run.epoch, "history": run.history}
        return Diverged("fit", "; ".join(parts), details)


def _make_floats(logs: dict[str, Any]) -> None:
    for name, value in logs.items():
        if not isinstance(name, str) or not hasattr(value, "__float__"):
            got = f"{name!r}: {type(value).__name__}"
            raise TypeError(f"fit: a callback may add only names and numbers to logs, got {got}")
        logs[name] = float(value)


def _missing_value(batches: Batches) -> str | None:
    """Say where the data itself is not finite, which is the commonest cause."""
    for position, array in enumerate(batches.arrays()):
        is_float = array.dtype.kind == "f" and array.dtype.name != "bfloat16"
        if is_float and (place := first_where(array, lambda x: ~np.isfinite(x))):
            where = f"row {place[0]}" + (f", column {place[1]}" if len(place) == 2 else "")
            return f"data[{position}] is not finite in {where}, so fill or drop such rows"
    return None
