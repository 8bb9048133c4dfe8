"""One piece of work, as each library does it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from timing import Mismatch

# Loads a model, and returns a function that does the whole job and gives the answer on the host.
Setup = Callable[[], Callable[[], Any]]


def close(ours: Any, theirs: Any) -> None:
    """Raise unless two arrays agree to a thousandth of their scale."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise Mismatch(f"the results have shapes {ours.shape} and {theirs.shape}")
    if not (error := np.abs(ours - theirs).max()) <= 1e-3 * np.abs(theirs).max():
        raise Mismatch(f"the results differ by {error:.3g}")


def equal(ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise Mismatch(f"expected {theirs!r:.200}, got {ours!r:.200}")


@dataclass(frozen=True)
class Peer:
    setup: Setup
    # The least that its time divided by ours should be.
    target: float = 1.3


@dataclass(frozen=True)
class Job:
    name: str
    ours: Setup
    peers: Mapping[str, Peer]
    # Given our answer and a peer's, raises `Mismatch` if they differ. It may say how near they are.
    compare: Callable[[Any, Any], str | None] = close
