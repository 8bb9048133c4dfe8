"""`load`: from a name or a path to a config and weights, which `_assembly` makes a model of."""

from __future__ import annotations

import dataclasses
import os
import warnings
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._core import Tensor
from burnish._errors import FileError, TraceError
from burnish._io._serialize import as_path
from burnish._quantize.packed import HALF_DTYPES
from burnish.models import _checkpoint, _hub, _layout, _peft
from burnish.models._assembly import assemble, placement
from burnish.models._family import family_of
from burnish.models._folder import Folder
from burnish.models._pretrained import Classifier, Origin, Pretrained, files_checksum
from burnish.models._tokenizer import Tokenizer

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike

__all__ = ["load"]

_OP = "load"


def load(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    revision: str | None = None,
    mmap: bool = False,
) -> Any:
    """Return a pretrained model of its family's class, such as `Llama`, in evaluation mode.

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
    placement(dtype, device)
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
        if family_of(model.config.source).has_tokenizer and (own := Tokenizer._read(folder)):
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
        from burnish.models._gguf import loading

        _checkpoint.refuse_other_files(source.path)
        model = loading.load(source.path, dtype=dtype, device=device, mapped=mapped)
    model._origin = dataclasses.replace(model._origin, name=source.name, revision=source.revision)
    if source.is_download and isinstance(model, Classifier):
        _name_classes(model)
    return model


def _name_classes(model: Classifier) -> None:
    """Give a head the names that its config leaves out. A model is of use without them too."""
    family = family_of(config := model.config.source)
    if other := family.labels_from and family.labels_from(config):
        try:
            model.labels = _hub.labels_of(_OP, other)
        except FileError as error:
            message = f"{_OP}: the classes have no names, so assign model.labels; {error.reason}"
            warnings.warn(message, stacklevel=4)


def _load_folder(
    folder: Folder, dtype: _DTypeLike | None, device: _DeviceLike | None, mapped: bool
) -> Pretrained:
    config, weights, entries, schema = checkpoint = _checkpoint.read(folder, mapped=mapped)
    family = family_of(config)
    tokenizer = Tokenizer._read(folder) if family.has_tokenizer else None
    stored = {
        x.dtype.name for x in weights.values() if isinstance(x, Tensor) and x.dtype.kind == "f"
    }
    origin = Origin(
        files=folder.read(family.settings_files),
        sentence_files=folder.read(
            _layout.sentence_files(folder) if folder.find(_layout.MODULES) else ()
        ),
        tokenizer_files={} if tokenizer else folder.read(_layout.tokenizer_files(folder)),
        tokenizer_checksum=files_checksum(tokenizer._files) if tokenizer else None,
        entries=entries,
        weights=_checkpoint.unused_weights(checkpoint),
        dtype=next((half for half in HALF_DTYPES if stored == {half} and dtype is None), None),
    )
    folder.check_unchanged()
    model = assemble(config, weights, dtype=dtype, device=device, tokenizer=tokenizer)
    model._origin = dataclasses.replace(origin, samples=model._origin.samples)
    if schema is not None:
        model._schema = schema
    return model
