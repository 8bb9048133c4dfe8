"""The options of one call of `generate`: the caller's, over those of the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from burnish._base import _arguments
from burnish._errors import ArgumentError, BurnishError, FormatError, error_context
from burnish.models._layout import GENERATION
from burnish.models._schema import Grammar, json_grammar
from burnish.models._tokenizer import Tokenizer, token_ids

DEFAULT_NEW_TOKENS = 256
# What `transformers` keeps when it samples, unless the checkpoint says otherwise.
_USUAL_TOP_K = 50
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ONLY_IN_CALLS = {"seed", "logprobs", "top_logprobs", "logit_bias", "schema"}

# The keys that change the tokens and are not implemented, each with the value that does nothing.
_REFUSED = {
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers")),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclass(frozen=True)
class Options:
    """Checked options, by their names in `generate` or else in `transformers`."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    # These two count the tokens that the decoder starts with, and give way to the two above.
    max_length: int | None = None
    min_length: int = 0
    stop_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    # At 0 the likeliest token is taken.
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    schema: Grammar | None = None

    def most(self, prefix: int) -> int:
        """Return how many new tokens may follow `prefix` tokens, the context aside."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length is not None and self.max_length > prefix:
            return self.max_length - prefix
        return DEFAULT_NEW_TOKENS

    def fewest(self, prefix: int) -> int:
        """Return how many new tokens must follow `prefix` tokens before a stop token may."""
        return self.min_length - prefix if self.min_new_tokens is None else self.min_new_tokens


def generation_config(op: str, model: Any) -> dict[str, Any]:
    """Return a checkpoint's settings, which those from before that file keep in their config."""
    if model._side_file(GENERATION) is None:
        return dict(model.config.source)
    return dict(model._side_json(op, GENERATION, dict))


def read_options(op: str, model: Any, keywords: Mapping[str, Any]) -> Options:
    """Return the options for some keywords of `generate`. One that is `None` counts as absent."""
    given = {name: value for name, value in keywords.items() if value is not None}
    checks = _Checks(op, model)
    if (recipe := given.pop("generation_config", None)) is None:
        recipe = generation_config(op, model)
    elif not isinstance(recipe, Mapping):
        raise TypeError(f"{op}: generation_config must be a dict, got {type(recipe).__name__}")
    do_sample = checks.flag("do_sample", given.pop("do_sample")) if "do_sample" in given else None
    chosen = {name: checks.of(name, value) for name, value in given.items()}
    chosen.setdefault("stop_tokens", frozenset(model.config.stop_tokens))

    samples = any(name in chosen for name in _SAMPLING) if do_sample is None else do_sample
    samples = samples and chosen.get("temperature") != 0
    options = Options()
    if samples:
        options = Options(temperature=1.0, top_k=_USUAL_TOP_K if do_sample else None)
        if chosen.setdefault("num_beams", 1) > 1:
            reason = f"beam search does not sample, and num_beams is {chosen['num_beams']}"
            raise ArgumentError(op, f"{reason}; leave out either that or the sampling options")
    else:
        chosen |= {name: getattr(options, name) for name in _SAMPLING}
    if "schema" in chosen:
        _leave_to_schema(op, chosen)
    options = replace(options, **_followed(checks, recipe, chosen, samples), **chosen)
    markers = checks.markers(options.stop)
    return replace(
        options,
        stop_tokens=options.stop_tokens | markers,
        logprobs=options.logprobs or options.top_logprobs > 0,
    )


def _leave_to_schema(op: str, chosen: dict[str, Any]) -> None:
    """Set the options that could ban every token that a schema allows, or raise if the call has."""
    for name, idle in {"num_beams": 1, "min_new_tokens": 0, "no_repeat_ngram_size": 0}.items():
        if chosen.setdefault(name, idle) != idle:
            reason = f"a schema does not go with {name}={chosen[name]}; leave out either"
            raise ArgumentError(op, reason, {name: chosen[name]})
    chosen |= {"forced_bos_token_id": None, "forced_eos_token_id": None}


def _followed(
    checks: _Checks, recipe: Mapping[str, Any], chosen: Mapping[str, Any], samples: bool
) -> dict[str, Any]:
    """Return the options of a generation config that the caller has not chosen."""
    remedy = "to do without the checkpoint's settings, pass generation_config={}"
    for key, idle in (_REFUSED | _REFUSED_IN_SAMPLING if samples else _REFUSED).items():
        if (value := recipe.get(key)) not in (None, idle):
            reason = f"the generation config sets {key} to {value!r:.80}, which Burnish lacks"
            raise FormatError(checks.op, f"{reason}; {remedy}", {"option": key, "value": value})
    found: dict[str, Any] = {}
    for name in checks.rules.keys() - chosen.keys() - _ONLY_IN_CALLS:
        key = "stop_strings" if name == "stop" else name
        if (value := recipe.get(key)) is None:
            continue
        try:
            found[name] = None if (name, value) == ("top_k", 0) else checks.of(name, value)
        except (BurnishError, TypeError) as error:
            why = str(error).removeprefix(f"{checks.op}: ")
            reason = f"in the generation config, {why}; {remedy}"
            raise FormatError(checks.op, reason, {"option": key, "value": value}) from error
    return found


