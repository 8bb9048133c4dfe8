"""The checkpoint: all that a run needs, in one file. `docs/training.md` has its format."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish import _names, random
from burnish._core import Tensor
from burnish._devices import use_device
from burnish._errors import BurnishError, FormatError
from burnish._serialize import load, save
from burnish.nn._module import Module
from burnish.train._batches import Batches
from burnish.train._callbacks import Callback, Run
from burnish.train._common import blamed, prepare
from burnish.train._layouts import fits
from burnish.train._step import Step

_FILE = "checkpoint.safetensors"
# One process still writes version 1. Several add their own states, which makes version 2.
VERSION = 2
_DIFFERENCES_SHOWN = 12

_ENTRIES: dict[str, Any] = {
    **dict.fromkeys(("epoch", "step", "batch", "gathered"), int),
    **dict.fromkeys(("model", "others", "layers", "flags", "optimizer"), dict),
    **dict.fromkeys(("optimizer_type", "first_lr"), str),
    "stopped": bool,
    "history": [{str: int | float}],
    "sums": {
        "scores": {str: {str: Tensor}},
        "gradients": {str: Tensor},
        "weight": Tensor,
        "loss_scale": (type(None), {"value": Tensor, "streak": Tensor}),
    },
    "callbacks": dict,
    "random": Tensor,
    "loader": dict | None,
}


class Checkpoint:
    """Saves a run in a folder, and resumes it from there. `loss` may be a module with state."""

    def __init__(
        self,
        folder: Path,
        run: Run,
        step: Step,
        batches: Batches,
        callbacks: list[Callback],
        loss: object,
    ) -> None:
        self.path = folder / _FILE
        run._team.on_first("is preparing the checkpoint's folder", self._prepare)
        self._run, self._step, self._loader, self._loss = run, step, batches.loader, loss
        self._callbacks = dict(_keyed(callbacks))
        self._first_lr = self._lr()
        # Only flags that callbacks have changed are saved. The rest are the script's to choose.
        self._first_flags = {key: getattr(*place) for key, place in self._flags().items()}
        # The step that the file holds.
        self.saved_step: int | None = None

    def save(self, position: dict[str, Any] | None) -> None:
        """Replace the file, atomically. `position` is the loader's state."""
        state = self._state(position)
        with blamed("fit"):
            self._run._team.on_first("is saving the checkpoint", lambda: save(self.path, state))
        self.saved_step = self._run.step

    def resume(self) -> None:
        """Load the run that the folder holds, if any. One that does not fit changes nothing."""
        run = self._run
        state = run._team.on_first("is reading the checkpoint", self._read)
        if state is None:
            return
        rows_done = self._regroup(state)
        if differences := list(self._differences(state)):
            more = len(differences) - _DIFFERENCES_SHOWN
            raise FormatError(
                "fit",
                f"{self.path} is of another run: {'; '.join(differences[:_DIFFERENCES_SHOWN])}"
                f"{f'; and {more} more' * (more > 0)}. Set the run up as before, or choose "
                "another folder",
                {"path": str(self.path), "differences": differences},
            )
        given_lr, state = self._lr(), self._own(state)
        with blamed("fit", f"in {self.path}, "):
            run.optimizer.load_state_dict(state["optimizer"])
            run.model.load_state_dict(state["model"])
            for name, handle in self._others().items():
                handle.assign(state["others"][name].to(handle.device))
            self._step.load_state_dict(state["sums"], state["step"])
            random.set_state(state["random"])
            if self._loader is not None and state["loader"] is not None:
                self._loader.load_state_dict(state["loader"])
        if self._loader is not None and rows_done:
            self._loader._skip_to(rows_done)
            state["batch"] = max(self._loader.state_dict()["batches"], 1)
        self._set_flags(state["flags"])
        run.epoch, run.step, run._stopped = state["epoch"], state["step"], state["stopped"]
        run._batch, run._gathered = state["batch"], state["gathered"]
        run.history._rows, self._first_lr = state["history"], state["first_lr"]
        self.saved_step = run.step
        for key, callback in self._callbacks.items():
            if key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])
        if given_lr not in (self._first_lr, self._lr()):
            warnings.warn(
                f"fit: the optimizer has lr={given_lr}, but the run resumes with its checkpoint's "
                f"lr={self._lr()}; to change that, set run.optimizer.lr in a callback's on_start",
                RuntimeWarning,
                stacklevel=4,
            )

    def _prepare(self) -> None:
        prepare("fit", self.path)

    def _state(self, position: dict[str, Any] | None) -> dict[str, Any]:
        run = self._run
        flags = {key: getattr(*place) for key, place in self._flags().items()}
        states = {key: callback.state_dict() for key, callback in self._callbacks.items()}
        return {
            "version": 1,
            "epoch": run.epoch,
            "step": run.step,
            "batch": run._batch,
            "gathered": run._gathered,
            "stopped": run._stopped,
            "history": run.history._rows,
            "model": run.model,
            "others": self._others(),
            "layers": self._layers(),
            "flags": {key: on for key, on in flags.items() if on != self._first_flags.get(key)},
            "optimizer": run.optimizer,
            "optimizer_type": type(run.optimizer).__name__,
            "first_lr": self._first_lr,
            "sums": self._step.state_dict(gathering=run._gathered > 0),
            "random": random.get_state(),
            "loader": position,
            "callbacks": {key: state for key, state in states.items() if state},
        }

    def _own(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the state as this process takes it up."""
        return state

    def _regroup(self, state: dict[str, Any]) -> int:
        """Fit the loader's state to another number of ranks, and return the rows that are done."""
        position, ranks = state["loader"] or {}, len(state.get("ranks", [None]))
        counts = [position.get(name) for name in ("key", "batches", "batch_size")]
        is_within = all(type(count) is int for count in counts)
        if self._loader is None or ranks == self._run._team.size or not is_within:
            return 0
        state["loader"] = position | {"batches": 0, "batch_size": self._loader.batch_size}
        return int(position["batches"] * position["batch_size"])

    def _read(self) -> dict[str, Any] | None:
        if not os.path.lexists(self.path):
            return None
        # On the CPU, so that the device need not hold the model twice.
        with use_device("cpu"), blamed("fit", "cannot resume: "):
            state = load(self.path)
        version, details = state.get("version"), {"path": str(self.path)}
        if isinstance(version, int) and version > VERSION:
            reason = f"{self.path} has version {version}, and this release reads up to {VERSION}"
            raise FormatError("fit", f"{reason}; upgrade Burnish", details | {"version": version})
        entries = {"version": int, **_ENTRIES, **({"ranks": list} if version == 2 else {})}
        for key, kind in entries.items():
            if not fits(state, {key: kind}):
                reason = f"{self.path} is not a checkpoint of fit, since it has no valid {key!r}"
                raise FormatError("fit", f"{reason}; move it, or choose another folder", details)
        return state

    def _differences(self, state: dict[str, Any]) -> Iterator[str]:
        run = self._run
        tensors = run.model._saved("fit") | self._others()
        yield from _compared(_shapes(state["model"] | state["others"]), _shapes(tensors))
        yield from _compared(state["layers"], self._layers(), "layer ")
        if (kind := type(run.optimizer).__name__) != state["optimizer_type"]:
            yield f"the optimizer is {state['optimizer_type']} there and {kind} here"
        # One that only the saved model has is named above.
        known = run.optimizer._params.keys() | (state["model"].keys() - tensors.keys())
        for name in sorted(state["sums"]["gradients"].keys() - known):
            yield f"{name!r} has a gradient there, and is not trained here"
        if state["gathered"] >= self._step.settings.accumulate:
            yield f"{state['gathered']} batches await an update there, and accumulate is too small"
        if self._loader is None or state["loader"] is None:
            if state["epoch"] > len(state["history"]):
                yield "it is from within an epoch, which only a bn.data.Loader can resume"
            return
        try:
            self._loader._check_state(state["loader"])
        except BurnishError as error:
            yield f"the data {error.reason.partition(';')[0]}"

    def _others(self) -> dict[str, Tensor]:
        return other_parameters(self._run, self._loss) | generators(self._run.model)

    def _layers(self) -> dict[str, str]:
        """Name Burnish's own layers, since a ReLU and a Tanh have no weights to tell them by."""
        kinds = {path: type(module) for path, module in self._run.model._walk() if path}
        return {
            path: k.__name__ for path, k in kinds.items() if k.__module__.startswith("burnish.")
        }

    def _flags(self) -> dict[str, tuple[object, str]]:
        """Return the object and attribute of each flag that `freeze` or `eval` sets."""
        model = self._run.model
        flags: dict[str, tuple[object, str]] = {}
        for name, parameter in model.parameters().items():
            flags[f"trainable:{name}"] = parameter, "_trainable"
        for path, module in model._walk():
            flags |= {
                f"frozen:{path}": (module, "_frozen"),
                f"training:{path}": (module, "training"),
            }
        return flags

    def _set_flags(self, saved: dict[str, bool]) -> None:
        for key, (owner, attribute) in self._flags().items():
            if key in saved:
                setattr(owner, attribute, saved[key])
                del self._first_flags[key]

    def _lr(self) -> str:
        optimizer = self._run.optimizer
        return repr(optimizer.lr) if optimizer._custom_schedule is None else "a function"


def other_parameters(run: Run, loss: object) -> dict[str, Tensor]:
    """Return the live parameters that the model's own state dict leaves out."""
    own = {id(tensor) for tensor in run.model._saved("fit").values()}
    found = {f"optimizer.{name}": p for name, p in run.optimizer._params.items()}
    if isinstance(loss, Module):
        found |= {f"loss.{name}": p for name, p in loss.parameters().items()}
    return {name: tensor for name, tensor in found.items() if id(tensor) not in own}


def generators(model: Module) -> dict[str, Tensor]:
    """Return the live states of the generators that are attributes of the model."""
    return {
        f"generator.{_names.join(path, name)}": leaf._state
        for path, module in model._walk()
        for name, leaf, _ in _names.walk(vars(module))
        if isinstance(leaf, random.Generator)
    }


def _keyed(callbacks: list[Callback]) -> Iterator[tuple[str, Callback]]:
    """Name callbacks by class, so that adding one of another class does not mix up their states."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield f"{name}.{seen[name]}", callback


def _shapes(tensors: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{x.dtype.name}{x.shape}" if isinstance(x, Tensor) else type(x).__name__
        for name, x in tensors.items()
    }


def _compared(there: dict[str, str], here: dict[str, str], prefix: str = "") -> Iterator[str]:
    for name in there | here:
        if (old := there.get(name, "absent")) != (new := here.get(name, "absent")):
            yield f"{prefix}{name!r} is {old} there and {new} here"
