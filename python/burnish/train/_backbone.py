"""The weights that a run is given and never trains, which a resume must not swap for others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._trees import _names
from burnish.nn._loading import was_loaded
from burnish.nn._module import Module
from burnish.optim._optimizer import Optimizer
from burnish.optim._selection import is_trainable

# Another device may compute a table or a draw with other roundings. It is a share of the largest.
_TOLERANCE = 1e-4


class Backbone:
    """The model's and the loss's tensors that no optimizer trains, as the run found them."""

    def __init__(self, model: Module, loss: object, optimizer: Optimizer) -> None:
        self._roots = {"": model} | ({"loss": loss} if isinstance(loss, Module) else {})
        trained = {id(p) for p in optimizer._params.values() if is_trainable(p)}
        self.restart(name for name, x in self._tensors().items() if id(x) not in trained)

    def restart(self, names: Iterable[str]) -> None:
        """Watch only these tensors, from the values that they have now."""
        own = self._tensors()
        self._first = {name: own[name].copy() for name in names if name in own}

    def unchanged(self) -> list[str]:
        """Return the names of those that nothing has written to."""
        own, first = self._tensors(), self._first
        self._first = {k: x for k, x in first.items() if k in own and _core.same_value(x, own[k])}
        return list(self._first)

    def others(self, saved: Mapping[str, Any], names: list[str], *, is_seeded: bool) -> list[str]:
        """Return those of `names` to which this call has given other values than the saved ones.

        Unless the script `is_seeded`, a new layer is drawn anew each time, and that is no choice.
        """
        own, published = self._tensors(), set(self._published())
        return [
            name
            for name in names
            if name in own and (is_seeded or id(own[name]) in published or was_loaded(own[name]))
            if _differ(saved.get(name), own[name])
        ]

    def _tensors(self) -> dict[str, Tensor]:
        saved = ((at, root._saved("fit")) for at, root in self._roots.items())
        return {_names.join(at, name): x for at, each in saved for name, x in each.items()}

    def _published(self) -> Iterator[int]:
        for _, module in (each for root in self._roots.values() for each in root._walk()):
            if getattr(vars(module).get("_origin"), "samples", None):
                yield from (id(x) for k, x in module._saved("fit").items() if "lora_" not in k)


def _differ(saved: object, own: Tensor) -> bool:
    # A tensor that does not fit at all is reported as such.
    if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (own.shape, own.dtype):
        return False
    own = own.to("cpu")
    if saved.tobytes() == own.tobytes():
        return False
    if own.dtype.kind != "f":
        return True
    largest = _core.where(_core.isfinite(saved), abs(saved), 0).max()
    return bool((abs(saved - own) > _TOLERANCE * largest).any())
