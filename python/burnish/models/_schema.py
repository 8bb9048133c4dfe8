"""Holding generated text to a grammar, such as that of a JSON schema, through `llguidance`.

A grammar here describes text, and knows no tokenizer. `llguidance` sees each token as its bytes,
special ones too, and `Matcher` decides which special tokens may come and where a text may stop.
"""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core
from burnish._base._extras import import_extra
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._json_schema import read_schema
from burnish.models._vocabulary import ByteStream, special_ids, token_bytes

if TYPE_CHECKING:
    from burnish.models._tokenizer import Tokenizer

# Between two parts of JSON: one space, or one new line and its indent. So white space always ends.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"
# Forced text would allow only one way to cut it into tokens, which needs the tokenizer's own rules.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'


def _llguidance(op: str) -> Any:
    return import_extra(op, "llguidance", "models")


def _limits(op: str) -> Any:
    return _llguidance(op).LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class Grammar:
    """A set of texts, in the Lark syntax of `llguidance`. Sequences can share one."""

    lark: str
    # The special tokens that may come, and whose text the reply keeps.
    markers: frozenset[int] = frozenset()

    def matcher(
        self, op: str, tokenizer: Tokenizer | None, vocab_size: int, stop_tokens: Iterable[int]
    ) -> Matcher:
        """Return the state of a new sequence, for a model with `vocab_size` logits."""
        if tokenizer is None:
            raise ArgumentError(op, "a schema needs a tokenizer; set `model.tokenizer`")
        return Matcher(op, self, _trie(op, tokenizer), vocab_size, stop_tokens)

    def text_stream(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> ByteStream:
        """Return what turns a sequence's tokens into its text, in place of a `TextStream`."""
        skipped = {*special_ids(tokenizer.backend).values()} - self.markers
        return ByteStream(tokenizer.backend, skipped, afresh=skipped.issuperset(after))


def json_grammar(op: str, schema: object) -> Grammar:
    """Return the grammar of the JSON texts that are valid under `schema`."""
    if isinstance(schema, Grammar):
        return schema
    rule = json_rule(read_schema(op, "the schema", schema))
    # In many vocabularies a text's first token has a space in front.
    return checked(op, "the schema", Grammar(f'start: " "? value\nvalue: {rule}'))


def json_rule(schema: dict[str, Any], *, strict: bool = True) -> str:
    """Return the body of a rule for a schema from `read_schema`."""
    options = {
        "whitespace_pattern": _WHITESPACE,
        # With \u, a declared property could come again, in another spelling and of any type.
        "json_allowed_escapes": 'nrbtf\\"',
        "lenient": not strict,
    }
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def checked(op: str, what: str, grammar: Grammar) -> Grammar:
    """Return `grammar` if it compiles. Otherwise blame `what`."""
    validate = _llguidance(op).LLMatcher.validate_grammar_with_warnings
    is_error, messages = validate(_PREAMBLE + grammar.lark, limits=_limits(op))
    if is_error:
        raise ArgumentError(op, f"{what} cannot be enforced: {_cause(messages[0])}")
    return grammar


def _cause(message: str) -> str:
    """Return a message of `llguidance` on one line, without its excerpt of our grammar."""
    lines = [line.strip() for line in message.split("\n")]
    said = [line for line in lines if not line.lstrip("0123456789 ").startswith(("|", "^"))]
    cause = " ".join(said).split("failed to compile JSON schema: ")[-1].strip()
    if cause.startswith("oneOf"):
        return "the options of a oneOf may overlap; use anyOf"
    return cause if len(cause) < 300 else f"{cause[:150]} ... {cause[-150:]}"


class _Pieces:
    """A vocabulary, as `llguidance.TokenizerWrapper` reads it. It adds a stop token of its own."""

    eos_token_id = bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forced text is tokenized, and no grammar forces any")


class _Trie:
    """A tokenizer's vocabulary, indexed for computing masks."""

    def __init__(self, op: str, backend: Any, added: object) -> None:
        llguidance = _llguidance(op)
        size = max(backend.get_vocab().values(), default=-1) + 1
        # No UTF-8 has the byte 0xFF, which `llguidance` takes for the mark of a special token.
        pieces = [b"" if b"\xff" in (x := token_bytes(backend, i)) else x for i in range(size)]
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(pieces)))
        self.is_text = np.array([bool(piece) for piece in pieces], bool)
        self.is_text[list(special_ids(backend).values())] = False
        self.added = added


_tries: weakref.WeakKeyDictionary[Tokenizer, _Trie] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def _trie(op: str, tokenizer: Tokenizer) -> _Trie:
    # A user may add tokens to the backend at any time.
    added = {i: t.special for i, t in tokenizer.backend.get_added_tokens_decoder().items()}
    with _building:
        if tokenizer not in _tries or _tries[tokenizer].added != added:
            _tries[tokenizer] = _Trie(op, tokenizer.backend, added)
        return _tries[tokenizer]


