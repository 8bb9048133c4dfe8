"""The tokenizer classes of `transformers`.

Such a class takes only the vocabulary from its files. It builds the other steps itself, from the
options in `tokenizer_config.json`, whatever `tokenizer.json` says of them.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from burnish.models._config import Reader
from burnish.models._spoken_languages import CODES

# SentencePiece's sign for a space.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# The class that runs `tokenizer.json` as it is.
GENERIC = "PreTrainedTokenizerFast"

_Steps = Callable[[Tokenizer, Reader, Mapping[str, str]], None]


def word_pattern(digits: str) -> str:
    """Return the pattern by which Llama 3 and Qwen2 cut text into words."""
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class TokenizerClass:
    # The type of the `tokenizers` model.
    model: str
    special_tokens: Mapping[str, str]
    # Sets all that comes before the special tokens are added, given the options and those tokens.
    build: _Steps
    # The templates of one text and of a pair, in which a role stands for its token.
    markers: tuple[str, str] | None = None
    inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    padding_side: str = "right"
    # In place of `markers`: makes the post-processor, once the special tokens have their ids.
    processor: Callable[[Tokenizer, Reader, Mapping[str, str]], Any] | None = None


def set_markers(backend: Tokenizer, single: str, pair: str, special: Mapping[str, str]) -> None:
    """Have `backend` put special tokens around texts. The templates name them by their roles."""
    roles = [role for role in special if role in single or role in pair]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=pair,
        special_tokens=[
            {"id": role, "ids": [backend.token_to_id(special[role])], "tokens": [special[role]]}
            for role in roles
        ],
    )


def _bert(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    model: Any = backend.model
    model.unk_token, model.continuing_subword_prefix = special.get("unk_token", ""), "##"
    model.max_input_chars_per_word = 100
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=read.flag("tokenize_chinese_chars", True),
        strip_accents=None
        if read.get("strip_accents") is None
        else read.flag("strip_accents", False),
        lowercase=read.flag("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _plain_bpe(backend: Tokenizer, *, byte_fallback: bool) -> None:
    model: Any = backend.model
    model.dropout = model.unk_token = model.continuing_subword_prefix = None
    model.end_of_word_suffix, model.ignore_merges = None, False
    model.fuse_unk = model.byte_fallback = byte_fallback
    backend.normalizer = None


def _gpt2(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    _plain_bpe(backend, byte_fallback=False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(read.flag("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()


def _roberta_markers(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> Any:
    def marker(role: str) -> tuple[str, int]:
        if (token := backend.token_to_id(special.get(role, ""))) is None:
            raise read.error(role, "a token")
        return special[role], token

    options = read.flag("trim_offsets", True), read.flag("add_prefix_space", False)
    return processors.RobertaProcessing(marker("sep_token"), marker("cls_token"), *options)


def _whisper_markers(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> Any:
    names = ["startoftranscript"]
    if language := read.get("language"):
        names.append(CODES.get(str(language).lower(), language))
    if read.get("task"):
        names.append(read.one_of("task", "transcribe", "translate"))
    if not read.flag("predict_timestamps", False):
        names.append("notimestamps")
    *first, last = texts = [*(f"<|{name}|>" for name in names), special.get("eos_token", _END)]
    ids = {text: backend.token_to_id(text) for text in texts}
    if lacking := [text for text in texts if ids[text] is None]:
        raise read.error("tokenizer_class", f"one that does without the token {lacking[0]}")
    pair = [*first, "$A", "$B:1", f"{last}:1"]
    return processors.TemplateProcessing([*first, "$A", last], pair, list(ids.items()))


def _t5(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    # The steps are XLM-RoBERTa's usual ones, and no option changes them.
    _xlm_roberta(backend, Reader(read.op, {}), special)


def _qwen2(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    _plain_bpe(backend, byte_fallback=False)
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    words = pre_tokenizers.Split(Regex(word_pattern(r"\p{N}")), "isolated")
    octets = pre_tokenizers.ByteLevel(read.flag("add_prefix_space", False), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, octets])


def piece_decoder(*, prefixed: bool) -> Any:
    """Return the decoder of SentencePiece's BPE, for texts that got a space in front or did not."""
    steps: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixed)


