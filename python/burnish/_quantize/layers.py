"""Finding the weights of a model that can be packed, and putting packed ones in their place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, FormatError, ShapeError, TraceError
from burnish._quantize.calibration import input_peaks
from burnish._quantize.encoding import encode, encode_int8
from burnish._quantize.packed import BLOCKS, HALF_DTYPES, Packed, as_matrix
from burnish._trees import _names
from burnish.nn import _quantized
from burnish.nn._attention import MultiheadAttention
from burnish.nn._convolutions import _Conv, _Convolution, _ConvTranspose
from burnish.nn._layers import Embedding
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter
from burnish.nn._quantized import INT8, SCALES
from burnish.nn._recurrent import _Recurrent

if TYPE_CHECKING:
    from burnish._core import _DTypeLike

_M = TypeVar("_M", bound=Module)

_SCHEMES = (INT8, "q8_0", "q4_0", "q4_k", *HALF_DTYPES)
# What a scheme gives way to when its block does not divide the rows.
_FALLBACKS = {"q4_k": "q5_0", "q5_0": "float16", "q4_0": "float16", "q8_0": "float16"}
# Tables that llama.cpp also leaves alone: they are small, and an error in them reaches every token.
_KEPT: tuple[str, ...] = ("wpe", "position_embeddings", "token_type_embeddings")
_KEPT += ("embed_positions", "relative_attention_bias")
# The fewest outputs and inputs for which int8 pays.
_INT8_OUTPUTS, _INT8_INPUTS = 8, 16


def quantize(
    model: _M, scheme: str | _DTypeLike, *, calibration: Iterable[Any] | None = None
) -> _M:
    """Return a copy of `model` whose weights take less memory, and are not trained.

    `scheme` is `"int8"`, which is the fastest on a CPU; `"q8_0"`, `"q4_0"` or `"q4_k"`, which are
    GGUF's; or `"float16"` or `"bfloat16"`. It applies to the weights of linear, embedding,
    convolution, attention and recurrent layers, but `int8` leaves those that it would slow down.
    Where a block does not divide the rows, `q4_k` falls back to `q5_0`, and any block scheme to
    `float16`; `summary` shows each weight's. The copy takes and gives the dtypes that `model` does.

    `calibration` makes `int8` more accurate. It is a list of typical inputs, each as `summary`
    takes its example, or a text if the model has a tokenizer.

    >>> small = bn.quantize(nn.Linear(64, 8), "q8_0")
    >>> {name: (x.dtype.name, x.shape) for name, x in small.state_dict().items()}
    {'bias': ('float32', (8,)), 'weight_q8_0': ('uint8', (8, 68))}
    >>> small(bn.ones((2, 64))).shape
    (2, 8)
    """
    op = "quantize"
    if not isinstance(model, Module):
        raise TypeError(f"{op}: model must be an nn.Module, got {type(model).__name__}")
    wanted = scheme.name if isinstance(scheme, DType) else scheme
    if not isinstance(wanted, str):
        raise TypeError(f"{op}: scheme must be a str, got {type(scheme).__name__}")
    if wanted.lower() not in _SCHEMES:
        reason = f"scheme must be one of {listed(_SCHEMES)}, got {wanted!r}"
        raise ArgumentError(op, reason, {"scheme": wanted})
    if _core.in_transform():
        raise TraceError(op, "it reads the weights' values, so call it outside jit and grad")
    if calibration is not None and wanted.lower() != INT8:
        reason = f"calibration is for int8, and {wanted!r} takes none; leave it out"
        raise ArgumentError(op, reason, {"scheme": wanted})

    copy, wanted = model.clone(), wanted.lower()
    peaks = {} if calibration is None else input_peaks(model, calibration)
    for places in _weights(copy):
        name, (layer, key) = next(iter(places.items()))
        if isinstance(layer, Embedding) and name.removesuffix(".weight").split(".")[-1] in _KEPT:
            continue
        shape = _quantized.layout_of(layer, key)[0]
        fitting = _fitting(wanted, as_matrix(shape)[1])
        seen = [peaks[each] for each in places if each in peaks]
        if 0 in shape or (fitting == _quantized.scheme_of(layer, key) and not seen):
            continue
        if fitting != INT8:
            _replace(places, Packed(encode(name, getattr(layer, key), fitting), fitting, shape))
        elif all(_suits_int8(*place) for place in places.values()):
            largest = np.max(seen, axis=0) if seen else None
            _replace(places, encode_int8(name, getattr(layer, key), largest))
    return copy


def pack_layers(model: Module, weights: Mapping[str, Packed]) -> None:
    """Put `weights` in place of the parameters of those names, on the parameters' devices.

    One name of a tied parameter is enough. The parameters' values are never read.
    """
    left = dict(weights)
    for places in _weights(model):
        given = [(name, left.pop(name)) for name in places if name in left]
        if not given:
            continue
        name, packed = given[0]
        shape = _quantized.layout_of(*places[name])[0]
        if packed.shape not in (shape, as_matrix(shape)):
            reason = f"expected shape {shape} for {name!r}, got {packed.shape}"
            raise ShapeError("load", reason, {"name": name, "expected": shape, "got": packed.shape})
        if (got := [x.shape for x in packed.scales]) != [shape[:1], shape[1:2]][: len(got)]:
            reason = f"the scales of {name!r} have shapes {got}, which do not fit its {shape}"
            raise ShapeError("load", reason, {"name": name, "expected": shape, "got": got})
        for other, twin in given[1:]:
            if not packed.equals(twin):
                reason = f"{name!r} and {other!r} are one tied weight, but their values differ"
                raise FormatError("load", reason, {"names": [name, other]})
        _replace(places, Packed(packed.blocks, packed.scheme, shape, packed.scales))
    if left:
        reason = f"expected floats for {listed(left)}, which no layer here can hold as blocks"
        raise FormatError("load", reason, {"names": list(left)})


def packed_state(state: Mapping[str, Tensor]) -> dict[str, Tensor | Packed]:
    """Return a state dict with each entry such as `weight_q8_0` as a `Packed` named `weight`."""
    result: dict[str, Tensor | Packed] = {}
    scales = scale_names(state)
    for key, value in state.items():
        if key in scales:
            continue
        scheme = next((s for s in (*BLOCKS, *HALF_DTYPES, INT8) if key.endswith(f"_{s}")), None)
        name = key if scheme is None else key.removesuffix(f"_{scheme}")
        if name in result:
            reason = f"{name!r} is there in two forms; remove one of them"
            raise FormatError("load", reason, {"name": name})
        if scheme == INT8:
            result[name] = _packed_int8(name, state)
        else:
            result[name] = value if scheme is None else _packed(key, value, scheme)
    return result


def scale_names(state: Iterable[str]) -> set[str]:
    """Return the names that the scales of a state dict's int8 weights can have."""
    weights = (key.removesuffix(f"_{INT8}") for key in state if key.endswith(f"_{INT8}"))
    return {name + end for name in weights for end in SCALES}


