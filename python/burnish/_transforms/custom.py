"""`custom_vjp`."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._transforms import linearity
from burnish._transforms.leaves import ARRAYS, NUMBERS, check_callable, per_leaf, split
from burnish._trees import _tree

__all__ = ["custom_vjp"]

_OP = "custom_vjp"


class custom_vjp:
    """A function with a derivative of its own, which `defvjp` gives.

    The arguments at `nondiff_argnums` may be anything, and get no gradient. The others are trees of
    tensors and numbers. The rule also serves `jvp`, which transposes it, and raises unless it is
    linear in its cotangent.

    >>> @bn.custom_vjp
    ... def rounded(x):
    ...     return bn.round(x)
    >>> rounded.defvjp(lambda x: (rounded(x), None), lambda saved, g: (g,))
    >>> bn.grad(rounded)(1.3).item()
    1.0
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable(_OP, fun)
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        self._fixed = sorted(
            {_arguments.integer(_OP, "nondiff_argnums", n, low=0) for n in nondiff_argnums}
        )
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Give the derivative.

        `fwd(*args)` returns the result and anything to save. `bwd(*nondiff_args, saved, cotangent)`
        returns a tuple with a cotangent, or `None` for zeros, for each other argument.
        """
        check_callable("defvjp", fwd, bwd)
        self._rules = (fwd, bwd)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise ArgumentError(_OP, "the function has no derivative yet; call its defvjp first")
        if kwargs or inspect.isfunction(inspect.unwrap(self._fun)):
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{_OP} takes no keyword-only arguments, got {[*bound.kwargs]}")
            args = bound.args
        if self._fixed and self._fixed[-1] >= len(args):
            reason = f"nondiff_argnums={self._fixed} is out of range for {len(args)} arguments"
            raise ArgumentError(_OP, reason)
        fixed = {place: args[place] for place in self._fixed}
        free = tuple(arg for place, arg in enumerate(args) if place not in fixed)
        return _Call(self._fun, *self._rules, fixed, free).run(free)


class _Call:
    """One call. It holds none of the tensors, since a traced body may keep it for long."""

    def __init__(
        self,
        fun: Callable[..., Any],
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        fixed: dict[int, Any],
        free: tuple[Any, ...],
    ) -> None:
        for leaf in _tree.flatten(free)[0]:
            if not isinstance(leaf, ARRAYS + NUMBERS):
                got = type(leaf).__name__
                raise ArgumentError(_OP, f"a {got} has no cotangent; list it in nondiff_argnums")
        self._fun, self._fwd, self._bwd, self._fixed = fun, fwd, bwd, fixed
        given, self._template = split(free)
        # One tensor under two names stays one handle: the one at its first place.
        first: dict[int, int] = {}
        self._places = [first.setdefault(id(x), place) for place, x in enumerate(given)]
        self._output: list[_tree.Structure] = []

    def run(self, free: tuple[Any, ...]) -> Any:
        results = _core.custom(self._primal, self._forward, split(free)[0])
        return _tree.unflatten(self._output[0], results)

    def _arguments(self, tensors: list[Tensor]) -> list[Any]:
        arguments = list(self._template.fill(tensors[place] for place in self._places))
        for place, argument in self._fixed.items():
            arguments.insert(place, argument)
        return arguments

    def _flatten(self, output: Any) -> list[Any]:
        if not self._output:
            self._output.append(_tree.flatten(output)[1])
        return _tree.leaves_like(self._output[0], output, _OP)

    def _primal(self, tensors: list[Tensor]) -> list[Any]:
        return self._flatten(self._fun(*self._arguments(tensors)))

    def _forward(self, tensors: list[Tensor]) -> tuple[list[Any], list[Any], Any]:
        pair = self._fwd(*self._arguments(tensors))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            got = type(pair).__name__
            raise ArgumentError(_OP, f"fwd must return a pair (result, saved), got {got}")
        residuals, saved = split(pair[1])

        def backward(residuals: list[Tensor], cotangents: list[Tensor]) -> list[Any]:
            return linearity.pulled(functools.partial(rule, residuals), cotangents)

        def rule(residuals: list[Tensor], cotangents: list[Tensor]) -> list[Any]:
            cotangent = _tree.unflatten(self._output[0], cotangents)
            given = self._bwd(*self._fixed.values(), saved.fill(residuals), cotangent)
            like = self._template.fill(self._template.places)
            if not isinstance(given, tuple | list) or len(given) != len(like):
                reason = f"bwd must return a tuple of {len(like)}, with an entry for each argument"
                raise ArgumentError(_OP, reason)
            gradients = per_leaf(_OP, given, like, lambda x: x is None)
            return [gradients[place] for place in self._template.places]

        return self._flatten(pair[0]), residuals, backward