def _llama(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    _plain_bpe(backend, byte_fallback=True)
    prefixed = read.flag("add_prefix_space", True)
    scheme = "never" if not prefixed else "always" if read.flag("legacy", False) else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    backend.decoder = piece_decoder(prefixed=prefixed)


def _xlm_roberta(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    stored: Any = backend.normalizer
    is_several = isinstance(stored, normalizers.Sequence)
    steps = list(stored) if is_several else [stored]
    backend.normalizer = next((s for s in steps if isinstance(s, normalizers.Precompiled)), None)
    scheme = "always" if read.flag("add_prefix_space", True) else "never"
    spaces = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(spaces)
    backend.decoder = decoders.Metaspace(SPACE, scheme)


def _clip(backend: Tokenizer, read: Reader, special: Mapping[str, str]) -> None:
    _plain_bpe(backend, byte_fallback=False)
    model: Any = backend.model
    model.unk_token, model.end_of_word_suffix = special.get("unk_token"), "</w>"
    spaces = normalizers.Replace(Regex(r"\s+"), " ")
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
    pattern = r"<\|(?:start|end)oftext\|>|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
    words = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False)])
    ends = [decoders.Replace(Regex("</w>$"), ""), decoders.Replace("</w>", " ")]
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), *ends])


_END = "<|endoftext|>"
_PIECES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_ROBERTA = _PIECES | {"sep_token": "</s>", "cls_token": "<s>"}
_ROBERTA |= {"pad_token": "<pad>", "mask_token": "<mask>"}
_BERT = TokenizerClass(
    "WordPiece",
    {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    _bert,
    ("cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1"),
    ("input_ids", "token_type_ids", "attention_mask"),
)
CLASSES = {
    "CLIPTokenizer": TokenizerClass(
        "BPE",
        dict.fromkeys([*_PIECES, "pad_token"], _END) | {"bos_token": "<|startoftext|>"},
        _clip,
        ("bos_token $A eos_token", "bos_token $A eos_token eos_token $B eos_token"),
    ),
    **dict.fromkeys(["BertTokenizer", "ElectraTokenizer"], _BERT),
    "DistilBertTokenizer": replace(_BERT, inputs=("input_ids", "attention_mask")),
    **dict.fromkeys(
        ["RobertaTokenizer", "BartTokenizer"],
        TokenizerClass("BPE", _ROBERTA, _gpt2, processor=_roberta_markers),
    ),
    "T5Tokenizer": TokenizerClass(
        "Unigram",
        {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
        _t5,
        ("$A eos_token", "$A eos_token $B eos_token"),
    ),
    "WhisperTokenizer": TokenizerClass(
        "BPE", dict.fromkeys(_PIECES, _END), _gpt2, processor=_whisper_markers
    ),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _ROBERTA | {"unk_token": "[UNK]"}, _bert, processor=_roberta_markers
    ),
    "GPT2Tokenizer": TokenizerClass("BPE", dict.fromkeys(_PIECES, _END), _gpt2),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", dict.fromkeys(["unk_token", "eos_token", "pad_token"], _END), _qwen2
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _PIECES, _llama, padding_side="left"),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram",
        _ROBERTA,
        _xlm_roberta,
        ("bos_token $A eos_token", "bos_token $A eos_token eos_token $B eos_token"),
    ),
}
# For each `model_type`, the class of a tokenizer that names none.
_USUAL = {
    "bart": "RobertaTokenizer",
    "bert": "BertTokenizer",
    "clip": "CLIPTokenizer",
    "distilbert": "BertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "mpnet": "MPNetTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "whisper": "WhisperTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# For these, `tokenizer.json` is run as it is, whatever class is named.
_ALWAYS_GENERIC = ("mistral", "modernbert")


def class_name(declared: object, model_type: object, parts: Mapping[str, Any]) -> str:
    """Return the class that `AutoTokenizer` picks, given the parts of any `tokenizer.json`."""
    name = str(declared or _USUAL.get(str(model_type), GENERIC)).removesuffix("Fast")
    if name in (GENERIC.removesuffix("Fast"), "TokenizersBackend") or model_type in _ALWAYS_GENERIC:
        return GENERIC
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    is_byte_level = '"ByteLevel"' in json.dumps([parts.get("pre_tokenizer"), parts.get("decoder")])
    return GENERIC if name == "LlamaTokenizer" and is_byte_level else name
