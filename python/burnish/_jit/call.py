"""The arguments of one call of a compiled function."""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from burnish import _core, _grads, _tree
from burnish._core import Tensor
from burnish._errors import TraceError
from burnish._guards import atom_key

_T = TypeVar("_T")
_BUILT_IN = frozenset({tuple, list, dict, type(None)})


class Call:
    """Arguments as the function gets them: its own objects, but with tensors for NumPy arrays."""

    __slots__ = ("_arrays", "_copies", "_device", "args", "inputs", "kwargs", "leaves", "structure")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        # By id: each array, its tensor, and that tensor's first value.
        self._arrays: dict[int, tuple[npt.NDArray[Any], Tensor, Tensor]] = {}
        # Each container that holds an array, its copy, and what the copy held at first.
        self._copies: list[tuple[Any, Any, tuple[Any, ...]]] = []
        self.leaves, self.structure = self.flattened()
        # A parameter has to stay itself, for gradients and optimizers to know it. So it is guarded
        # as an object, and the trace captures it like any other handle.
        self.inputs = [x for x in self.leaves if type(x) is Tensor]
        if len(self.inputs) < len(self.leaves) and any(map(_is_array, self.leaves)):
            # Arrays go beside the first tensor that is passed, if any is.
            self._device = next((x.device for x in self.leaves if isinstance(x, Tensor)), None)
            self.args = tuple(map(self._converted, args))
            self.kwargs = {name: self._converted(value) for name, value in kwargs.items()}
            self.leaves, self.structure = self.flattened()
            self.inputs = [x for x in self.leaves if type(x) is Tensor]

    def flattened(self) -> tuple[list[Any], _tree.Structure]:
        """Return the leaves and the structure as they are now. Without containers there is none."""
        if not self.kwargs and all([type(x) in _LEAVES for x in self.args]):
            return list(self.args), None
        return _tree.flatten((self.args, self.kwargs))

    def signature(self) -> tuple[Hashable, Hashable, list[Any]]:
        """Return a key for all but the numbers, one for those, and the objects that need guards."""
        keys: list[Hashable] = [self.structure, _core.hash_types(self.inputs)]
        numbers, objects = [], []
        for leaf in (*self.leaves, *labels(self.structure)):
            kind: Any = type(leaf)
            if kind is Tensor and len(keys) - 2 < len(self.leaves):
                keys.append(None)
            elif (key := atom_key(leaf)) is None:
                keys.append(id(kind))
                objects.append(leaf)
            elif kind is float or kind is int or isinstance(leaf, np.number):
                keys.append(id(kind))
                numbers.append(key)
            else:
                keys.append((key,))
        return tuple(keys), tuple(numbers), objects

    def trace(self, run: Callable[[], _T]) -> tuple[_core.Recording, _T]:
        """Trace `run`, which calls the function with these arguments."""
        held = containers((self.args, self.kwargs)) if self.structure else ()
        marked = [(x, x.unreached) for x in held if type(x) is _grads.Grads and x._marks]

        def traced() -> _T:
            with _grads.marked_anew(marked):
                return run()

        return _core.trace(traced, self.inputs)

    def has_changed(self) -> bool:
        """Return whether the function has changed a container that it was passed."""
        leaves, structure = self.flattened()
        return structure != self.structure or not all(map(operator.is_, leaves, self.leaves))

    def _converted(self, node: Any) -> Any:
        if _is_array(node):
            if id(node) not in self._arrays:
                tensor = _core.asarray(node, device=self._device)
                self._arrays[id(node)] = node, tensor, tensor.copy()
            return self._arrays[id(node)][1]
        if (parts := _tree.split(node)) is None:
            return node
        keys, extra, children = parts[0], parts[1], list(parts[2])
        new = [self._converted(child) for child in children]
        if all(map(operator.is_, new, children)):
            return node
        copy = _tree.unflatten(_tree.Branch(type(node), keys, extra, (None,) * len(new)), new)
        self._copies.append((node, copy, (*(keys or ()), *new)))
        return copy

    def write_back(self) -> None:
        """Give the caller's arrays and containers what the function has done to their copies."""
        if not self._arrays:
            return
        originals = {id(tensor): array for array, tensor, _ in self._arrays.values()}
        originals |= {id(copy): node for node, copy, _ in self._copies}
        for node, copy, before in self._copies:
            keys, _, children = _tree.split(copy) or ((), None, ())
            now = (*(keys or ()), *children)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                _refill(node, keys, [originals.get(id(child), child) for child in children])
        for array, tensor, before in self._arrays.values():
            if not _core.same_value(tensor, before):
                if not array.flags.writeable:
                    reason = "the function writes to a NumPy argument that is read-only"
                    raise TraceError("jit", f"{reason}; pass a copy, or write x = x + y for x += y")
                array[...] = tensor.numpy()


_LEAVES = frozenset({Tensor, np.ndarray, int, float, bool, str})


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray)


def _refill(node: Any, keys: tuple[Any, ...] | None, children: list[Any]) -> None:
    if keys is None:
        node[:] = children
    elif isinstance(node, dict):
        node.clear()
        node.update(zip(keys, children, strict=True))
    else:
        for name in set(getattr(node, "__dict__", ())).difference(keys):
            object.__delattr__(node, name)
        for name, child in zip(keys, children, strict=True):
            object.__setattr__(node, name, child)


def labels(structure: _tree.Structure) -> Iterator[Any]:
    """Yield what a structure holds that its own `==` does not vouch for.

    Keys such as 2 and 2.0 are equal, and a class or a default factory has attributes and code.
    """
    if structure is None:
        return
    if structure.kind not in _BUILT_IN:
        yield structure.kind
        if callable(structure.extra):
            yield structure.extra
    if structure.keys:
        yield from [key for key in structure.keys if type(key) is not str]
    for child in structure.children:
        if child is not None:
            yield from labels(child)


def containers(tree: Any) -> Iterator[Any]:
    """Yield each container in `tree` that can be changed."""
    if (parts := _tree.split(tree)) is not None:
        if tree is not None and not isinstance(tree, tuple):
            yield tree
        for child in parts[2]:
            yield from containers(child)
