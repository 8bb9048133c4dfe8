"""Measuring how large the inputs of a model's layers get, on examples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._errors import ArgumentError
from burnish._trees import _names
from burnish.nn._attention import MultiheadAttention
from burnish.nn._convolutions import _Conv
from burnish.nn._layers import Linear
from burnish.nn._module import Module
from burnish.nn._quantized import layout_of
from burnish.nn._summary import as_arguments, evaluate_uncompiled

_OP = "quantize"
# What the layers call their inputs.
_INPUTS = ("input", "query", "key", "value")
_Peaks = dict[str, npt.NDArray[np.float32]]


def input_peaks(model: Module, examples: object) -> _Peaks:
    """Return each input feature's largest magnitude, for each weight that the examples reach."""
    # Iterating over one of these would take a single example apart.
    is_one = isinstance(examples, str | tuple | Mapping) or hasattr(examples, "shape")
    if is_one or not isinstance(examples, Iterable):
        got = f"got {type(examples).__name__}; put a single one in a list"
        raise TypeError(f"{_OP}: calibration must be a list or an iterator of examples, {got}")
    twin, peaks = model.clone(), _Peaks()
    for path, layer in twin.named_modules():
        if isinstance(layer, Linear | _Conv | MultiheadAttention):
            vars(layer)["forward"] = _watched(
                layer.forward, functools.partial(_note, peaks, path, layer)
            )
    tokenizer, count = getattr(model, "tokenizer", None), 0
    for example in examples:
        if isinstance(example, str) and tokenizer is not None:
            example = np.array([tokenizer.encode(example)], np.int64)
        evaluate_uncompiled(twin, as_arguments(twin, example))
        count += 1
    if not count:
        raise ArgumentError(_OP, "expected at least one example as calibration, or else None")
    if odd := next((name for name, each in peaks.items() if not np.isfinite(each).all()), None):
        reason = f"the calibration gives {odd!r} inputs that are not finite; check the examples"
        raise ArgumentError(_OP, reason, {"name": odd})
    return peaks


def _watched(forward: Callable[..., Any], note: Callable[[list[Any]], None]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        # The body of a loop is traced, and has no values.
        if not _core.is_tracing():
            note([*args, *(kwargs[key] for key in _INPUTS if key in kwargs)])
        return output

    return run


def _note(peaks: _Peaks, path: str, layer: Module, inputs: list[Any]) -> None:
    keys, axis = ["weight"], -1
    if isinstance(layer, MultiheadAttention):
        keys = [*layer._projections() * 3][:3]
    elif isinstance(layer, _Conv):
        axis = -layer._axes - 1
    for key, given in zip(keys, inputs, strict=False):
        x, width = _core.asarray(given), layout_of(layer, key)[0][1]
        # A subclass may take something other than what its weight multiplies.
        if x.size and x.ndim >= -axis and x.shape[axis] == width:
            others = tuple(each for each in range(x.ndim) if each != x.ndim + axis)
            found = np.asarray(abs(x).max(others).astype(_core.float32).to("cpu"))
            name = _names.join(path, key)
            peaks[name] = np.maximum(found, peaks.get(name, 0))
