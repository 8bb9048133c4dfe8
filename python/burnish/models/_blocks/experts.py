"""A mixture of experts, in which each token passes through only the MLPs that are chosen for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from burnish import _core, nn
from burnish._array.common import cast, widened
from burnish._array.shapes import split
from burnish._array.sorting import topk
from burnish._array.statistics import cumsum
from burnish._base._sizes import is_always, larger
from burnish._core import Tensor
from burnish._errors import FormatError
from burnish._quantize import Packed
from burnish._transforms.control import cond, scan
from burnish.nn._common import Maker, check_floats, settings
from burnish.nn._quantized import Quantized

# The most choices of experts, in one step of decoding, that each get kernels of their own.
_MOST_UNROLLED = 128


class ExpertLinear(nn.Module):
    """A linear map for each expert. `weight` has one expert's rows after another's."""

    def __init__(self, experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.experts, self.in_features, self.out_features = experts, in_features, out_features
        shape = experts * out_features, in_features
        self.weight = Maker("ExpertLinear", None, None).uniform(shape, in_features)

    def forward(self, x: Tensor, expert: Tensor) -> Tensor:
        """Map (rows, in_features) by one expert, or a stack of such by one each."""
        weight = self._rows_of(expert, self.weight)
        check_floats(x, weight=weight)
        return x @ weight.mT

    def _rows_of(self, expert: Tensor, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.experts, self.out_features, *matrix.shape[1:])[expert]

    def extra_repr(self) -> str:
        return settings(self, "experts", "in_features", "out_features")


class QuantizedExpertLinear(Quantized, ExpertLinear, plain=ExpertLinear):
    def forward(self, x: Tensor, expert: Tensor) -> Tensor:
        """Map (rows, in_features) by one expert."""
        return self._linear(x, None, rows=lambda matrix: self._rows_of(expert, matrix))


class Experts(nn.Module):
    """Gated MLPs of one size."""

    def __init__(self, experts: int, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_proj = ExpertLinear(experts, width, inner_width)
        self.up_proj = ExpertLinear(experts, width, inner_width)
        self.down_proj = ExpertLinear(experts, inner_width, width)

    def one(self, x: Tensor, expert: Tensor) -> Tensor:
        gated = nn.functional.swiglu(self.gate_proj(x, expert), self.up_proj(x, expert))
        y: Tensor = self.down_proj(gated, expert)
        return y

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        """From (tokens, width) and (tokens, k) experts to (tokens, k, width)."""
        (tokens, width), k = x.shape, chosen.shape[1]
        tile, owners, slots = _tiled(chosen.reshape(-1), self.gate_proj.experts)
        sources = _core.zeros(owners.shape[0] * tile, slots.dtype, device=x.device)
        sources = sources.at[slots].set(_core.arange(tokens * k, device=x.device) // k)
        tiles = x[sources].reshape(owners.shape[0], tile, width)
        results = self._each(tiles, owners).reshape(owners.shape[0] * tile, width)
        return results[slots].reshape(tokens, k, width)

    def unrolled(self, x: Tensor, chosen: Tensor) -> Tensor:
        """As a call, but with no loop in the graph."""
        pairs = zip(x, chosen, strict=True)
        results = [self.one(token[None], expert) for token, own in pairs for expert in own]
        return _core.concat(results).reshape(*chosen.shape, x.shape[1])

    def _each(self, tiles: Tensor, owners: Tensor) -> Tensor:
        """Pass each tile through its expert. A spare tile's is one past the last."""
        layers, last = (self.gate_proj, self.up_proj, self.down_proj), self.gate_proj.experts - 1
        if self.training and all(_is_trained(layer) for layer in layers):
            # Each turn of a loop would add a gradient as large as all the experts' weights.
            return self.one(tiles, _core.minimum(owners, last))

        def turn(_: tuple[()], each: tuple[Tensor, Tensor]) -> tuple[tuple[()], Tensor]:
            tile, owner = each
            # A GPU would have to stop to take a branch.
            if tile.device.kind != "cpu":
                return (), self.one(tile, _core.minimum(owner, last))
            dtype = tile.dtype
            return (), cond(owner > last, lambda: tile, lambda: cast(self.one(tile, owner), dtype))

        results: Tensor = scan(turn, (), (tiles, owners))[1]
        return results


def _is_trained(layer: ExpertLinear) -> bool:
    return not isinstance(layer, Quantized) and layer.weight.requires_grad


