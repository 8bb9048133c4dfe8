"""From a folder's tokenizer files to the tokenizer that `transformers` makes of them."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from burnish._errors import BurnishError
from burnish.models import _layout
from burnish.models._config import Reader
from burnish.models._folder import damaged, json_bytes, parse_json
from burnish.models._layout import TOKENIZER, TOKENIZER_CONFIG
from burnish.models._tokenizer_classes import (
    CLASSES,
    GENERIC,
    TokenizerClass,
    class_name,
    set_markers,
)

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BPE_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# `transformers` writes 10**30 for a tokenizer that has no limit.
_UNLIMITED = 2**31


class Stored(NamedTuple):
    """A tokenizer as its files describe it."""

    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    # By name. The usual one is "default".
    templates: dict[str, str]
    # The values of `Tokenizer`'s attributes that have the names of options.
    options: dict[str, Any]
    # What `tokenizer_config.json` must say for it to be read so without any other file's help.
    settings: dict[str, Any]


class _Files:
    def __init__(self, op: str, root: Path, files: Mapping[str, bytes]) -> None:
        self.op, self.root, self.files = op, root, files

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self.op, self.root / name, self.files.get(name, b"{}"), dict)

    def text(self, name: str) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self.files[name]), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise self.damaged(name, f"it is not UTF-8: {error}") from error

    def damaged(self, name: str, why: object) -> BurnishError:
        return damaged(self.op, self.root / name, why)

    def token(self, name: str, key: str, value: Any, **flags: bool) -> AddedToken:
        """Return a token that the file `name` gives as text, or as a dict with its flags."""
        entry = value if isinstance(value, dict) else {"content": value, "special": True}
        flags = {flag: entry[flag] for flag in _FLAGS if entry.get(flag) is not None} | flags
        is_whole = all(isinstance(each, bool) for each in flags.values())
        if not (isinstance(entry.get("content"), str) and is_whole):
            raise self.damaged(name, f"expected a token for {key}, got {value!r:.200}")
        try:
            return AddedToken(entry["content"], **flags)
        except UnicodeEncodeError as error:
            raise self.damaged(name, f"{key} is not Unicode text: {error}") from error


def read(
    op: str, root: Path, files: Mapping[str, bytes], config: Mapping[str, Any]
) -> Stored | None:
    """Return the tokenizer in `files`, if they hold a vocabulary in a form that can be run."""
    source = _Files(op, root, files)
    settings, parts = source.json(TOKENIZER_CONFIG), source.json(TOKENIZER)
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = class_name(declared, config.get("model_type"), parts)
    kind = CLASSES.get(name)
    if (backend := _vocabulary(source, parts, kind)) is None:
        return None
    if kind and type(backend.model).__name__ != kind.model:
        name, kind = GENERIC, None

    options = Reader(op, settings, "tokenizer option ")
    options.refuse("sanitize_control_tokens")
    defaults = dict(kind.special_tokens if kind else {})
    if backend.padding:
        defaults.setdefault("pad_token", backend.padding["pad_token"])
    named, unnamed = _special_tokens(source, settings, defaults)
    special = {role: token.content for role, token in named.items()}
    side = (backend.truncation or {}).get("direction", "right")
    padding_side = (backend.padding or {}).get("direction", kind.padding_side if kind else "right")
    backend.no_padding()
    backend.no_truncation()
    if kind:
        kind.build(backend, options, special)

    added = _added_tokens(source, settings, parts, [*named.values(), *unnamed])
    have = backend.get_added_tokens_decoder().values()
    have_flags = {repr(token) for token in have}
    new = [token for token in added if repr(token) not in have_flags]
    known = {token.content for token in (*have, *new)}
    new += [token for token in (*named.values(), *unnamed) if token.content not in known]
    for token in new:
        token.special = token.special or token.content in special.values()
    backend.add_tokens([token for token in new if token.content])
    _add_markers(source, backend, kind, options, special)

    limit = options.get("model_max_length", options.get("max_len"))
    is_limited = isinstance(limit, int | float) and 0 < limit < _UNLIMITED
    # Outside WordPiece's kind of text, cleaning up would remove spaces that were really there.
    cleans = not isinstance(backend.model, tokenizers.models.BPE) or options.flag(
        _BPE_CLEAN_UP, False
    )
    values = {
        "model_max_length": int(limit) if is_limited else None,
        "padding_side": options.one_of("padding_side", padding_side, "right", "left"),
        "truncation_side": options.one_of("truncation_side", side, "right", "left"),
        "split_special_tokens": options.flag("split_special_tokens", False),
        "clean_up_tokenization_spaces": cleans
        and options.flag("clean_up_tokenization_spaces", False),
    }
    explicit = {**settings, "tokenizer_class": name}
    if kind:
        explicit.setdefault("model_input_names", list(kind.inputs))
    return Stored(backend, special, _templates(source, settings), values, explicit)


def _vocabulary(
    source: _Files, parts: dict[str, Any], kind: TokenizerClass | None
) -> tokenizers.Tokenizer | None:
    """Return what `tokenizer.json` holds, or else a bare model of the older files."""
    models, name = tokenizers.models, TOKENIZER
    try:
        if TOKENIZER in source.files:
            # A class adds the tokens anew, after it has set the normalizer that some pass through.
            bare = (
                tokenizers.Tokenizer.from_str(json.dumps(parts | {"added_tokens": []}))
                if kind
                else None
            )
            if kind and bare and type(bare.model).__name__ == kind.model:
                return bare
            return tokenizers.Tokenizer.from_str(json.dumps(parts))
        if kind and kind.model == "WordPiece" and (name := _layout.WORDS) in source.files:
            lines = source.text(name).rstrip(" \t\n").split("\n")
            return tokenizers.Tokenizer(
                models.WordPiece({w.rstrip(): i for i, w in enumerate(lines)})
            )
        if kind and kind.model == "BPE" and {_layout.PIECES, _layout.MERGES} <= source.files.keys():
            lines = source.text(name := _layout.MERGES).split("\n")
            merges: Any = [tuple(x.split(" ")) for x in lines if x and not x.startswith("#version")]
            return tokenizers.Tokenizer(models.BPE(source.json(_layout.PIECES), merges))
    except BurnishError:
        raise
    except Exception as error:  # It raises nothing narrower.
        raise source.damaged(name, error) from error
    return None


def _special_tokens(
    source: _Files, settings: dict[str, Any], defaults: dict[str, str]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Return the special tokens that have a role, and the others."""
    layers = [(TOKENIZER_CONFIG, dict.fromkeys(_ROLES) | defaults), (TOKENIZER_CONFIG, settings)]
    # A config that lists the added tokens is recent, and complete in itself.
    if "added_tokens_decoder" not in settings:
        layers.append((_layout.SPECIAL_TOKENS, source.json(_layout.SPECIAL_TOKENS)))
    named: dict[str, AddedToken | None] = {}
    unnamed: list[AddedToken] = []
    for file, entries in layers:
        extra = (
            entries.get("extra_special_tokens") or entries.get("additional_special_tokens") or []
        )
        roles = {
            key: value
            for key, value in entries.items()
            if key in _ROLES or (key.endswith("_token") and isinstance(value, str | dict))
        }
        for role, value in (roles | (extra if isinstance(extra, dict) else {})).items():
            named[role] = None if value is None else source.token(file, role, value, special=True)
        if isinstance(extra, list):
            unnamed += [source.token(file, "an extra one", each, special=True) for each in extra]
    return {role: token for role, token in named.items() if token is not None}, unnamed


