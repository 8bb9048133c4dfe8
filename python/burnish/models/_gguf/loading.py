"""From a GGUF file to a model whose weights keep the file's schemes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._quantize.packed import HALF_DTYPES, Packed
from burnish.models._assembly import assemble
from burnish.models._family import built_from, registered
from burnish.models._gguf import names, tokenizer
from burnish.models._gguf.architecture import Architecture, Metadata, Place
from burnish.models._gguf.reader import File

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike
    from burnish.models._pretrained import Pretrained


def load(
    path: str, *, dtype: _DTypeLike | None, device: _DeviceLike | None, mapped: bool
) -> Pretrained:
    """Return the model in a file. Half-precision weights stay packed, unless `dtype` is given."""
    file = File(path, mapped=mapped)
    if file.setting("split.count", int, 1) > 1:
        raise file.error("is one part of several; join them with llama-gguf-split --merge")
    model_type, architecture = _architecture(file)
    metadata = Metadata(file, architecture.name)
    options: dict[str, Any] = architecture.read(metadata) | {
        "model_type": model_type,
        "vocab_size": metadata.shape(names.EMBEDDING)[0],
        "tie_word_embeddings": names.HEAD not in file.entries,
    }
    places = architecture.places(built_from(options))
    if options["tie_word_embeddings"]:
        del places[names.HEAD]
    lacking = [n for n in places if n.endswith(".bias") and n not in file.entries]
    zeros = list(map(places.pop, lacking)) if architecture.optional_biases else []
    _check(metadata, places, architecture.constants)

    text, options["eos_token_id"] = tokenizer.read(file, options["vocab_size"])
    if not mapped:
        file.check_data()
    weights: dict[str, Tensor | Packed] = {
        ours: _matrix(file, name, shape, dtype is None)
        if len(shape) > 1
        else architecture.loaded(ours, file.floats(name))
        for name, (ours, shape, _) in places.items()
    }
    weights |= {name: _core.zeros(shape, device="cpu") for name, shape, _ in zeros}
    return assemble(options, weights, dtype=dtype, device=device, tokenizer=text, transposed=False)


def _architecture(file: File) -> tuple[str, Architecture]:
    """Return the first `model_type` that has the file's architecture, and that architecture."""
    name = file.setting("general.architecture", str, "")
    known = [(kind, family.gguf) for kind, family in registered() if family.gguf]
    if found := [(kind, each) for kind, each in known if each.name == name]:
        return found[0]
    readable = ", ".join(map(repr, sorted({each.name for _, each in known})))
    reason = f"has the architecture {name!r}, and Burnish reads {readable}"
    raise file.error(reason, architecture=name)


def _check(metadata: Metadata, places: dict[str, Place], others: tuple[str, ...]) -> None:
    """Check that the tensors are those that the metadata imply, before any is read."""
    file = metadata.file
    for name, place in places.items():
        metadata.check_shape(name, place.stored_shape)
    if extra := [name for name in file.entries if name not in places and name not in others]:
        reason = f"has the tensors {listed(extra)}, for which Burnish's model has no use"
        raise file.error(reason, unexpected=extra)


def _matrix(
    file: File, name: str, shape: tuple[int, ...], packs_half_dtypes: bool
) -> Tensor | Packed:
    kind, weight = file.entries[name].kind, file.tensor(name)
    if name.endswith(names.ROUTER):
        return file.floats(name)
    if isinstance(weight, Packed):
        return Packed(weight.blocks, kind, shape)
    weight = weight.reshape(shape)
    return Packed(weight, kind, shape) if kind in HALF_DTYPES and packs_half_dtypes else weight
