"""From a config and weights, wherever they were read, to a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._base._devices import use_device
from burnish._core import Device, DType, Tensor
from burnish._errors import DTypeError, FormatError, ShapeError
from burnish._quantize import Packed, pack_layers
from burnish.models._family import family_of
from burnish.models._pretrained import Origin, Pretrained, sample
from burnish.models._tokenizer import Tokenizer
from burnish.nn._common import Maker, blank_parameters
from burnish.nn._loading import IncompatibleKeys, converted, describe_keys

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike

_OP = "load"


def placement(dtype: _DTypeLike | None, device: _DeviceLike | None) -> tuple[DType, Device]:
    floats = Maker(_OP, device, dtype).dtype
    return floats, _core.zeros(0, floats, device=device).device


def assemble(
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor | Packed],
    *,
    dtype: _DTypeLike | None,
    device: _DeviceLike | None,
    tokenizer: Tokenizer | None,
    transposed: bool = True,
) -> Pretrained:
    """Build the model of a Hugging Face config around `weights`, copying only to convert or move.

    With `transposed`, the float weights that the family calls so are (in, out); otherwise they
    are (out, in), as in GGUF and in `Packed`. One name of a tied weight is enough.
    """
    dtype, device = placement(dtype, device)
    model, given = checked(config, weights, dtype, device, transposed=transposed)
    handles = model._saved(_OP)
    for name, value in given.items():
        if isinstance(value, Tensor):
            _core.rebind(handles[name], converted(_OP, name, value, handles[name].dtype).to(device))
    pack_layers(model, {name: value for name, value in given.items() if isinstance(value, Packed)})
    if tokenizer is not None:
        model.tokenizer = tokenizer
    floats = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    model._origin = Origin(samples="".join(sample(name, value) for name, value in floats.items()))
    return model.eval()


def checked(
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor | Packed],
    dtype: DType,
    device: Device,
    *,
    transposed: bool,
) -> tuple[Pretrained, dict[str, Tensor | Packed]]:
    """Return a model whose parameters take no memory, and one fitting weight for each of them."""
    family = family_of(config)
    if (depth := family.depth(config)) > len(weights):
        reason = f"the config asks for {depth} layers, but there are only {len(weights)} weights"
        raise FormatError(_OP, f"{reason}; use the config that came with them", {"layers": depth})
    with use_device(device), blank_parameters(dtype):
        model = family.build(config)
    weights = model._stacked(weights)

    # The checkpoint's name for each of the model's.
    sources: dict[str, str] = {}
    for source in weights:
        if (name := family.own_name(source)) and sources.setdefault(name, source) != source:
            reason = f"{sources[name]!r} and {source!r} are the same weight; remove one of the two"
            raise FormatError(_OP, reason, {"names": [sources[name], source]})
    model._fit_checkpoint(sources)
    handles = model._saved(_OP)
    _check_names(handles, sources)

    given: dict[str, Tensor | Packed] = {}
    firsts: dict[int, str] = {}
    for name, handle in handles.items():
        if name not in sources:
            continue
        value = weights[sources[name]]
        turns = transposed and isinstance(value, Tensor) and family.is_transposed(name)
        _check_weight(sources[name], value, handle.shape[::-1] if turns else handle.shape, handle)
        first = firsts.setdefault(id(handle), name)
        if first == name:
            given[name] = value.mT if turns and isinstance(value, Tensor) else value
        elif not _are_equal(given[first], value):
            raise FormatError(
                _OP,
                f"the config ties {sources[name]!r} to {sources[first]!r}, but their values "
                "differ; set its tie_word_embeddings to false",
                {"names": [sources[first], sources[name]]},
            )
    return model, given


def _check_names(handles: dict[str, Tensor], sources: dict[str, str]) -> None:
    found = {id(handles[name]) for name in sources if name in handles}
    lacking = (name for name, handle in handles.items() if id(handle) not in found)
    keys = IncompatibleKeys(
        # Converters often drop batch norm's counter, which no output depends on.
        missing_keys=[name for name in lacking if not name.endswith(".num_batches_tracked")],
        unexpected_keys=[source for name, source in sources.items() if name not in handles],
    )
    if any(keys):
        reason = f"the weights do not fit the config: {describe_keys(keys)}"
        raise FormatError(_OP, f"{reason}; use the config that came with them", keys._asdict())


def _check_weight(name: str, value: Tensor | Packed, shape: tuple[int, ...], like: Tensor) -> None:
    got = tuple(value.shape)
    # A convolution's blocks run along all of its axes but the first.
    is_folded = isinstance(value, Packed) and got == (
        *shape[:1],
        like.size // max(shape[:1] or [1]),
    )
    if got != shape and not is_folded:
        raise ShapeError(
            _OP,
            f"expected shape {shape} for {name!r}, as the config implies, got {got}; use the "
            "config that came with the weights",
            {"name": name, "expected": shape, "got": got},
        )
    if isinstance(value, Tensor) and (value.dtype.kind == "f") != (like.dtype.kind == "f"):
        expected = "floats" if like.dtype.kind == "f" else "integers"
        reason = f"expected {expected} for {name!r}, got {value.dtype.name}"
        raise DTypeError(_OP, f"{reason}; load a float checkpoint, or a GGUF file", {"name": name})


def _are_equal(a: Tensor | Packed, b: Tensor | Packed) -> bool:
    if isinstance(a, Packed) and isinstance(b, Packed):
        return a.equals(b)
    return isinstance(a, Tensor) and isinstance(b, Tensor) and bool((a == b).all())
