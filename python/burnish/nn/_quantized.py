"""Layers whose weights are packed: kept as quantized blocks, in int8, or in half precision.

A packed `weight` is a buffer named for its scheme, such as `weight_q4_0`. Some schemes have blocks
of one size, so only the name can keep one from being loaded as another.

An int8 weight is a matrix too, in which a convolution's input channels come last. It stands for
that matrix times `weight_scales`, one for each row, and if it was calibrated times
`weight_input_scales`, one for each input feature or channel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._array.common import cast, check_integers, index_tensor, named, tensor, widened
from burnish._array.shapes import tile
from burnish._core import Device, DType, Tensor
from burnish.nn import functional
from burnish.nn._common import check_floats
from burnish.nn._layers import Embedding, Linear
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter

if TYPE_CHECKING:
    from burnish._core import _TensorLike

INT8 = "int8"
# How the names of an int8 weight's scales end.
SCALES = ROW_SCALES, INPUT_SCALES = "_scales", "_input_scales"

# Takes some rows of a packed weight, or of its scales.
_Rows = Callable[[Tensor], Tensor]

# For each kind of layer that computes with its packed `weight`, the class that does so.
QUANTIZED_FORMS: dict[type[Module], type[Quantized]] = {}


def _all_rows(matrix: Tensor) -> Tensor:
    return matrix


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

    def _linear(
        self, input: _TensorLike, bias: Tensor | None, key: str = "weight", rows: _Rows = _all_rows
    ) -> Tensor:
        """Multiply by some or all rows of a packed weight, without unpacking them."""
        scheme, blocks = self._packed[key][0], self._blocks(key)
        if blocks.dtype.kind == "f":
            if blocks.dtype.itemsize > 2:
                return functional.linear(input, self._unpacked(key, rows), bias)
            scheme = blocks.dtype.name
        x = as_operand(tensor(input, blocks.device))
        if scheme != INT8:
            return _core.quantized_linear(x, rows(blocks), scheme, bias)
        scales, *smoothing = self._scales(key)
        x = smoothed(x, smoothing[0], -1) if smoothing else x
        return _core.int8_linear(x, rows(blocks), rows(scales), bias)

    def _unpacked(self, key: str, rows: _Rows = _all_rows) -> Tensor:
        scheme, blocks = self._packed[key][0], rows(self._blocks(key))
        if scheme == INT8:
            scales, *smoothing = self._scales(key)
            blocks = blocks.astype(_core.float32) * rows(scales[:, None])
            for each in smoothing:
                blocks = blocks * tile(each, math.prod(self._packed[key][1][2:]))
        elif blocks.dtype.kind != "f":
            blocks = _core.dequantize(blocks, scheme)
        return cast(blocks, self._floats.dtype)

    def _shaped(self, key: str, matrix: Tensor) -> Tensor:
        """Return a view of a weight's unpacked or int8 matrix, with the weight's own axes."""
        scheme, shape = self._packed[key]
        if scheme != INT8:
            return matrix.reshape(shape)
        last = len(shape) - 1
        matrix = matrix.reshape(shape[0], *shape[2:], shape[1])
        return _core.permute_dims(matrix, (0, last, *range(1, last)))

    def _blocks(self, key: str) -> Tensor:
        blocks: Tensor = getattr(self, f"{key}_{self._packed[key][0]}")
        return blocks

    def _scales(self, key: str) -> list[Tensor]:
        return [getattr(self, key + end) for end in SCALES if self._has_scales(key, end)]

    def _has_scales(self, key: str, end: str) -> bool:
        return self._packed[key][0] == INT8 and key + end in self._buffers

    def _packed_weights(self) -> Iterator[tuple[str, list[Tensor], str | None, int]]:
        for key, (_, shape) in self._packed.items():
            buffers = [self._blocks(key), *self._scales(key)]
            yield key, buffers, scheme_of(self, key), math.prod(shape)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in vars(self).get("_packed", ()):
                return super().__getattr__(name)
            return self._shaped(name, self._unpacked(name))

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
        return self._linear(input, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={scheme_of(self, 'weight')!r}"


class QuantizedEmbedding(Quantized, Embedding, plain=Embedding):
    """An `Embedding` that unpacks only the rows that it is asked for."""

    @named("embedding")
    def forward(self, input: _TensorLike) -> Tensor:
        indices = index_tensor(input, self._floats.device)
        check_integers(indices, "indices")
        return self._unpacked("weight", lambda table: _core.lookup("embedding", table, indices))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={scheme_of(self, 'weight')!r}"


def as_operand(x: Tensor) -> Tensor:
    """Return the input of a quantized product in the dtype that its result is to have."""
    check_floats(x)
    return x if x.dtype == _core.float64 else cast(x, _core.autocast_dtype() or x.dtype)


def smoothed(x: Tensor, input_scales: Tensor, axis: int) -> Tensor:
    """Scale `x` along `axis`, which is negative. An `x` that does not fit is left to be refused."""
    if x.ndim < -axis or x.shape[axis] != len(input_scales):
        return x
    return cast(widened(x) * input_scales.reshape(-1, *[1] * (-axis - 1)), x.dtype)


def linear_by(
    layer: Module, key: str, x: Tensor, bias: Tensor | None, rows: _Rows = _all_rows
) -> Tensor:
    """Return `functional.linear` with some or all rows of a weight that may be packed."""
    if isinstance(layer, Quantized) and key in layer._packed:
        return layer._linear(x, bias, key, rows)
    return functional.linear(x, rows(getattr(layer, key)), bias)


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


def hold(layer: Module, key: str, blocks: Tensor, scheme: str, scales: Sequence[Tensor]) -> None:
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
    for end, each in zip(SCALES, scales, strict=False):
        layer.register_buffer(key + end, each)
    layer._packed = {**vars(layer).get("_packed", {}), key: (scheme, shape)}


def _release(layer: Quantized, key: str) -> None:
    """Drop a packed weight. With its last one gone, the layer is a plain one again."""
    gone = [f"{key}_{layer._packed[key][0]}"]
    gone += [key + end for end in SCALES if layer._has_scales(key, end)]
    layer._packed = {name: rest for name, rest in layer._packed.items() if name != key}
    if not layer._packed:
        gone += ["_packed", "_floats"]
        layer.__class__ = layer._plain  # type: ignore[assignment]
    for name in gone:
        delattr(layer, name)
    layer._buffers = {name: saved for name, saved in layer._buffers.items() if name not in gone}