class _Checks:
    """Turns the value of each option into what `Options` holds, or raises."""

    def __init__(self, op: str, model: Any) -> None:
        self.op, self._model, self._vocabulary = op, model, model.config.vocabulary
        counts = "max_new_tokens", "min_new_tokens", "max_length", "min_length", "seed"
        self.rules: dict[str, Callable[[str, Any], Any]] = {
            **dict.fromkeys((*counts, "no_repeat_ngram_size"), self._count),
            "top_k": self._size,
            "num_beams": lambda name, x: int(self._between(name, self._size(name, x), 1, 1024)),
            **dict.fromkeys(("top_p", "min_p"), self._share),
            **dict.fromkeys(("presence_penalty", "frequency_penalty"), self._signed),
            **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), self._ids),
            **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), self._id),
            **dict.fromkeys(("logprobs", "renormalize_logits"), self.flag),
            "temperature": lambda name, value: _arguments.real(op, name, value),
            "repetition_penalty": self._factor,
            "length_penalty": self._signed,
            "early_stopping": lambda name, x: x if x == "never" else self.flag(name, x),
            "top_logprobs": lambda name, x: min(self._count(name, x), self._vocabulary),
            "bad_words_ids": lambda name, words: tuple(self._ids(name, word) for word in words),
            "stop_tokens": self._stop_tokens,
            "stop": self._stop,
            "logit_bias": self._bias,
            "schema": lambda name, value: json_grammar(op, value),
        }

    def of(self, name: str, value: Any) -> Any:
        return self.rules[name](name, value)

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise TypeError(f"{self.op}: {name} must be a bool, got {type(value).__name__}")
        return value

    def markers(self, texts: Iterable[str]) -> set[int]:
        """Return the special tokens among `texts`, which no decoded text would ever hold."""
        if not texts:
            return set()
        added = required_tokenizer(self.op, self._model).backend.get_added_tokens_decoder()
        return {i for i, token in added.items() if token.special and token.content in texts}

    def _count(self, name: str, value: Any) -> int:
        return _arguments.integer(self.op, name, value, low=0)

    def _size(self, name: str, value: Any) -> int:
        return _arguments.integer(self.op, name, value, low=1)

    def _share(self, name: str, value: Any) -> float:
        return _arguments.real(self.op, name, value, at_most=1)

    def _between(self, name: str, value: Any, low: float, high: float) -> float:
        if not low <= (number := _arguments.as_float(self.op, name, value)) <= high:
            reason = f"{name} must be in [{low:g}, {high:g}], got {number}"
            raise ArgumentError(self.op, reason, {name: number})
        return number

    def _signed(self, name: str, value: Any) -> float:
        return self._between(name, value, -1e9, 1e9)

    def _factor(self, name: str, value: Any) -> float:
        return self._between(name, value, 1e-9, 1e9)

    def _ids(self, name: str, value: Any) -> tuple[int, ...]:
        with error_context(self.op, f"{name}: "):
            return tuple(token_ids(self.op, value, self._vocabulary))

    def _id(self, name: str, value: Any) -> int | None:
        return min(self._ids(name, value if isinstance(value, list) else [value]), default=None)

    def _bias(self, name: str, value: Any) -> tuple[tuple[int, float], ...]:
        if not isinstance(value, Mapping):
            got = type(value).__name__
            raise TypeError(f"{self.op}: {name} must be a dict from ids to numbers, got {got}")
        numbers = [self._signed(name, each) for each in value.values()]
        return tuple(zip(self._ids(name, list(value)), numbers, strict=True))

    def _stop(self, name: str, value: Any) -> tuple[str, ...]:
        texts = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else (*value,)
        if not all(isinstance(text, str) for text in texts):
            reason = f"stop must be a str or a list of them, got {value!r:.80}"
            raise TypeError(f"{self.op}: {reason}; pass ids as stop_tokens")
        if "" in texts:
            raise ArgumentError(self.op, "stop holds an empty string, which any text starts with")
        return texts

    def _stop_tokens(self, name: str, value: Any) -> frozenset[int]:
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise TypeError(f"{self.op}: {name} must be a list, got {value!r}; pass [{value!r}]")
        with error_context(self.op, f"{name}: "):
            ids = [self._one_token(each) if isinstance(each, str) else each for each in value]
        return frozenset(self._ids(name, ids))

    def _one_token(self, text: str) -> int:
        tokenizer = required_tokenizer(self.op, self._model)
        if (token := tokenizer.backend.token_to_id(text)) is not None:
            return int(token)
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            reason = f"expected one token, but {text!r} is {len(ids)}; to stop at longer text"
            raise ArgumentError(self.op, f"{reason}, pass it as `stop`", {"tokens": ids})
        return ids[0]


def required_tokenizer(op: str, model: Any) -> Tokenizer:
    tokenizer: Tokenizer | None = model.tokenizer
    if tokenizer is None:
        reason = "text needs a tokenizer, and the model has none; pass token ids, or set"
        raise ArgumentError(op, f"{reason} `model.tokenizer`")
    return tokenizer