def _packed(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, bitorder="little").view("<i4")


class Matcher:
    """Where one sequence stands in a grammar.

    A mask is int32, and allows token `t` if bit `t % 32` of its element `t // 32` is set.
    """

    def __init__(
        self, op: str, grammar: Grammar, trie: _Trie, vocab_size: int, stop_tokens: Iterable[int]
    ) -> None:
        self._op = op
        self._stops = frozenset(token for token in stop_tokens if 0 <= token < vocab_size)
        is_text, is_stop = np.zeros((2, -(-vocab_size // 32) * 32), bool)
        shared = min(vocab_size, len(trie.is_text))
        is_text[:shared] = trie.is_text[:shared]
        is_text[[token for token in grammar.markers if token < shared]] = True
        is_stop[list(self._stops)] = True
        self._text_mask, self._stop_mask = _packed(is_text & ~is_stop), _packed(is_stop)
        self._parser = _llguidance(op).LLMatcher(
            trie.tokenizer, _PREAMBLE + grammar.lark, log_level=0, limits=_limits(op)
        )
        # The parser never sees a stop token.
        self._has_stopped = False
        self._continuations: np.ndarray | None = None
        self.mask()

    @property
    def finished(self) -> bool:
        """Whether the text is complete, and nothing but a stop token could follow."""
        return self._has_stopped or (self._parser.is_accepting() and not self._next().any())

    def mask(self) -> np.ndarray:
        """Return the tokens that may come next."""
        mask = self._next()
        if self._parser.is_accepting():
            return np.asarray(mask | self._stop_mask)
        if not mask.any():
            raise self._dead_end()
        return mask.copy()

    def _next(self) -> np.ndarray:
        if self._continuations is None:
            mask = np.zeros_like(self._text_mask)
            if not self._has_stopped:
                found = np.frombuffer(self._parser.compute_bitmask(), "<i4")[: len(mask)]
                self._check()
                mask[: len(found)] = found
            self._continuations = mask & self._text_mask
        return self._continuations

    def advance(self, token: int) -> None:
        """Append a token that the mask allows."""
        if not self.allowed_prefix([token]):
            self._check()
            raise ArgumentError(self._op, f"the schema does not allow token {token} here")
        self._continuations = None
        if token in self._stops:
            self._has_stopped = True
        else:
            self._parser.consume_token(token)
            self._check()

    def allowed_prefix(self, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` could be appended, one after another."""
        if self._has_stopped:
            return 0
        length = next((i for i, t in enumerate(tokens) if not self._is_text(t)), len(tokens))
        count = int(self._parser.validate_tokens(list(tokens[:length])))
        if count < length or count == len(tokens) or tokens[count] not in self._stops:
            return count
        if not count:
            return int(self._parser.is_accepting())
        self._parser.consume_tokens(list(tokens[:count]))
        may_stop = bool(self._parser.is_accepting())
        self._parser.rollback(count)
        self._check()
        return count + may_stop

    def masks(self, drafts: Sequence[int]) -> np.ndarray:
        """Return the mask before each of `drafts`, which are all allowed, and after the last."""
        rows, continuations = [self.mask()], self._continuations
        for token in drafts:
            self.advance(token)
            rows.append(self.mask())
        self.rollback(len(drafts))
        self._continuations = continuations
        return np.stack(rows)

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens."""
        if count:
            self._parser.rollback(count - self._has_stopped)
            self._has_stopped, self._continuations = False, None
            self._check()

    def _is_text(self, token: int) -> bool:
        word, bit = divmod(token, 32)
        return 0 <= word < len(self._text_mask) and bool(int(self._text_mask[word]) >> bit & 1)

    def _check(self) -> None:
        if self._parser.is_error():
            if "NoExtension" in (message := self._parser.get_error()):
                raise self._dead_end()
            raise ArgumentError(self._op, f"the schema is too complex: {_cause(message)}")

    def _dead_end(self) -> ArgumentError:
        reason = "no token can continue the reply: the vocabulary lacks a character that the schema"
        other = "or no value that starts like this satisfies the schema"
        return ArgumentError(self._op, f"{reason} needs, {other}")


def allowed(mask: Tensor, vocab_size: int) -> Tensor:
    """Return masks of `Matcher`, along the last axis, with a bool for each token."""
    bits = mask[..., None] >> _core.arange(32, dtype=mask.dtype, device=mask.device) & 1
    return bits.reshape((*mask.shape[:-1], mask.shape[-1] * 32))[..., :vocab_size] != 0
