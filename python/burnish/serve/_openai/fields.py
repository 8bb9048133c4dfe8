"""Reading the fields of a request, so that each is either used or refused by its name."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from burnish._base._arguments import listed
from burnish.serve._json import KINDS, dumps
from burnish.serve._refusal import Refusal, quoted

_T = TypeVar("_T")

# A tokenizer takes seconds and gigabytes for a long text, so its length is checked first.
_CHARACTERS_A_TOKEN, _ANY_MODELS_CHARACTERS = 32, 1 << 18
TOO_LONG = "context_length_exceeded"


class Fields:
    """The fields of a JSON object that have not been read yet. One that is `null` is absent."""

    def __init__(self, given: Mapping[str, Any], path: str = "") -> None:
        self._left = {name: value for name, value in given.items() if value is not None}
        self._path = path

    def take(self, name: str) -> Any:
        """Return a field of any type, or `None`."""
        return self._left.pop(name, None)

    def get(self, name: str, kind: type[_T]) -> _T | None:
        if (value := self.take(name)) is not None and type(value) is not kind:
            raise self.wrong(name, KINDS[kind], value)
        return value

    def require(self, name: str, kind: type[_T]) -> _T:
        if (value := self.get(name, kind)) is None:
            raise self.wrong(name, KINDS[kind], None)
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, bool)
        return default if value is None else value

    def integer(self, name: str, low: int, high: int = 2**63 - 1) -> int | None:
        if (value := self.get(name, int)) is not None and not low <= value <= high:
            bounds = f"from {low} to {high}" if value > high else f"at least {low}"
            raise self.wrong(name, bounds, value)
        return value

    def number(
        self, name: str, low: float, high: float, default: float | None = None
    ) -> float | None:
        if (value := self.take(name)) is None:
            return default
        if type(value) not in (int, float) or not low <= value <= high:
            raise self.wrong(name, f"a number from {low:g} to {high:g}", value)
        return float(value)

    def one_of(self, name: str, *values: str) -> str:
        """Return a field that is one of `values`, by default the first."""
        if (value := self.get(name, str)) is not None and value not in values:
            raise self.wrong(name, f"one of {listed(values)}", value)
        return value or values[0]

    def section(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.")

    def unimplemented(self, name: str, *neutral: object, remedy: str = "leave it out") -> None:
        """Refuse a field, unless it has one of the values that ask for nothing."""
        if (value := self.take(name)) is not None and value not in neutral:
            other = f" other than {dumps(neutral[0]).decode()}" if neutral else ""
            path = self._path + name
            reason = f"this server does not implement {path}{other}; {remedy}"
            raise Refusal(reason, param=path, code="unsupported_parameter")

    def finish(self) -> None:
        """Refuse whatever has not been read."""
        for name in self._left:
            path = self._path + name[:60]
            reason = f"this route does not take the parameter {path!r}; leave it out"
            raise Refusal(reason, param=path, code="unsupported_parameter")

    def wrong(self, name: str, expected: str, value: object) -> Refusal:
        got, path = "nothing" if value is None else quoted(value), self._path + name
        return Refusal(f"expected {path} to be {expected}, got {got}", param=path)


def check_count(name: str, count: int, most: int, flag: str = "--max-rows") -> None:
    """Refuse a request with no rows, or with more than one request may have."""
    if not 0 < count <= most:
        remedy = f"; send fewer at a time, or raise {flag}" if count else ""
        raise Refusal(f"expected from 1 to {most} rows for {name}, got {count}{remedy}", param=name)


def check_characters(name: str, count: int, context: int | None) -> None:
    """Refuse a text that is far too long for a model, before it is tokenized."""
    most = max(_CHARACTERS_A_TOKEN * (context or 0), _ANY_MODELS_CHARACTERS)
    if count > most:
        reason = f"{name} has {count} characters, and the limit for this model's context is {most}"
        raise Refusal(f"{reason}; shorten it", param=name, code=TOO_LONG)


def finite(logprob: float) -> float:
    """JSON has no infinity, so the API writes -9999 for a token that cannot come."""
    return logprob if math.isfinite(logprob) else -9999.0
