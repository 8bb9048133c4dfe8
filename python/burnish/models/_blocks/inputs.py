"""What goes with the tokens of a call: their positions, their mask and their types."""

from __future__ import annotations

from typing import TYPE_CHECKING

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish.models._cache import Cache

if TYPE_CHECKING:
    from burnish._core import _TensorLike


def positions(op: str, x: Tensor, context: int, cache: Cache | None = None) -> Tensor:
    """Return where each of the embedded tokens `x` lies in its text."""
    if x.ndim not in (2, 3):
        reason = f"expected token ids of (batch, length) or (length,), got shape {x.shape[:-1]}"
        raise ShapeError(op, reason, {"shape": x.shape[:-1]})
    length = x.shape[-2]
    # With a cache, what passes the end is the padding of a chunk.
    if cache is None and length > context:
        raise ShapeError(
            op,
            f"expected at most {context} tokens, the model's context length, got {length}; "
            "shorten or split the text",
            {"context": context, "length": length},
        )
    if cache is None:
        return _core.arange(length, device=x.device)
    if not isinstance(cache, Cache):
        got = type(cache).__name__
        raise TypeError(f"{op}: expected only tokens, got a {got} too; it takes no attention mask")
    return cache.positions(length)


def per_token(op: str, name: str, given: _TensorLike, x: Tensor) -> Tensor:
    """Return `given`, which must have one entry for each of the embedded tokens `x`."""
    values = given if isinstance(given, Tensor) else _core.asarray(given, device=x.device)
    if values.shape != x.shape[:-1]:
        reason = f"expected {name} of the tokens' shape {x.shape[:-1]}, got {values.shape}"
        raise ShapeError(op, reason, {"expected": x.shape[:-1], "got": values.shape})
    return values


def visible_keys(op: str, attention_mask: _TensorLike | None, x: Tensor) -> Tensor | None:
    """Return which of the embedded tokens `x` are no padding, as (batch, 1, 1, length)."""
    if attention_mask is None:
        return None
    return (per_token(op, "attention_mask", attention_mask, x) != 0)[..., None, None, :]
