"""Tracing a call under a watch, and replaying it for later calls."""

import weakref
from collections.abc import Callable
from typing import Any

from burnish import _core, _grads, _tree
from burnish._core import Tensor
from burnish._guards import Watch, atom_key
from burnish._jit.call import Call, containers, labels


def with_snapshots(result: Any) -> tuple[Any, bool]:
    """Return `result` with a copy of each older tensor that the call assigns to, and if any was.

    A later call assigns to it again, and a result has to survive that.
    """
    leaves, structure = _tree.flatten(result, flags=True)
    copies = {id(x): x.copy() for x in leaves if type(x) is Tensor and _core.is_assigned(x)}
    if copies:
        result = _tree.unflatten(structure, [copies.get(id(x), x) for x in leaves])
    return result, bool(copies)


class Proof:
    """One call, traced. Either it has an `obstacle`, or it can become a `Replay`."""

    def __init__(self, function: Callable[..., Any], call: Call, objects: list[Any]) -> None:
        self.call, self.watch = call, Watch(function, objects)
        args, kwargs = call.args, call.kwargs

        def traced() -> tuple[Any, bool]:
            with self.watch:
                result = function(*args, **kwargs)
            result, has_snapshots = with_snapshots(result)
            # Whether a gradient is reached can only be worked out while the trace is open.
            self.leaves, self.structure = _tree.flatten(result, flags=True)
            self._changes_arguments = call.has_changed()
            return result, has_snapshots

        with _grads.noting_keys() as self.gradient_keys:
            self.recording, (self.result, self.has_snapshots) = call.trace(traced)
        # A `Grads` that is returned names its tensors too.
        self.gradient_keys.update(_tree.gradient_keys(self.structure))
        made = (x for x in self.leaves if type(x) is Tensor and self.recording.has_made(x))
        self.made = list({id(x): x for x in made}.values())
        self.obstacle = self._find_obstacle()

    def _find_obstacle(self) -> str | None:
        call, reached = self.call, self.watch.reached
        if self.watch.unproved:
            return self.watch.unproved
        if self._changes_arguments:
            return "it changes a list, dict or dataclass that it is passed"
        known = {*map(id, self.made), *map(id, call.inputs)}
        named = [x for x in labels(self.structure) if not isinstance(x, type)]
        for leaf in [x for x in self.leaves if id(x) not in known] + named:
            if atom_key(leaf) is None and not reached(leaf):
                return f"it returns a new {type(leaf).__name__}, which only its Python can make"
        passed = {*map(id, containers(call.args)), *map(id, containers(call.kwargs))}
        for container in containers(self.result):
            if id(container) in passed or reached(container):
                return f"it returns a {type(container).__name__} that it has not made"
        return self.recording.obstacle(self.made)


class Replay:
    """A program, its guards on Python objects, and the shape of its result."""

    def __init__(self, proof: Proof, programs: _core.Programs, *, at_once: bool) -> None:
        inputs, self.guards = proof.call.inputs, proof.watch.guards()
        # The function may reach an argument by itself too, and a `Grads` knows tensors by identity.
        pinned = [
            proof.watch.reached(x) or _core.gradient_key(x) in proof.gradient_keys for x in inputs
        ]
        self.program = proof.recording.replay(programs, proof.made, pinned, at_once)
        self.nbytes, self.last_used = self.program.nbytes, 0
        # For each leaf of the result: its place among the outputs and the inputs, or its getter.
        places = {id(x): at for at, x in enumerate([*proof.made, *inputs])}
        self._leaves = [places[id(x)] if id(x) in places else _getter(x) for x in proof.leaves]
        self._structure = proof.structure
        self.referents = [x for x, is_pinned in zip(inputs, pinned, strict=True) if is_pinned]
        self.referents += self.guards.referents()

    def expire_with_referents(self, forget: Callable[[Any], None]) -> None:
        """Have `forget` called when an object dies without which no later call could match."""
        self.referents = [weakref.ref(referent, forget) for referent in self.referents]

    def result(self, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
        tensors = outputs + inputs
        leaves = [tensors[x] if isinstance(x, int) else x() for x in self._leaves]
        return leaves[0] if self._structure is None else _tree.unflatten(self._structure, leaves)


def _getter(leaf: Any) -> Callable[[], Any]:
    """Hold an object weakly if it allows that. While the guards hold, it is alive."""
    if atom_key(leaf) is None and type(leaf).__weakrefoffset__:
        return weakref.ref(leaf)
    return lambda: leaf
