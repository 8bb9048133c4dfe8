"""A chain of modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self, overload

from burnish.nn._containers import Container, checked
from burnish.nn._module import Module

__all__ = ["Sequential"]


class Sequential(Container):
    """Modules that run in order, each on the output of the one before.

    They are named "0", "1" and so on, or by the keys of a single dict argument. A slice shares
    its layers with the original and keeps their names.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> model(bn.ones((5, 4))).shape, model[:2](bn.ones((5, 4))).shape
    ((5, 2), (5, 8))
    """

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self._add(name, layer)
        else:
            for position, item in enumerate(layers):
                self._add(str(position), item)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input

    def append(self, module: Module) -> Self:
        """Add a module at the end, and return this chain.

        >>> len(nn.Sequential(nn.Linear(2, 2)).append(nn.ReLU()))
        2
        """
        # A slice keeps its names, so the next position may be taken.
        taken = [int(name) + 1 for name in self._layers() if name.isdecimal()]
        self._add(str(max([len(self), *taken])), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter(self._layers().values())

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Module:
        if not isinstance(index, slice):
            return self._layers()[self._name_at(index)]
        part = Sequential(dict(list(self._layers().items())[index]))
        part.training = self.training
        if self._schema and len(part) and part[0] is self[0]:
            from burnish.data._schema import of_inputs

            # The first layers read the same columns, but give no scores of the labels.
            part._schema = self._schema if len(part) == len(self) else of_inputs(self._schema)
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, self._name_at(index), checked("Sequential", module))
