"""The checkpoint's folder, which serves one run at a time, and the file in it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish._base._devices import use_device
from burnish._core import Tensor
from burnish._errors import FileError, FormatError, error_context
from burnish._io import _safetensors, _serialize
from burnish._io._folder_lock import folder_lock
from burnish._io._paths import prepare, writing
from burnish._trees._state_dict import schemas_of
from burnish.train._layouts import fits
from burnish.train._team import Team

_FILE = "checkpoint.safetensors"
# Version 1 is of one process, and 2 of several. Neither has `_SINCE_VERSION_3`.
VERSION = 3

_ENTRIES: dict[str, Any] = {
    **dict.fromkeys(("version", "epoch", "step", "batch", "gathered"), int),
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
    "setup": {str: str},
    "pace": {str: str},
    "lr": str | None,
    "changed": {str: list},
    "host_random": dict,
    "untrained": {"names": [str], "random": str},
    "ranks": list,
}
# What an older file is read as having. With no facts to compare, it resumes unchecked.
_SINCE_VERSION_3: dict[str, Any] = {
    **{key: {} for key in ("setup", "pace", "changed", "host_random")},
    "lr": None,
}


class Store:
    """Rank 0 alone touches the folder, so the other hosts need not see it."""

    def __init__(self, folder: Path, team: Team) -> None:
        self.path, self._team = folder / _FILE, team
        # What the file held when the folder was opened, until `take`.
        self._state: dict[str, Any] | None = None
        self._checksum: str | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keep other runs out of the folder, and read what it holds."""
        with ExitStack() as stack:
            self._team.on_first("is locking the checkpoint's folder", lambda: self._lock(stack))
            self._state = self._team.on_first("is reading the checkpoint", self._read)
            yield

    def schema(self) -> str | None:
        """Return the schema of the saved model."""
        return None if self._state is None else schemas_of(self._state["model"]).get("")

    def take(self) -> dict[str, Any] | None:
        """Hand the saved run over, if there is one, so that its memory goes once it is resumed."""
        state, self._state = self._state, None
        return state

    def write(self, state: dict[str, Any]) -> None:
        """Replace the file, atomically."""
        with error_context("fit"):
            self._team.on_first("is saving the checkpoint", lambda: self._write(state))

    def _lock(self, stack: ExitStack) -> None:
        prepare("fit", self.path)
        with writing("fit", self.path):
            try:
                stack.enter_context(folder_lock(self.path.parent))
                return
            except BlockingIOError:
                pass
        raise self._in_use()

    def _in_use(self) -> FileError:
        reason = f"another run is using {self.path.parent}; let it end, or choose another folder"
        return FileError("fit", reason, {"path": str(self.path)})

    def _stored_checksum(self) -> str | None:
        with suppress(OSError):
            return _safetensors.read_metadata(self.path).get(_safetensors.CHECKSUM_KEY)
        return None

    def _write(self, state: dict[str, Any]) -> None:
        # A lock may not reach other hosts, or Windows. A run that got past it shows in the file.
        if self._stored_checksum() not in (None, self._checksum):
            raise self._in_use()
        self._checksum = _serialize.write(str(self.path), state)

    def _read(self) -> dict[str, Any] | None:
        if not os.path.lexists(self.path):
            return None
        self._checksum = self._stored_checksum()
        # On the CPU, so that the device need not hold the model twice.
        with use_device("cpu"), error_context("fit", "cannot resume: "):
            state = _serialize.load(self.path)
        version, details = state.get("version"), {"path": str(self.path)}
        if isinstance(version, int) and version > VERSION:
            reason = f"{self.path} has version {version}, and this release reads up to {VERSION}"
            raise FormatError("fit", f"{reason}; upgrade Burnish", details | {"version": version})
        if isinstance(version, int) and version < 3:
            state = {**_SINCE_VERSION_3, **({} if version == 2 else {"ranks": []}), **state}
        state.setdefault("untrained", {"names": [], "random": ""})
        for key, kind in _ENTRIES.items():
            if not fits(state, {key: kind}):
                raise self.invalid(key)
        return state

    def invalid(self, key: str) -> FormatError:
        """Return the error for a file whose entry `key` is not as it was written."""
        reason = f"{self.path} is not a checkpoint of fit, since it has no valid {key!r}"
        remedy = "move it, or choose another folder"
        return FormatError("fit", f"{reason}; {remedy}", {"path": str(self.path)})