def _packed_int8(name: str, state: Mapping[str, Tensor]) -> Packed:
    levels = state[key := f"{name}_{INT8}"]
    scales = tuple(state[name + end] for end in SCALES if name + end in state)
    is_whole = name + SCALES[0] in state and all(x.dtype == _core.float32 for x in scales)
    if not (is_whole and levels.dtype == _core.int8 and levels.ndim == 2):
        reason = f"expected a matrix of int8 for {key!r}, and float32 for {name + SCALES[0]!r}"
        got = ", ".join(f"{x.dtype.name} of {x.shape}" for x in (levels, *scales))
        raise FormatError("load", f"{reason}, got {got}", {"name": key, "shape": levels.shape})
    return Packed(levels, INT8, levels.shape, scales)


def _packed(key: str, value: Tensor, scheme: str) -> Packed | Tensor:
    if scheme in HALF_DTYPES and value.ndim == 2 and value.dtype.kind == "f":
        # `to` may have given it another dtype since it was named.
        if value.dtype.name not in HALF_DTYPES:
            value = value.astype(_core.as_dtype(scheme))
        return Packed(value, value.dtype.name, value.shape)
    if scheme in BLOCKS and value.ndim == 2 and value.dtype == _core.uint8:
        length, size = BLOCKS[scheme]
        if value.shape[1] % size == 0:
            return Packed(value, scheme, (value.shape[0], value.shape[1] // size * length))
    reason = f"expected rows of {scheme} for {key!r}, got {value.dtype.name} of {value.shape}"
    raise FormatError("load", reason, {"name": key, "shape": value.shape})


def _fitting(scheme: str, columns: int) -> str:
    while scheme in BLOCKS and columns % BLOCKS[scheme][0]:
        scheme = _FALLBACKS[scheme]
    return scheme


def _can_pack(layer: Module, key: str) -> bool:
    if isinstance(layer, MultiheadAttention):
        return key.endswith("_proj_weight")
    if isinstance(layer, (*_quantized.QUANTIZED_FORMS, _Convolution)):
        return key == "weight"
    return isinstance(layer, _Recurrent) and key.startswith(("weight_ih", "weight_hh", "weight_hr"))


def _suits_int8(layer: Module, key: str) -> bool:
    """Tell whether the layer has kernels for int8, and products large enough to repay rounding."""
    if isinstance(layer, _Recurrent | _ConvTranspose) or (
        isinstance(layer, _Conv) and layer.groups > 1
    ):
        return False
    outputs, inputs, *_ = _quantized.layout_of(layer, key)[0]
    return outputs >= _INT8_OUTPUTS and inputs >= _INT8_INPUTS


def _weights(model: Module) -> Iterator[dict[str, tuple[Module, str]]]:
    """Yield each weight that can be packed, as the layer and attribute of each of its names."""
    found: dict[int, dict[str, tuple[Module, str]]] = {}
    for path, layer in model._walk():
        own = [(k, x) for k, x, _ in _names.walk(vars(layer)) if isinstance(x, Parameter)]
        for key, handle in [*own, *_quantized.stored(layer).items()]:
            found.setdefault(id(handle), {})[_names.join(path, key)] = layer, key
    # Packing a weight that some other kind of module also holds would break the tie.
    return (each for each in found.values() if all(_can_pack(*place) for place in each.values()))


def _replace(places: dict[str, tuple[Module, str]], packed: Packed) -> None:
    device = _quantized.layout_of(*next(iter(places.values())))[2]
    blocks, *scales = (Tensor(x.to(device)) for x in (packed.blocks, *packed.scales))
    for layer, key in places.values():
        _quantized.hold(layer, key, blocks, packed.scheme, scales)
