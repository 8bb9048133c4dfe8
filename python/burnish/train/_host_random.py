"""The global generators of Python, NumPy and PyTorch, which datasets and loaders draw from."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from burnish._errors import FormatError


def get_states() -> dict[str, Any]:
    """Return each generator's state, as plain values that compare and that `bn.save` takes."""
    states = {"python": random.getstate(), "numpy": _plain(np.random.get_state(legacy=False))}
    # Whoever draws from PyTorch has imported it.
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes().hex()
    return states


def moved_since(earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states that differ from those in `earlier`."""
    return {name: state for name, state in get_states().items() if state != earlier.get(name)}


def set_states(states: Mapping[str, Any]) -> None:
    """Put the generators that `states` names where they were."""
    try:
        if "python" in states:
            random.setstate(states["python"])
        if "numpy" in states:
            np.random.set_state(states["numpy"])
        if "torch" in states and (torch := sys.modules.get("torch")):
            torch.set_rng_state(
                torch.tensor(list(bytes.fromhex(states["torch"])), dtype=torch.uint8)
            )
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        reason = f"the state of another library's random generator does not fit it ({error})"
        raise FormatError("fit", f"{reason}; resume with the same version of that") from error


@contextmanager
def rewound() -> Iterator[None]:
    """Afterwards, put the generators that have moved back where they were."""
    before = get_states()
    try:
        yield
    finally:
        moved = moved_since(before)
        set_states({name: state for name, state in before.items() if name in moved})


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
