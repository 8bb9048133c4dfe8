"""`embed`: a vector for each text or image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from burnish import nn
from burnish._base import _arguments
from burnish._core import Tensor
from burnish.models._jobs.batching import as_items
from burnish.models._jobs.hook import Output, offered
from burnish.models._jobs.pooling import pooling_of
from burnish.models._jobs.recipe import EMBEDDER, Recipe, recipe_of
from burnish.models._jobs.running import Part, Runner, gathered
from burnish.models._jobs.texts import Row, check_texts, tokenized, tokenizer_of

__all__ = ["embed"]

_OP = "embed"
TEXT_OUTPUTS: tuple[Output, ...] = ("text_embedding", "token_features", "first_features")


def embed(
    model: Any,
    texts_or_images: Any,
    *,
    prompt: str | None = None,
    prompt_name: str | None = None,
    normalize: bool = False,
    truncate_dim: int | None = None,
    truncation: bool | None = None,
    batch_size: int | None = None,
    verbose: bool = True,
) -> Tensor:
    """Return a row for each text or image, or one vector for an input that is not in a list.

    The pooling, prompts, length limit and normalisation are the checkpoint's, as
    sentence-transformers reads them. A text model that names none gets the mean of its tokens, or
    the last token if it is a `...ForCausalLM`, and raises for a text that is too long.
    `truncation` says whether to cut such a text instead.

    `prompt` goes before each text, and `prompt_name` picks one of the checkpoint's, such as
    `"query"`. `truncate_dim` keeps the first columns, and `normalize` then scales each row to
    length 1. `batch_size` is the most inputs that run together. With `verbose`, long work shows its
    progress on standard error.

    >>> from tokenizers import Tokenizer, models
    >>> model = bn.models.BERT({"vocab_size": 2, "hidden_size": 12, "num_hidden_layers": 1})
    >>> model.tokenizer = bn.models.Tokenizer(Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    >>> bn.models.embed(model, ["abba", "baa"]).shape, model.embed("a").shape
    ((2, 12), (12,))
    """
    outputs = offered(_OP, model, "features of texts or images", *TEXT_OUTPUTS, "image_embedding")
    runner, recipe = Runner(_OP, model, batch_size, verbose), recipe_of(_OP, model, EMBEDDER)
    prompt = recipe.prompt(_OP, prompt, prompt_name)
    if truncate_dim is not None:
        truncate_dim = _arguments.integer(_OP, "truncate_dim", truncate_dim, low=1)
    if not isinstance(truncation, bool | None):
        raise TypeError(f"{_OP}: truncation must be a bool, got {type(truncation).__name__}")
    items, is_single = as_items(_OP, texts_or_images)
    takes_texts, takes_images = outputs[0] != "image_embedding", outputs[-1] == "image_embedding"
    # No input gives no rows, of the width that any input would have.
    given = items or ["a" if takes_texts else np.zeros((32, 32, 3), np.uint8)]
    are_images = [takes_images and (not takes_texts or model._is_image(x)) for x in given]
    check_texts(_OP, ["" if is_image else x for x, is_image in zip(given, are_images, strict=True)])

    def parts() -> Iterator[Part]:
        for wanted in sorted(set(are_images)):
            places = [i for i, is_image in enumerate(are_images) if is_image == wanted]
            chosen = [given[i] for i in places]
            found = (
                runner.images("image_embedding", chosen)
                if wanted
                else _of_texts(runner, outputs, recipe, chosen, prompt, truncation)
            )
            yield from (([places[i] for i in indices], rows) for indices, rows in found)

    vectors = gathered(parts(), len(given), runner.device)
    if width := truncate_dim or recipe.truncate_dim:
        vectors = vectors[:, :width]
    if normalize:
        vectors = nn.functional.normalize(vectors, 2, -1)
    return vectors[0] if is_single else vectors if items else vectors[:0]


def _of_texts(
    runner: Runner,
    outputs: Sequence[Output],
    recipe: Recipe,
    texts: Sequence[str],
    prompt: str,
    truncation: bool | None,
) -> Iterator[Part]:
    model = runner.model
    tokenizer_of(_OP, model)
    cuts = recipe.kind is not None if truncation is None else truncation
    limit = recipe.limit(model) if cuts else None
    prompted = recipe.cased(model, [prompt + text for text in texts])
    rows = tokenized(_OP, model, prompted, limit, "split it, or pass truncation=True")
    return of_rows(runner, outputs, recipe, rows, prompt, limit)


def of_rows(
    runner: Runner,
    outputs: Sequence[Output],
    recipe: Recipe,
    rows: Sequence[Row],
    prompt: str,
    limit: int | None,
) -> Iterator[Part]:
    """Embed tokenized texts, which begin with `prompt` and were cut to `limit`."""
    model, tokenizer = runner.model, runner.model.tokenizer
    if "text_embedding" in outputs:
        return runner.texts("text_embedding", rows)

    pooling, skipped = pooling_of(_OP, model, recipe, runner.device), 0
    if prompt and not pooling.includes_prompt:
        ids = tokenized(_OP, model, recipe.cased(model, [prompt]), limit)[0].ids
        last = tokenizer.backend.get_added_tokens_decoder().get(int(ids[-1]))
        skipped = len(ids) - (last is not None and last.special)
    is_first = pooling.modes == ("cls",) and not skipped and "first_features" in outputs
    return runner.texts("first_features" if is_first else "token_features", rows, pooling, skipped)
