"""Reading the config and the weights of a model's folder, as `transformers` understands them."""

import os
import re
from typing import Any, NamedTuple

from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import FileError, FormatError
from burnish._io._files import unreadable
from burnish._quantize import Packed, packed_state
from burnish.models import _layout, _safetensors
from burnish.models._config import Reader
from burnish.models._family import family_of
from burnish.models._folder import Folder
from burnish.models._layout import CONFIG, GENERATION, INDEX, WEIGHTS

# In the metadata of the weights: the names of those that the model kept in 16 bits, one a line.
HALF_WEIGHTS_KEY = "burnish.halves"
# Also there: the columns and labels that `fit` has seen.
SCHEMA_KEY = "burnish.schema"
# `transformers` reads the weights from the file that this key names. Given a notice in place of a
# name, it raises and quotes it, where it would otherwise fill in random weights.
WEIGHTS_KEY, NOTICE = "transformers_weights", "only Burnish can run this model, since "

_OP = "load"
_PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Tensor | Packed]
    # The entries of `config.json` that `config` has merged with those of the generation config.
    entries: dict[str, Any]
    schema: str | None


def read_config(folder: Folder) -> dict[str, Any]:
    """Return a folder's checked config."""
    if not folder.find(CONFIG):
        _refuse_folder(folder, CONFIG)
    config = folder.json(CONFIG, dict)
    # A model from GGUF has this key, but `transformers` ignores it in a folder.
    if config.get("rope_interleaved"):
        del config["rope_interleaved"]
    read = Reader(_OP, dict(config))
    if not str(config.pop(WEIGHTS_KEY, None)).startswith(NOTICE):
        read.one_of(WEIGHTS_KEY, WEIGHTS, INDEX)
    family_of(config)
    return config


def read(folder: Folder, *, mapped: bool) -> Checkpoint:
    """Return a folder's weights, and its config with the stop tokens of its generation config."""
    config = read_config(folder)
    family, (tensors, metadata) = family_of(config), _read_weights(folder, mapped)
    if _safetensors.VERSION_KEY not in metadata:
        config |= {key: value for key, value in family.defaults.items() if key not in config}
    for name in metadata.get(HALF_WEIGHTS_KEY, "").split():
        if (weight := tensors.pop(name, None)) is not None:
            rows = weight.mT if family.is_transposed(name) else weight
            # Flattening lays out a transposed weight row by row, as the kernels want it.
            tensors[f"{name}_{weight.dtype.name}"] = rows.reshape(-1).reshape(len(rows), -1)

    key, entries = "eos_token_id", {}
    own, more = (Reader(_OP, each).tokens(key) for each in (config, folder.json(GENERATION, dict)))
    if set(more) - set(own):
        entries[key], config[key] = config.get(key), list(dict.fromkeys(own + more))
    return Checkpoint(config, packed_state(tensors), entries, metadata.get(SCHEMA_KEY))


def unused_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the heads of pretraining, less a copy of the embedding that one is tied to."""
    family = family_of(checkpoint.config)
    is_tied = checkpoint.config.get("tie_word_embeddings", True)
    return {
        name: weight
        for name, weight in checkpoint.weights.items()
        if isinstance(weight, Tensor) and re.search(family.kept, name)
        if not (is_tied and re.search(family.tied, name))
    }


def _read_weights(folder: Folder, mapped: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata of a folder's one safetensors file, or of its shards."""
    if folder.find(WEIGHTS):
        files = [WEIGHTS]
    elif folder.find(INDEX):
        files = _layout.shards(folder)
    else:
        _refuse_folder(folder, WEIGHTS)
    weights: dict[str, Tensor] = {}
    for file in files:
        path = folder.find(file) or str(folder.root / file)
        tensors, metadata = _safetensors.read(_OP, path, mapped=mapped)
        if twice := sorted(weights.keys() & tensors.keys()):
            reason = f"{path} repeats {listed(twice)} from another shard; fetch the model again"
            raise FormatError(_OP, reason, {"path": path, "names": twice})
        weights |= tensors
    return weights, metadata


def refuse_other_files(path: str) -> None:
    """Raise, with the remedy, for a file that is surely not GGUF."""
    try:
        with open(path, "rb") as file:
            start = file.read(4)
    except OSError as error:
        raise unreadable(_OP, path, error) from error
    if start == b"GGUF":
        return
    if start.startswith((b"PK\3\4", b"\x80\x02")) or path.endswith(_PICKLE_ENDINGS):
        raise pickle_error(path)
    if path.endswith((".safetensors", ".json")):
        reason = f"expected a GGUF file or a folder, got {path}; pass the folder that holds it"
        raise FormatError(_OP, reason, {"path": path})


def pickle_error(where: str) -> FormatError:
    return FormatError(
        _OP,
        f"{where} is a pickle checkpoint, which can run code when it is read, and Burnish reads "
        "only safetensors and GGUF. If you trust it, convert it where transformers is installed: "
        "load it with its class's from_pretrained, and call save_pretrained(folder)",
        {"path": where},
    )


def _refuse_folder(folder: Folder, lacking: str) -> Any:
    path = str(folder.root)
    try:
        files = sorted(os.listdir(path))
    except OSError as error:
        raise unreadable(_OP, path, error) from error
    pickles = [file for file in files if file.endswith(_PICKLE_ENDINGS)]
    if pickles and WEIGHTS not in files and INDEX not in files:
        raise pickle_error(os.path.join(path, pickles[0]))
    remedy = "pass a folder that save_pretrained or bn.models.save wrote, or a GGUF file itself"
    reason = f"expected {lacking} in {path}, found {listed(files) or 'nothing'}; {remedy}"
    raise FileError(_OP, reason, {"path": path})
