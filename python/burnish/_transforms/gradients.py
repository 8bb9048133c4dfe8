"""`grad`, `value_and_grad` and `vjp`, over trees of tensors and modules."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, TraceError
from burnish._grads import Grads, Notes, linked, with_mark
from burnish._transforms.parameters import trainable_parameters
from burnish._transforms.transformed import Transformed
from burnish._trees import _tree

__all__ = ["grad", "value_and_grad", "vjp"]

_T = TypeVar("_T")
_NUMERIC = (Tensor, np.ndarray, np.generic, int, float, complex)


class _Open(threading.local):
    # How many functions this thread is recording, one inside another.
    recordings = 0


_open = _Open()


def _is_parameter(leaf: object) -> bool:
    return hasattr(leaf, "_trainable")


def _of_gradients(structure: _tree.Structure, leaves: Iterator[Any]) -> _tree.Structure:
    """Return the gradients' structure, in which a dict of parameters is a `Grads` too."""
    if structure is None:
        next(leaves)
        return None
    if structure.kind in (dict, Grads) and not any(structure.children):
        own = [next(leaves) for _ in structure.children]
        if structure.kind is Grads:
            return structure._replace(extra=structure.extra._replace(unreached=()))
        if any(map(_is_parameter, own)) and not any(map(_tree.is_member, own)):
            return structure._replace(kind=Grads, extra=Notes(()))
        return structure
    return structure._replace(children=tuple(_of_gradients(c, leaves) for c in structure.children))


def _released(tree: Any) -> Any:
    leaves, structure = _tree.flatten(tree, flags=True)
    return _tree.unflatten(
        structure, [_core.release(x) if type(x) is Tensor else x for x in leaves]
    )


def _are_several(argnums: int | Sequence[int]) -> TypeGuard[Sequence[int]]:
    return type(argnums) is not int and isinstance(argnums, Sequence)


class Recording:
    """A function's outputs at some primals, and the way back from their cotangents."""

    def __init__(self, op: str, f: Callable[..., Any], primals: Any, has_aux: bool) -> None:
        leaves, self._structure = _tree.flatten(primals)
        self._result_structure = _of_gradients(self._structure, iter(leaves))
        # Each leaf is one tensor, or a module with its trainable parameters by name.
        self._parameters = [trainable_parameters(x) if _tree.is_member(x) else None for x in leaves]
        handles: list[tuple[Tensor, bool]] = []
        for leaf, parameters in zip(leaves, self._parameters, strict=True):
            if parameters is not None:
                handles += [(parameter, True) for parameter in parameters.values()]
            elif isinstance(leaf, _NUMERIC):
                # A parameter passed by itself is also used through its module, so it stays itself.
                handles.append((_core.asarray(leaf), _is_parameter(leaf)))
            else:
                raise DTypeError(
                    op, f"expected float tensors or modules, got {type(leaf).__name__}"
                )

        def flat(tracked: list[Tensor]) -> tuple[list[Any], tuple[_tree.Structure, Any]]:
            groups = zip(leaves, self._groups(tracked), strict=True)
            inner = [x if _tree.is_member(x) or _is_parameter(x) else g[0] for x, g in groups]
            result, aux = f(*_tree.unflatten(self._structure, inner)), None
            if has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    got = type(result).__name__
                    raise ArgumentError(op, f"has_aux expects a pair (output, aux), got {got}")
                result, aux = result
            outputs, structure = _tree.flatten(result)
            return outputs, (structure, aux)

        self._are_parameters = [is_parameter for _, is_parameter in handles]
        try:
            _open.recordings += 1
            self.pullback, (self.output_structure, aux) = _core.record(flat, handles)
        finally:
            _open.recordings -= 1
        self.output = _tree.unflatten(self.output_structure, self.pullback.outputs())
        self.aux = None if aux is None else _released(aux)

    def _groups(self, items: Sequence[_T]) -> list[list[_T]]:
        """Deal out one item for each handle to the leaves."""
        if len(self._parameters) == 1:
            return [[*items]]
        remaining = iter(items)
        counts = [1 if parameters is None else len(parameters) for parameters in self._parameters]
        return [list(itertools.islice(remaining, count)) for count in counts]

    def scalar_gradients(self) -> Any:
        """Return the gradients of the one scalar output, and free the recording."""
        if not any(self._are_parameters):
            return self.gradients(self.pullback.gradient())
        reached = self.pullback.reached()
        flat = self.pullback.gradient()
        # An inner gradient may well be of a constant, as a linear function's second one is.
        if not any(reached) and not _open.recordings:
            raise TraceError(
                "grad",
                f"the result depends on none of the {sum(self._are_parameters)} trainable "
                "parameters; run the model that is passed inside the function, on this thread, "
                "and keep its output a tensor, with no item(), numpy() or stop_gradient",
            )
        return self.gradients(flat, reached)

    def gradients(self, flat: list[Tensor], reached: list[bool] | None = None) -> Any:
        """Arrange one gradient for each handle as the primals were, marking those not `reached`."""
        leaves: list[Any] = []
        # A parameter that two modules share has one gradient, and optimizers tell so by identity.
        shared: dict[int, Tensor] = {}
        for parameters, group in zip(self._parameters, self._groups(flat), strict=True):
            if parameters is None:
                leaves.append(group[0])
            else:
                keys = [*map(_core.gradient_key, parameters.values())]
                own = map(shared.setdefault, keys, group)
                names = zip(keys, parameters, strict=True)
                leaves.append(linked(zip(parameters, own, strict=True), names))
        tree = _tree.unflatten(self._result_structure, leaves)
        return tree if reached is None or all(reached) else self._marked(tree, reached)

    def _marked(self, tree: Any, reached: list[bool]) -> Any:
        places = list(_tree.places(self._result_structure, tree, "grad"))
        flags, kinds = self._groups(reached), self._groups(self._are_parameters)
        leaves = []
        for (leaf, grads, _, _), own, are_parameters in zip(places, flags, kinds, strict=True):
            if isinstance(leaf, Grads):
                for name, each in zip(leaf, own, strict=True):
                    leaf._mark(name, each)
            elif grads is None and are_parameters[0]:
                leaf = with_mark(leaf, own[0])
            leaves.append(leaf)
        tree = _tree.unflatten(self._result_structure, leaves)
        for place, own in zip(
            _tree.places(self._result_structure, tree, "grad"), flags, strict=True
        ):
            if not isinstance(place.leaf, Grads):
                place.mark(own[0])
        return tree


