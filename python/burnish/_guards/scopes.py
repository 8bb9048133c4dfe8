"""The globals, builtins and imports that running code names."""

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any

from burnish._base import _sizes
from burnish._guards import bytecode, known, objects
from burnish._guards.layouts import of_class
from burnish._guards.reach import Reach
from burnish._guards.reads import ABSENT, COMPARED, NAMED, Node, real_vars


class Scopes:
    """Feeds a `Reach` with what each new code object can get at."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        # By the id of each dict of globals, of which only single keys are read.
        self.namespaces: dict[int, Node] = {}
        # Objects that a module's `__getattr__` gives, and that no dict holds.
        self.constants: list[Any] = []
        # The attributes that untrusted code names.
        self._untrusted_names: set[str] = set()
        # The globals that have been given a stand-in for `type`.
        self._lent: list[dict[str, Any]] = []
        # By the id of a code object: its `Names.subjects`.
        self.subjects: dict[int, Sequence[tuple[str, tuple[str, ...]]]] = {}

    def enter(self, frame: types.FrameType, module: str, trust: known.Trust) -> None:
        """Snapshot all that the code of `frame` may use, before it starts."""
        code = frame.f_code
        objects.start(self._reach, code)
        if trust == "none":
            self._enter_untrusted(frame, module)
        elif module != known.SEARCH:
            self._reach.name(bytecode.spelled(code))
            if "getattr" in code.co_names and (trust == "burnish" or module == "dataclasses"):
                self._enter_reflective(code)
            if trust == "burnish" and self._reach.is_proving:
                self._enter_burnish(code, frame.f_globals, module)
        self.settle()

    def reflect(self, frame: types.FrameType, builtin: str) -> None:
        """Look at what `getattr`, `id` or the like, which is about to run, may be given."""
        code = frame.f_code
        variables = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        for name, (first, *rest) in self.subjects[id(code)]:
            if name != builtin:
                continue
            value = (frame.f_locals if first in variables else frame.f_globals).get(first, ABSENT)
            # A variable that has no value yet belongs to a later call.
            if value is ABSENT and first in variables:
                continue
            subject = functools.reduce(_stored, rest, value)
            if name != "id":
                self._reach.open(subject)
            elif (node := self._reach.nodes.get(id(subject))) is None or node.hold == "value":
                self._reach.doubt("it takes the id of an object that may differ from call to call")
        self.settle()

    def take_back(self) -> None:
        """Remove the stand-ins for `type`."""
        while self._lent:
            if (namespace := self._lent.pop()).get("type") is _sizes.FreeType:
                del namespace["type"]

    def settle(self) -> None:
        objects.settle(self._reach)
        while any([self._search(node) for node in [*self._reach.loose_modules]]):
            objects.settle(self._reach)

    def _enter_untrusted(self, frame: types.FrameType, module: str) -> None:
        reach, names = self._reach, bytecode.names_in(frame.f_code)
        if module == "logging":
            reach.doubt(f"it calls logging.{frame.f_code.co_qualname}, which keeps state")
            return
        reach.name(names.attributes)
        if names.subjects:
            self.subjects[id(frame.f_code)] = names.subjects
        self._untrusted_names |= names.attributes
        if names.computes_names or names.attributes & known.REFLECTIVE_NAMES:
            reach.open_all()
        for name in sorted(names.attributes & known.ESCAPES):
            reach.doubt(f"it uses {name}, which cannot be followed")
        for first, *rest in names.chains:
            namespace = frame.f_globals
            if type(namespace) is not dict:
                reach.doubt("its globals are not a plain dict")
            if self._look_up(namespace, first) is ABSENT:
                namespace = frame.f_builtins
                if first in names.harmless and type(namespace.get(first)) is type(len):
                    self._look_up(namespace, first)
                    continue
            self._follow_chain(namespace, [first, *rest])
        used = {chain[0] for chain in names.chains} if _sizes.may_be_free() else set()
        if "type" in used and used & {"int", "float"} and "type" not in frame.f_globals:
            self._lent.append(frame.f_globals)
            frame.f_globals["type"] = _sizes.FreeType
        for name, level in names.imports:
            package = str(frame.f_globals.get("__package__")).rsplit(".", max(level - 1, 0))[0]
            full = f"{package}.{name}".rstrip(".") if level else name
            # `import a.b` gives `a`, and `from a.b import c` looks in `a.b`.
            for each in {full, known.package_of(full)}:
                self._look_up(sys.modules, each, NAMED)

    def _enter_reflective(self, code: types.CodeType) -> None:
        """Note where trusted code reads by a computed name. It uses `vars` only to search."""
        names = bytecode.names_in(code)
        if "getattr" not in names.harmless:
            self._reach.open_all()
        elif subjects := [each for each in names.subjects if each[0] == "getattr"]:
            self.subjects[id(code)] = subjects

    def _enter_burnish(self, code: types.CodeType, namespace: dict[str, Any], module: str) -> None:
        found = [(module, namespace)]
        for name in code.co_names:
            if type(value := namespace.get(name)) is types.ModuleType:
                found.append((value.__name__, vars(value)))
        for owner, members in found:
            state = known.OWN_STATE.get(owner, {})
            # Users replace public functions, such as `functional.dropout`, that layers call.
            is_public = owner != module and owner.startswith("burnish.") and "._" not in owner
            for name in code.co_names if state or is_public else ():
                if name in state or (is_public and callable(members.get(name))):
                    self._look_up(members, name, NAMED if state.get(name) else COMPARED)

    def _look_up(self, namespace: dict[str, Any], name: str, use: int = COMPARED) -> Any:
        """Guard one entry, and return what it first held."""
        node = self.namespaces.get(id(namespace))
        if node is None:
            is_foreign = namespace is sys.modules or known.is_installed(namespace.get("__name__"))
            node = self.namespaces[id(namespace)] = Node(namespace, "globals", is_foreign)
            node.role = "modules" if namespace is sys.modules else "globals"
        read = node.read("key", name)
        self._reach.follow(node, read, use=use)
        return read.values[0]

    def _follow_chain(self, namespace: dict[str, Any], chain: list[str]) -> None:
        """Follow a dotted name through modules, without taking those to be used as values."""
        for at, name in enumerate(chain):
            if namespace is vars(sys) and name in ("stdout", "stderr", "modules"):
                # Printing is no effect, and every module is too much to follow.
                if name == "modules":
                    self._reach.doubt("it uses sys.modules, which cannot be followed")
                return
            value = self._look_up(namespace, name)
            if value is ABSENT and (value := self._lazy(namespace, name)) is not ABSENT:
                self.constants.append(value)
            goes_on = at + 1 < len(chain) and chain[at + 1] not in known.REFLECTIVE_NAMES
            if type(value) is not types.ModuleType or not goes_on:
                self._look_up(namespace, name, NAMED)
                self._reach.add(value, f"the global {name}")
                return
            namespace = vars(value)

    def _lazy(self, namespace: dict[str, Any], name: str) -> Any:
        """Return what a trusted module's `__getattr__` will give, whose work is not followed."""
        if "__getattr__" not in namespace:
            return ABSENT
        module = known.module_name(namespace)
        if known.trust_in(module) == "none":
            self._look_up(namespace, "__getattr__", NAMED)
            return ABSENT
        if name not in namespace.get("__all__", ()):
            return ABSENT
        value = namespace["__getattr__"](name)
        if name in namespace:
            # Importing a submodule has stored it, which is not the function's doing.
            del self.namespaces[id(namespace)].reads["key", name, None]
            self._look_up(namespace, name)
        return value

    def _search(self, node: Node) -> bool:
        """Look up new names in a module that is used as a value. Return whether there were any."""
        namespace = real_vars(node.target)
        module = str(namespace.get("__name__"))
        package = known.package_of(module)
        is_library = package in sys.stdlib_module_names or known.trust_in(module) != "none"
        names = self._untrusted_names if is_library else self._reach.names
        done = self._reach.loose_modules[node]
        if self._reach.is_open(node.target) and "" not in done:
            done.add("")
            if package not in known.OPEN_MODULES:
                self._reach.doubt(f"it may read any attribute of the module {module}")
                if module in ("random", "numpy.random"):
                    # Any of their functions leads to the generator, whose draws are then seen.
                    self._look_up(namespace, "random", NAMED)
            else:
                for name in [name for name in namespace if not name.startswith("_")]:
                    is_class = isinstance(namespace[name], type)
                    self._look_up(namespace, name, NAMED if is_class else COMPARED)
            return True
        new = names - done
        done |= new
        for name in sorted(new):
            self._follow_chain(namespace, [name])
        return bool(new)


def _stored(owner: object, name: str) -> Any:
    """Return an attribute if it is plainly in its owner's dict, without running any code."""
    kind = type(owner)
    members = [real_vars(each) for each in of_class(kind, "__mro__")]
    if not of_class(kind, "__dictoffset__") or issubclass(kind, type):
        return ABSENT
    overridden = (type(each.get("__getattribute__")) is types.FunctionType for each in members)
    if any(overridden) or any(name in each for each in members):
        return ABSENT
    return real_vars(owner).get(name, ABSENT)
