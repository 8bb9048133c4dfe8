"""What the names in a statement stand for, in each library."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import burnish as bn
from calls.operands import Array, operands
from calls.pair import Pair
from calls.sizes import lengths
from calls.table import X, arrays

DTYPES = ("float32", "float64", "float16", "bfloat16")
LAYOUTS = ("contiguous", "transposed", "sliced")
_MODULES = {
    "bn": {"bn": bn, "F": bn.nn.functional},
    "torch": {"torch": torch, "F": torch.nn.functional},
    "np": {"np": np},
}


class Scope:
    """The operands of one size and dtype. Each is drawn once, and shared by the statements."""

    def __init__(self, size: str, dtype: str, seed: int) -> None:
        self.size, self.dtype, self._seed = size, dtype, seed
        self._lengths = lengths(size, seed)
        self._operands = operands(self._lengths)
        self._arrays: dict[object, Array] = {}
        self._tensors: dict[object, Any] = {}

    def drawn(self, pair: Pair) -> dict[str, Array]:
        """Return the values of the pair's operands, in the order that our statement names them."""
        named = [name for name in pair.names if name in self._operands or name in pair.elements]
        return {name: self._array(name, pair.elements.get(name)) for name in named}

    def variables(self, pair: Pair, library: str, layout: str) -> dict[str, Any]:
        """Return what a statement needs. The first operand that it reads has the layout."""
        found = {**_MODULES[library], **dataclasses.asdict(self._lengths)}
        found["dtype"] = getattr(torch, self.dtype) if library == "torch" else self.dtype
        if library == "bn":
            found["dtype"] = getattr(bn, self.dtype)
        for name, array in self.drawn(pair).items():
            if name == "out":
                found[name] = _CONVERTERS[library](array)
                continue
            key = (id(array), library, layout)
            if key not in self._tensors:
                self._tensors[key] = _lay_out(array, layout, _CONVERTERS[library])
            found[name], layout = self._tensors[key], "contiguous"
        return found

    def has_layout(self, pair: Pair, layout: str) -> bool:
        ranks = [array.ndim for name, array in self.drawn(pair).items() if name != "out"]
        return [*ranks, 0][0] >= {"contiguous": 0, "sliced": 1, "transposed": 2}[layout]

    def _array(self, name: str, element: X | None) -> Array:
        operand = self._operands[name if element is None else "x"]
        if element is not None:
            operand = X(*operand.shape, values=element.values, dtype=element.dtype)
        key = (name, operand.values, str(operand.dtype))
        if key not in self._arrays:
            rng = arrays.rng_for(self._seed, name)
            self._arrays[key] = np.asarray(operand.draw(rng, np.dtype(self.dtype)))
        return self._arrays[key]


def _to_torch(array: Array) -> torch.Tensor:
    """Copy into PyTorch's own memory, which is aligned as its kernels like."""
    if array.dtype == arrays.BFLOAT16:
        return _to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array).clone()


_CONVERTERS: dict[str, Callable[[Array], Any]] = {
    "bn": lambda array: bn.asarray(array, copy=True),
    "torch": _to_torch,
    "np": np.array,
}


def _lay_out(array: Array, layout: str, convert: Callable[[Array], Any]) -> Any:
    """Transposed images are channels-last. A slice is half of each row, or steps along a vector."""
    if layout == "contiguous":
        return convert(array)
    if layout == "sliced" and array.ndim == 1:
        return convert(np.repeat(array, 2))[::2]
    if layout == "sliced":
        return convert(np.concatenate([array, array], -1))[..., array.shape[-1] :]
    axis = 1 if array.ndim > 3 else -2
    base = convert(np.ascontiguousarray(np.moveaxis(array, axis, -1)))
    module = bn if isinstance(base, bn.Tensor) else torch if torch.is_tensor(base) else np
    return module.moveaxis(base, -1, axis)
