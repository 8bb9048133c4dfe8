"""A model's tokenizer, chat templates and stop tokens, as the metadata of a GGUF file.

GGUF's own keys hold less than a model knows: three stop tokens, and no choice of where a space is
put or what a marker strips. So a saved file also has a record of the rest. It bears a digest of the
keys that it completes, and is passed over once another tool has edited those.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from burnish.models._gguf.names import PREFIX, ROLES
from burnish.models._gguf.reader import File
from burnish.models._tokenizer import OPTIONS, Tokenizer, import_tokenizers

_RECORD, _VERSION = "burnish.tokenizer", 1
_TEMPLATE, _TEMPLATE_NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"
# The roles of the tokens that end a text. A writer fills only the first three.
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# llama.cpp also knows these by their text, whatever their type.
_STOP_TEXTS = frozenset(
    [
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
        *("<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<turn|>", "<|tool_response>"),
        *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    ]
)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def read(file: File, size: int) -> tuple[Tokenizer | None, list[int]]:
    """Return the tokenizer, if the file has one, and the tokens that end a text."""
    kind, record, ids = file.setting(f"{PREFIX}model", str, "none"), _record(file), {}
    for role in dict.fromkeys([*ROLES, *_STOP_ROLES]):
        usual = _SENTENCEPIECE_IDS.get(role, -1) if kind == "llama" else -1
        # llama.cpp ignores an id outside the vocabulary, which some files have for "none".
        if 0 <= (token := file.setting(f"{PREFIX}{role}_token_id", int, usual)) < size:
            ids[role] = token
    stops = [ids[role] for role in _STOP_ROLES if role in ids]
    if kind in ("none", "no_vocab"):
        return None, record.get("stop_tokens", stops)

    import_tokenizers("load")
    from burnish.models._gguf import vocabulary

    tokens = file.strings(f"{PREFIX}tokens")
    if len(tokens) != size:
        raise file.error(f"is damaged: it has {len(tokens):,} tokens, and embeds {size:,}")
    if record:
        try:
            tokenizer = Tokenizer(vocabulary.restored(file, tokens, record["backend"]))
            tokenizer.special_tokens = dict(record["special_tokens"])
            options = {"padding_side": "right", **record["options"]}
            vars(tokenizer).update({name: options[name] for name in OPTIONS})
            stops = record["stop_tokens"]
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise file.error(
                f"is damaged: {_RECORD!r} describes no tokenizer: {error!r}"
            ) from error
    else:
        named = [i for i, token in enumerate(tokens) if token in _STOP_TEXTS]
        tokenizer = Tokenizer(vocabulary.read(file, tokens, ids, controls=named))
        # Some files pad with a token of ordinary text, which a role would hide from any reply.
        whole = tokenizer.backend.get_added_tokens_decoder()
        roles = [r for r in ROLES if r in ids and (r in ("bos", "eos") or ids[r] in whole)]
        tokenizer.special_tokens = {ROLES[role]: tokens[ids[role]] for role in roles}
        stops = list(dict.fromkeys(stops + named))
    names = file.strings(_TEMPLATE_NAMES) if _TEMPLATE_NAMES in file.metadata else []
    tokenizer.named_templates = {name: file.setting(f"{_TEMPLATE}.{name}", str) for name in names}
    tokenizer.chat_template = file.setting(_TEMPLATE, str, "") or None
    return tokenizer, stops


def describe(
    tokenizer: Tokenizer | None, stop_tokens: tuple[int, ...], size: int
) -> dict[str, Any]:
    """Return the metadata for a model of `size` tokens."""
    described: dict[str, Any] = {"model": "none"}
    record: dict[str, Any] = {"version": _VERSION, "stop_tokens": stop_tokens}
    ids, templates = {}, {}
    if tokenizer is not None:
        # This imports `tokenizers`, which a model without a tokenizer does not need.
        from burnish.models._gguf import vocabulary

        backend, special = tokenizer.backend, tokenizer.special_tokens
        described, ends, record["backend"] = vocabulary.describe(backend, size)
        record["special_tokens"] = special
        record["options"] = {name: getattr(tokenizer, name) for name in OPTIONS}
        ids = {
            r: backend.token_to_id(special[ours]) for r, ours in ROLES.items() if ours in special
        }
        # The tokens that llama.cpp puts around a text are those that have these roles.
        ids |= ends
        for name, template in tokenizer._templates().items():
            templates[_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}"] = template
    stops = dict.fromkeys([ids.pop("eos", None), *stop_tokens])
    ids |= zip(_STOP_ROLES[:3], (i for i in stops if i is not None), strict=False)
    described |= {f"{role}_token_id": i for role, i in ids.items() if i in range(size)}

    metadata = {PREFIX + key: value for key, value in described.items()}
    metadata[_RECORD] = json.dumps(record | {"digest": _digest(metadata)}, ensure_ascii=False)
    if tokenizer is not None and tokenizer.named_templates:
        metadata[_TEMPLATE_NAMES] = list(tokenizer.named_templates)
    return metadata | templates


def _record(file: File) -> dict[str, Any]:
    """Return the file's record, or nothing if it has none that still holds."""
    if _RECORD not in file.metadata:
        return {}
    text = file.setting(_RECORD, str)
    try:
        record = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise file.error(f"is damaged: {_RECORD!r} is not a JSON object: {error}") from error
    if (version := record.get("version")) != _VERSION:
        reason = f"has {_RECORD!r} of version {version}, and this release reads {_VERSION}"
        raise file.error(f"{reason}; upgrade Burnish", version=version)
    return record if record.get("digest") == _digest(file.metadata) else {}


def _digest(metadata: Mapping[str, Any]) -> int:
    own = {key: value for key, value in metadata.items() if key.startswith(PREFIX)}
    return zlib.crc32(json.dumps(own, sort_keys=True, default=np.ndarray.tolist).encode())
