"""The arguments of one call of a compiled function."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError
from burnish._grads import Grads, marked_anew
from burnish._guards.atoms import atom_key, is_plain
from burnish._jit.caught import uncaught
from burnish._trees import _tree

_R = TypeVar("_R")
# The NumPy arrays that a function has been seen to reach by itself, by id.
HostArrays: TypeAlias = weakref.WeakValueDictionary[int, npt.NDArray[Any]]
# The kind of a call, which starts with the key of its tensors' types, and its numbers.
Signature: TypeAlias = tuple[tuple[Any, ...], Hashable]
# By id: each array and its tensor.
_Converted: TypeAlias = dict[int, tuple[npt.NDArray[Any], Tensor]]

# In the form of a flat call, these stand for a tensor or an array, and for a model or an optimizer.
INPUT, SEALED = object(), object()


class Call:
    """Arguments, taken apart in one pass, since each replay pays for that.

    A plain NumPy array becomes a tensor. A subclass, such as a masked array, has arithmetic of its
    own, and so stays an object.
    """

    __slots__ = (
        "_args",
        "_arrays",
        "_copies",
        "_keys",
        "_kwargs",
        "_marked",
        "_numbers",
        "_written",
        "containers",
        "inputs",
        "objects",
        "reached",
    )

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], reached: HostArrays | None = None
    ) -> None:
        self._args, self._kwargs, self.reached = args, kwargs, reached
        # All that tells one kind of call from another, but for the types of its tensors.
        self._keys: list[Hashable] = [*kwargs]
        self._numbers: list[Hashable] = []
        # A parameter has to stay itself, for gradients and optimizers to know it. So it is one of
        # the objects, which need guards, and the trace captures it like any other handle.
        self.inputs: list[Any] = []
        self.objects: list[Any] = []
        self.containers: list[Any] = []
        self._arrays: _Converted | None = None
        # Each `Grads` that may have unreached entries.
        self._marked: tuple[Grads, ...] = ()
        self._scan((*args, *kwargs.values()) if kwargs else args, 0)
        if len(self.containers) > 1 and len({*map(id, self.containers)}) < len(self.containers):
            first: dict[int, int] = {}
            self._keys.append(tuple(first.setdefault(id(x), len(first)) for x in self.containers))
        if self._arrays is not None:
            self._arrays = convert_arrays(self.inputs, self.objects)
            # Each container that holds an array, its copy, and what the copy held at first.
            self._copies: dict[int, tuple[Any, Any, tuple[Any, ...]]] = {}
            self._written: list[tuple[npt.NDArray[Any], Tensor]] = []

    def _scan(self, nodes: Iterable[Any], depth: int) -> None:
        keys, inputs = self._keys, self.inputs
        for node in nodes:
            kind = type(node)
            if kind is Tensor:
                keys.append(None)
                inputs.append(node)
            elif kind is np.ndarray or kind is np.memmap:
                keys.append(None)
                inputs.append(node)
                self._arrays = {}
            elif kind is float or kind is int or isinstance(node, np.number):
                keys.append(id(kind))
                self._numbers.append(atom_key(node))
                if self._numbers[-1] is None:
                    self.objects.append(node)
            elif node is None or _tree.is_sealed(kind) or (parts := _tree.split(node)) is None:
                self._label(node)
            elif depth == _tree.MAX_DEPTH:
                reason = f"containers nest deeper than {_tree.MAX_DEPTH}, or in a circle"
                raise ArgumentError("jit", reason)
            else:
                names, extra, children = parts
                keys += id(kind), len(node if names is None else names)
                if kind is not tuple:
                    self._enter(node, extra)
                for name in names or ():
                    # Keys such as 2 and 2.0 are equal.
                    keys.append(name) if type(name) is str else self._label(name)
                self._scan(children, depth + 1)

    def _enter(self, node: Any, extra: Any) -> None:
        """Note what a container has besides its keys and its children."""
        kind = type(node)
        if not isinstance(node, tuple):
            self.containers.append(node)
        if kind is Grads:
            self._keys.append(extra)
            if node._marks:
                self._marked += (node,)
        elif kind is not list and kind is not dict:
            # A class or a default factory has attributes and code.
            self.objects.append(kind)
            self._label(extra)
            if _tree.has_own_attributes(node):
                self._label(node)

    def _label(self, value: Any) -> None:
        if (key := atom_key(value)) is None:
            self._keys.append(id(type(value)))
            self.objects.append(value)
        else:
            self._keys.append((key,))

    def flat_form(self) -> tuple[Any, ...] | None:
        """Return `INPUT`, `SEALED` or the atom for each argument, if all are such, by position."""
        form = []
        for arg in self._args:
            if (kind := type(arg)) is Tensor or kind is np.ndarray:
                form.append(INPUT)
            elif _tree.is_sealed(kind):
                form.append(SEALED)
            elif kind is not tuple and is_plain(arg):
                form.append(arg)
            else:
                return None
        return None if self._kwargs else tuple(form)

    def signature(self, axes: _core.FreeAxes) -> Signature:
        """Return a key for the kind of call, and one for its numbers."""
        kind = axes.key(self.inputs), *self._keys
        for grads in self._marked:
            kind += (tuple(grads.unreached),)
        return kind, tuple(self._numbers)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the caller's own objects, but for copies of the containers that hold arrays."""
        if self._arrays is None:
            return self._args, self._kwargs
        kwargs = {name: self._converted(value) for name, value in self._kwargs.items()}
        return tuple(map(self._converted, self._args)), kwargs

    def _converted(self, node: Any) -> Any:
        if known := (self._arrays or {}).get(id(node)) or self._copies.get(id(node)):
            return known[1]
        if (parts := _tree.split(node)) is None:
            return node
        names, extra, children = parts[0], parts[1], list(parts[2])
        new = [self._converted(child) for child in children]
        if all(map(operator.is_, new, children)):
            return node
        copy = _tree.unflatten(_tree.Branch(type(node), names, extra, (None,) * len(new)), new)
        if type(node) is Grads:
            copy._marks.update(node._marks)
        self._copies[id(node)] = node, copy, (*(names or ()), *new)
        return copy

    def is_same(self, other: "Call") -> bool:
        """Return whether another holds the very same objects in the same places."""
        ours, theirs = ([*map(id, x.inputs + x.objects + x.containers)] for x in (self, other))
        return (self._keys, self._numbers, ours) == (other._keys, other._numbers, theirs)

    def trace(self, run: Callable[[], _R], free: Sequence[int] = ()) -> tuple[_core.Recording, _R]:
        """Trace `run`, which calls the function with `arguments`. Inputs may have `free` axes."""
        run = functools.partial(uncaught, run)
        if not self._marked:
            return _core.trace(run, self.inputs, free)
        given = self._marked if self._arrays is None else map(self._converted, self._marked)
        marked = [(grads, grads.unreached) for grads in given]
        return _core.trace(marked_anew(marked)(run), self.inputs, free)

    def run_plain(self, function: Callable[..., _R]) -> _R:
        """Call `function` with no trace of its own."""
        if self._arrays is None:
            return function(*self._args, **self._kwargs)
        before = [(x, x.copy()) for _, x in self._arrays.values()]
        args, kwargs = self.arguments()
        try:
            return function(*args, **kwargs)
        finally:
            self.claim(x for x, old in before if not _core.same_value(x, old))

    def claim(self, written: Iterable[Tensor]) -> None:
        """Check that the arrays behind any of these inputs can take their new values."""
        if self._arrays is None:
            return
        ids, pairs = {*map(id, written)}, self._arrays.values()
        claimed = [pair for pair in pairs if id(pair[1]) in ids]
        reached = list(self.reached.values()) if self.reached else ()
        for array, tensor in pairs if reached else ():
            if any(np.shares_memory(array, other) for other in reached) and (
                id(tensor) in ids or _core.untraced(functools.partial(_differs, array, tensor))
            ):
                reason = "the function writes to a NumPy argument that it also reaches by itself"
                raise TraceError("jit", f"{reason}; pass a copy, or keep the values in a tensor")
        for array, _ in claimed:
            if not array.flags.writeable:
                problem = "is read-only"
            elif any(other is not array and np.shares_memory(other, array) for other, _ in pairs):
                problem = "shares memory with another"
            else:
                continue
            reason = f"the function writes to a NumPy argument that {problem}"
            raise TraceError("jit", f"{reason}; pass a copy, or write x = x + y for x += y")
        self._written = claimed

    def check_copies(self, reached: set[int]) -> None:
        """Raise if a container and its copy have come apart, and the function has both, by id."""
        for node, copy, before in self._copies.values() if self._arrays is not None else ():
            if id(node) in reached and not (
                _is_same(_contents(copy), before)
                and _is_same([*map(self._converted, _contents(node))], before)
            ):
                reason = (
                    f"the function changes a {type(node).__name__} with NumPy arrays that it is "
                    "passed and also reaches by itself"
                )
                raise TraceError("jit", f"{reason}; keep tensors in it, or use one name for it")

    def write_back(self) -> None:
        """Give the caller's arrays and containers what the function has done to their copies."""
        if self._arrays is None:
            return
        if self._copies:
            originals = {id(tensor): array for array, tensor in self._arrays.values()}
            originals |= {id(copy): node for node, copy, _ in self._copies.values()}
            for node, copy, before in self._copies.values():
                if not _is_same(_contents(copy), before):
                    names, _, children = _tree.split(copy) or ((), None, ())
                    refill(node, names, [originals.get(id(child), child) for child in children])
        for array, tensor in self._written:
            array[...] = tensor.numpy()


def convert_arrays(inputs: list[Any], objects: list[Any]) -> _Converted:
    """Replace each array in `inputs` by a tensor, beside the first that is passed if any is."""
    arrays: _Converted = {}
    device = None
    for x in inputs + objects:
        if isinstance(x, Tensor):
            device = x.device
            break
    for at, x in enumerate(inputs):
        if type(x) is not Tensor:
            if (pair := arrays.get(id(x))) is None:
                pair = arrays[id(x)] = x, _core.asarray(x, device=device)
            inputs[at] = pair[1]
    return arrays


def _contents(container: Any) -> tuple[Any, ...]:
    names, _, children = _tree.split(container) or ((), None, ())
    return *(names or ()), *children


def _is_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _differs(array: npt.NDArray[Any], tensor: Tensor) -> bool:
    return _core.asarray(array, tensor.dtype, device="cpu").tobytes() != tensor.tobytes()


def refill(node: Any, names: tuple[Any, ...] | None, children: list[Any]) -> None:
    if names is None:
        node[:] = children
    elif isinstance(node, dict):
        node.clear()
        node.update(zip(names, children, strict=True))
    else:
        for name in set(getattr(node, "__dict__", ())).difference(names):
            object.__delattr__(node, name)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(node, name, child)
