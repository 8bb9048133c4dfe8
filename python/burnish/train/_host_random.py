"""The generators that datasets and loaders draw from: their own, and other libraries'."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from burnish._errors import FormatError
from burnish.nn._module import Module
from burnish.random import Generator

# How many objects deep a loader's generators are looked for, and in how large a collection.
_DEPTH, _ITEMS = 6, 32


class _Stream(NamedTuple):
    # The state is plain values, which compare and which `bn.save` takes.
    get: Callable[[], Any]
    set: Callable[[Any], object]


def get_states(data: object = None) -> dict[str, Any]:
    """Return the state of each global generator, and of each that a loader or dataset holds."""
    return {name: stream.get() for name, stream in _streams(data).items()}


def moved_since(earlier: Mapping[str, Any], data: object = None) -> dict[str, Any]:
    """Return the states that differ from those in `earlier`."""
    return {name: state for name, state in get_states(data).items() if state != earlier.get(name)}


def set_states(states: Mapping[str, Any], data: object = None) -> None:
    """Put the generators that `states` names where they were."""
    try:
        for name, stream in _streams(data).items():
            if name in states:
                stream.set(states[name])
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        reason = f"the state of another library's random generator does not fit it ({error})"
        raise FormatError("fit", f"{reason}; resume with the same version of that") from error


@contextmanager
def rewound(data: object = None) -> Iterator[None]:
    """Afterwards, put the generators that have moved back where they were."""
    before = get_states(data)
    try:
        yield
    finally:
        moved = moved_since(before, data)
        set_states({name: state for name, state in before.items() if name in moved}, data)


def _streams(data: object) -> dict[str, _Stream]:
    found = {"python": _Stream(random.getstate, random.setstate), "numpy": _of_numpy(np.random)}
    # Whoever draws from PyTorch has imported it.
    if torch := sys.modules.get("torch"):
        found["torch"] = _of_pytorch(torch.default_generator)
    level, seen = {"data": data}, set()
    for _ in range(_DEPTH):
        inner: dict[str, object] = {}
        for name, value in level.items():
            if id(value) in seen:
                continue
            seen.add(id(value))
            if stream := _stream_of(value):
                # With the class in the name, a generator of another kind takes no saved state.
                found[f"{name}:{type(value).__module__}"] = stream
            else:
                inner |= {f"{name}.{key}": part for key, part in _parts(value)}
        level = inner
    return found


def _parts(value: Any) -> Iterable[tuple[object, object]]:
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        return list(items) if len(value) <= _ITEMS else ()
    # A model's generators are saved with it.
    is_opaque = issubclass(type(value), type | ModuleType | Module)
    return list(vars(value).items()) if type(value).__dictoffset__ and not is_opaque else ()


def _stream_of(rng: Any) -> _Stream | None:
    kind = type(rng)
    if kind is random.Random:
        return _Stream(rng.getstate, rng.setstate)
    if kind is np.random.RandomState:
        return _of_numpy(rng)
    if kind is np.random.Generator:
        bits = rng.bit_generator
        return _Stream(lambda: _plain(bits.state), partial(setattr, bits, "state"))
    if kind is Generator:
        return _Stream(
            lambda: rng.get_state().tolist(),
            lambda state: rng.set_state(np.array(state, np.uint64)),
        )
    is_pytorchs = kind is getattr(sys.modules.get("torch"), "Generator", None)
    return _of_pytorch(rng) if is_pytorchs else None


def _of_numpy(rng: Any) -> _Stream:
    return _Stream(lambda: _plain(rng.get_state(legacy=False)), rng.set_state)


def _of_pytorch(rng: Any) -> _Stream:
    torch = sys.modules["torch"]
    return _Stream(
        lambda: rng.get_state().numpy().tobytes().hex(),
        lambda state: rng.set_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8)),
    )


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
