"""Modules that only hold others. Unlike a plain list or dict, they can be frozen or saved."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, overload

from burnish._errors import ArgumentError, IndexOutOfRange
from burnish._trees import _names
from burnish.nn._module import Module

__all__ = ["ModuleDict", "ModuleList"]

_Named = Mapping[str, Module] | Iterable[tuple[str, Module]]


def _wraps_module(layer: object) -> bool:
    return callable(layer) and any(isinstance(held.item, Module) for held in _names.walk(layer))


def checked(op: str, layer: object) -> Module:
    """Return `layer`, which must be a module, or one under a transform."""
    if isinstance(layer, Module) or _wraps_module(layer):
        return layer  # type: ignore[return-value]
    if isinstance(layer, type):
        got = f"the class {layer.__name__}; call it to make a layer"
    elif op == "Sequential" and isinstance(layer, list | tuple):
        got = f"a {type(layer).__name__}; write Sequential(*layers)"
    elif callable(layer):
        got = "a function; use its layer, such as nn.Tanh(), or call it in a module's forward"
    else:
        got = type(layer).__name__
    raise TypeError(f"{op}: expected a Module, got {got}")


class Container(Module):
    """A module whose layers are its attributes, in the order in which they were set."""

    # The names of the layers that are no modules themselves, such as `bn.checkpoint(layer)`.
    _wrapped: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self._layers())

    def __setattr__(self, name: str, value: Any) -> None:
        is_function = callable(value) and not isinstance(value, Module)
        if is_function and isinstance(vars(self).get(name), Module):
            self._wrapped |= {name}
        elif not is_function and name in self._wrapped:
            self._wrapped -= {name}
        super().__setattr__(name, value)

    def _layers(self) -> dict[str, Module]:
        wrapped = self._wrapped
        return {k: x for k, x in vars(self).items() if isinstance(x, Module) or k in wrapped}

    def _put(self, name: str, layer: Module) -> None:
        setattr(self, name, layer)
        if not isinstance(layer, Module):
            self._wrapped |= {name}

    def _name_at(self, index: int) -> str:
        names, index = list(self._layers()), operator.index(index)
        if not -len(names) <= index < len(names):
            raise IndexOutOfRange(
                type(self).__name__,
                f"index {index} is outside its {len(names)} layers",
                {"index": index, "size": len(names)},
            )
        return names[index]

    def _add(self, name: str, layer: object) -> None:
        op = type(self).__name__
        if hasattr(self, name):
            raise ArgumentError(op, f"the name {name!r} is taken; choose another", {"name": name})
        self._put(name, checked(op, layer))


class ModuleList(Container):
    """A list of modules, named "0", "1" and so on.

    >>> layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    >>> layers.insert(0, nn.ReLU())
    >>> len(layers), list(layers.parameters())
    (3, ['1.weight', '2.weight'])
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self._replace(() if modules is None else modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._layers().values())

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> ModuleList: ...
    def __getitem__(self, index: int | slice) -> Module:
        if not isinstance(index, slice):
            return self._layers()[self._name_at(index)]
        part = ModuleList(list(self)[index])
        part.training = self.training
        return part

    def __setitem__(self, index: Any, module: Any) -> None:
        layers = list(self)
        layers[self._position(index)] = module
        self._replace(layers)

    def __delitem__(self, index: int | slice) -> None:
        layers = list(self)
        del layers[self._position(index)]
        self._replace(layers)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])

    def __iadd__(self, other: Iterable[Module]) -> Self:
        return self.extend(other)

    def append(self, module: Module) -> Self:
        """Add a module at the end, and return this list.

        >>> len(nn.ModuleList().append(nn.ReLU()))
        1
        """
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end, and return this list.

        >>> len(nn.ModuleList().extend([nn.ReLU(), nn.Tanh()]))
        2
        """
        self._replace([*self, *modules])
        return self

    def insert(self, index: int, module: Module) -> None:
        """Put a module before the one at `index`, and number them all anew.

        >>> layers = nn.ModuleList([nn.ReLU()])
        >>> layers.insert(0, nn.Tanh())
        >>> list(layers)
        [Tanh(), ReLU()]
        """
        layers = list(self)
        layers.insert(max(-len(layers), min(operator.index(index), len(layers))), module)
        self._replace(layers)

    def _position(self, index: int | slice) -> Any:
        return index if isinstance(index, slice) else int(self._name_at(index))

    def _replace(self, modules: Iterable[Module]) -> None:
        layers = [checked("ModuleList", module) for module in modules]
        for name in list(self._layers())[len(layers) :]:
            delattr(self, name)
        for position, layer in enumerate(layers):
            self._put(str(position), layer)


class ModuleDict(Container):
    """Modules by name, in the order given.

    >>> heads = nn.ModuleDict({"left": nn.Linear(2, 1, bias=False), "right": nn.ReLU()})
    >>> heads["right"], list(heads.parameters())
    (ReLU(), ['left.weight'])
    """

    def __init__(self, modules: _Named | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers())

    def __contains__(self, name: object) -> bool:
        return name in self._layers()

    def __getitem__(self, name: str) -> Module:
        return self._layers()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        if not isinstance(name, str):
            raise TypeError(f"ModuleDict: a name must be a str, got {type(name).__name__}")
        if not name or "." in name:
            reason = f"expected a name without dots, got {name!r}"
            raise ArgumentError("ModuleDict", reason, {"name": name})
        if name in self:
            setattr(self, name, checked("ModuleDict", module))
        else:
            self._add(name, module)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def keys(self) -> KeysView[str]:
        """Return the names.

        >>> list(nn.ModuleDict({"a": nn.ReLU()}).keys())
        ['a']
        """
        return self._layers().keys()

    def values(self) -> ValuesView[Module]:
        """Return the modules.

        >>> list(nn.ModuleDict({"a": nn.ReLU()}).values())
        [ReLU()]
        """
        return self._layers().values()

    def items(self) -> ItemsView[str, Module]:
        """Return the pairs of a name and a module.

        >>> list(nn.ModuleDict({"a": nn.ReLU()}).items())
        [('a', ReLU())]
        """
        return self._layers().items()

    def update(self, modules: _Named | ModuleDict) -> None:
        """Add or replace modules, from a mapping or from pairs.

        >>> heads = nn.ModuleDict({"a": nn.ReLU()})
        >>> heads.update([("b", nn.Tanh())])
        >>> list(heads)
        ['a', 'b']
        """
        pairs = list(modules.items() if isinstance(modules, Mapping | ModuleDict) else modules)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise TypeError("ModuleDict: expected a dict of modules, or pairs of (name, module)")
        for name, module in pairs:
            self[name] = module
