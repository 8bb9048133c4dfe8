"""Text to token ids and back, through the `tokenizers` package."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _arguments, _core
from burnish._core import Tensor
from burnish._errors import (
    ArgumentError,
    DTypeError,
    FileError,
    FormatError,
    IndexOutOfRange,
    MissingExtra,
    ShapeError,
)
from burnish._extras import import_extra
from burnish._files import unreadable
from burnish._watch import Watched
from burnish.train._common import PathLike, as_path, writing

if TYPE_CHECKING:
    from burnish._core import _DeviceLike

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def import_tokenizers(op: str) -> Any:
    """Import the package, unless it is from release 1.0 on, which has another interface."""
    tokenizers = import_extra(op, "tokenizers", "models")
    if not tokenizers.__version__.startswith("0."):
        reason = f"expected a release of tokenizers before 1.0, got {tokenizers.__version__}"
        raise MissingExtra(op, f"{reason}; run pip install 'tokenizers<1'", {"extra": "models"})
    return tokenizers


class Tokenizer(Watched):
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
        if not isinstance(special_tokens, Mapping | None):
            got = type(special_tokens).__name__
            raise TypeError(f"Tokenizer: special_tokens must be a dict of texts, got {got}")
        if backend.padding or backend.truncation:
            backend = copy.deepcopy(backend)
            backend.no_padding()
            backend.no_truncation()
        self._backend = backend
        self.chat_template = chat_template
        self.special_tokens = dict(special_tokens or {})

    @classmethod
    def from_folder(cls, path: PathLike) -> Tokenizer | None:
        """Read a folder in Hugging Face's layout. Return `None` if it has no `tokenizer.json`."""
        op = "Tokenizer.from_folder"
        folder = as_path(op, "path", path)
        if not folder.is_dir():
            raise FileError(op, f"{folder} is not a folder", {"path": str(folder)})
        file = folder / "tokenizer.json"
        if (text := _read(op, file)) is None:
            return None
        tokenizers = import_tokenizers(op)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It raises nothing narrower.
            raise _damaged(op, file, error) from error
        backend.no_padding()
        backend.no_truncation()
        settings = _settings(op, folder / "special_tokens_map.json")
        settings |= _settings(op, folder / "tokenizer_config.json")
        template = _read(op, folder / "chat_template.jinja") or settings.get("chat_template")
        special = {role: settings[role] for role in _ROLES if role in settings}
        return cls(backend, chat_template=template, special_tokens=special)

    def save(self, folder: PathLike) -> None:
        """Write the files that `from_folder` and `transformers` read."""
        op = "Tokenizer.save"
        path = as_path(op, "folder", folder)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **self.special_tokens}
        with writing(op, path):
            path.mkdir(parents=True, exist_ok=True)
            (path / "tokenizer.json").write_text(self._backend.to_str(), "utf-8")
            (path / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")
            if self.chat_template is None:
                (path / "chat_template.jinja").unlink(missing_ok=True)
            else:
                (path / "chat_template.jinja").write_text(self.chat_template, "utf-8")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of `text`, by default inside the markers that the model expects."""
        _check_text("encode", text)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        max_length: int | None = None,
        device: _DeviceLike | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return int64 ids padded on the right, and a bool mask that is false at the padding.

        `max_length` cuts longer texts short, and keeps their markers.
        """
        op = "encode_batch"
        if isinstance(texts, str):
            raise TypeError(f"{op}: expected several texts, got one str; pass [text]")
        room = None
        if max_length is not None:
            markers = self._backend.num_special_tokens_to_add(False)
            room = _arguments.integer(op, "max_length", max_length, low=markers + 1) - markers
        rows = []
        for text in texts:
            _check_text(op, text)
            encoding = self._backend.encode(text, add_special_tokens=False)
            if room is not None:
                encoding.truncate(room)
            rows.append(self._backend.post_process(encoding).ids)
        lengths = np.array([len(row) for row in rows], np.int64)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        pad = self._backend.token_to_id(self.special_tokens.get("pad_token", "")) or 0
        tokens = np.full(mask.shape, pad, np.int64)
        tokens[mask] = [token for row in rows for token in row]
        return _core.asarray(tokens, device=device), _core.asarray(mask, device=device)

    def decode(
        self, tokens: Sequence[int] | np.ndarray | Tensor, *, skip_special_tokens: bool = True
    ) -> str:
        """Return the text of one sequence of ids."""
        ids = token_ids("decode", tokens, 2**32)
        if unknown := [i for i in ids if self._backend.id_to_token(i) is None]:
            reason = f"the tokenizer has no token {unknown[0]}; are the ids from another model?"
            raise IndexOutOfRange("decode", reason, {"index": unknown[0]})
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Return `{"role": ..., "content": ...}` messages as the text that the model was tuned on.

        The template runs in a sandbox, and also sees `variables`, such as `tools`. It writes the
        model's markers itself, so encode the result with `add_special_tokens=False`.
        """
        op = "render_chat"
        if self.chat_template is None:
            reason = "this tokenizer has no chat template; pass plain text, or set `chat_template`"
            raise ArgumentError(op, reason)
        import_extra(op, "jinja2", "models")
        from burnish.models import _chat

        given = {**self.special_tokens, "add_generation_prompt": add_generation_prompt}
        return _chat.render(op, self.chat_template, messages, given | variables)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tokenizer:
        # A clone of a model shares the vocabulary, which is large and is never changed here.
        twin = copy.copy(self)
        twin.special_tokens = dict(self.special_tokens)
        return twin

    def __repr__(self) -> str:
        chat = "" if self.chat_template is None else ", with a chat template"
        return f"Tokenizer({self._backend.get_vocab_size()} tokens{chat})"


class TextStream:
    """Turns ids into text as they come, and holds back a character until it is whole.

    A token's text depends on its neighbour: many decoders drop the space that begins a text. So
    each is decoded after the tokens of the piece before, starting with the end of `after`.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._decode = tokenizer._backend.decode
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
        if not text or text.endswith("\ufffd"):
            return ""
        self._before, self._held = self._held, []
        return text

    def rest(self) -> str:
        """Return the text of the tokens that are held back."""
        return str(self._decode(self._before + self._held)[len(self._decode(self._before)) :])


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


def _check_text(op: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{op}: expected a str, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        reason = f"expected Unicode text, got a lone surrogate at index {error.start}"
        raise ArgumentError(op, f"{reason}; was it read in the wrong encoding?") from None


def _damaged(op: str, file: Path, why: object) -> FormatError:
    return FormatError(op, f"{file} is damaged: {why}; fetch it again", {"path": str(file)})


def _read(op: str, file: Path) -> str | None:
    try:
        return file.read_text("utf-8")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError as error:
        raise _damaged(op, file, error) from error
    except OSError as error:
        raise unreadable(op, str(file), error) from error


def _settings(op: str, file: Path) -> dict[str, str]:
    """Return the special tokens and the chat template that a JSON file names."""
    text = _read(op, file)
    try:
        stored = {} if text is None else json.loads(text)
        found = {key: stored.get(key) for key in (*_ROLES, "chat_template")}
        if isinstance(templates := found["chat_template"], list):
            found["chat_template"] = {t["name"]: t["template"] for t in templates}.get("default")
        found = {k: v["content"] if isinstance(v, dict) else v for k, v in found.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(op, file, repr(error)) from error
    if wrong := [key for key, value in found.items() if not isinstance(value, str | None)]:
        raise _damaged(op, file, f"expected text for {wrong[0]}, got {found[wrong[0]]!r}")
    return {key: value for key, value in found.items() if value is not None}
