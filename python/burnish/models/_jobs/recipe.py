"""What the files of sentence-transformers say about a checkpoint's texts and its modules."""

from __future__ import annotations

import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish._base._arguments import listed
from burnish._errors import ArgumentError
from burnish.models._config import Reader
from burnish.models._encoding import check_text
from burnish.models._jobs.texts import context_of, usual_limit
from burnish.models._layout import MODULES

EMBEDDER, RERANKER = "SentenceTransformer", "CrossEncoder"
_SETTINGS, _TEXT_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
# For each kind of model, what its first module does, and the output that it takes.
_TASKS = {
    EMBEDDER: ("feature-extraction", "last_hidden_state"),
    RERANKER: ("sequence-classification", "logits"),
}
# These pass options on to `transformers`, under their older and newer names.
_PASSED_ON = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
)
_ANY_MODELS_PROMPTS = {"query": "", "document": ""}


@dataclass(frozen=True, eq=False)
class Recipe:
    # `EMBEDDER` or `RERANKER`, unless the checkpoint has no such files.
    kind: str | None = None
    # The class and the folder of each module after the model.
    modules: tuple[tuple[str, str], ...] = ()
    max_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    truncate_dim: int | None = None

    def limit(self, model: Any) -> int | None:
        """Return how many tokens of a text are kept."""
        if self.max_length is None:
            return usual_limit(model)
        return min(self.max_length, context_of(model) or self.max_length)

    def prompt(self, op: str, text: str | None, name: str | None) -> str:
        """Return what goes before each text, given the arguments `prompt` and `prompt_name`."""
        for argument, value in (("prompt", text), ("prompt_name", name)):
            if not isinstance(value, str | None):
                raise TypeError(f"{op}: {argument} must be a str, got {type(value).__name__}")
            check_text(op, value or "")
        if name is None:
            return self.default_prompt if text is None else text
        if text is not None:
            raise ArgumentError(op, "pass either prompt or prompt_name, not both")
        if name not in (prompts := _ANY_MODELS_PROMPTS | dict(self.prompts)):
            reason = f"the checkpoint's prompts are {listed(prompts)}, and not {name!r}"
            raise ArgumentError(op, f"{reason}; pass the text itself as prompt", {"name": name})
        return prompts[name]

    def cased(self, model: Any, texts: Sequence[str]) -> Sequence[str]:
        """Return texts in lower case, if that is asked for, but for the special tokens in them."""
        if not self.lowercases:
            return texts
        added = model.tokenizer.backend.get_added_tokens_decoder().values()
        whole = sorted((x.content for x in added if not x.normalized), key=len, reverse=True)
        pattern = re.compile(f"({'|'.join(map(re.escape, whole)) or '(?!)'})")

        def lowered(text: str) -> str:
            parts = pattern.split(text)
            # A tokenizer goes letter by letter, so a word's last sigma is like any other.
            parts[::2] = [part.replace("Σ", "σ").lower() for part in parts[::2]]  # noqa: RUF001
            return "".join(parts)

        return [lowered(text) for text in texts]


_NONE = Recipe()
# By a model's origin, which holds the files and never changes.
_READ: weakref.WeakKeyDictionary[Any, Recipe] = weakref.WeakKeyDictionary()


def recipe_of(op: str, model: Any, kind: str) -> Recipe:
    """Return the checkpoint's recipe for one `kind` of model, which is empty if it has none."""
    if (recipe := _READ.get(model._origin)) is None:
        recipe = _READ[model._origin] = _read(op, model) if model._side_file(MODULES) else _NONE
    return recipe if recipe.kind == kind else _NONE


def settings(op: str, model: Any, file: str) -> Reader:
    return Reader(op, model._side_json(op, file, dict), f"{file} option ")


def _read(op: str, model: Any) -> Recipe:
    general, text = settings(op, model, _SETTINGS), settings(op, model, _TEXT_SETTINGS)
    kind = general.one_of("model_type", EMBEDDER, RERANKER)
    task, output = _TASKS[kind]
    text.one_of("transformer_task", task)
    text.one_of("modality_config", {"text": {"method": "forward", "method_output_name": output}})
    text.refuse("query_length", "document_length", "query_expansion")
    for key in _PASSED_ON:
        passed = text.section(key)
        passed.refuse(*(name for name in passed.options if name != "trust_remote_code"))

    prompts = {name: each or "" for name, each in general.section("prompts").options.items()}
    if not all(isinstance(each, str) for each in prompts.values()):
        raise general.error("prompts", "a dict of texts")
    default = general.one_of("default_prompt_name", None, *(_ANY_MODELS_PROMPTS | prompts))
    return Recipe(
        kind,
        _modules(op, model),
        max_length=text.size("max_seq_length") if text.get("max_seq_length") else None,
        lowercases=text.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, "") if default else "",
        truncate_dim=general.size("truncate_dim") if general.get("truncate_dim") else None,
    )


def _modules(op: str, model: Any) -> tuple[tuple[str, str], ...]:
    found = []
    for entry in model._side_json(op, MODULES, list):
        name = str(entry.get("type") if isinstance(entry, dict) else entry)
        is_standard = name.startswith("sentence_transformers.") and isinstance(entry, dict)
        found.append((name.rpartition(".")[2], entry.get("path")) if is_standard else (name, ""))
    if not found or found[0][0] != "Transformer":
        raise unsupported_modules(op, found, "a Transformer first")
    return tuple(found[1:])


def unsupported_modules(op: str, modules: Sequence[tuple[str, str]], expected: str) -> Exception:
    names = [name for name, _ in modules]
    return Reader(op, {MODULES: names}).unsupported(MODULES, f"a list with {expected}")