def record_at(
    op: str,
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Recording:
    """Record a call of `f`, whose primals are the arguments at `argnums`."""
    positions: Any = argnums if _are_several(argnums) else (argnums,)
    chosen = [p % len(args) for p in map(operator.index, positions) if -len(args) <= p < len(args)]
    if len(set(chosen)) != len(positions):
        reason = f"argnums={argnums} must name distinct ones of {len(args)} positional arguments"
        raise ArgumentError(op, reason, {"argnums": argnums})

    def of_chosen(*primals: Any) -> Any:
        own = [*args]
        for at, position in enumerate(chosen):
            own[position] = primals[at]
        return f(*own, **kwargs)

    return Recording(op, of_chosen, tuple(map(args.__getitem__, chosen)), has_aux)


def _check_differentiable(f: object) -> None:
    if not callable(f):
        raise TypeError(f"expected a function to differentiate, got {type(f).__name__}")


def _value_and_gradient(
    argnums: int | Sequence[int], has_aux: bool, f: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    recording = record_at("grad", f, argnums, has_aux, args, kwargs)
    if recording.output_structure is not None:
        got = recording.output_structure.kind.__name__
        raise ArgumentError("grad", f"expected one scalar, got {got}; for more, set has_aux=True")
    gradients = recording.scalar_gradients()
    value = (recording.output, recording.aux) if has_aux else recording.output
    return value, gradients if _are_several(argnums) else gradients[0]


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that returns the scalar result of `f` and its gradient.

    The gradient is by the arguments at `argnums`, and has their structure; a module's is a `Grads`.
    With `has_aux`, `f` returns `(result, aux)`, and so does this in place of the result.

    >>> value, gradient = bn.value_and_grad(lambda x: (x * x).sum())(bn.asarray([1.0, 2.0]))
    >>> value.item(), gradient.tolist()
    (5.0, [2.0, 4.0])
    """
    _check_differentiable(f)
    run = functools.partial(_value_and_gradient, argnums, has_aux)
    return Transformed(run, value_and_grad, f, argnums=argnums, has_aux=has_aux)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that returns the gradient of `f`, or with `has_aux`, `(gradient, aux)`.

    >>> bn.grad(bn.grad(lambda x: x**3))(2.0).item()
    12.0
    """
    _check_differentiable(f)

    def gradient(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        value, gradients = _value_and_gradient(argnums, has_aux, f, *args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return Transformed(gradient, grad, f, argnums=argnums, has_aux=has_aux)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)`, a function from its cotangent to the primals', and any `aux`.

    The cotangent has the structure and shapes of the output. The function gives a tuple with one
    entry for each primal, and can be called any number of times.

    >>> y, pull = bn.vjp(lambda x: 3 * x, bn.ones(2))
    >>> pull(bn.asarray([1.0, 2.0]))[0].tolist()
    [3.0, 6.0]
    """
    recording = Recording("vjp", f, primals, has_aux)
    reached = recording.pullback.reached()

    def pull(cotangent: Any) -> Any:
        cotangents = _tree.leaves_like(recording.output_structure, cotangent, "vjp")
        return recording.gradients(recording.pullback.call(cotangents), reached)

    return (recording.output, pull, recording.aux) if has_aux else (recording.output, pull)
