"""The head that fills in masked tokens, and its weights as a checkpoint names them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.activations import activation
from burnish.models._blocks.encoder import EncoderConfig
from burnish.nn._quantized import linear_by


class MaskedLMNames(NamedTuple):
    """What a family's checkpoints call the head's layers. It may lack the first two."""

    dense: str | None
    norm: str | None
    decoder: str
    # Another name for the decoder's bias.
    bias: str | None = None


class Decoder(nn.Module):
    """Scores each token. With no `weight` of its own, it uses the table that it is given."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        is_tied = config.source.get("tie_word_embeddings", True)
        self.weight = None if is_tied else nn.Linear(config.width, config.vocabulary).weight
        has_bias = config.source.get("decoder_bias", True)
        self.bias = nn.Parameter(_core.zeros(config.vocabulary)) if has_bias else None

    def forward(self, x: Tensor, table: Any) -> Tensor:
        return linear_by(table if self.weight is None else self, "weight", x, self.bias)


class MaskedLM(nn.Module):
    def __init__(self, config: EncoderConfig, names: MaskedLMNames, nonlinearity: str) -> None:
        super().__init__()
        self._names = names
        self.dense = nn.Linear(config.width, config.width) if names.dense else nn.Identity()
        self.activation = activation(nonlinearity) if names.dense else nn.Identity()
        self.norm = nn.LayerNorm(config.width, config.eps) if names.norm else nn.Identity()
        self.decoder = Decoder(config)

    def forward(self, x: Tensor, table: nn.Module) -> Any:
        return self.decoder(self.norm(self.activation(self.dense(x))), table)

    def published_name(self, name: str) -> str:
        layer, dot, rest = name.partition(".")
        return f"{self._names._asdict().get(layer) or layer}{dot}{rest}"

    def published_weights(self) -> dict[str, Tensor]:
        """Return float snapshots, since loading keeps no others of a head that it does not run."""
        found = {
            f"{place}.{part}": x.copy()
            for layer, place in zip(("dense", "norm", "decoder"), self._names, strict=False)
            for part in ("weight", "bias")
            if (x := getattr(getattr(self, layer), part, None)) is not None
        }
        alias, bias = self._names.bias, found.get(f"{self._names.decoder}.bias")
        return found | ({alias: bias} if alias and bias is not None else {})

    def load_published(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take those of the head's weights that a checkpoint has, and return them."""
        older = {".gamma": ".weight", ".beta": ".bias"}
        found = dict(weights)
        for old, new in older.items():
            found |= {k.removesuffix(old) + new: x for k, x in weights.items() if k.endswith(old)}
        if self._names.bias in found:
            found.setdefault(f"{self._names.decoder}.bias", found[str(self._names.bias)])
        own = {name: self.published_name(name) for name in self.parameters()}
        taken = {key: found[name] for key, name in own.items() if name in found}
        self.load_state_dict(taken, strict=False)
        return taken
