"""The dict that gradients come in."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from burnish import _core
from burnish._core import Tensor


class _Noted(threading.local):
    keys: set[int] | None = None


_noted = _Noted()


@contextmanager
def noting_keys() -> Iterator[set[int]]:
    """Collect the keys of the tensors that this thread looks up in gradients made elsewhere."""
    try:
        _noted.keys = set()
        yield _noted.keys
    finally:
        _noted.keys = None


class Grads(dict[Any, Tensor]):
    """Gradients by parameter name, which can also be looked up by the parameter itself.

    `backward` gives one too. Its tensors have no names, so numbers stand for them.

    >>> layer = nn.Linear(2, 1)
    >>> grads = bn.grad(lambda m: m(bn.ones(2)).sum())(layer)
    >>> grads[layer.weight] is grads["weight"]
    True
    """

    # For a result of `backward`, the `noting_keys` that it was called in.
    _made_in: set[int] | None = None

    def __init__(self, gradients: Mapping[Any, Tensor] | Iterable[tuple[Any, Tensor]] = ()) -> None:
        super().__init__(gradients)
        self._names: dict[int, Hashable] = dict(getattr(gradients, "_names", ()))

    def _name(self, key: object) -> object:
        if not isinstance(key, Tensor):
            return key
        number = _core.gradient_key(key)
        if _noted.keys is not None and _noted.keys is not self._made_in:
            _noted.keys.add(number)
        return self._names.get(number, key)

    def __getitem__(self, key: object) -> Tensor:
        return super().__getitem__(self._name(key))

    def __setitem__(self, key: object, gradient: Tensor) -> None:
        super().__setitem__(self._name(key), gradient)

    def __delitem__(self, key: object) -> None:
        super().__delitem__(self._name(key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._name(key))

    def get(self, key: object, default: Any = None, /) -> Any:
        return super().get(self._name(key), default)

    def pop(self, key: object, /, *default: Any) -> Any:
        return super().pop(self._name(key), *default)

    def copy(self) -> "Grads":
        return Grads(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The keys of handles mean nothing in another process, so a pickle keeps only the names.
        return Grads, (dict(self),)

    def __copy__(self) -> "Grads":
        return Grads(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grads":
        return linked(((name, g.copy()) for name, g in self.items()), self._names.items())


def linked(items: Iterable[tuple[Any, Tensor]], names: Iterable[tuple[int, Hashable]]) -> Grads:
    """Make a `Grads` that finds each of `names` by the key of its handle."""
    grads = Grads(items)
    grads._names.update(names)
    return grads


def numbered(keys: list[int], gradients: list[Tensor]) -> Grads:
    """Make the result of `backward`."""
    grads = linked(zip(keys, gradients, strict=True), zip(keys, keys, strict=True))
    grads._made_in = _noted.keys
    return grads
