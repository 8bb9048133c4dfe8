"""Reading a Hugging Face `config.json`: checked values, and refusing what is not implemented."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from burnish._base._arguments import listed
from burnish._errors import FormatError

_T = TypeVar("_T")


class Reader:
    """The options of one config. One that is absent or null has its default."""

    def __init__(self, op: str, options: Mapping[str, Any], within: str = "") -> None:
        if not isinstance(options, Mapping):
            raise TypeError(f"{op}: expected a config dict, got {type(options).__name__}")
        self.op, self.options, self._within = op, options, within

    def get(self, key: str, default: Any = None) -> Any:
        value = self.options.get(key)
        return default if value is None else value

    def error(self, key: str, expected: str, remedy: str = "correct the config") -> FormatError:
        name, value = self._within + key, self.options.get(key)
        reason = f"expected the config's {name} to be {expected}, got {value!r:.200}; {remedy}"
        return FormatError(self.op, reason, {"option": name, "value": value})

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not _is_size(value):
            raise self.error(key, "a positive integer")
        return int(value)

    def sizes(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        values = self.get(key, default)
        if not (isinstance(values, list | tuple) and values and all(map(_is_size, values))):
            raise self.error(key, "a list of positive integers")
        return tuple(values)

    def divisor(self, key: str, default: int, of: int) -> int:
        value = self.size(key, default)
        if of % value:
            raise self.error(key, f"a divisor of {of}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.error(key, "a positive number in float32's range")
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        """Return `count` factors, which are 1 by default."""
        values = self.get(key, [1.0] * count)
        is_list = isinstance(values, list | tuple) and len(values) == count
        if not (is_list and all(map(_is_positive, values))):
            raise self.error(key, f"a list of {count} positive numbers")
        return tuple(map(float, values))

    def probability(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if not (value == 0 or (_is_positive(value) and value <= 1)):
            raise self.error(key, "a number from 0 to 1")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def tokens(self, key: str) -> tuple[int, ...]:
        value = self.get(key, ())
        values = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(type(token) is int for token in values):
            raise self.error(key, "a token id or a list of them")
        return values

    def padding(self, vocabulary: int) -> int | None:
        """Return the row of the embedding that gets no gradient, if there is one."""
        token = self.get("pad_token_id")
        is_row = type(token) is int and -vocabulary <= token < vocabulary
        return int(token % vocabulary) if is_row else None

    def classes(self) -> int:
        """Return the number of outputs of a classification head."""
        return len(self.section("id2label").options) or self.size("num_labels", 2)

    def section(self, key: str) -> "Reader":
        if not isinstance(options := self.get(key, {}), Mapping):
            raise self.error(key, "a dict")
        return Reader(self.op, options, f"{self._within}{key}.")

    def one_of(self, key: str, *implemented: _T) -> _T:
        """Return an option that changes the outputs. Its default is the first value given."""
        value: _T = self.get(key, implemented[0])
        if value not in implemented:
            expected = listed(implemented) if len(implemented) == 1 else None
            raise self.unsupported(key, expected or f"one of {listed(implemented)}")
        return value

    def architecture(self, *implemented: str) -> str:
        """Return the name of the class that wrote the checkpoint, by default the first given."""
        names = self.get("architectures") or [implemented[0]]
        if not (isinstance(names, list | tuple) and names[0] in implemented):
            raise self.unsupported("architectures", f"one of {listed(implemented)}")
        return str(names[0])

    def refuse(self, *keys: str) -> None:
        """Raise if any of these options is set."""
        for key in keys:
            if self.get(key):
                raise self.unsupported(key, "unset")

    def unsupported(self, key: str, expected: str) -> FormatError:
        remedy = "Burnish does not implement that, so choose another checkpoint"
        return self.error(key, expected, remedy)

    def text(self) -> str:
        return json.dumps(dict(self.options))


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_positive(value: object) -> bool:
    """Whether `value` is above 0 and in float32's range, so that ratios of a few stay finite."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-45 <= value < 1e39


@dataclass(frozen=True)
class Config:
    """The settings of a model, which its family's subclass spells out."""

    # As text it cannot be changed, and `jit` compares it in one step.
    _json: str = field(repr=False)

    @property
    def source(self) -> dict[str, Any]:
        """A copy of the Hugging Face config that these settings were read from."""
        return dict(json.loads(self._json))

    @property
    def labels(self) -> list[str]:
        """The name of each class, if the model has a classification head."""
        names = self.source.get("id2label") or {}
        return [names.get(str(index), f"LABEL_{index}") for index in range(len(names))]


@dataclass(frozen=True)
class LanguageConfig(Config):
    """What generating text needs to know of any language model."""

    vocabulary: int
    context: int
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    eps: float
    tied: bool
    attention_dropout: float
    stop_tokens: tuple[int, ...]
