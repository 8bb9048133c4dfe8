"""Everything that the code which has run so far could get at, snapshotted before it could."""

import types
from collections.abc import Hashable, Iterable
from typing import Any

from burnish._core import Tensor
from burnish._guards import known
from burnish._guards.atoms import atom_key, is_plain
from burnish._guards.layouts import Layout, layout_of, of_class
from burnish._guards.reads import ABSENT, NAMED, Node, Origin, Read

_Place = tuple[Node, Read, int]


class Reach:
    """The objects that some roots lead to, through the attributes that code has named.

    It keeps the books. What leads from one object to others is in `objects.py`.
    """

    def __init__(self, *, is_proving: bool) -> None:
        # Without a proof, only effects are looked for.
        self.is_proving = is_proving
        self.unproved: str | None = None
        self.nodes: dict[int, Node] = {}
        # The nodes that are new, or that can be used in a new way.
        self.pending: list[Node] = []
        self.names: set[str] = set(known.NATIVE_NAMES)
        # The code that has run, and the functions whose code has not, by the code's id.
        self.has_run: dict[int, types.CodeType] = {}
        self.not_run: dict[int, list[Node]] = {}
        # Each generator and iterator, with its position.
        self.generators: dict[Node, Hashable] = {}
        self.iterators: dict[Node, Hashable] = {}
        self.suspended: dict[types.FrameType, Node] = {}
        self.cycles: list[Node] = []
        # The Python modules that code holds as values, so that any name may be read from them.
        self.loose_modules: dict[Node, set[str]] = {}
        # A function for each set of globals, through which a guard can find them.
        self.functions_by_globals: dict[int, types.FunctionType] = {}
        self.array_bytes = 0
        # Whether to notice writes to memory that is too large for a snapshot.
        self.has_checksums = False
        # The attributes that no code has named yet, by their names and by their owners' ids.
        self._unnamed: dict[str, list[_Place]] = {}
        self._unnamed_of: dict[int, list[_Place]] = {}
        # Those that `open_all` leaves alone, by their names.
        self._unspelled: dict[str, list[_Place]] = {}
        self._opened: dict[int, object] = {}
        self._is_all_open = False
        self._layouts: dict[int, tuple[type, Layout]] = {}
        self._natives: dict[int, bool] = {}

    def doubt(self, reason: str) -> None:
        self.unproved = self.unproved or reason

    def layout(self, cls: type) -> Layout:
        if id(cls) not in self._layouts:
            self._layouts[id(cls)] = cls, layout_of(cls, self._natives)
        return self._layouts[id(cls)][1]

    def add(self, value: Any, origin: Origin, use: int = NAMED, is_foreign: bool = False) -> None:
        """Note a way to `value`, and how it can be used by that way."""
        node = self.nodes.get(id(value))
        if node is None:
            is_atom = type(value) is not Tensor and (is_plain(value) or atom_key(value) is not None)
            if is_atom or value is ABSENT:
                return
            node = self.nodes[id(value)] = Node(value, origin, is_foreign)
        elif node.use | use == node.use:
            return
        node.use |= use
        if type(value) is not Tensor:
            self.pending.append(node)

    def follow(self, node: Node, read: Read, at: int = 0, use: int = NAMED) -> None:
        if read.uses[at] | use != read.uses[at]:
            read.uses[at] |= use
            key = read.keys[at] if read.keys else None
            self.add(read.values[at], (node, read, key), use, node.is_foreign)

    def follow_if_named(self, node: Node, read: Read, at: int, name: str) -> None:
        """Follow an attribute, at once or else when some code names it."""
        if name in self.names or self.is_open(node.target):
            self.follow(node, read, at)
        else:
            self._unnamed.setdefault(name, []).append(place := (node, read, at))
            self._unnamed_of.setdefault(id(node.target), []).append(place)

    def follow_if_spelled(self, node: Node, read: Read, at: int, name: str) -> None:
        """Follow an attribute once some code names it, or opens its very owner."""
        if name in self.names or id(node.target) in self._opened:
            self.follow(node, read, at)
        else:
            self._unspelled.setdefault(name, []).append(place := (node, read, at))
            self._unnamed_of.setdefault(id(node.target), []).append(place)

    def name(self, names: Iterable[str]) -> None:
        """Follow these attributes, of the objects so far and of those to come."""
        for name in sorted(set(names) - self.names):
            self.names.add(name)
            for place in (*self._unnamed.pop(name, ()), *self._unspelled.pop(name, ())):
                self.follow(*place)

    def open_all(self) -> None:
        """Follow every attribute of every object."""
        self._is_all_open = True
        while self._unnamed:
            for place in self._unnamed.popitem()[1]:
                self.follow(*place)

    def open(self, value: Any) -> None:
        """Follow every attribute of one object, or of all if it is `ABSENT`, and so unknown."""
        kind, node = type(value), self.nodes.get(id(value))
        # A copy has the attributes of an original that cannot be told, and a method its function's.
        is_copy = node is None and "__reduce_ex__" in self.names and kind is not Tensor
        if value is ABSENT or is_copy or kind is types.MethodType or kind is super:
            self.open_all()
        elif id(value) not in self._opened:
            if node is not None:
                self.add(value, node.origin)
            inherited = of_class(value, "__mro__") if issubclass(kind, type) else ()
            for each in (value, *inherited, *of_class(kind, "__mro__")):
                # Holding a fresh tensor would hide that it is a temporary.
                if type(each) is not Tensor:
                    self._opened[id(each)] = each
                for place in self._unnamed_of.pop(id(each), ()):
                    self.follow(*place)

    def is_open(self, value: object) -> bool:
        return self._is_all_open or id(value) in self._opened
