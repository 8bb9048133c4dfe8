"""Guards: snapshots turned into a flat list of checks, which the core runs."""

import types
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from burnish import _core
from burnish._guards import known
from burnish._guards.atoms import atom_key, is_plain, same
from burnish._guards.reach import Reach
from burnish._guards.reads import ABSENT, Node, Origin, Read, describe, real_vars
from burnish._guards.scopes import Scopes

_Expectation = tuple[str, Any, int]
_Check = tuple[str, int, Any, list[_Expectation]]

_ANY: _Expectation = ("any", None, -1)


class Guards:
    """Checks that all which a traced function read is as it was. They keep no model alive."""

    def __init__(self, plan: "GuardPlan") -> None:
        self._checks = _core.Checks(plan.checks, plan.slots)
        self._list, self._places, self._owners = plan.checks, plan.places, plan.owners
        self._references = plan.references

    def hold(self, function: object, leaves: Sequence[object]) -> bool:
        """Return whether nothing has changed."""
        return self._checks.first_failure([function, *leaves]) is None

    def mismatch(self, function: object, leaves: Sequence[object]) -> str | None:
        """Say what has changed, if anything has."""
        failed = self._checks.first_failure([function, *leaves])
        if failed is None:
            return None
        place = self._places[failed]
        if failed in self._owners and (owner := self._owners[failed][0]()) is not None:
            _, _, keys, expectations = self._list[failed]
            now, then = dict(real_vars(owner)), dict(zip(keys, expectations, strict=True))
            for key in then | now:
                if key not in now or key not in then or not _holds(then[key], now[key]):
                    place = f"the attribute {self._owners[failed][1]}.{key}"
                    break
        return f"{place} changed"

    def referents(self) -> Iterator[object]:
        """Yield the objects that are held weakly. Once one has died, the guards never hold."""
        return (found for each in self._references if (found := each()) is not None)


def _holds(expectation: _Expectation, value: object) -> bool:
    test, expected, _ = expectation
    return test == "any" or same(expected() if test == "weak" else expected, value)


class GuardPlan:
    """The checks for a finished proof, in an order in which each finds its object in a slot."""

    def __init__(
        self, roots: list[Any], constants: list[Any], reach: Reach, scopes: Scopes
    ) -> None:
        self.checks: list[_Check] = []
        self.slots = len(roots)
        # The words for each check, and the owner, with its name, of each dict of attributes.
        self.places: list[str] = []
        self.owners: dict[int, tuple[weakref.ref[Any], str]] = {}
        self.references: list[weakref.ref[Any]] = []
        self.pinned: set[int] = set()
        self._nodes = reach.nodes
        self._met: dict[int, weakref.ref[Any] | None] = {}
        self._queue: list[tuple[Node, int]] = []
        # Checks of values that the last check has stored.
        self._after: list[tuple[_Check, Origin]] = []
        self._paths = Counter(map(id, roots))
        for node in (*reach.nodes.values(), *scopes.namespaces.values()):
            for read in node.reads.values():
                self._paths.update(map(id, read.values))

        for slot, root in enumerate(roots):
            origin = "an argument" if slot else "the function"
            self._emit("self", slot, None, [self._expect(root, origin)], origin)
        for constant in constants:
            self._emit("constant", 0, constant, [self._expect(constant, "a module")], "a module")
        for node in scopes.namespaces.values():
            self._queue.append((node, self._namespace(node, reach.functions_by_globals)))
        # The queue grows meanwhile.
        for node, slot in self._queue:
            for read in node.reads.values():
                self._read(node, slot, read)

    def _slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _emit(
        self, how: str, slot: int, key: Any, tests: list[_Expectation], origin: Origin
    ) -> None:
        after, self._after = self._after, []
        for check, place in [((how, slot, key, tests), origin), *after]:
            self.checks.append(check)
            self.places.append(describe(place))

    def _fetch(self, how: str, slot: int, key: Any, origin: Origin) -> int:
        """Read one value into a new slot."""
        store = self._slot()
        self._emit(how, slot, key, [("any", None, store)], origin)
        return store

    def _namespace(self, node: Node, functions: dict[int, types.FunctionType]) -> int:
        function = functions.get(id(node.target))
        if function is None or known.module_name(node.target):
            return self._fetch("constant", 0, node.target, "a module")
        # The globals of `exec` or a notebook's cell may hold a model, and may be dropped.
        slot = self._fetch("weak", 0, weakref.ref(function), "a function")
        return self._fetch("attribute", slot, "__globals__", "a function")

    def _read(self, node: Node, slot: int, read: Read) -> None:
        is_single = read.how not in ("items", "elements")
        if is_single and not read.uses[0]:
            return
        origin = (node, read, None)
        if read.via is not None:
            how, key = ("vars", None) if read.via is real_vars else ("call", read.via)
            slot = self._fetch(how, slot, key, origin)
        tests = [self._expect_at(node, read, at) for at in range(len(read.values))]
        if read.via is real_vars and (reference := self._met.get(id(node.target))):
            self.owners[len(self.checks)] = reference, describe(origin).rpartition(" ")[2]
        self._emit(read.how, slot, read.keys if read.how == "items" else read.key, tests, origin)

    def _expect_at(self, node: Node, read: Read, at: int) -> _Expectation:
        if not read.uses[at]:
            return _ANY
        value, origin = read.values[at], (node, read, read.keys[at] if read.keys else None)
        if read.is_loose(at):
            return self._by("type", None, ("is", type(value), -1), origin)
        return self._expect(value, origin)

    def _expect(self, value: Any, origin: Origin) -> _Expectation:
        node = self._nodes.get(id(value))
        if node is None:
            if value is ABSENT:
                return "absent", None, -1
            if is_plain(value) or (type(value) is tuple and all(map(is_plain, value))):
                return "equal", value, -1
            return self._by("call", atom_key, ("equal", atom_key(value), -1), origin)

        is_first = id(value) not in self._met
        if is_first:
            self._met[id(value)] = reference = self._reference(node)
            self.references += [reference] if reference else []
        reference = self._met[id(value)]
        is_exact = reference is not None or node.hold == "strong"
        store = self._slot() if not is_exact or (is_first and node.reads) else -1
        if is_first and node.reads:
            self._queue.append((node, store))
        if is_exact:
            self.pinned.add(id(value))
            return ("weak", reference, store) if reference else ("is", value, store)

        # A list or a dict has no weak reference. Another one can take its address only once it is
        # gone, and has to pass the same checks.
        if node.hold == "identity" or self._paths[id(value)] > 1:
            self.pinned.add(id(value))
            self._after.append((("id", store, id(value), []), origin))
        if is_first:
            kind = ("weak", weakref.ref(type(value)), -1)
            self._after.append((("type", store, None, [kind]), origin))
        return "any", None, store

    def _by(self, how: str, key: Any, test: _Expectation, origin: Origin) -> _Expectation:
        store = self._slot()
        self._after.append(((how, store, key, [test]), origin))
        return "any", None, store

    @staticmethod
    def _reference(node: Node) -> "weakref.ref[Any] | None":
        if node.hold != "identity":
            return None
        try:
            return weakref.ref(node.target)
        except TypeError:
            return None
