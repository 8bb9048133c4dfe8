"""`scan`, `cond` and `while_loop`, each of which traces its function."""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, TraceError
from burnish._guards import Watch, run_once
from burnish._transforms.leaves import NUMBERS, check_callable, with_tensors
from burnish._trees import _tree

__all__ = ["cond", "scan", "while_loop"]

_R = TypeVar("_R")

# The core recurses once for each level, and this many fit in a thread's stack of 512 KB.
_MAX_NESTING = 32
_nesting = threading.local()


def nested(op: str, trace: Callable[[], _R]) -> _R:
    depth = getattr(_nesting, "depth", 0)
    if depth == _MAX_NESTING:
        raise TraceError(
            op,
            f"expected scan, cond, while_loop and checkpoint to nest at most {_MAX_NESTING} deep, "
            "got more; a function that calls itself through one never ends its trace; use a loop",
        )
    try:
        _nesting.depth = depth + 1
        return trace()
    finally:
        _nesting.depth = depth


def _trace_body(op: str, f: Callable[..., _R], *args: Any) -> _R:
    # The recurrent layers' loops have no effects, and a watch would double their eager time.
    if type(f) is FunctionType and str(f.__module__).startswith("burnish.nn."):
        return f(*args)  # type: ignore[no-any-return]
    # The containers among the arguments are the body's own, so it may change those.
    watch = Watch(f, _tree.flatten(args)[0], is_proving=False)
    return run_once(op, watch, f, args)


class _Retrace(Exception):
    """A number stands for a tensor of another dtype, or a gradient is not always reached."""


class _Agreement:
    """Trees that must have one structure. A number in one takes the dtype of its match."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._hints: dict[int, dict[str, Any]] = {}
        self._first: list[tuple[Any, Tensor]] | None = None
        self.structure: _tree.Structure = None
        # A structure whose notes on gradients, such as which are reached, suit all the trees.
        self._notes: _tree.Structure = None

    def flatten(self, tree: Any) -> list[Tensor]:
        if self._first is None:
            self.structure = _tree.covering(_tree.flatten(tree, flags=True)[1], self._notes)
            leaves = _tree.leaves_like(self.structure, tree, self._op)
            if any(map(_tree.is_member, leaves)):
                reason = "expected tensors, got a module; let the function close over it instead"
                raise DTypeError(self._op, reason)
            tensors = [_core.asarray(x, **self._hints.get(i, {})) for i, x in enumerate(leaves)]
            self._first = list(zip(leaves, tensors, strict=True))
            return tensors
        leaves = _tree.leaves_like(self.structure, tree, self._op)
        notes = _tree.covering(self.structure, _tree.flatten(tree, flags=True)[1])
        if notes != self.structure:
            self._notes, self._hints = notes, {}
            raise _Retrace
        return [self._match(i, leaf, *self._first[i]) for i, leaf in enumerate(leaves)]

    def _match(self, place: int, leaf: Any, first: Any, like: Tensor) -> Tensor:
        if _tree.split(leaf) is not None:
            reason = f"the trees differ: expected a tensor, got a {type(leaf).__name__}"
            raise ArgumentError(self._op, reason)
        if isinstance(leaf, NUMBERS):
            tensor = _core.asarray(leaf, _core.result_type(like.dtype, leaf), device=like.device)
        else:
            tensor = _core.asarray(leaf)
        hint = {"dtype": tensor.dtype, "device": tensor.device}
        is_open = isinstance(first, NUMBERS) and place not in self._hints
        differs = hint != {"dtype": like.dtype, "device": like.device}
        if is_open and differs and _core.result_type(tensor.dtype, first) == tensor.dtype:
            self._hints[place] = hint
            raise _Retrace
        return tensor

    def unflatten(self, tensors: list[Tensor]) -> Any:
        return _tree.unflatten(self.structure, tensors)

    def carry_on(self, given: list[Tensor], result: Any) -> list[Tensor]:
        """Flatten the next carry, which may not be a stale copy of a parameter."""
        tensors = self.flatten(result)
        for (first, _), old, new in zip(self._first or (), given, tensors, strict=False):
            if new is old and hasattr(first, "_trainable") and _core.is_assigned(first):
                raise TraceError(
                    self._op,
                    "the function updates a parameter, but carries on the copy that it was given; "
                    "close over the parameters, and leave them out of the carry",
                )
        return tensors

    def settle(self, attempt: Callable[[], _R]) -> _R:
        while True:
            try:
                return nested(self._op, attempt)
            except _Retrace:
                self._first = None


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Returns the last carry and the stacked `y`s. `f` is traced and compiled once, however long the
    loop, so the carry keeps its structure, shapes and dtypes. Without `xs`, give `length`.

    >>> total, before = bn.scan(lambda c, x: (c + x, c), 0, bn.asarray([1, 2, 3]))
    >>> total.item(), before.tolist()
    (6, [0, 1, 3])
    """
    check_callable("scan", f)
    turns = None if length is None else _arguments.integer("scan", "length", length, low=0)
    carry, (sequences, x_structure) = _Agreement("scan"), _tree.flatten(xs)
    y_structure: _tree.Structure = None

    def turn(given: list[Tensor]) -> list[Any]:
        nonlocal y_structure
        count = len(given) - len(sequences)
        x = _tree.unflatten(x_structure, given[count:])
        result = _trace_body("scan", f, carry.unflatten(given[:count]), x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            reason = f"the function must return a pair (carry, y), got {type(result).__name__}"
            raise ArgumentError("scan", reason)
        ys, y_structure = _tree.flatten(result[1], flags=True)
        return [*carry.carry_on(given, result[0]), *ys]

    results = carry.settle(lambda: _core.scan(turn, carry.flatten(init), sequences, turns, reverse))
    count = len(_tree.leaves_like(carry.structure, init, "scan"))
    return carry.unflatten(results[:count]), _tree.unflatten(y_structure, results[count:])


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """Return `true_fun(*operands)` if `pred` holds, and otherwise `false_fun(*operands)`.

    Both are traced, and must give the same structure, shapes and dtypes. Only one runs, so `pred`
    may be a tensor whose value `jit` does not know.

    >>> x = bn.asarray(-3.0)
    >>> bn.cond(x > 0, bn.log, lambda x: -x, x).item()
    3.0
    """
    check_callable("cond", true_fun, false_fun)
    result = _Agreement("cond")

    def branch(f: Callable[..., Any]) -> Callable[[list[Tensor]], list[Tensor]]:
        return lambda _: result.flatten(_trace_body("cond", f, *with_tensors(operands)))

    chosen = result.settle(lambda: _core.cond(pred, branch(true_fun), branch(false_fun)))
    return result.unflatten(chosen)


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Run `val = body_fun(val)` for as long as `cond_fun(val)` holds, and return `val`.

    Both are traced, so `val` keeps its structure, shapes and dtypes. It has no gradient.

    >>> bn.while_loop(lambda n: n < 100, lambda n: 2 * n, 1).item()
    128
    """
    check_callable("while_loop", cond_fun, body_fun)
    carry = _Agreement("while_loop")

    def test(given: list[Tensor]) -> Any:
        return _trace_body("while_loop", cond_fun, carry.unflatten(given))

    def step(given: list[Tensor]) -> list[Tensor]:
        return carry.carry_on(given, _trace_body("while_loop", body_fun, carry.unflatten(given)))

    last = carry.settle(lambda: _core.while_loop(test, step, carry.flatten(init_val)))
    return carry.unflatten(last)
