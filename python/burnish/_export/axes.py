"""Which axes of a program's inputs are free, and what their sizes are called."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from burnish._core import Tensor
from burnish._errors import ArgumentError, AxisError, ShapeError

_OP = "export"
BATCH = "batch"

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int] | int]
# For each axis of each input, the name of its size if that is free.
Names: TypeAlias = list[list[str | None]]


def free_axes(
    examples: dict[str, Tensor],
    dynamic_batch: bool | Sequence[str],
    dynamic_axes: DynamicAxes | None,
) -> tuple[Names, dict[str, int]]:
    """Return the names of the free axes, and each name's size in the examples."""
    names: dict[str, list[str | None]] = {name: [None] * x.ndim for name, x in examples.items()}
    for name in _batched(dynamic_batch, examples):
        names[name][0] = BATCH
    if not isinstance(dynamic_axes, Mapping | None):
        kind = type(dynamic_axes).__name__
        raise TypeError(f"{_OP}: dynamic_axes must be a dict from inputs to axes, got {kind}")
    for name, axes in (dynamic_axes or {}).items():
        if name in names:
            _name_axes(name, axes, names[name])

    found: dict[str, dict[str, int]] = {}
    for name, x in examples.items():
        for axis, symbol in enumerate(names[name]):
            if symbol is not None:
                found.setdefault(symbol, {})[f"{name}[{axis}]" if axis else name] = x.shape[axis]
    for symbol, sizes in found.items():
        if len({*sizes.values()}) > 1 or 0 in sizes.values():
            reason = f"expected one {symbol} size of at least 1 in the examples, got {sizes}"
            if symbol == BATCH and dynamic_axes:
                reason += "; if the first axis is not the batch, pass dynamic_batch=False"
            raise ShapeError(_OP, reason)
    return list(names.values()), {symbol: max(sizes.values()) for symbol, sizes in found.items()}


def check_entries(dynamic_axes: DynamicAxes | None, inputs: list[str], outputs: list[str]) -> None:
    """Entries for outputs are allowed, as in PyTorch, and ignored: their sizes follow."""
    if unknown := [name for name in dynamic_axes or () if name not in (*inputs, *outputs)]:
        reason = f"dynamic_axes names {unknown}; the inputs are {inputs}, and the outputs {outputs}"
        raise ArgumentError(_OP, reason, {"argument": "dynamic_axes"})


def _batched(dynamic_batch: bool | Sequence[str], examples: dict[str, Tensor]) -> list[str]:
    """Return the inputs whose first axis is the batch."""
    lengths = {name: x.shape[0] for name, x in examples.items() if x.ndim}
    if isinstance(dynamic_batch, bool | np.bool_):
        first = next(iter(lengths.values()), None)
        return [name for name, length in lengths.items() if dynamic_batch and length == first]
    if isinstance(dynamic_batch, Mapping):
        reason = "dynamic_batch takes a list of names, not a dict; give that as dynamic_axes"
        raise ArgumentError(_OP, reason, {"argument": "dynamic_batch"})
    names = [dynamic_batch] if isinstance(dynamic_batch, str) else list(dynamic_batch)
    if unknown := [name for name in names if name not in lengths]:
        reason = f"dynamic_batch names {unknown}; the inputs with a first axis are {list(lengths)}"
        raise ArgumentError(_OP, reason, {"argument": "dynamic_batch"})
    return names


def _name_axes(
    name: str, axes: Mapping[int, str] | Sequence[int] | int, names: list[str | None]
) -> None:
    listed = axes if isinstance(axes, Mapping | list | tuple | range | set) else [axes]
    for axis in listed:
        if not isinstance(axis, int | np.integer) or isinstance(axis, bool):
            raise TypeError(f"{_OP}: dynamic_axes[{name!r}] must hold axes, got {axis!r}")
        if not -len(names) <= axis < len(names):
            reason = f"dynamic_axes names axis {axis} of {name!r}, which has {len(names)} axes"
            raise AxisError(_OP, reason, {"argument": "dynamic_axes"})
        default = names[axis] or f"{name}.shape[{axis % len(names)}]"
        symbol = axes[int(axis)] if isinstance(axes, Mapping) else default
        if not (isinstance(symbol, str) and symbol and symbol.isprintable()):
            reason = f"expected a printable name for axis {axis} of {name!r}, got {symbol!r}"
            raise ArgumentError(_OP, reason, {"argument": "dynamic_axes"})
        names[axis] = symbol
