"""Rotary position embeddings: their options in a config, the rotation, and the order of pairs."""

import math
from collections.abc import Mapping, Sequence

from burnish import _core
from burnish._core import DType, Tensor
from burnish.models._config import Reader


def read_rope(read: Reader, pairs: int, context: int) -> tuple[float, tuple[float, ...]]:
    """Return the base of the frequencies, and what each pair's frequency is divided by."""
    section = "rope_scaling" if read.get("rope_scaling") else "rope_parameters"
    rope = read.section(section)
    if any(isinstance(value, Mapping) for value in rope.options.values()):
        raise read.unsupported(section, "the same for all layers")
    for place in (read, rope):
        place.one_of("partial_rotary_factor", 1)
    base = rope.number("rope_theta", read.number("rope_theta", 10000.0))
    key = "rope_type" if rope.get("rope_type") else "type"
    scaling = rope.one_of(key, "default", "linear", "llama3", "longrope")
    # As in `transformers`, the config's own value overrides that of the section.
    trained = "original_max_position_embeddings"
    original = read.size(trained, rope.size(trained, context))
    given = read.numbers("rope_factors", pairs)
    if scaling == "longrope":
        # With one set of factors for all lengths, this is how GGUF scales.
        if (given := rope.numbers("long_factor", pairs)) != rope.numbers("short_factor", pairs):
            raise rope.unsupported("long_factor", "the same as short_factor")
        if rope.get("attention_factor") != 1:
            raise rope.unsupported("attention_factor", "1")

    def factor(pair: int) -> float:
        if scaling != "llama3":
            return rope.number("factor") if scaling == "linear" else 1.0
        # Pairs that turn often within the original context keep their speed, those that turn
        # seldom are slowed by the whole factor, and the rest lie between.
        turns = original * base ** (-pair / pairs) / math.tau
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        return 1 / (kept + (1 - kept) / rope.number("factor"))

    return base, tuple(each * factor(pair) for pair, each in enumerate(given))


class Rotation:
    """Turns queries and keys by their positions. All layers share one, and so its sines."""

    def __init__(
        self,
        base: float,
        factors: Sequence[float],
        places: Tensor,
        dtype: DType,
        *,
        interleaved: bool = False,
    ) -> None:
        pairs, wide = len(factors), _core.result_type(dtype, _core.float32)
        rates = [base ** (-i / pairs) / f for i, f in enumerate(factors)]
        # (a, b) becomes (a, b) * cos + (b, a) * (-sin, sin), and the sign can go into the angle.
        self.axis = -1 if interleaved else -2
        sides = [[-rate for rate in rates], rates]
        signed = list(zip(*sides, strict=True)) if interleaved else sides
        steps = places.astype(wide)[..., None, :, None, None]
        angles = steps * _core.asarray(signed, wide, device=places.device)
        self.cos, self.sin = _core.cos(angles), _core.sin(angles)

    def __call__(self, x: Tensor) -> Tensor:
        pairs = x.reshape(*x.shape[:-1], *self.cos.shape[-2:])
        turned = pairs * self.cos + _core.flip(pairs, self.axis) * self.sin
        return turned.astype(x.dtype).reshape(x.shape)


def regrouped(rows: Tensor, head_width: int, *, interleaving: bool) -> Tensor:
    """Reorder each head's rows of a projection from two halves to adjacent pairs, or back."""
    grid = (2, head_width // 2) if interleaving else (head_width // 2, 2)
    return rows.reshape(-1, *grid, rows[0].size).swapaxes(1, 2).reshape(rows.shape)
