"""Layers whose weights are packed: kept as quantized blocks, or in half precision.

A packed `weight` is a buffer named for its scheme, such as `weight_q4_0`. Some schemes have blocks
of one size, so only the name can keep one from being loaded as another.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._array.common import cast, check_integers, index_tensor, named, tensor
from burnish._core import Device, DType, Tensor
from burnish.nn import functional
from burnish.nn._common import check_floats
from burnish.nn._layers import Embedding, Linear
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter

if TYPE_CHECKING:
    from burnish._core import _TensorLike


# For each kind of layer that computes with its packed `weight`, the class that does so.
QUANTIZED_FORMS: dict[type[Module], type[Quantized]] = {}


class Quantized(Module):
    """What a layer gains when a weight is packed. Reading the weight unpacks it.

    `class QuantizedX(Quantized, X, plain=X)` lets the `weight` of the layer `X` be packed.
    """

    # The class that the layer had before.
    _plain: type[Module]
    # By the name of each packed weight: the scheme in its buffer's name, and its shape.
    _packed: Mapping[str, tuple[str, tuple[int, ...]]]
    # An empty buffer, through which `to` sets the dtype that the weights are unpacked to.
    _floats: Tensor

    def __init_subclass__(cls, plain: type[Module] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if plain is not None:
            cls._plain, QUANTIZED_FORMS[plain] = plain, cls

    def _linear(self, input: _TensorLike, blocks: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply by some or all rows of the packed `weight`, without unpacking them."""
        scheme = self._packed["weight"][0]
        if blocks.dtype.kind == "f":
            if blocks.dtype.itemsize > 2:
                return functional.linear(input, self._unpacked(blocks, "weight"), bias)
            scheme = blocks.dtype.name
        x = tensor(input, blocks.device)
        check_floats(x)
        if x.dtype != _core.float64:
            x = cast(x, _core.autocast_dtype() or x.dtype)
        return _core.quantized_linear(x, blocks, scheme, bias)

    def _unpacked(self, blocks: Tensor, key: str) -> Tensor:
        if blocks.dtype.kind != "f":
            blocks = _core.dequantize(blocks, self._packed[key][0])
        return cast(blocks, self._floats.dtype)

    def _blocks(self, key: str) -> Tensor:
        blocks: Tensor = getattr(self, f"{key}_{self._packed[key][0]}")
        return blocks

    def _packed_weights(self) -> Iterator[tuple[str, Tensor, str | None, int]]:
        for key, (_, shape) in self._packed.items():
            yield key, self._blocks(key), scheme_of(self, key), math.prod(shape)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in vars(self).get("_packed", ()):
                return super().__getattr__(name)
            return self._unpacked(self._blocks(name), name).reshape(self._packed[name][1])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_packed", ()):
            super().__setattr__(name, value)
        elif isinstance(value, Parameter):
            _release(self, name)
            setattr(self, name, value)
        else:
            raise TypeError(
                f"{type(self).__name__}.{name} is quantized, and a {type(value).__name__} cannot "
                "replace it; bind nn.Parameter(value) to make it float again"
            )

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Most of these classes are made on demand, so a pickle cannot name them.
        return _blank, (self._plain,), self.__getstate__()


class QuantizedLinear(Quantized, Linear, plain=Linear):
    """A `Linear` that multiplies by its blocks without unpacking them."""

    @named("linear")
    def forward(self, input: _TensorLike) -> Tensor:
        return self._linear(input, self._blocks("weight"), self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={scheme_of(self, 'weight')!r}"


class QuantizedEmbedding(Quantized, Embedding, plain=Embedding):
    """An `Embedding` that unpacks only the rows that it is asked for."""

    @named("embedding")
    def forward(self, input: _TensorLike) -> Tensor:
        blocks = self._blocks("weight")
        indices = index_tensor(input, blocks.device)
        check_integers(indices, "indices")
        return self._unpacked(_core.lookup("embedding", blocks, indices), "weight")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={scheme_of(self, 'weight')!r}"


@functools.cache
def _quantized_class(plain: type) -> type[Quantized]:
    base: type[Quantized] = Quantized
    for special in QUANTIZED_FORMS.values():
        if plain is special._plain:
            return special
        if issubclass(plain, special._plain):
            base = special
    # With the layer's own class first, its `forward` still runs, and `super()` finds the kernels.
    members = {"_plain": plain, "__module__": plain.__module__}
    return type(f"Quantized{plain.__name__}", (plain, base), members)


def _blank(plain: type) -> Quantized:
    """Return an empty layer for `pickle` to fill. Stored pickles name this function."""
    return object.__new__(_quantized_class(plain))


def stored(layer: Module) -> dict[str, Tensor]:
    """Return the live buffer of each of the layer's own packed weights, by the weight's name."""
    return {k: layer._blocks(k) for k in layer._packed} if isinstance(layer, Quantized) else {}


def scheme_of(layer: Module, key: str) -> str | None:
    """Return the scheme of the layer's weight `key`, or `None` if it is not packed."""
    if not isinstance(layer, Quantized) or key not in layer._packed:
        return None
    dtype = layer._blocks(key).dtype
    return dtype.name if dtype.kind == "f" else layer._packed[key][0]


def layout_of(layer: Module, key: str = "weight") -> tuple[tuple[int, ...], DType, Device]:
    """Return the shape, dtype and device of a weight, without unpacking it."""
    if isinstance(layer, Quantized) and key in layer._packed:
        return layer._packed[key][1], layer._floats.dtype, layer._floats.device
    weight: Tensor = getattr(layer, key)
    return weight.shape, weight.dtype, weight.device


def hold(layer: Module, key: str, blocks: Tensor, scheme: str) -> None:
    """Make `layer` keep its weight `key` as `blocks`. The layer stays the same object."""
    shape, dtype, device = layout_of(layer, key)
    if isinstance(layer, Quantized) and key in layer._packed:
        _release(layer, key)
    else:
        delattr(layer, key)
    if not isinstance(layer, Quantized):
        layer.register_buffer("_floats", _core.zeros(0, dtype, device=device), persistent=False)
        plain: type = type(layer)
        layer.__class__ = _quantized_class(plain)
    layer.register_buffer(f"{key}_{scheme}", blocks)
    layer._packed = {**vars(layer).get("_packed", {}), key: (scheme, shape)}


def _release(layer: Quantized, key: str) -> None:
    """Drop a packed weight. With its last one gone, the layer is a plain one again."""
    gone = [f"{key}_{layer._packed[key][0]}"]
    layer._packed = {name: rest for name, rest in layer._packed.items() if name != key}
    if not layer._packed:
        gone += ["_packed", "_floats"]
        layer.__class__ = layer._plain  # type: ignore[assignment]
    for name in gone:
        delattr(layer, name)
    layer._buffers = {name: saved for name, saved in layer._buffers.items() if name not in gone}
