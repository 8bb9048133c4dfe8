"""`grad`, `value_and_grad` and `vjp`, over trees of tensors and modules."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from burnish import _core, _tree
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError
from burnish._grads import linked
from burnish.nn._module import Module

_NUMERIC = (Tensor, np.ndarray, np.generic, int, float, complex)


class Recording:
    """A function's outputs at some primals, and the way back from their cotangents."""

    def __init__(self, op: str, f: Callable[..., Any], primals: Any, has_aux: bool) -> None:
        leaves, self._structure = _tree.flatten(primals)
        # Each leaf is one tensor, or a module with its trainable parameters by name.
        self._parameters = [_trainable(x) if isinstance(x, Module) else None for x in leaves]
        handles: list[tuple[Tensor, bool]] = []
        for leaf, parameters in zip(leaves, self._parameters, strict=True):
            if parameters is not None:
                handles += [(parameter, True) for parameter in parameters.values()]
            elif isinstance(leaf, _NUMERIC):
                # A parameter passed by itself is also used through its module, so it stays itself.
                handles.append((_core.asarray(leaf), hasattr(leaf, "_trainable")))
            else:
                raise DTypeError(
                    op, f"expected float tensors or modules, got {type(leaf).__name__}"
                )

        def flat(tracked: list[Tensor]) -> tuple[list[Any], tuple[_tree.Structure, Any]]:
            groups = zip(leaves, self._groups(tracked), strict=True)
            inner = [
                x if isinstance(x, Module) or hasattr(x, "_trainable") else g[0] for x, g in groups
            ]
            result, aux = f(*_tree.unflatten(self._structure, inner)), None
            if has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    got = type(result).__name__
                    raise ArgumentError(op, f"has_aux expects a pair (output, aux), got {got}")
                result, aux = result
            outputs, structure = _tree.flatten(result)
            return outputs, (structure, aux)

        self.pullback, (self.output_structure, aux) = _core.record(flat, handles)
        self.output = _tree.unflatten(self.output_structure, self.pullback.outputs())
        aux_leaves, aux_structure = _tree.flatten(aux)
        released = [_core.release(x) if type(x) is Tensor else x for x in aux_leaves]
        self.aux = _tree.unflatten(aux_structure, released)

    def _groups(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Deal out one tensor for each handle to the leaves."""
        remaining = iter(tensors)
        counts = [1 if parameters is None else len(parameters) for parameters in self._parameters]
        return [list(itertools.islice(remaining, count)) for count in counts]

    def gradients(self, flat: list[Tensor]) -> Any:
        """Arrange one gradient for each handle as the primals were."""
        leaves: list[Any] = []
        # A parameter that two modules share has one gradient, and optimizers tell so by identity.
        shared: dict[int, Tensor] = {}
        for parameters, group in zip(self._parameters, self._groups(flat), strict=True):
            if parameters is None:
                leaves.append(group[0])
            else:
                keys = [_core.gradient_key(p) for p in parameters.values()]
                own = [shared.setdefault(k, g) for k, g in zip(keys, group, strict=True)]
                names = zip(keys, parameters, strict=True)
                leaves.append(linked(zip(parameters, own, strict=True), names))
        return _tree.unflatten(self._structure, leaves)


def _trainable(module: Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.parameters().items() if p._trainable}


def record_at(
    op: str,
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Recording:
    """Record a call of `f`, whose primals are the arguments at `argnums`."""
    positions = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    chosen = [p % len(args) for p in map(operator.index, positions) if -len(args) <= p < len(args)]
    if len(set(chosen)) != len(positions):
        reason = f"argnums={argnums} must name distinct ones of {len(args)} positional arguments"
        raise ArgumentError(op, reason, {"argnums": argnums})

    def of_chosen(*primals: Any) -> Any:
        replaced = dict(zip(chosen, primals, strict=True))
        return f(*[replaced.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    return Recording(op, of_chosen, tuple(args[p] for p in chosen), has_aux)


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
    if not callable(f):
        raise TypeError(f"expected a function to differentiate, got {type(f).__name__}")

    @functools.wraps(f, updated=())
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        recording = record_at("grad", f, argnums, has_aux, args, kwargs)
        if recording.output_structure is not None:
            got = recording.output_structure.kind.__name__
            raise ArgumentError(
                "grad", f"expected one scalar, got {got}; for more, set has_aux=True"
            )
        gradients = recording.gradients(recording.pullback.gradient())
        value = (recording.output, recording.aux) if has_aux else recording.output
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return with_gradient


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that returns the gradient of `f`, or with `has_aux`, `(gradient, aux)`.

    >>> bn.grad(bn.grad(lambda x: x**3))(2.0).item()
    12.0
    """
    with_value = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = with_value(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)`, a function from its cotangent to the primals', and any `aux`.

    The cotangent has the structure and shapes of the output. The function gives a tuple with one
    entry for each primal, and can be called any number of times.

    >>> y, pull = bn.vjp(lambda x: 3 * x, bn.ones(2))
    >>> pull(bn.asarray([1.0, 2.0]))[0].tolist()
    [3.0, 6.0]
    """
    recording = Recording("vjp", f, primals, has_aux)

    def pull(cotangent: Any) -> Any:
        cotangents = _tree.leaves_like(recording.output_structure, cotangent, "vjp")
        return recording.gradients(recording.pullback.call(cotangents))

    return (recording.output, pull, recording.aux) if has_aux else (recording.output, pull)
