"""Which modules and parameters belong to a model, and under which names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from burnish._errors import ArgumentError
from burnish._trees import _names
from burnish._trees._names import Held, Hold, is_part
from burnish.nn._parameter import Parameter

if TYPE_CHECKING:
    from burnish.nn._module import Module


class Members:
    """A model's parts, by the module that holds each.

    A part that is held directly has every such name, which is how parameters are tied. One that is
    held more loosely, as by a bound method, gets that name only if it has no other.
    """

    def __init__(self, root: Module) -> None:
        self._root = root
        self._found: dict[int, list[Held]] = {}
        self._kept: dict[int, list[Held]] = {}
        self._entered: dict[tuple[int, int], object] = {}
        self._named = self._reach(root, Hold.DIRECT)

    def children(self, module: Module) -> list[tuple[str, Module]]:
        return [(name, x) for name, x, _ in self._own(module) if not isinstance(x, Parameter)]

    def parameters(self, module: Module) -> list[tuple[str, Parameter]]:
        return [(name, x) for name, x, _ in self._own(module) if isinstance(x, Parameter)]

    def modules(self) -> list[tuple[str, Module]]:
        """Return the root and those inside it. A reference back to a parent is not followed."""
        modules = list(self._walk(self._root, "", ()))
        for prefix, module in modules:
            for name, item, hold in self._held(module):
                if hold is Hold.UNORDERED and self._is_missing(item, hold):
                    path = _names.join(prefix, name)
                    raise ArgumentError(
                        type(self._root).__name__,
                        f"{path!r} holds a {type(item).__name__} in a set or as a key, where it "
                        "has no name to be trained and saved under; keep it in a list, or as the "
                        "value of a dict",
                        {"name": path},
                    )
                if hold is Hold.HIDDEN and self._would_miss_training(module, name, item):
                    path = _names.join(prefix, name)
                    raise ArgumentError(
                        type(self._root).__name__,
                        f"{path!r} holds a {type(item).__name__} in a class, an iterator or an "
                        "attribute of a parameter, where it would not be trained or saved; keep it "
                        "in an attribute of the module too, or freeze it",
                        {"name": path},
                    )
        return modules

    def _would_miss_training(self, module: Module, name: str, part: object) -> bool:
        # A class may keep a register of its instances, and the module is then in it too.
        place = name.partition(".")[0]
        if any(x is module and at.partition(".")[0] == place for at, x, _ in self._held(module)):
            return False
        inside = self._reach(part, Hold.INDIRECT)
        return id(self._root) not in inside and any(
            isinstance(x, Parameter) and x._trainable and key not in self._named
            for key, x in inside.items()
        )

    def _walk(
        self, module: Module, name: str, above: tuple[int, ...]
    ) -> Iterator[tuple[str, Module]]:
        if id(module) not in above:
            yield name, module
            for key, child in self.children(module):
                yield from self._walk(child, _names.join(name, key), (*above, id(module)))

    def _held(self, module: Module) -> list[Held]:
        if id(module) not in self._found:
            roots = [vars(module), *[type(module)] * _names.is_users(type(module))]
            walks = (_names.walk(x, loosest=Hold.HIDDEN, seen=self._entered) for x in roots)
            self._found[id(module)] = [
                held for each in walks for held in each if is_part(held.item)
            ]
        return self._found[id(module)]

    def _own(self, module: Module) -> list[Held]:
        if id(module) not in self._kept:
            kept = self._kept[id(module)] = []
            for held in self._held(module):
                if held.hold is Hold.DIRECT:
                    kept.append(held)
                elif held.hold < Hold.UNORDERED and self._is_missing(held.item, held.hold):
                    kept.append(held)
                    self._named |= self._reach(held.item, Hold.DIRECT)
        return self._kept[id(module)]

    def _is_missing(self, part: object, hold: Hold) -> bool:
        """Whether a part has no name yet, and is not a parent that the root refers back to."""
        if id(part) in self._named:
            return False
        return hold is Hold.WRAPPED or id(self._root) not in self._reach(part, Hold.WRAPPED)

    def _reach(self, start: Any, loosest: Hold) -> dict[int, object]:
        """Return `start` and the parts that it holds no more loosely than so, by their ids."""
        ids, waiting = {}, [start]
        while waiting:
            if id(part := waiting.pop()) not in ids:
                ids[id(part)] = part
                if not isinstance(part, Parameter):
                    waiting += [held.item for held in self._held(part) if held.hold <= loosest]
        return ids
