"""Tracing a call under a watch, and replaying it for later calls."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from burnish import _core, _grads
from burnish._base import _sizes
from burnish._core import Tensor
from burnish._errors import TraceError
from burnish._guards import Watch, atom_key
from burnish._guards.atoms import same
from burnish._jit.call import INPUT, SEALED, Call, convert_arrays, refill
from burnish._jit.caught import refuse_placeholders
from burnish._trees import _tree

# What `Replay.repeat` gives for a call that it leaves alone.
MISSED = object()


def with_snapshots(result: Any, call: Call) -> tuple[Any, bool]:
    """Return `result` with a copy of each older tensor that the call assigns to, and if any was.

    A later call assigns to it again, and a result has to survive that. What the call was passed
    stays itself, or `params = step(params)` would leave the model and the optimizer behind.
    """
    if result is None or (type(result) is Tensor and not _core.is_assigned(result)):
        return result, False
    leaves = _tree.flatten(result, flags=True)[0]
    refuse_placeholders("jit", [x for x in leaves if type(x) is str])
    state = [x for x in leaves if isinstance(x, Tensor) and _needs_snapshot(x)]
    if not state:
        return result, False
    passed = {*map(id, call.inputs + call.objects + _tree.flatten(call.arguments())[0])}
    copies = {id(x): x.copy() for x in state if id(x) not in passed}
    return _tree.replaced(result, [copies.get(id(x), x) for x in leaves]), bool(copies)


def _needs_snapshot(x: Tensor) -> bool:
    # `backward` knows a tensor by its identity.
    return _core.is_assigned(x) and not (type(x) is Tensor and x.requires_grad)


class Proof:
    """One call, traced. Unless it has an obstacle, it can become a `Replay`."""

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._function, self.call, self.watch = function, call, Watch(function, call.objects)

    def run(self, free: Sequence[int] = ()) -> None:
        """Trace the call. `free` has, for each input, a bit for each axis whose size may vary."""
        function, call = self._function, self.call
        self._arguments = args, kwargs = call.arguments()
        self._passed, self.watch.workers.arguments = Call(args, kwargs), call.inputs

        def traced() -> Any:
            with self.watch:
                result = function(*args, **kwargs)
            if call.reached is not None:
                call.reached.update({id(x): x for x in self.watch.arrays()})
            if conflict := self.watch.workers.conflict():
                raise TraceError("jit", f"the function {conflict}; do that work on this thread")
            old = {*map(id, self.watch.objects())}
            refuse_placeholders("jit", [result, *self.watch.stored()], lambda x: id(x) in old)
            call.check_copies(old)
            self.written = [at for at, x in enumerate(call.inputs) if _core.is_assigned(x)]
            call.claim(call.inputs[at] for at in self.written)
            result, self.has_snapshots = with_snapshots(result, call)
            self.leaves, self.structure = _tree.flatten(result, flags=True)
            return result

        if not any(free):
            with _grads.noting_keys() as self.gradient_keys:
                self.recording, self.result = call.trace(traced)
            return
        try:
            with _grads.noting_keys() as self.gradient_keys, _sizes.keeping_sizes_free():
                self.recording, self.result = call.trace(traced, free)
        finally:
            self.watch.replace_stored(_settled)

    def plain_result(self) -> Any:
        return _settled(self.result) if self.numbers() else self.result

    def numbers(self) -> list[Any]:
        """Return each number of the result that is computed from free sizes."""
        return [x for x in self.leaves if _sizes.is_free(x)]

    def made(self) -> list[Tensor]:
        """Return each tensor of the result that the call has made."""
        made = (x for x in self.leaves if type(x) is Tensor and self.recording.has_made(x))
        return list({id(x): x for x in made}.values())

    def obstacle(self) -> str | None:
        """Say why later calls cannot do without the Python, if they cannot."""
        reached, made = self.watch.reached, self.made()
        if self.watch.unproved:
            return self.watch.unproved
        if not self._passed.is_same(Call(*self._arguments)):
            return "it changes a list, dict or dataclass that it is passed"
        known = {*map(id, made), *map(id, self.call.inputs), *map(id, self.numbers())}
        for leaf in [x for x in self.leaves if id(x) not in known] + [*_labels(self.structure)]:
            if atom_key(leaf) is None and not reached(leaf):
                return f"it returns a new {type(leaf).__name__}, which only its Python can make"
        seen = {*map(id, self._passed.containers)}
        for container in _containers(self.result):
            name = type(container).__name__
            if _tree.has_own_attributes(container):
                return f"it returns a {name} with attributes, which only its Python can set"
            if not isinstance(container, tuple) and (id(container) in seen or reached(container)):
                return f"it returns a {name} that has another name too"
            seen.add(id(container))
        return self.recording.obstacle(made)


class Replay:
    """A program, its guards on Python objects, and the shape of its result."""

    def __init__(self, proof: Proof, programs: _core.Programs, *, at_once: bool) -> None:
        inputs, made, numbers, watch = proof.call.inputs, proof.made(), proof.numbers(), proof.watch
        self.guards, self.written = watch.guards(), proof.written
        # The function may reach an argument by itself too, and a `Grads` knows tensors by identity.
        keys = {*proof.gradient_keys, *_tree.gradient_keys(proof.structure)}
        pinned = [watch.reached(x) or _core.gradient_key(x) in keys for x in inputs]
        self.program = proof.recording.replay(programs, made, numbers, pinned, at_once)
        self.last_used, self.has_served = 0, False
        # The ids of the other tensors that it reaches. It could tell one of them by `is`.
        reachable = {id(x) for x in watch.objects() if type(x) is Tensor and watch.reached(x)}
        self.reachable = reachable.difference(map(id, inputs))
        # Likewise its containers, and which of them it was passed.
        self._containers = {id(x) for x in watch.objects() if _is_container(x) and watch.reached(x)}
        self._passed = self._known(proof.call)
        self._referents = [x for x, is_pinned in zip(inputs, pinned, strict=True) if is_pinned]
        self._referents += self.guards.referents()

        # For each leaf of the result: its place among the outputs and the inputs, or its getter.
        places = {id(x): at for at, x in enumerate([*made, *numbers, *inputs])}
        leaves = [places[id(x)] if id(x) in places else _getter(x) for x in proof.leaves]
        self._leaves = None if leaves == list(range(len(made) + len(numbers))) else leaves
        self._structure = proof.structure
        # For `repeat`: the form of its calls, and the key of their tensors' types.
        self.form, self.types = proof.call.flat_form(), 0

    def expire_with_referents(self, forget: Callable[..., None]) -> None:
        """Have `forget` called when an object dies without which no later call could match."""
        callbacks = {flag: functools.partial(forget, is_module=flag) for flag in (False, True)}
        self._referents = [weakref.ref(x, callbacks[_tree.is_member(x)]) for x in self._referents]

    def _known(self, call: Call) -> list[int | None]:
        return [id(x) if id(x) in self._containers else None for x in call.containers]

    def run(self, call: Call) -> list[Any] | str:
        """Return the outputs, or what a guard on the tensors has found changed."""
        inputs = call.inputs
        if self.reachable and not self.reachable.isdisjoint(map(id, inputs)):
            return "it was passed a tensor that it also reaches by itself"
        if self._passed and self._known(call) != self._passed:
            return "it was passed another of the containers that it also reaches by itself"
        if self.written:
            call.claim(inputs[at] for at in self.written)
        return self.program.call(inputs)

    def repeat(self, function: object, args: tuple[Any, ...], axes: _core.FreeAxes) -> Any:
        """Do what `Cache.run` would for a call of its flat `form`, without building a `Call`."""
        form = self.form
        if form is None or len(args) != len(form) or _core.jit_is_off():
            return MISSED
        inputs, objects, has_arrays = [], [], False
        for at, arg in enumerate(args):
            if (expected := form[at]) is INPUT:
                if type(arg) is not Tensor:
                    if type(arg) is not np.ndarray or self.written:
                        return MISSED
                    has_arrays = True
                inputs.append(arg)
            elif expected is SEALED:
                # The guards know it by its identity.
                objects.append(arg)
            elif not same(arg, expected):
                return MISSED
        if not self.guards.hold(function, objects):
            return MISSED
        if self.reachable and not self.reachable.isdisjoint(map(id, inputs)):
            return MISSED
        if has_arrays:
            convert_arrays(inputs, objects)
        if axes.key(inputs) != self.types:
            return MISSED
        outputs = self.program.call(inputs)
        return MISSED if isinstance(outputs, str) else self.result(outputs, inputs)

    def result(self, leaves: list[Any], inputs: list[Tensor]) -> Any:
        if self._leaves is not None:
            tensors = leaves + inputs
            leaves = [tensors[x] if isinstance(x, int) else x() for x in self._leaves]
        return leaves[0] if self._structure is None else _tree.unflatten(self._structure, leaves)


def _settled(value: Any, depth: int = 0) -> Any:
    """Return `value` with plain numbers for its free ones. A list or a dict is changed in place."""
    if depth > _tree.MAX_DEPTH or _sizes.is_free(value) or (parts := _tree.split(value)) is None:
        return _sizes.settled(value)
    names, extra, old = parts[0], parts[1], list(parts[2])
    new = [_settled(child, depth + 1) for child in old]
    if all(map(operator.is_, new, old)):
        return value
    if isinstance(value, tuple):
        return _tree.unflatten(_tree.Branch(type(value), names, extra, (None,) * len(new)), new)
    refill(value, names, new)
    return value


def _is_container(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, list | dict) or dataclasses.is_dataclass(kind)


def _getter(leaf: Any) -> Callable[[], Any]:
    """Hold an object weakly if it allows that. While the guards hold, it is alive."""
    if atom_key(leaf) is None and type(leaf).__weakrefoffset__:
        return weakref.ref(leaf)
    return lambda: leaf


def _labels(structure: _tree.Structure) -> Iterator[Any]:
    """Yield the keys and the default factories of a structure."""
    if structure is not None:
        yield from structure.keys or ()
        if callable(structure.extra) and not isinstance(structure.extra, type):
            yield structure.extra
        for child in structure.children:
            yield from _labels(child)


def _containers(tree: Any) -> Iterator[Any]:
    if tree is not None and (parts := _tree.split(tree)) is not None:
        yield tree
        for child in parts[2]:
            yield from _containers(child)