def _added_tokens(
    source: _Files, settings: dict[str, Any], parts: dict[str, Any], special: list[AddedToken]
) -> list[AddedToken]:
    """Return the tokens that are kept whole, in the order of their ids."""
    name, by_id = TOKENIZER_CONFIG, {}
    try:
        if "added_tokens_decoder" in settings:
            by_id = {int(i): entry for i, entry in settings["added_tokens_decoder"].items()}
        else:
            texts = {token.content for token in special}
            for text, i in source.json(name := _layout.ADDED_TOKENS).items():
                by_id[int(i)] = {"content": text, "special": text in texts}
            name = TOKENIZER
            by_id |= {int(entry["id"]): entry for entry in parts.get("added_tokens", ())}
    except BurnishError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise source.damaged(name, f"expected added tokens with their ids: {error!r}") from error
    return [source.token(name, f"id {i}", by_id[i]) for i in sorted(by_id)]


def _add_markers(
    source: _Files,
    backend: tokenizers.Tokenizer,
    kind: TokenizerClass | None,
    options: Reader,
    special: Mapping[str, str],
) -> None:
    if kind and kind.processor:
        backend.post_processor = kind.processor(backend, options, special)
        return
    markers = kind and kind.markers
    # Beside `tokenizer.json`, its own post-processor says which ends a text gets.
    if not markers and TOKENIZER not in source.files:
        bos, eos = (
            [role] if options.flag(f"add_{role}", False) and special.get(role) else []
            for role in ("bos_token", "eos_token")
        )
        first, second = [*bos, "$A", *eos], [f"{each}:1" for each in (*bos, "$B", *eos)]
        markers = " ".join(first), " ".join(first + second)
    if markers:
        if lacking := [r for r in _ROLES if r in markers[0] and not special.get(r)]:
            raise source.damaged(TOKENIZER_CONFIG, f"expected a token for {lacking[0]}, got none")
        set_markers(backend, *markers, {r: special[r] for r in _ROLES if r in special})


