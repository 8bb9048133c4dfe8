"""Which files make up a model in Hugging Face's layout. Any other in its folder is the user's."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from burnish._errors import FormatError
from burnish.models._folder import Folder, damaged, is_inside

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
IMAGE_PROCESSOR = "preprocessor_config.json"
# That of a model with a tokenizer too may hold the image processor's options.
PROCESSOR = "processor_config.json"
# Any model may have these. A family may name more.
SETTINGS = (GENERATION, IMAGE_PROCESSOR)

# PEFT's.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE)
# The older forms of a vocabulary, which `tokenizer.json` takes the place of.
WORDS, PIECES, MERGES = "vocab.txt", "vocab.json", "merges.txt"
VOCABULARIES = (WORDS, PIECES, MERGES, "tokenizer.model", "sentencepiece.bpe.model", "spiece.model")

# The files of sentence-transformers, whose modules each have a subfolder.
MODULES = "modules.json"
_SENTENCE_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_MODULE_FILES = (CONFIG, WEIGHTS, PICKLES[0], "cnn_config.json", "lstm_config.json")


def shards(folder: Folder) -> list[str]:
    """Return the files that the index names, each of which lies beside it."""
    places, path = folder.json(INDEX, dict).get("weight_map"), folder.root / INDEX
    if not (isinstance(places, dict) and places):
        raise damaged(folder.op, path, "expected a weight_map from each weight's name to its file")
    for file in places.values():
        # Only the name is judged, since the files in the hub's cache are links to elsewhere.
        if not (is_inside(file) and re.fullmatch(r"[^/]+\.safetensors", file)):
            why = f"expected a safetensors file in the same folder, got {file!r}"
            raise damaged(folder.op, path, why)
    return sorted(set(places.values()))


def tokenizer_files(folder: Folder) -> list[str]:
    return [*TOKENIZER_FILES, *VOCABULARIES, *folder.names(f"{NAMED_TEMPLATES}/*.jinja")]


def sentence_files(folder: Folder) -> Iterator[str]:
    """Yield the names that sentence-transformers may use for the folder's modules."""
    yield from (MODULES, *_SENTENCE_SETTINGS)
    for module in folder.json(MODULES, list):
        place = module.get("path") if isinstance(module, dict) else None
        if place in ("", "."):
            continue
        if not is_inside(place):
            why = f"expected each module's path to be in its folder, got {module!r:.200}"
            raise damaged(folder.op, folder.root / MODULES, why)
        has_weights = not str(module.get("type")).endswith((".Pooling", ".Normalize"))
        yield from (f"{place}/{file}" for file in (_MODULE_FILES if has_weights else [CONFIG]))


def model_files(
    folder: Folder, *, settings: Iterable[str], brings_tokenizer: bool
) -> Iterator[str]:
    """Yield the name of each file that a new model must not find in its folder."""
    yield from (CONFIG, *settings, WEIGHTS, INDEX)
    yield from (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
    # A tokenizer that belongs to no model was put there for the new one.
    if brings_tokenizer or any(map(folder.find, (CONFIG, ADAPTER_CONFIG))):
        yield from tokenizer_files(folder)
    # A damaged list of files must not keep a new model from taking the old one's place.
    for listing in (shards, sentence_files):
        with contextlib.suppress(FormatError):
            yield from listing(folder)
