"""The checkpoint: all that a run needs, in one file. `docs/training.md` has its format."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from burnish import random
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import BurnishError, FormatError, error_context
from burnish.nn._loading import may_lack
from burnish.nn._module import Module
from burnish.train import _host_random
from burnish.train._attributes import generators
from burnish.train._backbone import Backbone
from burnish.train._batches import Batches
from burnish.train._callbacks import Callback, Monitor, Run
from burnish.train._setup import Setup, differences
from burnish.train._step import Step
from burnish.train._store import VERSION, Store

_DIFFERENCES_SHOWN = 12
# The facts that a loss or a metric is a number of.
_SCORED = ("data", "validation", "loss")


class Checkpoint:
    """Saves a run, and resumes it. `loss` may be a module with state.

    With `allows_changes`, the saved run may have had other data, another loss or other settings.
    """

    def __init__(
        self,
        store: Store,
        run: Run,
        setup: Setup,
        step: Step,
        batches: Batches,
        callbacks: list[Callback],
        loss: object,
        allows_changes: bool,
    ) -> None:
        self.path, self._store, self._allows_changes = store.path, store, allows_changes
        self._run, self._setup, self._step, self._loss = run, setup, step, loss
        self._loader, self._device = batches.loader, batches.device
        self._callbacks = dict(_keyed(callbacks))
        self._facts, self._pace, self._first_lr = setup.facts(), setup.pace(), self._lr()
        self._first_batches = setup.first_batches()
        # Only what the run has changed is saved as state. The rest is the script's to choose.
        self._first_flags = {key: getattr(*place) for key, place in self._flags().items()}
        self._first = setup.attributes(of_weights=True)
        self._settings = {name: each.text for name, each in self._first.items() if each.is_setting}
        self._backbone = Backbone(run.model, loss, run.optimizer)
        self._maker = batches.maker()
        self._first_host_random = _host_random.get_states(self._maker)
        # The step that the file holds.
        self.saved_step: int | None = None

    def save(self, position: dict[str, Any] | None) -> None:
        """Replace the file, atomically. `position` is the loader's state."""
        self._store.write(self._state(position))
        self.saved_step = self._run.step

    def resume(self) -> None:
        """Load the run that the folder holds, if any. One that does not fit changes nothing."""
        run, state = self._run, self._store.take()
        if state is None:
            return
        rows_done = self._regroup(state)
        changes = run._team.on_first("is checking the checkpoint", partial(self._check, state))
        if changes and state["loader"] is not None and self._loader is not None:
            state["loader"] = state["loader"] | {"seed": self._loader._seed}
            if self._misplaced(state):
                # No row of the other data stands for the one that the epoch had come to.
                state["loader"], rows_done = state["loader"] | {"key": None, "batches": 0}, 0
        state = self._own(state)
        with error_context("fit", f"in {self.path}, "):
            self._load_optimizer(state, may_restart=any("optimizer" in name for name in changes))
            run.model.load_state_dict(state["model"])
            for name, handle in self._others().items():
                if name in state["others"]:
                    handle.assign(state["others"][name].to(handle.device))
            self._step.load_state_dict(state["sums"], state["step"])
            random.set_state(state["random"])
            _host_random.set_states(state["host_random"], self._maker)
            if self._loader is not None and state["loader"] is not None:
                self._loader.load_state_dict(state["loader"])
        if self._loader is not None and rows_done:
            self._loader._skip_to(rows_done)
            state["batch"] = max(self._loader.state_dict()["batches"], 1)
        self._backbone.restart(state["untrained"]["names"])
        self._set_flags(state["flags"])
        self._set_attributes(state["changed"])
        self._first_host_random |= dict.fromkeys(state["host_random"])
        run.epoch, run.step = state["epoch"], state["step"]
        run._batch, run._gathered = state["batch"], state["gathered"]
        run._stopped, run.history._rows = state["stopped"] and not changes, state["history"]
        self.saved_step = run.step
        is_rescored = any(word in name for name in changes for word in _SCORED)
        for key, callback in self._callbacks.items():
            if is_rescored and isinstance(callback, Monitor):
                # The best on other data, or by another loss, would mean nothing.
                callback._reset()
            elif key in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][key])

    def _state(self, position: dict[str, Any] | None) -> dict[str, Any]:
        run = self._run
        flags = {key: getattr(*place) for key, place in self._flags().items()}
        states = {key: callback.state_dict() for key, callback in self._callbacks.items()}
        changed = self._changed()
        settings = {name: text for name, text in self._settings.items() if name not in changed}
        return {
            "version": VERSION,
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
            "changed": changed,
            "setup": self._facts | self._first_batches | settings,
            "pace": self._pace,
            "untrained": {"names": self._backbone.unchanged(), "random": self._setup.first_random},
            "optimizer": run.optimizer,
            "optimizer_type": type(run.optimizer).__name__,
            "first_lr": self._first_lr,
            "lr": self._lr(),
            "sums": self._step.state_dict(gathering=run._gathered > 0),
            "random": random.get_state(),
            "host_random": self._host_random(),
            "loader": position,
            "callbacks": {key: state for key, state in states.items() if state},
            "ranks": [],
        }

    def _changed(self) -> dict[str, list[Any]]:
        """Return each attribute that the run has changed, with its value if that can be saved."""
        return {
            name: now.saved(self._first[name].value)
            for name, now in self._setup.attributes(of_weights=True).items()
            if self._first.get(name, now).text != now.text
        }

    def _host_random(self) -> dict[str, Any]:
        return _host_random.moved_since(self._first_host_random, self._maker)

    def _own(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the state as this process takes it up."""
        return state

    def _regroup(self, state: dict[str, Any]) -> int:
        """Fit the loader's state to another number of ranks, and return the rows that are done."""
        position, ranks = state["loader"] or {}, len(state["ranks"]) or 1
        counts = [position.get(name) for name in ("key", "batches", "batch_size")]
        is_within = all(type(count) is int for count in counts)
        if self._loader is None or ranks == self._run._team.size or not is_within:
            return 0
        state["loader"] = position | {"batches": 0, "batch_size": self._loader.batch_size}
        return int(position["batches"] * position["batch_size"])

    def _check(self, state: dict[str, Any]) -> list[str]:
        """Raise if the saved run cannot be this one, and name what has been allowed to change."""
        misfits, changes = list(self._misfits(state)), self._changes(state)
        if not misfits and (self._allows_changes or not changes):
            return list(changes)
        found = [*misfits, *([] if self._allows_changes else changes.values())]
        more = len(found) - _DIFFERENCES_SHOWN
        remedy = "Set the run up as before, or choose another folder"
        if not misfits:
            remedy += ", or pass resume='changed' to train the saved model further"
        if any("data" in name for name in changes) and "validation" in " ".join(changes):
            remedy += ". A split needs a seed, or the run validates on rows that it has trained on"
        raise FormatError(
            "fit",
            f"{self.path} is of another run: {'; '.join(found[:_DIFFERENCES_SHOWN])}"
            f"{f'; and {more} more' * (more > 0)}. {remedy}",
            {"path": str(self.path), "differences": found},
        )

    def _misfits(self, state: dict[str, Any]) -> Iterator[str]:
        """Say why the saved state cannot be loaded at all."""
        run, others = self._run, self._others()
        saved = state["others"]
        if self._allows_changes:
            # Another loss brings its own parameters.
            saved = {name: x for name, x in saved.items() if name in others}
            others = {name: others[name] for name in saved}
        own = run.model._saved("fit")
        tensors = {
            name: x for name, x in own.items() if not may_lack(state["model"], name)
        } | others
        yield from _compared(_shapes({**state["model"], **saved}), _shapes(tensors))
        # One that only the saved model has is named above.
        known = run.optimizer._params.keys() | (state["model"].keys() - tensors.keys())
        for name in sorted(state["sums"]["gradients"].keys() - known):
            yield f"{name!r} has a gradient there, and is not trained here"
        if state["gathered"] >= self._step.settings.accumulate:
            yield f"{state['gathered']} batches await an update there, and accumulate is too small"

    def _changes(self, state: dict[str, Any]) -> dict[str, str]:
        """Say how this call differs from the saved run's, by the name of each difference."""
        run = self._run
        found = {text: text for text in _compared(state["layers"], self._layers(), "layer ")}
        if (kind := type(run.optimizer).__name__) != state["optimizer_type"]:
            found["optimizer"] = f"the optimizer is {state['optimizer_type']} there and {kind} here"
        if misplaced := self._misplaced(state):
            found["position"] = misplaced
        if found and not self._allows_changes:
            # Every setting of a layer of another kind would be listed too.
            return found | differences(state["setup"], self._facts)
        found |= differences(state["setup"], self._facts | self._settings)
        if state["setup"]:
            found |= differences(state["setup"], self._setup.probed_first_batches(state["setup"]))
        names = state["untrained"]["names"]
        is_seeded = state["untrained"]["random"] == self._setup.first_random
        saved = {**state["model"], **state["others"]}
        if others := self._backbone.others(saved, names, is_seeded=is_seeded):
            found["weights"] = f"the untrained weights {listed(others, 3)} have other values there"
        if state["lr"] is not None and self._first_lr not in (state["first_lr"], state["lr"]):
            found["lr"] = f"lr is {state['first_lr']} there and {self._first_lr} here"
        if state["stopped"] or len(state["history"]) >= run.epochs:
            # With nothing left to train, the weights would be wholly those of the other settings.
            found |= differences(state["pace"], self._pace)
        return found

    def _misplaced(self, state: dict[str, Any]) -> str | None:
        """Say why the data cannot carry on from the saved position."""
        if self._loader is None or state["loader"] is None:
            if state["epoch"] > len(state["history"]):
                return "it is from within an epoch, which only a bn.data.Loader can resume"
            return None
        try:
            self._loader._check_state(state["loader"])
        except BurnishError as error:
            return f"the data {error.reason.partition(';')[0]}"
        return None

    def _load_optimizer(self, state: dict[str, Any], *, may_restart: bool) -> None:
        """With `may_restart`, slots that do not fit start anew, and the schedule carries on."""
        optimizer, given = self._run.optimizer, self._run.optimizer.lr
        try:
            optimizer.load_state_dict(state["optimizer"])
        except FormatError:
            if not may_restart:
                raise
            kept = {key: state["optimizer"].get(key) for key in ("step", "lr", "lr_scale")}
            optimizer.load_state_dict(optimizer.state_dict() | kept)
        if self._first_lr in (state["first_lr"], self._lr()):
            self._first_lr = state["first_lr"]
        else:
            optimizer.lr = given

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

    def _set_attributes(self, changed: dict[str, list[Any]]) -> None:
        for name, attribute in self._setup.attributes(of_weights=True).items():
            if name in changed:
                # With no text to match, it counts as changed from now on.
                self._first[name] = attribute._replace(text="")
                if len(changed[name]) == 2:
                    attribute.restore(self._device, *changed[name])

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
