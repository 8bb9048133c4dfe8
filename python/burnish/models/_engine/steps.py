"""The functions that are compiled for each model. The cache is passed, so a trace holds none.

After their own tensors they take a table for each of the model's pools, then the last position of
each source if it has any, and then each pool's stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish.models._cache import Cache, Paged
from burnish.models._evaluating import evaluating
from burnish.models._sampling import best


def layers_by_window(model: Any) -> dict[int | None, list[int]]:
    """Return the layers that share each pool."""
    found: dict[int | None, list[int]] = {}
    for layer in range(model.config.layers):
        found.setdefault(model._window(layer), []).append(layer)
    return found


def decode(model: Any, rows: Tensor, *cached: Tensor) -> tuple[Tensor, Tensor]:
    """Read one token for each of `rows`: the token, its position, and whether its text is long.

    Several may be of one sequence, since a layer writes all keys before it attends.
    """
    with evaluating(model):
        cache = _cache(model, rows[:, 1], None, rows[:, 2], cached)
        return _scored(model, model._continued(rows[:, :1], cache))


def read(model: Any, rows: Tensor, tokens: Tensor, *cached: Tensor) -> tuple[Tensor, Tensor]:
    """Read (batch, length) `tokens`. `rows` has how many are real in the place of a token."""
    with evaluating(model):
        features = model._continued(
            tokens, _cache(model, rows[:, 1], rows[:, 0], rows[:, 2], cached)
        )
        batch, length, width = features.shape
        lasts = rows[:, 0] - 1 + _core.arange(batch, device=rows.device) * length
        return _scored(model, features.reshape(-1, width)[lasts][:, None])


def remember(model: Any, states: Tensor, lengths: Tensor, table: Tensor, *stores: Tensor) -> None:
    """Write the keys and values of the encoder's padded output to the pages in `table`."""
    places = _core.arange(states.shape[1], device=states.device)
    rows = Paged(stores, model.config.kv_heads, table).rows(places + 0 * lengths[:, None])
    is_real = (places < lengths[:, None])[:, None, :, None]
    with evaluating(model):
        for store, new in zip(stores, model._keys_and_values(states), strict=True):
            store[rows] = _core.where(is_real, new, 0).astype(store.dtype)


def _scored(model: Any, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return float32 logits of (batch, vocabulary), and each row's `best`."""
    logits = model.logits(features)[:, 0].astype(_core.float32)
    return logits, best(logits)


def _cache(
    model: Any, starts: Tensor, counts: Tensor | None, are_long: Tensor, cached: Sequence[Tensor]
) -> Cache:
    groups, heads = list(layers_by_window(model).values()), model.config.kv_heads
    first = len(groups) + 2 * model._has_source
    layers: dict[int, tuple[Paged, int]] = {}
    for table, group in zip(cached, groups, strict=False):
        paged = Paged(cached[first : first + 2 * len(group)], heads, table)
        layers |= {layer: (paged, at) for at, layer in enumerate(group)}
        first += 2 * len(group)
    cache = Cache([layers[at] for at in range(len(layers))], starts, counts, model._context)
    cache.are_long = are_long != 0
    if model._has_source:
        table, lasts = cached[len(groups) : len(groups) + 2]
        cache.memory = model._paged_memory(Paged(cached[first:], heads, table), lasts)
    return cache
