"""What a callback sees and can do, and the callbacks that watch one number improve."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, FormatError, error_context
from burnish._io import _safetensors, _serialize
from burnish._io._paths import PathLike, as_path, prepare, writing
from burnish.nn._module import Module
from burnish.optim._optimizer import Optimizer
from burnish.train import _layouts
from burnish.train._history import History
from burnish.train._metrics import Mode
from burnish.train._setup import Facts, Setup, differences
from burnish.train._team import ALONE

__all__ = ["Callback", "EarlyStopping", "KeepBest", "ReduceOnPlateau", "Run"]

# The entry of a file's metadata in which `KeepBest` notes the score of the model in it.
_SCORE_KEY = "burnish.score"


class Run:
    """A call of `fit`, as its callbacks see it.

    It has the `model`, the `optimizer` and the `history`; `epoch`, which is the number of the
    latest to begin, from 1; `epochs`; and `step`, which counts the batches of all epochs so far.

    >>> def report(run, logs):
    ...     print(run.epoch, "of", run.epochs, "after", run.step, "steps")
    >>> model, data = nn.Linear(1, 1), (np.ones((40, 1)), np.ones(40))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=2, verbose=False)
    >>> _ = bn.train.fit(model, data, callbacks=[report], **options)
    1 of 2 after 2 steps
    2 of 2 after 4 steps
    """

    def __init__(self, model: Module, optimizer: Optimizer, epochs: int) -> None:
        self.model, self.optimizer, self.epochs = model, optimizer, epochs
        self.history = History()
        self.epoch = self.step = 0
        # The batches of the epoch under way, and how many of them await an update.
        self._batch = self._gathered = 0
        self._stopped = False
        # What each epoch records, with which way is better, and whether a callback may add more.
        self._modes: dict[str, Mode | None] = {}
        self._may_log_more = False
        self._team = ALONE
        self._setup: Setup | None = None

    def stop(self) -> None:
        """End the run with this epoch, which is cut short if it has batches left.

        >>> model, data = nn.Linear(1, 1), (np.ones((4, 1)), np.ones(4))
        >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=9, verbose=False)
        >>> history = bn.train.fit(model, data, callbacks=[lambda run, logs: run.stop()], **options)
        >>> len(history["loss"])
        1
        """
        self._stopped = True

    @property
    def _within_epoch(self) -> bool:
        return self.epoch > len(self.history._rows)


class Callback:
    """Subclass this to act during `fit`. Each method does nothing until it is overridden.

    >>> class Steps(bn.train.Callback):
    ...     def on_step_end(self, run, loss):
    ...         print(run.step, loss.shape)
    >>> model, data = nn.Linear(1, 1), (np.ones((40, 1)), np.ones(40))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=1, verbose=False)
    >>> _ = bn.train.fit(model, data, callbacks=[Steps()], **options)
    1 ()
    2 ()
    """

    # Logs go after the others, whose numbers they record.
    _goes_last = False

    def on_start(self, run: Run) -> None:
        """Called once by each `fit`, after any checkpoint is loaded. In a new run, `step` is 0."""

    def on_epoch_start(self, run: Run) -> None:
        """Called before an epoch's first batch, and not again if that epoch is resumed."""

    def on_step_end(self, run: Run, loss: Tensor) -> None:
        """Called after each batch. Reading `loss` waits for the device."""

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        """Called after validation and before the checkpoint. Numbers added to `logs` are kept."""

    def on_end(self, run: Run) -> None:
        """Called after the last checkpoint, unless `fit` raises."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint should hold for this callback: anything that `bn.save` takes."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned. Its tensors are on the CPU."""


class _Function(Callback):
    def __init__(self, function: Callable[[Run, dict[str, float]], object]) -> None:
        self._function = function

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        self._function(run, logs)


def resolve(given: Any) -> list[Callback]:
    """Return the callbacks in the order in which they are called."""
    callbacks = []
    for each in given if isinstance(given, Iterable) else [given]:
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            got = f"the class {each.__name__}" if isinstance(each, type) else type(each).__name__
            raise TypeError(f"fit: expected a Callback or a function of (run, logs), got {got}")
        callbacks.append(each if isinstance(each, Callback) else _Function(each))
    return sorted(callbacks, key=lambda callback: callback._goes_last)


