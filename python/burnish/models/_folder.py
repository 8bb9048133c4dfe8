"""Reading a model's folder, in Hugging Face's layout."""

import json
import os
import re
from typing import Any

from burnish._arguments import listed
from burnish._core import Tensor
from burnish._errors import FileError, FormatError
from burnish._files import unreadable
from burnish._quantize import Packed, packed_state
from burnish.models import _safetensors
from burnish.models._config import Reader
from burnish.models._families import family_of

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# In the metadata of weights that `save` wrote: the version of the names of quantized ones.
VERSION_KEY, VERSION = "burnish.model", "1"

_OP = "load"
_PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read_config(folder: str) -> dict[str, Any]:
    """Return a folder's checked config, with the stop tokens of its generation config too."""
    if not os.path.exists(os.path.join(folder, CONFIG)):
        _refuse_folder(folder, CONFIG)
    config = _read_json(os.path.join(folder, CONFIG))
    family_of(config)
    if os.path.exists(path := os.path.join(folder, GENERATION)):
        own, more = (
            Reader(_OP, each).tokens("eos_token_id") for each in (config, _read_json(path))
        )
        if set(more) - set(own):
            config["eos_token_id"] = list(dict.fromkeys(own + more))
    return config


def read_weights(folder: str) -> dict[str, Tensor | Packed]:
    """Return the weights of a folder's one safetensors file, or of all its shards."""
    if os.path.exists(os.path.join(folder, WEIGHTS)):
        files = [WEIGHTS]
    elif os.path.exists(os.path.join(folder, INDEX)):
        files = shards(os.path.join(folder, INDEX))
    else:
        _refuse_folder(folder, WEIGHTS)
    weights: dict[str, Tensor] = {}
    for file in files:
        tensors, metadata = _safetensors.read(path := os.path.join(folder, file))
        if (version := metadata.get(VERSION_KEY, VERSION)) != VERSION:
            reason = f"{path} has format version {version}, and this release reads {VERSION}"
            raise FormatError(_OP, f"{reason}; upgrade Burnish", {"path": path, "version": version})
        if twice := sorted(weights.keys() & tensors.keys()):
            reason = f"{path} repeats {listed(twice)} from another shard; fetch the model again"
            raise FormatError(_OP, reason, {"path": path, "names": twice})
        weights |= tensors
    return packed_state(weights)


def shards(index: str) -> list[str]:
    """Return the files that an index names, each of which lies beside it."""
    places = _read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places):
        raise _damaged(index, "expected a weight_map from each weight's name to its file")
    for file in places.values():
        # Only the name is judged, since the files in the hub's cache are links to elsewhere.
        if not (isinstance(file, str) and re.fullmatch(r"[^/\\:\0]+\.safetensors", file)):
            raise _damaged(index, f"expected a safetensors file in the same folder, got {file!r}")
    return sorted(set(places.values()))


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


def _refuse_folder(folder: str, lacking: str) -> Any:
    try:
        files = sorted(os.listdir(folder))
    except OSError as error:
        raise unreadable(_OP, folder, error) from error
    pickles = [file for file in files if file.endswith(_PICKLE_ENDINGS)]
    if pickles and WEIGHTS not in files and INDEX not in files:
        raise pickle_error(os.path.join(folder, pickles[0]))
    remedy = "pass a folder that save_pretrained or bn.models.save wrote, or a GGUF file itself"
    reason = f"expected {lacking} in {folder}, found {listed(files) or 'nothing'}; {remedy}"
    raise FileError(_OP, reason, {"path": folder})


def _read_json(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = json.load(file)
    except OSError as error:
        raise unreadable(_OP, path, error) from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise _damaged(path, f"expected a JSON object, got a {type(content).__name__}")
    return content


def _damaged(path: str, why: str) -> FormatError:
    return FormatError(_OP, f"{path} is damaged: {why}; fetch the model again", {"path": path})
