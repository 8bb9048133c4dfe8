"""Between a `tokenizers.Tokenizer` and the metadata that describe one in a GGUF file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from burnish._base._arguments import listed
from burnish._errors import ArgumentError
from burnish.models._gguf.names import PREFIX
from burnish.models._gguf.reader import File
from burnish.models._tokenizer_classes import SPACE, piece_decoder, word_pattern

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words, which a file gives only as a name."""

    # With none, the pattern is GPT-2's.
    pattern: str | None = None
    single_digits: bool = False
    # Whether a word that is in the vocabulary is taken as it is, whatever the merges say.
    whole_words: bool = False
    composes: bool = False


# GPT-4o also ends a word where lower case turns to upper, and keeps a contraction with its word.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = "|".join(
    [
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)

# Of several names for one way, the first is the one that is written.
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(["smollm", "starcoder"], _Splitting(single_digits=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3"],
        _Splitting(word_pattern(r"\p{N}{1,3}"), whole_words=True),
    ),
    **dict.fromkeys(
        ["qwen2", "deepseek-r1-qwen"], _Splitting(word_pattern(r"\p{N}"), composes=True)
    ),
    "dbrx": _Splitting(word_pattern(r"\p{N}{1,3}")),
    "gpt-4o": _Splitting(_CASED_WORDS),
}


def read(
    file: File, tokens: list[str], ids: dict[str, int], controls: list[int]
) -> tokenizers.Tokenizer:
    """Return the tokenizer of `file`. `ids` has its special tokens, such as `"bos"`.

    The tokens in `controls` are markers, whatever type the file gives them.
    """
    kind = file.setting(f"{PREFIX}model", str)
    types = np.full(len(tokens), _NORMAL)
    if f"{PREFIX}token_type" in file.metadata:
        types = file.numbers(f"{PREFIX}token_type", len(tokens)).copy()
    types[controls] = _CONTROL
    vocabulary = {token: i for i, token in enumerate(tokens)}
    if kind == "gpt2":
        splitting = _splitting_of(file)
        backend, adds_bos = _byte_level(file, vocabulary, splitting), splitting.whole_words
    elif kind == "llama":
        unknown = tokens[ids.get("unknown", 0)]
        backend, adds_bos = _sentencepiece(file, vocabulary, types, unknown), True
    else:
        reason = f"has a tokenizer of the kind {kind!r}, and Burnish reads 'gpt2' and 'llama'"
        raise file.error(reason, tokenizer=kind)

    is_phi3 = re.search("phi-?3", file.setting("general.name", str, "").lower()) is not None

    def strips(token: str) -> bool:
        """Phi-3's markers swallow the white space after them, which only its name tells."""
        return is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")

    for kinds, special in [((_UNKNOWN, _CONTROL), True), ((_USER_DEFINED,), False)]:
        added = [tokens[i] for i in np.flatnonzero(np.isin(types, kinds))]
        backend.add_tokens(
            [AddedToken(t, special=special, normalized=False, rstrip=strips(t)) for t in added]
        )
    ends = {
        end: ids[end]
        for end, default in [("bos", adds_bos), ("eos", False)]
        if file.setting(f"{PREFIX}add_{end}_token", bool, default) and end in ids
    }
    if ends:
        backend.post_processor = processors.TemplateProcessing(
            single=["bos"] * ("bos" in ends) + ["$A"] + ["eos"] * ("eos" in ends),
            special_tokens=[{"id": e, "ids": [i], "tokens": [tokens[i]]} for e, i in ends.items()],
        )
    return backend


def _splitting_of(file: File) -> _Splitting:
    # Files from before the key existed say nothing, and only for GPT-2 is a guess safe.
    is_gpt2 = file.metadata["general.architecture"] == "gpt2"
    name = file.setting(f"{PREFIX}pre", str, "gpt-2" if is_gpt2 else None)
    if name not in _SPLITTINGS:
        raise file.error(
            f"has the pre-tokenizer {name!r}, and Burnish knows {listed(_SPLITTINGS)}; load the "
            "checkpoint that it was converted from",
            pre_tokenizer=name,
        )
    return _SPLITTINGS[name]


def _pre_tokenizer(splitting: _Splitting) -> Any:
    steps: list[Any] = []
    if splitting.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    return pre_tokenizers.Sequence(steps)


def _byte_level(
    file: File, vocabulary: dict[str, int], splitting: _Splitting
) -> tokenizers.Tokenizer:
    merges = []
    for merge in file.strings(f"{PREFIX}merges"):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise file.error(f"is damaged: the merge {merge[:80]!r} is not in its vocabulary")
        merges.append((left, right))
    model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = _pre_tokenizer(splitting)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    file: File, vocabulary: dict[str, int], types: Any, unknown: str
) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    scores = [0.0] * len(types)
    if f"{PREFIX}scores" in file.metadata:
        scores = file.numbers(f"{PREFIX}scores", len(types)).tolist()
    normal = (types == _NORMAL).tolist()
    pieces = sorted((p for p, i in vocabulary.items() if normal[i]), key=vocabulary.__getitem__)
    pieces.sort(key=lambda piece: -scores[vocabulary[piece]])
    lengths = {len(piece) for piece in vocabulary}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        # Of two ways to make a piece, such as a run of spaces, the leftmost has the longer start.
        for cut in range(len(piece) - 1, 0, -1)
        if cut in lengths and piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
        )
    )
    prefixed = file.setting(f"{PREFIX}add_space_prefix", bool, True)
    steps: list[Any] = [normalizers.Prepend(SPACE)] * prefixed
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    backend.decoder = piece_decoder(prefixed=prefixed)
    return backend