def is_users(callback: Callback) -> bool:
    """Tell whether a callback runs code that is not Burnish's."""
    return isinstance(callback, _Function) or not type(callback).__module__.startswith("burnish.")


class Monitor(Callback):
    """Keeps the best value of one number, and counts the epochs since."""

    best: float | None
    best_epoch: int | None
    _waited: int

    def __init__(self, monitor: str, mode: Mode | None, min_delta: float) -> None:
        self._op = type(self).__name__
        if not isinstance(monitor, str):
            raise TypeError(f"{self._op}: monitor must be a name, got {type(monitor).__name__}")
        if not isinstance(mode, str | None) or mode not in ("min", "max", None):
            reason = f"mode must be 'min', 'max' or None, got {mode!r}"
            raise ArgumentError(self._op, reason, {"mode": mode})
        self._monitor, self._mode = monitor, mode
        self._min_delta = _arguments.real(self._op, "min_delta", min_delta)
        self._reset()

    def on_start(self, run: Run) -> None:
        if not run._may_log_more:
            self._require(run._modes)
        if self._mode is None and run._modes.get(self._monitor) is None:
            self._require(run._modes, "; for a number that a callback adds, pass mode")
            reason = f"cannot tell which way {self._monitor!r} improves; pass mode='min' or 'max'"
            raise ArgumentError(self._op, reason, {"monitor": self._monitor})
        if not run.epoch:
            self._reset()

    def state_dict(self) -> dict[str, Any]:
        state = {"best": self.best, "best_epoch": self.best_epoch, "waited": self._waited}
        return {"monitor": self._monitor, **state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        best = {"best": float | int | Tensor | None, "best_epoch": int | None}
        _layouts.check(self._op, state_dict, {"monitor": str, "waited": int, **best})
        self._reset()
        # The best of another number would mean nothing.
        if state_dict["monitor"] == self._monitor:
            self.best, self.best_epoch = state_dict["best"], state_dict["best_epoch"]
            self._waited = state_dict["waited"]

    def _reset(self) -> None:
        self.best = self.best_epoch = None
        self._waited = 0

    def _require(self, names: Iterable[str], hint: str = "") -> None:
        if self._monitor not in names:
            if self._monitor.removeprefix("val_") in names:
                hint = "; pass validation to fit, or monitor one of those"
            reason = f"monitor is {self._monitor!r}, but fit records {_arguments.listed(names, 20)}"
            raise ArgumentError(self._op, reason + hint, {"monitor": self._monitor})

    def _sign(self, run: Run) -> int:
        return 1 if (self._mode or run._modes[self._monitor]) == "max" else -1

    def _improved(self, run: Run, logs: dict[str, float]) -> bool:
        self._require(logs)
        value = logs[self._monitor]
        if self._monitor not in run._modes:
            # A number that a callback adds may differ from rank to rank.
            value = run._team.collect(f"is in {self._op}", value)[0]
        sign = self._sign(run)
        if math.isfinite(value) and (
            self.best is None or sign * (value - self.best) > self._min_delta
        ):
            self.best, self.best_epoch, self._waited = value, run.epoch, 0
            return True
        self._waited += 1
        return False


class EarlyStopping(Monitor):
    """Stop once `monitor` has gone `patience` epochs without improving by more than `min_delta`.

    With `restore_best`, the model ends with the weights and buffers of its best epoch, whether or
    not the run stopped early. `mode` is `"min"` or `"max"`, and is known for every named metric.
    The attributes `best` and `best_epoch` say what was best.

    >>> stop = bn.train.EarlyStopping("loss", patience=2)
    >>> model, data = nn.Linear(1, 1), (np.ones((4, 1)), np.ones(4))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model, lr=0), epochs=9, verbose=False)
    >>> len(bn.train.fit(model, data, callbacks=[stop], **options)["loss"]), stop.best_epoch
    (3, 1)
    """

    _weights: dict[str, Tensor] | None

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: Mode | None = None,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self._patience = _arguments.integer(self._op, "patience", patience, low=1)
        self._restores = bool(restore_best)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if self._improved(run, logs):
            self._weights = run.model.state_dict() if self._restores else None
        elif self._waited >= self._patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self._restores and self._weights is not None:
            run.model.load_state_dict(self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "weights": self._weights}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        _layouts.check(self._op, state_dict, {"weights": (type(None), {str: Tensor})})
        super().load_state_dict(state_dict)
        if self.best is not None:
            self._weights = state_dict["weights"]

    def _reset(self) -> None:
        super()._reset()
        self._weights = None


class ReduceOnPlateau(Monitor):
    """Multiply the learning rate by `factor` after each `patience` epochs without improvement.

    It scales a schedule as well as a number, and takes the rate no lower than `min_lr`. The other
    arguments are as in `EarlyStopping`.

    >>> reduce = bn.train.ReduceOnPlateau("loss", factor=0.5, patience=1)
    >>> model, data = nn.Linear(1, 1, bias=False), (np.zeros((4, 1)), np.ones(4))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model, lr=1), epochs=4, verbose=False)
    >>> bn.train.fit(model, data, callbacks=[reduce], **options)["lr"]
    [1.0, 1.0, 0.5, 0.25]
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        factor: float = 0.1,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode | None = None,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self._factor = _arguments.real(self._op, "factor", factor, below=1)
        self._patience = _arguments.integer(self._op, "patience", patience, low=1)
        self._min_lr = _arguments.real(self._op, "min_lr", min_lr)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if not self._improved(run, logs) and self._waited >= self._patience:
            self._waited = 0
            if (rate := run.optimizer._next_lr()) >= self._min_lr:
                least = self._min_lr / rate if rate else 0
                run.optimizer._lr_scale *= max(self._factor, least)


class KeepBest(Monitor):
    """Save the model to the file `path`, as `bn.save` does, whenever `monitor` is at its best.

    The file notes its score, so a better model from an earlier run stays. One whose score cannot
    be compared, being of other data or another loss, raises before the first step. The other
    arguments are as in `EarlyStopping`.

    >>> keep = bn.train.KeepBest("best.safetensors", "loss")
    >>> model, data = nn.Linear(1, 1), (np.ones((4, 1)), np.ones(4))
    >>> options = dict(loss="mse", optimizer=optim.SGD(model), epochs=2, verbose=False)
    >>> _ = bn.train.fit(model, data, callbacks=[keep], **options)
    >>> list(bn.load("best.safetensors"))
    ['weight', 'bias']
    """

    def __init__(
        self,
        path: PathLike,
        monitor: str = "val_loss",
        *,
        min_delta: float = 0.0,
        mode: Mode | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self._path = as_path(self._op, "path", path)
        self._facts: Facts = {}

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if run._team.rank == 0:
            prepare(self._op, self._path)
            self._facts = {"monitor": self._monitor, "mode": ("min", "max")[self._sign(run) > 0]}
            if run._setup is not None and self._monitor in run._modes:
                self._facts |= run._setup.facts_for(self._monitor)
            self._stored(self.best is None)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        is_first = self.best is None
        if not self._improved(run, logs) or run._team.rank:
            return
        # The file is read each time, since other runs may be competing for it.
        stored, score = self._stored(is_first), float(logs[self._monitor])
        if stored is None or self._sign(run) * (score - stored) >= 0:
            note = json.dumps({"value": score, "facts": self._facts})
            with error_context(self._op):
                _serialize.write(str(self._path), run.model, {_SCORE_KEY: note})

    def _stored(self, is_first: bool) -> float | None:
        """Return the score of the model in the file, if there is one to beat."""
        with writing(self._op, self._path):
            if not self._path.exists() or not self._path.stat().st_size:
                return None
            text = _safetensors.read_metadata(self._path).get(_SCORE_KEY, "null")
        try:
            note = json.loads(text)
        except ValueError:
            note = None
        if _layouts.fits(note, {"value": float, "facts": {str: str}}):
            if not (found := list(differences(note["facts"], self._facts).values())):
                return float(note["value"])
            why = "; ".join(found)
        elif is_first:
            why = "it notes no score"
        else:
            # The run has resumed, and this is the best that it saved before files had scores.
            return None
        raise FormatError(
            self._op,
            f"cannot tell whether {self._path} holds a better model, since {why}; delete it, or "
            "choose another path",
            {"path": str(self._path)},
        )
