"""What a family says of its GGUF files, and reading the metadata under its name."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from burnish._base._arguments import listed
from burnish._errors import ShapeError

if TYPE_CHECKING:
    from burnish._core import Tensor
    from burnish.models._gguf.reader import File
    from burnish.models._pretrained import Pretrained


class Place(NamedTuple):
    """A parameter of a model."""

    name: str
    shape: tuple[int, ...]
    # As a file has it.
    stored_shape: tuple[int, ...]


class Architecture(ABC):
    """One value of `general.architecture`. The keys of its metadata leave out that name."""

    # Each layer's name in a model and in a file, with `{}` for the number of its block.
    layers: ClassVar[Mapping[str, str]]
    # The tensors that hold settings, and not weights.
    constants: ClassVar[tuple[str, ...]] = ()
    # Whether a file may lack any bias, which then is zero.
    optional_biases = False

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def read(self, metadata: Metadata) -> dict[str, Any]:
        """Return a file's Hugging Face config, less its type, vocabulary, tying and stop tokens."""

    @abstractmethod
    def write(self, config: Any) -> dict[str, Any]:
        """Return the metadata beyond every decoder's sizes, and the values of any `constants`."""

    def stored(self, config: Any, name: str, rows: Tensor) -> Tensor:
        """Return the rows of the model's weight `name`, which may be packed, as a file has them."""
        return rows

    def loaded(self, name: str, vector: Tensor) -> Tensor:
        """Return the model's vector `name`, such as a norm's weight, given that of a file."""
        return vector

    def stored_shape(self, config: Any, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return a weight's shape in a file, which may split the first axis."""
        return shape

    def places(self, model: Pretrained) -> dict[str, Place]:
        """Return the parameters of a model, by their names in a file. A tied head is among them."""
        found = {}
        for name, weight in model._saved("save").items():
            layer, _, part = name.rpartition(".")
            theirs = self.layers[re.sub(_NUMBER, "{}", layer)].format(*re.findall(_NUMBER, layer))
            stored = self.stored_shape(model.config, name, weight.shape)
            found[f"{theirs}.{part}"] = Place(name, weight.shape, stored)
        return found


_NUMBER = r"\b\d+\b"


class Metadata:
    """The checked settings of a file, by their keys after the architecture's name."""

    def __init__(self, file: File, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."

    def get(self, key: str, default: Any) -> Any:
        """Return a setting of the default's type."""
        return self.file.setting(self._prefix + key, type(default), default)

    def size(self, key: str, default: int | None = None) -> int:
        return self.file.positive(self._prefix + key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.file.positive(self._prefix + key, float, default)

    def one_of(self, key: str, *implemented: Any) -> Any:
        """Return a setting that changes the outputs. Its default is the first value given."""
        if (value := self.get(key, implemented[0])) not in implemented:
            key = self._prefix + key
            reason = f"sets {key} to {value!r}, and Burnish implements only {listed(implemented)}"
            raise self.file.error(reason, option=key, value=value)
        return value

    def depth(self) -> int:
        layers, tensors = self.size("block_count"), len(self.file.entries)
        if layers > tensors:
            reason = f"is damaged: it claims {layers:,} layers, and has {tensors} tensors"
            raise self.file.error(reason, layers=layers)
        return layers

    def has_tensor(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.file.entries)

    def constant(self, name: str, length: int) -> list[float] | None:
        """Return the values of one of the architecture's `constants`, if the file has it."""
        if name not in self.file.entries:
            return None
        self.check_shape(name, (length,))
        return list(self.file.floats(name).tolist())

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.file.entries:
            reason = f"lacks the tensor {name!r}; convert the model again"
            raise self.file.error(reason, missing=[name])
        return self.file.entries[name].shape

    def check_shape(self, name: str, expected: tuple[int, ...]) -> None:
        if (shape := self.shape(name)) != expected:
            path = self.file.path
            raise ShapeError(
                "load",
                f"expected shape {expected} for {name!r}, as the metadata of {path} imply, got "
                f"{shape}; convert the model again",
                {"path": path, "name": name, "expected": expected, "got": shape},
            )