def _tiled(chosen: Tensor, experts: int) -> tuple[int, Tensor, Tensor]:
    """Lay choices out in tiles that each have one expert, in shapes that no choice affects.

    Return the rows of a tile, each tile's expert, and each choice's row among all. A tile has an
    even share of the choices, so however they fall, fewer rows are padding than are in use.
    """
    count, device = chosen.shape[0], chosen.device
    tile = larger((count + experts - 1) // experts, 1)
    tiles = (count + experts * (tile - 1)) // tile
    hits = (chosen[:, None] == _core.arange(experts, device=device)).astype(_core.int32)
    ranks = _core.take_along_axis(cumsum(hits, 0), chosen[:, None], 1)[:, 0] - 1
    spans = (hits.sum(axis=0) + tile - 1) // tile
    ends = cumsum(spans)
    owners = (_core.arange(tiles, device=device)[:, None] >= ends).sum(axis=1)
    return tile, owners, (ends - spans)[chosen] * tile + ranks


class Router(nn.Module):
    """Chooses `k` experts for each token. No `Linear`, it is neither quantized nor adapted."""

    def __init__(self, experts: int, width: int, k: int, normalizes: bool) -> None:
        super().__init__()
        self.k, self.normalizes = k, normalizes
        self.weight = Maker("Router", None, None).uniform((experts, width), width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the experts' shares, and their numbers."""
        odds = nn.functional.softmax(widened(nn.functional.linear(x, self.weight)), dim=-1)
        shares, chosen = topk(odds, self.k)
        return shares / shares.sum(axis=-1, keepdims=True) if self.normalizes else shares, chosen


class SparseMLP(nn.Module):
    def __init__(self, router: Router, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = router, experts

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        shares, chosen = self.gate(tokens)
        # A program with a loop copies the state that it writes: in decoding, the whole cache.
        is_step = is_always(x.shape[-2], 1) and 0 < chosen.size <= _MOST_UNROLLED
        results = (self.experts.unrolled if is_step else self.experts)(tokens, chosen)
        return cast((results * shares[..., None]).sum(axis=1), results.dtype).reshape(x.shape)


def stacked(weights: Mapping[str, Tensor | Packed], experts: int) -> dict[str, Tensor | Packed]:
    """Return a checkpoint's weights with those of the experts as an `ExpertLinear` has them.

    It may have a matrix for each expert, or stacks in which the gate and the value are fused.
    """
    found: dict[str, Tensor | Packed] = {}
    parts: dict[str, dict[str, Tensor | Packed]] = {}
    for name, value in weights.items():
        fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if own := re.fullmatch(r"(.*\.experts)\.(\d+)(\.\w+\.weight)", name):
            parts.setdefault(own[1] + own[3], {})[own[2]] = value
        elif fused and isinstance(value, Tensor) and value.ndim == 3:
            kinds = fused[2].split("_")
            for kind, stack in zip(kinds, split(value, len(kinds), 1), strict=True):
                found[f"{fused[1]}.{kind}_proj.weight"] = stack.reshape(-1, stack.shape[2])
        else:
            found[name] = value
    return found | {name: _joined(name, each, experts) for name, each in parts.items()}


def _joined(name: str, parts: Mapping[str, Any], experts: int) -> Tensor | Packed:
    kinds = {(x.shape, x.scheme if isinstance(x, Packed) else None) for x in parts.values()}
    (shape, scheme), *others = kinds
    if (
        others
        or len(shape) != 2
        or len(parts) != experts
        or {*parts} != {*map(str, range(experts))}
    ):
        reason = f"expected {experts} experts' matrices of one shape for {name!r}, numbered from 0"
        got = f"got {len(parts)} of {sorted({shape for shape, _ in kinds})}"
        raise FormatError("load", f"{reason}, {got}; use the config that came with them")
    ordered = [parts[str(expert)] for expert in range(experts)]
    if scheme is None:
        return _core.concat(ordered)
    blocks, *scales = map(
        _core.concat, zip(*((x.blocks, *x.scales) for x in ordered), strict=False)
    )
    return Packed(blocks, scheme, (experts * shape[0], shape[1]), tuple(scales))


def unstacked(weights: Mapping[str, Tensor], experts: int) -> dict[str, Tensor]:
    """Return a model's tensors with a matrix for each expert, as published checkpoints have."""
    found: dict[str, Tensor] = {}
    for name, value in weights.items():
        if own := re.fullmatch(r"(.*\.experts)(\..*)", name):
            found |= {f"{own[1]}.{i}{own[2]}": x for i, x in enumerate(split(value, experts))}
        else:
            found[name] = value
    return found