def restored(file: File, tokens: list[str], rest: dict[str, Any]) -> tokenizers.Tokenizer:
    """Return the tokenizer that `describe` was given, from the last of its results."""
    outside = set(rest["outside"])
    vocabulary = {token: i for i, token in enumerate(tokens) if i not in outside}
    model = rest["parts"]["model"] | {"vocab": vocabulary}
    if "merges" not in model:
        model["merges"] = file.strings(f"{PREFIX}merges")
    return tokenizers.Tokenizer.from_str(json.dumps(rest["parts"] | {"model": model}))


def describe(
    backend: tokenizers.Tokenizer, size: int
) -> tuple[dict[str, Any], dict[str, int], dict[str, Any]]:
    """Describe a tokenizer for a model of `size` tokens.

    Return its metadata, without the keys' prefix; the ids that it puts around a text, by their
    roles; and all that the metadata leave out.
    """
    parts = json.loads(backend.to_str())
    model = parts["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unwritable(f"a {model['type']} model of this kind")
    known = {i: (token, _NORMAL) for token, i in model["vocab"].items()}
    for added in parts["added_tokens"]:
        known[added["id"]] = added["content"], _CONTROL if added["special"] else _USER_DEFINED
    if max(known, default=0) >= size:
        raise _unwritable(f"ids up to {max(known)} for a model of {size} tokens")
    listing = [known.get(i, (f"[PAD{i}]", _UNUSED)) for i in range(size)]
    tokens, types = [token for token, _ in listing], np.array([t for _, t in listing], np.int32)
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]

    if model["byte_fallback"]:
        result = _describe_sentencepiece(parts, tokens, types, merges)
        decoder = piece_decoder(prefixed=result["add_space_prefix"])
    else:
        result = {"model": "gpt2", "pre": _name_of(parts), "merges": [*map(" ".join, merges)]}
        decoder = decoders.ByteLevel()
        del model["merges"]
    # In GGUF the kind of vocabulary implies a decoder.
    parts["decoder"] = parts["decoder"] or json.loads(decoder.__getstate__())
    ends = _ends(backend)
    result |= {f"add_{end}_token": end in ends for end in ("bos", "eos")}
    outside = sorted(set(range(size)) - set(model.pop("vocab").values()))
    return (
        {**result, "tokens": tokens, "token_type": types},
        ends,
        {"parts": parts, "outside": outside},
    )


def _ends(backend: tokenizers.Tokenizer) -> dict[str, int]:
    """Return the tokens that surround an ordinary text."""
    encoding = backend.encode("a")
    is_added = [text is None for text in encoding.sequence_ids]
    ends = {
        end: encoding.ids[at] for end, at in [("bos", 0), ("eos", -1)] if is_added and is_added[at]
    }
    if sum(is_added) > len(ends):
        raise _unwritable(f"several markers at one end of a text, as in {encoding.tokens}")
    return ends


def _unwritable(what: str) -> ArgumentError:
    reason = f"GGUF cannot describe this tokenizer, which has {what}; save to a folder instead"
    return ArgumentError("save", reason)


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the steps of a normalizer or pre-tokenizer, less what only affects offsets."""
    if part and part["type"] == "Sequence":
        for inner in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(inner)
    elif part:
        # To keep only what a pattern matches is to isolate it, if it matches everything.
        if (part.get("behavior"), part.get("invert")) == ("Removed", True):
            part = part | {"behavior": "Isolated", "invert": False}
        yield {key: value for key, value in part.items() if key != "trim_offsets"}


def _name_of(parts: dict[str, Any]) -> str:
    steps, normalizing = list(_steps(parts["pre_tokenizer"])), list(_steps(parts["normalizer"]))
    for name, splitting in _SPLITTINGS.items():
        if (
            steps == list(_steps(json.loads(_pre_tokenizer(splitting).__getstate__())))
            and normalizing in ([], [{"type": "NFC"}] * splitting.composes)
            and parts["model"]["ignore_merges"] == splitting.whole_words
        ):
            return name
    raise _unwritable(f"the steps {normalizing + steps}")


def _describe_sentencepiece(
    parts: dict[str, Any], tokens: list[str], types: Any, merges: list[list[str]]
) -> dict[str, Any]:
    prefixes, has_spaces = False, True
    for step in [*_steps(parts["normalizer"]), *_steps(parts["pre_tokenizer"])]:
        if step == {"type": "Prepend", "prepend": SPACE}:
            prefixes = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            prefixes |= step["prepend_scheme"] != "never"
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            has_spaces = False
        # Gemma's splits at spaces when none are left.
        elif has_spaces or (step["type"], step.get("pattern")) != ("Split", {"String": " "}):
            raise _unwritable(f"the step {step}")
    for i, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[i] = _BYTE
        elif token == parts["model"]["unk_token"]:
            types[i] = _UNKNOWN
    # A piece scores by the first merge that makes it.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixes}
