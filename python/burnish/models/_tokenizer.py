"""Text to token ids and back, through the `tokenizers` package."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core
from burnish._base import _arguments
from burnish._base._extras import import_extra
from burnish._core import Tensor
from burnish._errors import (
    ArgumentError,
    DTypeError,
    FileError,
    IndexOutOfRange,
    MissingExtra,
    ShapeError,
)
from burnish._io._paths import PathLike, as_path
from burnish.models import _layout
from burnish.models._encoding import Encoding, Rendered, check_text, encode, padded
from burnish.models._folder import Folder, replace_files
from burnish.models._vocabulary import token_bytes
from burnish.nn._common import check_option

if TYPE_CHECKING:
    from burnish._core import _DeviceLike

__all__ = ["Tokenizer"]

# The attributes of a tokenizer that are options of the same names in `transformers`.
OPTIONS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)
# What `clean_up_tokenization_spaces` joins to the word before it, in this order.
_CLITICS = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")


def import_tokenizers(op: str) -> Any:
    """Import the package, unless it is from release 1.0 on, which has another interface."""
    tokenizers = import_extra(op, "tokenizers", "models")
    if not tokenizers.__version__.startswith("0."):
        reason = f"expected a release of tokenizers before 1.0, got {tokenizers.__version__}"
        raise MissingExtra(op, f"{reason}; run pip install 'tokenizers<1'", {"extra": "models"})
    return tokenizers


class Tokenizer:
    """A model's tokenizer and chat template. `bn.models.load` sets it as `model.tokenizer`.

    `backend` is a `tokenizers.Tokenizer`, whose own padding and truncation are not applied.
    `special_tokens` gives tokens by their role, as in `{"eos_token": "</s>"}`.

    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> backend = Tokenizer(models.WordLevel({"?": 0, "to": 1, "be": 2}, unk_token="?"))
    >>> backend.pre_tokenizer = pre_tokenizers.Whitespace()
    >>> tokenizer = bn.models.Tokenizer(backend)
    >>> tokenizer.encode("to be or"), tokenizer.decode([2, 1])
    ([1, 2, 0], 'be to')
    >>> tokens, mask = tokenizer.encode_batch(["be", "to be"])
    >>> tokens.tolist(), mask.tolist()
    ([[2, 0], [1, 2]], [[True, False], [True, True]])
    """

    # The most tokens that the model takes, which is where `truncation=True` cuts.
    model_max_length: int | None = None
    padding_side: str = "right"
    truncation_side: str = "right"
    split_special_tokens: bool = False
    clean_up_tokenization_spaces: bool = False
    # The chat templates beside `chat_template`, such as "tool_use".
    named_templates: Mapping[str, str] = MappingProxyType({})
    # The files that it was read from, and their settings.
    _files: Mapping[str, bytes] = MappingProxyType({})
    _settings: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        backend: Any,
        *,
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(backend, import_tokenizers("Tokenizer").Tokenizer):
            got = type(backend).__name__
            raise TypeError(f"Tokenizer: backend must be a tokenizers.Tokenizer, got {got}")
        if not isinstance(chat_template, str | None):
            got = type(chat_template).__name__
            raise TypeError(f"Tokenizer: chat_template must be a str, got {got}")
        is_dict = isinstance(special_tokens, Mapping | None)
        if not (is_dict and all(isinstance(x, str) for x in (special_tokens or {}).values())):
            got = f"{special_tokens!r:.80}"
            raise TypeError(f"Tokenizer: special_tokens must be a dict of texts, got {got}")
        self.special_tokens = dict(special_tokens or {})
        self.split_special_tokens = backend.encode_special_tokens
        # As in `transformers`, a token that has a role is never split.
        whole = {token.content for token in backend.get_added_tokens_decoder().values()}
        named = [text for text in self.special_tokens.values() if text not in whole]
        unmarked = [text for text in named if text and backend.token_to_id(text) is not None]
        if backend.padding or backend.truncation or unmarked:
            backend = copy.deepcopy(backend)
            backend.no_padding()
            backend.no_truncation()
            backend.add_special_tokens(unmarked)
        self._backend = backend
        self.chat_template = chat_template
        self.named_templates = {}

    @property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer`, which clones of a model share."""
        return self._backend

    @classmethod
    def from_folder(cls, path: PathLike) -> Tokenizer | None:
        """Read a folder as `AutoTokenizer` does.

        Return `None` if it has no `tokenizer.json`, `vocab.txt`, or `vocab.json` with `merges.txt`.
        """
        op = "Tokenizer.from_folder"
        if not (root := as_path(op, "path", path)).is_dir():
            raise FileError(op, f"{root} is not a folder", {"path": str(root)})
        folder = Folder(op, root)
        tokenizer = cls._read(folder)
        folder.check_unchanged()
        return tokenizer

    @classmethod
    def _read(cls, folder: Folder) -> Tokenizer | None:
        if not any(map(folder.find, (_layout.TOKENIZER, _layout.WORDS, _layout.PIECES))):
            return None
        import_tokenizers(folder.op)
        from burnish.models import _tokenizer_files

        files, config = (
            folder.read(_layout.tokenizer_files(folder)),
            folder.json(_layout.CONFIG, dict),
        )
        if (stored := _tokenizer_files.read(folder.op, folder.root, files, config)) is None:
            return None
        tokenizer = cls(stored.backend, special_tokens=stored.special_tokens)
        tokenizer._set_templates(stored.templates)
        vars(tokenizer).update(stored.options, _files=files, _settings=stored.settings)
        return tokenizer

    def save(self, folder: PathLike) -> None:
        """Write the files that `from_folder` and `transformers` read, in place of any others'."""
        op = "Tokenizer.save"
        root = as_path(op, "folder", folder)
        files = self._files_for(op, Folder(op, root).json(_layout.CONFIG, dict))
        replace_files(op, root, files, _layout.tokenizer_files)

    def _files_for(self, op: str, config: Mapping[str, Any]) -> dict[str, bytes]:
        """Return the files that describe this tokenizer in the folder of a model with `config`."""
        from burnish.models._tokenizer_files import Stored, written

        for role, text in self.special_tokens.items():
            if text and self._backend.token_to_id(text) is None:
                reason = f"the {role} {text!r} is not in the vocabulary"
                raise ArgumentError(op, f"{reason}; add it with backend.add_special_tokens")
        templates = self._templates()
        for name in templates:
            if not re.fullmatch(r"\w[\w. -]*", name):
                raise ArgumentError(
                    op, f"the chat template {name!r} needs a name that suits a file"
                )
        options = {name: getattr(self, name) for name in OPTIONS}
        stored = Stored(
            self._backend, self.special_tokens, templates, options, dict(self._settings)
        )
        return written(op, stored, self._files, config)

    def _templates(self) -> dict[str, str]:
        default = {} if self.chat_template is None else {"default": self.chat_template}
        return {**self.named_templates, **default}

    def _set_templates(self, templates: Mapping[str, str]) -> None:
        self.named_templates = dict(templates)
        self.chat_template = self.named_templates.pop("default", None)

    def __call__(
        self,
        text: str | Iterable[str | tuple[str, str]],
        text_pair: str | Iterable[str] | None = None,
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_offsets_mapping: bool = False,
    ) -> Encoding:
        """Encode a text or a pair, or several of them, as a tokenizer of `transformers` does.

        The result has lists of `input_ids`, `token_type_ids` and `attention_mask`, and on request
        the `offset_mapping`: where each token starts and ends in its text. `padding` is to the
        longest or to `"max_length"`, on the `padding_side`. `truncation` cuts the longer text of a
        pair, or is `"only_first"` or `"only_second"`.

        >>> from tokenizers import Tokenizer, models, pre_tokenizers
        >>> backend = Tokenizer(models.WordLevel({"?": 0, "to": 1, "be": 2}, unk_token="?"))
        >>> backend.pre_tokenizer = pre_tokenizers.Whitespace()
        >>> pair = bn.models.Tokenizer(backend)("to be", "be", return_offsets_mapping=True)
        >>> pair.input_ids, pair.token_type_ids, pair.offset_mapping
        ([1, 2, 2], [0, 0, 1], [(0, 2), (3, 5), (0, 2)])
        """
        op = "Tokenizer"
        is_single = isinstance(text, str)
        items: list[Any] = [text] if is_single else list(text)
        if text_pair is not None:
            if isinstance(text_pair, str) != is_single:
                raise TypeError(f"{op}: expected two texts, or two lists of texts")
            seconds = [text_pair] if is_single else list(text_pair)
            if len(seconds) != len(items):
                reason = f"expected a text_pair for each of {len(items)} texts, got {len(seconds)}"
                raise ArgumentError(op, reason)
            items = list(zip(items, seconds, strict=True))
        if isinstance(padding, str):
            check_option(op, "padding", padding, ("longest", "max_length"))
        if truncation is None:
            truncation = max_length is not None and not padding
        limit = self.model_max_length if max_length is None else max_length
        rows = self._rows(op, items, add_special_tokens, truncation, limit)
        if padding:
            check_option(op, "padding_side", self.padding_side, ("right", "left"))
            is_fixed = padding == "max_length"
            length = _arguments.integer(op, "max_length", limit, low=0) if is_fixed else None
            rows = padded(rows, self._padding(), self.padding_side, length)
        keys = ["input_ids", "token_type_ids", "attention_mask"]
        keys += ["offset_mapping"] * bool(return_offsets_mapping)
        return Encoding(
            {key: rows[0][key] if is_single else [r[key] for r in rows] for key in keys}
        )

    def _rows(
        self,
        op: str,
        items: Iterable[Any],
        markers: bool,
        truncation: bool | str,
        limit: int | None,
    ) -> list[Encoding]:
        backend, side = self._ready_backend(op), self.truncation_side
        if isinstance(truncation, str):
            check_option(
                op, "truncation", truncation, ("longest_first", "only_first", "only_second")
            )
        return [encode(op, backend, item, markers, truncation, limit, side) for item in items]

    def _ready_backend(self, op: str) -> Any:
        # The backend does not keep this setting through a copy or a pickle.
        if self._backend.encode_special_tokens != self.split_special_tokens:
            self._backend.encode_special_tokens = self.split_special_tokens
        check_option(op, "truncation_side", self.truncation_side, ("right", "left"))
        return self._backend

    def _gives_types(self) -> bool:
        """Tell whether `transformers` would let a model know which text of a pair a token is in."""
        names = self._settings.get("model_input_names")
        return "token_type_ids" in names if isinstance(names, list) else not self._files

    def _padding(self) -> int:
        """Return the id that pads a batch: that of the pad token, or else of the end of a text."""
        texts = filter(None, map(self.special_tokens.get, ("pad_token", "eos_token")))
        return next((i for i in map(self._backend.token_to_id, texts) if i is not None), 0)

    def encode(
        self, text: str, text_pair: str | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """Return the ids of a text or a pair, by default inside the model's markers."""
        check_text("encode", text)
        item = text if text_pair is None else (text, text_pair)
        return list(self._rows("encode", [item], add_special_tokens, False, None)[0].input_ids)

    def encode_batch(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        max_length: int | None = None,
        device: _DeviceLike | None = None,
    ) -> tuple[Tensor, ...]:
        """Return int64 ids padded on the right, and a bool mask that is false at the padding.

        Pairs of texts also give the ids of the tokens' types, so `model(*batch)` suits both.
        `max_length` cuts longer texts short, and keeps their markers.
        """
        op = "encode_batch"
        if isinstance(texts, str):
            raise TypeError(f"{op}: expected several texts, got one str; pass [text]")
        items = list(texts)
        rows = padded(
            self._rows(op, items, True, max_length is not None, max_length), self._padding()
        )
        columns: dict[str, Any] = {"input_ids": np.int64, "attention_mask": np.bool_}
        if not all(isinstance(item, str) for item in items):
            columns["token_type_ids"] = np.int64
        shape = len(rows), len(rows[0].input_ids) if rows else 0
        return tuple(
            _core.asarray(np.array([row[key] for row in rows], dtype).reshape(shape), device=device)
            for key, dtype in columns.items()
        )

    def decode(
        self, tokens: Sequence[int] | np.ndarray | Tensor, *, skip_special_tokens: bool = True
    ) -> str:
        """Return the text of one sequence of ids."""
        ids = token_ids("decode", tokens, 2**32)
        if unknown := [i for i in ids if self._backend.id_to_token(i) is None]:
            reason = f"the tokenizer has no token {unknown[0]}; are the ids from another model?"
            raise IndexOutOfRange("decode", reason, {"index": unknown[0]})
        text = str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))
        return _cleaned(text) if self.clean_up_tokenization_spaces else text

    def token_bytes(self, token: int) -> bytes:
        """Return what one token adds in the middle of a text, which may be part of a character.

        A special token gives its spelling. An id that the tokenizer lacks gives nothing, since a
        model may have more logits than there are tokens.

        >>> from tokenizers import Tokenizer, decoders, models
        >>> backend = Tokenizer(models.BPE({"Ġto": 0, "Ã": 1}, []))
        >>> backend.decoder = decoders.ByteLevel()
        >>> [list(bn.models.Tokenizer(backend).token_bytes(token)) for token in range(3)]
        [[32, 116, 111], [195], []]
        """
        return token_bytes(self._backend, token_ids("token_bytes", [token], 2**32)[0])

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Return `{"role": ..., "content": ...}` messages as the text that the model was tuned on.

        The template runs in a sandbox, and also sees `variables`. Among them `tools` selects the
        template named "tool_use", if there is one, and `chat_template` names or gives another. It
        writes the model's markers itself, so encoding the result adds none.
        """
        op, templates = "render_chat", self._templates()
        uses_tools = variables.get("tools") is not None and "tool_use" in templates
        chosen = variables.pop("chat_template", None)
        template = templates.get(chosen or ("tool_use" if uses_tools else "default"), chosen)
        if template is None and templates:
            reason = f"no chat template is the default; pass one of {_arguments.listed(templates)}"
            raise ArgumentError(op, f"{reason} as chat_template")
        if template is None:
            reason = "this tokenizer has no chat template; pass plain text, or set `chat_template`"
            raise ArgumentError(op, reason)
        import_extra(op, "jinja2", "models")
        from burnish.models import _chat

        given = {**self.special_tokens, "add_generation_prompt": add_generation_prompt}
        return Rendered(_chat.render(op, template, messages, given | variables))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tokenizer:
        # A clone of a model shares the vocabulary, which is large and is never changed here.
        twin = copy.copy(self)
        twin.special_tokens = dict(self.special_tokens)
        twin.named_templates = dict(self.named_templates)
        return twin

    def __repr__(self) -> str:
        chat = "" if self.chat_template is None else ", with a chat template"
        return f"Tokenizer({self._backend.get_vocab_size()} tokens{chat})"


def _cleaned(text: str) -> str:
    for clitic in _CLITICS:
        text = text.replace(f" {clitic}", clitic.rstrip())
    return text


class TextStream:
    """Turns ids into text as they come, and holds back a character until it is whole.

    A token's text depends on its neighbour: many decoders drop the space that begins a text. So
    each is decoded after the tokens of the piece before, starting with the end of `after`.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._decode = tokenizer._backend.decode
        self._cleans = tokenizer.clean_up_tokenization_spaces
        self._held: list[int] = []
        self._before: list[int] = []
        for token in reversed(after[-8:]):
            self._before.insert(0, token)
            if self._decode(self._before)[:1] not in ("", "\ufffd"):
                break

    def push(self, token: int) -> str:
        """Return the text that `token` completes, which may be none."""
        self._held.append(token)
        text = self.rest()
        # The space before a clitic goes, so a text that may end in the start of one waits too.
        if not text or text.endswith("\ufffd") or (self._cleans and " " in self._raw()[-3:]):
            return ""
        self._before, self._held = self._held, []
        return text

    def rest(self) -> str:
        """Return the text of the tokens that are held back."""
        return _cleaned(self._raw()) if self._cleans else self._raw()

    def _raw(self) -> str:
        before, text = self._decode(self._before), self._decode(self._before + self._held)
        # One stray byte makes a decoder give up on the whole run of bytes, also those handed out.
        is_spoiled = not text.startswith(before) and "\ufffd" in text[: len(before)]
        return str(self._decode(self._held) if is_spoiled else text[len(before) :])


def token_ids(op: str, tokens: Any, vocabulary: int) -> list[int]:
    """Return one sequence of ids as a list, each checked to be below `vocabulary`."""
    try:
        ids = np.asarray(tokens.tolist() if isinstance(tokens, Tensor) else tokens)
    except ValueError:
        raise ShapeError(op, "expected one sequence of token ids, got nested ones") from None
    if ids.size and ids.dtype.kind not in "iu":
        reason = f"expected integer token ids, got a {type(tokens).__name__} of {ids.dtype.name}"
        raise DTypeError(op, reason, {"dtype": ids.dtype.name})
    if ids.ndim != 1:
        reason = f"expected one sequence of token ids, got shape {ids.shape}"
        raise ShapeError(op, reason, {"shape": ids.shape})
    if outside := ids[(ids < 0) | (ids >= vocabulary)].tolist():
        reason = f"expected token ids in [0, {vocabulary}), got {outside[0]}"
        raise IndexOutOfRange(op, reason, {"index": outside[0], "size": vocabulary})
    return list(ids.tolist())
