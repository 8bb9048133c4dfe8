"""`load`: from a name or a path to a config and weights, and from those to a model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._base._devices import use_device
from burnish._core import Device, DType, Tensor
from burnish._errors import DTypeError, FormatError, ShapeError, TraceError
from burnish._io._serialize import as_path
from burnish._quantize import Packed, pack_layers
from burnish._quantize.packed import HALVES
from burnish.models import _checkpoint, _hub, _layout, _peft
from burnish.models._bert import BERT
from burnish.models._families import family_of
from burnish.models._folder import Folder
from burnish.models._pretrained import Origin, Pretrained, files_checksum, sample
from burnish.models._tokenizer import Tokenizer
from burnish.nn._common import Maker, blank_parameters
from burnish.nn._loading import IncompatibleKeys, converted, describe_keys

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike

_OP = "load"


def load(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    revision: str | None = None,
    mmap: bool = False,
) -> Any:
    """Return a pretrained `GPT2`, `Llama`, `BERT` or `ResNet`, in evaluation mode.

    The source is a folder, a GGUF file, or a name on the Hugging Face hub: `owner/model`, or
    `owner/model/file.gguf`, at the branch, tag or commit `revision`. The model computes in
    `dtype`, by default float32; quantized weights stay so. No code from the source is run.
    A PEFT adapter in the source is applied, to the base model that it names if it is alone there.

    The weights are read into memory. With `mmap`, those that need no conversion are mapped from
    their file, which then must not be written in place while the model lives.

    >>> config = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 1}
    >>> bn.models.save("tiny", bn.models.GPT2(config))
    >>> model = bn.models.load("tiny", dtype=bn.bfloat16)
    >>> type(model).__name__, model.training, model([[3, 1, 4]]).dtype == bn.bfloat16
    ('GPT2', False, True)
    """
    name = as_path(_OP, name_or_path)
    if _core.is_tracing():
        raise TraceError(_OP, "a model cannot be loaded under jit; load it outside the function")
    # Before any download.
    _placement(dtype, device)
    if not isinstance(mmap, bool):
        raise TypeError(f"{_OP}: mmap must be a bool, got {type(mmap).__name__}")
    options: dict[str, Any] = {"dtype": dtype, "device": device, "mapped": mmap}
    source = _hub.locate(_OP, name, revision, may_download=isinstance(name_or_path, str))
    folder = Folder(_OP, source.path)
    if not (os.path.isdir(source.path) and folder.find(_layout.ADAPTER_CONFIG)):
        return _load_base(source, folder, **options)

    adapter = _peft.read(folder)
    if folder.find(_layout.CONFIG):
        model = _load_base(source, folder, **options)
    else:
        base = _hub.locate(_OP, *adapter.base(), may_download=True)
        model = _load_base(base, Folder(_OP, base.path), **options)
        if family_of(model.config.source).has_text and (own := Tokenizer._read(folder)):
            model.tokenizer = own
    adapter.apply(model)
    return model


def _load_base(
    source: _hub.Source,
    folder: Folder,
    *,
    dtype: _DTypeLike | None,
    device: _DeviceLike | None,
    mapped: bool,
) -> Pretrained:
    """Return the model in a GGUF file or a folder, without any adapter."""
    if os.path.isdir(source.path):
        model = _load_folder(folder, dtype, device, mapped)
    else:
        from burnish.models import _gguf

        _checkpoint.refuse_other_files(source.path)
        model = _gguf.load(source.path, dtype=dtype, device=device, mapped=mapped)
    model._origin = dataclasses.replace(model._origin, name=source.name, revision=source.revision)
    return model


def _load_folder(
    folder: Folder, dtype: _DTypeLike | None, device: _DeviceLike | None, mapped: bool
) -> Pretrained:
    config, weights, entries, schema = checkpoint = _checkpoint.read(folder, mapped=mapped)
    tokenizer = Tokenizer._read(folder) if family_of(config).has_text else None
    stored = {
        x.dtype.name for x in weights.values() if isinstance(x, Tensor) and x.dtype.kind == "f"
    }
    origin = Origin(
        files=folder.read([_layout.GENERATION, _layout.IMAGE_PROCESSOR]),
        sentence_files=folder.read(
            _layout.sentence_files(folder) if folder.find(_layout.MODULES) else ()
        ),
        tokenizer_files={} if tokenizer else folder.read(_layout.tokenizer_files(folder)),
        tokenizer_checksum=files_checksum(tokenizer._files) if tokenizer else None,
        entries=entries,
        weights=_checkpoint.unused_weights(checkpoint),
        dtype=next((half for half in HALVES if stored == {half} and dtype is None), None),
    )
    folder.check_unchanged()
    model = assemble(config, weights, dtype=dtype, device=device, tokenizer=tokenizer)
    model._origin = dataclasses.replace(origin, samples=model._origin.samples)
    if schema is not None:
        model._schema = schema
    return model


def _placement(dtype: _DTypeLike | None, device: _DeviceLike | None) -> tuple[DType, Device]:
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

    With `transposed`, GPT-2's float projections are (in, out), as Hugging Face keeps them;
    otherwise they are (out, in), as in GGUF and in `Packed`. One name of a tied weight is enough.
    """
    dtype, device = _placement(dtype, device)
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

    # The checkpoint's name for each of the model's.
    sources: dict[str, str] = {}
    for source in weights:
        if (name := family.own_name(source)) and sources.setdefault(name, source) != source:
            reason = f"{sources[name]!r} and {source!r} are the same weight; remove one of the two"
            raise FormatError(_OP, reason, {"names": [sources[name], source]})
    if isinstance(model, BERT) and not any(name.startswith("pooler.") for name in sources):
        # Only a classifier that was trained on the pooler's output cannot do without it.
        is_needed = model.config.classifies == "texts" and config.get("add_pooling_layer", True)
        model.pooler = model.pooler if is_needed else None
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
