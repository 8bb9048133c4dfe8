"""Rotary position embeddings: their options in a config, the rotation, and the order of pairs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from burnish import _core
from burnish._core import DType, Tensor
from burnish.models._cache import Cache
from burnish.models._config import Reader

TRAINED_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Every kind of scaling comes down to these."""

    rope_base: float
    # What each pair's frequency is divided by. Features beyond these pairs do not turn.
    rope_factors: tuple[float, ...] = field(repr=False)
    # Whether a pair of features that turns together is adjacent, or in two halves.
    rope_interleaved: bool = False
    # What the features that turn are multiplied by.
    rope_scale: float = 1.0
    # LongRoPE: the factors for all of a text that has more tokens than `rope_long_after`.
    rope_long_factors: tuple[float, ...] = field(default=(), repr=False)
    rope_long_after: int | None = None
    # YaRN: the factor, and the context that it stretches.
    rope_yarn: tuple[float, int] | None = None


def rope_section(read: Reader) -> Reader:
    """Return the part of a config that has the rotary options of all layers."""
    section = "rope_scaling" if read.get("rope_scaling") else "rope_parameters"
    rope = read.section(section)
    if any(isinstance(value, Mapping) for value in rope.options.values()):
        raise read.unsupported(section, "the same for all layers")
    return rope


def read_rope(
    read: Reader, rope: Reader, head_width: int, base: float, *, partial: bool = False
) -> Rope:
    """Read the section `rope` of a config. Only with `partial` may some features stay unturned."""
    pairs = _pairs(read, rope, head_width, partial)
    plain = Rope(rope_base=rope.number("rope_theta", base), rope_factors=(1.0,) * pairs)
    key = "rope_type" if rope.get("rope_type") else "type"
    scaling = rope.one_of(key, "default", "linear", "llama3", "yarn", "longrope")
    context = read.size("max_position_embeddings")
    # As in `transformers`, the config's own value overrides that of the section.
    trained = read.size(TRAINED_CONTEXT, rope.size(TRAINED_CONTEXT, context))
    if scaling == "linear":
        return _slowed(plain, rope.number("factor"), [1.0] * pairs)
    if scaling == "llama3":
        return _llama3(plain, rope, trained)
    if scaling == "default":
        return plain
    stretched = _yarn if scaling == "yarn" else _longrope
    return stretched(plain, rope, trained, rope.number("factor", context / trained))


def _pairs(read: Reader, rope: Reader, head_width: int, partial: bool) -> int:
    key = "partial_rotary_factor"
    if not partial:
        for place in (read, rope):
            place.one_of(key, 1)
    place = read if rope.get(key) is None else rope
    turned = int(head_width * place.probability(key, 1.0))
    if turned % 2 or not turned:
        raise place.error(key, f"a share of {head_width} features that is whole pairs")
    return turned // 2


def _slowed(plain: Rope, factor: float, shares: Sequence[float]) -> Rope:
    """Move each pair's frequency its share of the way to that frequency over `factor`."""
    factors = tuple(factor if share == 1 else 1 / (1 - share + share / factor) for share in shares)
    return replace(plain, rope_factors=factors)


def _ramp(x: float, low: float, high: float) -> float:
    return 0.0 if x <= low else 1.0 if x >= high else (x - low) / (high - low)


def _llama3(plain: Rope, rope: Reader, trained: int) -> Rope:
    """Pairs that turn often in the trained context keep their speed, and slow ones are slowed."""
    pairs = len(plain.rope_factors)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = [trained * plain.rope_base ** (-pair / pairs) / math.tau for pair in range(pairs)]
    return _slowed(plain, rope.number("factor"), [1 - _ramp(each, low, high) for each in turns])


def _yarn(plain: Rope, rope: Reader, trained: int, factor: float) -> Rope:
    """As `_llama3`, with a ramp that is straight in the pairs' numbers, and sharper attention."""
    if plain.rope_base <= 1:
        raise rope.error("rope_theta", "above 1 for YaRN")
    pairs = len(plain.rope_factors)
    # The pairs that make so many turns in the trained context.
    low, high = (
        pairs * math.log(trained / (math.tau * turns), plain.rope_base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    steps = ((pair - low) / (high - low or 1e-3) for pair in range(pairs))
    slowed = _slowed(plain, factor, [_ramp(step, 0, 1) for step in steps])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    scale = rope.number("attention_factor", scale)
    return replace(slowed, rope_scale=scale, rope_yarn=(factor, trained))


def _longrope(plain: Rope, rope: Reader, trained: int, factor: float) -> Rope:
    for key in ("short_factor", "long_factor"):
        if rope.get(key) is None:
            raise rope.error(key, "a list with a factor for each pair of features")
    short, long = (rope.numbers(f"{n}_factor", len(plain.rope_factors)) for n in ("short", "long"))
    scale = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    plain = replace(plain, rope_factors=short, rope_scale=rope.number("attention_factor", scale))
    return (
        plain if long == short else replace(plain, rope_long_factors=long, rope_long_after=trained)
    )


class Rotation:
    """Turns queries and keys by their positions. Layers share one, and so its sines."""

    def __init__(
        self, rope: Rope, places: Tensor, dtype: DType, cache: Cache | None = None
    ) -> None:
        wide, self.is_interleaved = _core.result_type(dtype, _core.float32), rope.rope_interleaved

        def signed_rates(factors: Sequence[float]) -> Tensor:
            rates = [rope.rope_base ** (-i / len(factors)) / f for i, f in enumerate(factors)]
            # (a, b) becomes (a, b) * cos + (b, a) * (-sin, sin), and the sign can go in the angle.
            return _core.asarray([[-rate for rate in rates], rates], wide, device=places.device)

        rates = signed_rates(rope.rope_factors)
        if rope.rope_long_after is not None:
            if cache is not None and cache.are_long is not None:
                are_long = cache.are_long.reshape(-1, 1, 1, 1, 1)
            else:
                are_long = (places >= rope.rope_long_after).any()
            rates = _core.where(are_long, signed_rates(rope.rope_long_factors), rates)
        angles = places.astype(wide)[..., None, :, None, None] * rates
        self.cos, self.sin = _core.cos(angles), _core.sin(angles)
        if rope.rope_scale != 1:
            self.cos, self.sin = self.cos * rope.rope_scale, self.sin * rope.rope_scale
        self.width = 2 * len(rope.rope_factors)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1] > self.width:
            return _core.concat([self(x[..., : self.width]), x[..., self.width :]], -1)
        if self.is_interleaved:
            # Pairs are too short for vectors. No score depends on the order of a head's features.
            a, b, cos, sin = x[..., ::2], x[..., 1::2], self.cos[..., 1, :], self.sin[..., 1, :]
            return _core.concat([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
        pairs = x.reshape(*x.shape[:-1], *self.cos.shape[-2:])
        turned = pairs * self.cos + _core.flip(pairs, -2) * self.sin
        return turned.astype(x.dtype).reshape(x.shape)


def regrouped(rows: Tensor, head_width: int, *, interleaving: bool) -> Tensor:
    """Reorder each head's rows of a projection from two halves to adjacent pairs, or back."""
    grid = (2, head_width // 2) if interleaving else (head_width // 2, 2)
    return rows.reshape(-1, *grid, rows[0].size).swapaxes(1, 2).reshape(rows.shape)
