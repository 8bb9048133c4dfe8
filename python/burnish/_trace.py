"""One call of a compiled function, and one trace of it with its guards on Python objects."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from burnish import _core, _grads, _tree, _watch, random
from burnish._core import Tensor
from burnish._fingerprint import fingerprint, referents

_R = TypeVar("_R")


class Call:
    """A call's arguments, as the tensors that are inputs and the signature of the rest."""

    __slots__ = ("_arguments", "_given", "_leaves", "_structure", "inputs", "signature")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = (args, kwargs or None)
        self._given, self._structure = _tree.flatten(self._arguments)
        self._leaves = [
            _core.asarray(x, device=self._device()) if isinstance(x, np.ndarray) else x
            for x in self._given
        ]
        # A parameter has to stay itself, for gradients and optimizers to know it. It goes into
        # the signature, and the trace captures it like any other handle.
        self.inputs = [x for x in self._leaves if type(x) is Tensor]
        self.signature = self.current_signature()

    def _device(self) -> _core.Device | None:
        """Where arrays go: beside the first tensor that is passed, if any is."""
        return next((x.device for x in self._given if isinstance(x, Tensor)), None)

    def current_signature(self) -> Hashable:
        leaves = [Tensor if type(x) is Tensor else fingerprint(x) for x in self._leaves]
        # Inside a loader's dataset, `bn.random` is another stream.
        return self._structure, fingerprint(random._local.generator), *leaves

    def run(self, function: Callable[..., _R]) -> _R:
        """Call `function` as plain code. Arrays still become tensors."""
        converted = any(isinstance(x, np.ndarray) for x in self._given)
        args, kwargs = (
            _tree.unflatten(self._structure, self._leaves) if converted else self._arguments
        )
        return function(*args, **kwargs or {})

    def with_inputs(self, inputs: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments of the same call with other tensors."""
        fresh = iter(inputs)
        leaves = [next(fresh) if type(x) is Tensor else x for x in self._leaves]
        args, kwargs = _tree.unflatten(self._structure, leaves)
        return args, kwargs or {}

    def run_traced(self, function: Callable[..., _R], stand_ins: list[Tensor]) -> _R:
        """Call `function` with copies of the containers, which hold `stand_ins` for the inputs."""
        by_id = dict(zip(map(id, self.inputs), stand_ins, strict=True))
        leaves = [by_id.get(id(x), x) for x in self._leaves]
        args, kwargs = arguments = _tree.unflatten(self._structure, leaves)
        result = function(*args, **kwargs or {})
        now, structure = _tree.flatten(arguments)
        if structure != self._structure or list(map(id, now)) != list(map(id, leaves)):
            warnings.warn(
                "jit: the function changes a list, dict or dataclass that it was passed, and the "
                "caller will not see that; return the new value, or `assign` to a tensor",
                RuntimeWarning,
                stacklevel=6,
            )
        return result


class Trace:
    """A compiled program, its guards, and the shape of its result."""

    def __init__(self, signature: Hashable) -> None:
        self.signature = signature
        self.nbytes = 0
        self.last_used = 0
        # Why it serves only the call that made it, if so.
        self.single_use: str | None = None
        # The program, for as long as a later call could match.
        self.kept: list[_core.Compiled] = []

    def record(self, function: Callable[..., Any], call: Call) -> "_core.Compiled":
        """Trace `function`, and return its program."""

        def traced(stand_ins: list[Tensor]) -> tuple[list[Tensor], Any]:
            leaves, structure = _tree.flatten(call.run_traced(function, stand_ins))
            template = [Tensor if isinstance(x, Tensor) else (x,) for x in leaves]
            return [x for x in leaves if isinstance(x, Tensor)], (template, structure)

        with _watch.recording() as guards, _grads.noting_keys() as keys:
            compiled, (self._template, self._structure) = _core.compile(traced, call.inputs)
            # A `Grads` that is returned names its tensors too.
            keys.update(_tree.gradient_keys(self._structure))
        self._guards = [guard for guard in guards.values() if guard.target() is not None]
        # A `Grads` from outside knows its tensors by identity, so the trace holds only for those.
        self._pinned = [
            (i, key) for i, x in enumerate(call.inputs) if (key := _core.gradient_key(x)) in keys
        ]

        # A replay runs no Python, so it could not make such a change again.
        for guard in self._guards:
            if change := guard.mismatch():
                guard.refuse_traced()
                self.single_use = f"{change} inside the function"
        if call.current_signature() != call.signature:
            self.single_use = "the function changed an object that it was passed"
        if not self.single_use:
            self._keep(compiled)
        return compiled

    def _keep(self, compiled: "_core.Compiled") -> None:
        """Hold the program, and so the tensors that it captured, until a guard's object dies."""
        kept, self.nbytes = self.kept, compiled.nbytes
        kept.append(compiled)
        snapshots = (self.signature, *(tuple(guard.expected.values()) for guard in self._guards))
        self._references = []
        for target in (*referents(snapshots), *(guard.target() for guard in self._guards)):
            if target is not None:
                # The callback sees only the list, to keep this object out of a cycle.
                self._references.append(weakref.ref(target, lambda _: kept.clear()))

    def check(self, call: Call) -> "_core.Compiled | str":
        """Return the program, or the reason that a guard on a Python object fails."""
        kept = self.kept[:1]
        for guard in self._guards:
            if reason := guard.mismatch():
                return reason
        if self._pinned and any(_core.gradient_key(call.inputs[i]) != k for i, k in self._pinned):
            return "a Grads enters or leaves it, and is for other tensors than before"
        return kept[0] if kept else "an object that it used is gone"

    def result(self, tensors: list[Tensor]) -> Any:
        fresh = iter(tensors)
        leaves = [next(fresh) if x is Tensor else x[0] for x in self._template]
        return _tree.unflatten(self._structure, leaves)
