"""What a rank says of a collective before any data moves, and the error if the ranks differ."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from burnish._core import Tensor
from burnish._errors import ArgumentError, BurnishError, DeviceError, DTypeError, ShapeError

_DIFFERENCES_SHOWN = 8


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # Only its kind, since each rank has a card of its own.
    device: str

    @classmethod
    def of(cls, x: Tensor) -> "TensorType":
        return cls(x.dtype.name, x.shape, x.device.kind)

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}" + f" ({self.device})" * (self.device != "cpu")


Facts = Mapping[str, str | TensorType]


class Note:
    """A call of `op`. Every rank has to be `doing` the same, with the same `facts` in one order."""

    def __init__(self, op: str, doing: str, facts: Facts | None = None) -> None:
        self.op, self.doing, self.facts = op, doing, dict(facts or {})
        text = repr((doing, list(self.facts.items()))).encode()
        self.digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


FAREWELL = Note("exit", "has exited")


def disagreement(op: str, notes: Sequence[Note]) -> BurnishError:
    """Return the error for the ranks' notes. It names the first rank that differs from rank 0."""
    if gone := [rank for rank, note in enumerate(notes) if note.digest == FAREWELL.digest]:
        return DeviceError(
            op,
            f"rank {gone[0]} has exited without making this call; every rank must make the same "
            "collective calls, so give each the same number of batches",
            {"rank": gone[0]},
        )
    first = notes[0]
    rank = next((rank for rank, note in enumerate(notes) if note.digest != first.digest), 0)
    other, details = notes[rank], {"ranks": [0, rank]}
    if not rank:
        reason = "the ranks are in different parts of this call, since one left it after an error"
        return DeviceError(op, f"{reason}; let such an error end the script")
    if other.doing != first.doing:
        return ArgumentError(
            op,
            f"rank 0 {first.doing}, but rank {rank} {other.doing}; every rank must make the same "
            "collective calls in the same order",
            details,
        )
    kinds, texts = zip(*_differences(first.facts, other.facts, rank), strict=True)
    more = len(texts) - _DIFFERENCES_SHOWN
    kind = next(kind for kind in (ShapeError, DTypeError, ArgumentError) if kind in kinds)
    return kind(
        op,
        f"the ranks disagree: {'; '.join(texts[:_DIFFERENCES_SHOWN])}"
        f"{f'; and {more} more' * (more > 0)}. Make them the same on every rank",
        {**details, "differences": list(texts)},
    )


def _differences(first: Facts, other: Facts, rank: int) -> Iterator[tuple[type[BurnishError], str]]:
    if first == other:
        here, there = next(pair for pair in zip(first, other, strict=True) if pair[0] != pair[1])
        yield ArgumentError, f"rank 0 has {here} at the place where rank {rank} has {there}"
    for name in {**first, **other}:
        a, b = first.get(name, "absent"), other.get(name, "absent")
        if a != b:
            yield _kind(a, b), f"{name} is {a} on rank 0 and {b} on rank {rank}"


def _kind(a: str | TensorType, b: str | TensorType) -> type[BurnishError]:
    if isinstance(a, str) or isinstance(b, str):
        return ArgumentError
    return ShapeError if a.shape != b.shape else DTypeError if a.dtype != b.dtype else ArgumentError
