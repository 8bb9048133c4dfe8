"""The dict that gradients come in."""

import copy
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import TraceError

__all__ = ["Grads"]

# Whether a loss reached a parameter: a bool tensor where only the compiled program will know.
Reached: TypeAlias = bool | Tensor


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


def either(terms: Iterable[Reached]) -> Reached:
    """Return whether a sum is reached, which it is if any of its terms is."""
    result: Reached = False
    for term in terms:
        if term is True:
            return True
        if isinstance(term, Tensor):
            result = result | term.to(result.device) if isinstance(result, Tensor) else term
    return result


def settled(reached: Reached) -> Reached:
    """Return a flag as a `bool`, unless a trace or a `vmap` keeps it from being read."""
    if isinstance(reached, bool) or _core.is_traced(reached):
        return reached
    try:
        return bool(reached)
    except TraceError:
        return reached


class Notes(NamedTuple):
    """What a `Grads` knows besides its items. It is part of a tree's structure."""

    # The key of each parameter's handle, with the name of its gradient.
    links: tuple[tuple[int, Hashable], ...]
    unreached: tuple[Hashable, ...] = ()
    # The names for each of which a further leaf says whether it is reached.
    flagged: tuple[Hashable, ...] = ()
    # The names whose gradient an earlier `Grads` of the tree holds too, for a shared parameter.
    repeats: frozenset[Hashable] = frozenset()

    def covering(self, other: "Notes") -> "Notes":
        """Return notes that can describe either `Grads`."""
        both = set(self.unreached) & set(other.unreached)
        doubtful = dict.fromkeys([*self.flagged, *self.unreached, *other.flagged, *other.unreached])
        return Notes(
            self.links,
            tuple(name for name in self.unreached if name in both),
            tuple(name for name in doubtful if name not in both),
            self.repeats & other.repeats,
        )


class _Mark(NamedTuple):
    """An entry's value when it was marked, which tells whether it has been added to since."""

    value: Tensor
    reached: Reached

    def on(self, entry: Any) -> Reached:
        """Return whether the entry is reached, now that it has this value."""
        now = _core.asarray(entry)
        if _core.same_value(now, self.value):
            return self.reached
        then = self.value.to(now.device) if self.value.shape == now.shape else _core.zeros_like(now)
        differs = (now != then) & ~(_core.isnan(now) & _core.isnan(then))
        return settled(either([differs.any(), self.reached]))


class Unreached(Tensor):
    """The gradient of a parameter that the loss may not reach, where no `Grads` holds the mark."""

    _mark: _Mark


def with_mark(gradient: Any, reached: Reached) -> Any:
    """Return a gradient that itself says whether it is reached."""
    if not isinstance(gradient, Tensor) or (reached := settled(reached)) is True:
        return gradient
    gradient = Unreached(gradient)
    gradient._mark = _Mark(gradient.copy(), reached)
    return gradient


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
        self._marks: dict[Hashable, _Mark] = dict(getattr(gradients, "_marks", ()))

    @property
    def unreached(self) -> list[Any]:
        """The names of the parameters that the loss does not depend on, which `update` skips.

        Their entries are zeros. One that you give other values counts as reached.

        >>> heads = nn.ModuleList([nn.Linear(2, 1, bias=False) for _ in range(2)])
        >>> bn.grad(lambda m: m[0](bn.ones(2)).sum())(heads).unreached
        ['1.weight']
        """
        return [name for name in self if not self._reached(name)]

    def _mark(self, name: Hashable, reached: Reached) -> None:
        entry, reached = super().__getitem__(name), settled(reached)
        if reached is True or not isinstance(entry, Tensor | np.ndarray):
            self._marks.pop(name, None)
        else:
            self._marks[name] = _Mark(_core.asarray(entry, copy=True), reached)

    def _reached(self, name: Hashable) -> Reached:
        mark = self._marks.get(name)
        if mark is None or not isinstance(entry := super().get(name), Tensor | np.ndarray):
            return True
        return mark.on(entry)

    def _notes(self, gradients: dict[int, Any], flags: bool) -> tuple[Notes, list[Tensor]]:
        """Return the notes and their flags. `gradients` has those of the tree so far, by key."""
        held = super().get
        marks = {name: self._reached(name) for name in self._marks}
        flagged = {n: each for n, each in marks.items() if flags and isinstance(each, Tensor)}
        own = {key: held(name) for key, name in self._names.items()}
        shared = [key for key in own.keys() & gradients.keys() if own[key] is gradients[key]]
        gradients.update(own)
        notes = Notes(
            tuple(self._names.items()),
            tuple(name for name, reached in marks.items() if reached is False),
            tuple(flagged),
            frozenset(self._names[key] for key in shared if own[key] is not None),
        )
        return notes, list(flagged.values())

    def _restore(self, notes: Notes, flags: Sequence[Tensor], gradients: dict[int, Any]) -> None:
        """Undo `_notes`."""
        for key, name in notes.links:
            if name in notes.repeats:
                super().__setitem__(name, gradients[key])
            gradients[key] = super().get(name)
        for name in notes.unreached:
            self._mark(name, False)
        for name, flag in zip(notes.flagged, flags, strict=True):
            # Under `vmap` or `scan` there is one for each term.
            self._mark(name, flag.any() if flag.ndim else flag)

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
        return Grads, (dict(self),), self.unreached or None

    def __setstate__(self, unreached: list[Any]) -> None:
        for name in unreached:
            self._mark(name, False)

    def __copy__(self) -> "Grads":
        return Grads(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grads":
        copies = ((name, copy.deepcopy(g, memo)) for name, g in self.items())
        twin = linked(copies, self._names.items())
        twin._marks.update(self._marks)
        return twin


@contextmanager
def marked_anew(marked: Sequence[tuple[Grads, list[Any]]]) -> Iterator[None]:
    """Inside a trace, tie the marks on these names to the trace's inputs, as its signature does.

    An older mark would be captured, and a replay would compare other gradients with its value.
    """
    before = [grads._marks for grads, _ in marked]
    try:
        for grads, names in marked:
            grads._marks = {}
            for name in names:
                grads._mark(name, False)
        yield
    finally:
        for (grads, _), marks in zip(marked, before, strict=True):
            grads._marks = marks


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