def _template_files(files: Mapping[str, object]) -> dict[str, str]:
    """Return the file of each chat template among `files`, by the template's name."""
    named = {Path(file).stem: file for file in files if file.startswith(_layout.NAMED_TEMPLATES)}
    return ({"default": _layout.TEMPLATE} if _layout.TEMPLATE in files else {}) | named


def _templates(source: _Files, settings: dict[str, Any]) -> dict[str, str]:
    if files := _template_files(source.files):
        return {name: source.text(file) for name, file in files.items()}
    stored = settings.get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(each, dict) for each in stored):
        stored = {str(each.get("name")): each.get("template") for each in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(each, str) for each in templates.values()):
        why = f"expected text for chat_template, got {settings['chat_template']!r:.200}"
        raise source.damaged(TOKENIZER_CONFIG, why)
    return templates


def written(
    op: str, wanted: Stored, loaded: Mapping[str, bytes], config: Mapping[str, Any]
) -> dict[str, bytes]:
    """Return files that describe a tokenizer beside `config`, and depart least from `loaded`.

    Each form is judged by reading it back: the files as they came, new ones of the same class, and
    last those of the class that changes nothing.
    """
    description = wanted.backend.to_str()

    def describes(files: Mapping[str, bytes]) -> bool:
        found = read(op, Path(), files, config)
        return (
            found is not None
            and found.settings["tokenizer_class"] == wanted.settings.get("tokenizer_class")
            and (found.special_tokens, found.templates, found.options) == wanted[1:4]
            and found.backend.to_str() == description
        )

    if loaded and describes(loaded):
        return dict(loaded)

    outdated = ("added_tokens_decoder", "chat_template", "max_len", "auto_map")
    extras = ("extra_special_tokens", "additional_special_tokens")
    settings = {
        key: value
        for key, value in wanted.settings.items()
        if key not in (*outdated, *extras) and not key.endswith("_token")
    }
    settings |= dict.fromkeys(_ROLES) | wanted.special_tokens | wanted.options
    if settings["clean_up_tokenization_spaces"] and isinstance(
        wanted.backend.model, tokenizers.models.BPE
    ):
        settings[_BPE_CLEAN_UP] = True
    files = {TOKENIZER: description.encode()}
    for name, template in wanted.templates.items():
        file = _layout.TEMPLATE if name == "default" else f"{_layout.NAMED_TEMPLATES}/{name}.jinja"
        files[file] = template.encode()
    same_class = files | {TOKENIZER_CONFIG: json_bytes(settings)}
    if settings.get("tokenizer_class") in CLASSES and describes(same_class):
        return same_class
    settings["tokenizer_class"] = GENERIC
    # Without this, `transformers` would not tell a model which text of a pair a token is from.
    if config.get("model_type") == "bert":
        settings.setdefault("model_input_names", list(CLASSES["BertTokenizer"].inputs))
    return files | {TOKENIZER_CONFIG: json_bytes(settings)}
