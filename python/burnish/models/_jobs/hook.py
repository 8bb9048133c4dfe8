"""What a model offers to the jobs, through its `_job_functions`, and what they give it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError

Output = Literal[
    # From a `TextBatch`: (batch, length, width), which the checkpoint's recipe pools.
    "token_features",
    # (batch, 1, width) or more of that, if a model can spare work on the other tokens.
    "first_features",
    # (batch, width), if the model does its own pooling.
    "text_embedding",
    # (batch, classes)
    "text_logits",
    # (batch, length, classes)
    "token_logits",
    # (batch, 2, length), for the start and the end of an answer.
    "span_logits",
    # From what the model's `_pixels` gives, stacked: (batch, width), and (batch, classes).
    "image_embedding",
    "image_logits",
]
JobFunctions = Mapping[Output, Callable[[Any], Tensor]]


class TextBatch(NamedTuple):
    """Texts as token ids of (batch, length), padded on the right."""

    tokens: Tensor
    # False at the padding. A batch of one text has none.
    mask: Tensor | None = None
    # Which text of a pair each token is from, if the tokenizer tells that to models.
    types: Tensor | None = None
    # For a model that `_packs`: where the real tokens lie in the flattened batch.
    rows: Tensor | None = None


def offered(op: str, model: Any, needed: str, *outputs: Output) -> list[Output]:
    """Return those of `outputs` that a model computes. With none, it lacks what is `needed`."""
    if not hasattr(type(model), "_job_functions"):
        got = type(model).__name__
        raise TypeError(f"{op}: expected a model that bn.models.load returned, got {got}")
    if _core.in_transform():
        raise TraceError(op, "call it outside jit and grad; there, call the model itself")
    functions = model._job_functions()
    if found := [output for output in outputs if output in functions]:
        return found
    kind = (model.config.source.get("architectures") or [type(model).__name__])[0]
    reason = f"expected a model with {needed}, and this {kind} has none"
    raise ArgumentError(op, f"{reason}; load one that was trained for that", {"model": kind})
