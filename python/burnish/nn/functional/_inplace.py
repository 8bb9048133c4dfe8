"""PyTorch's `inplace` argument."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from burnish import _core
from burnish._array.common import _UNSHARED, is_lost
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.nn._parameter import Parameter, is_recorded

_F = TypeVar("_F", bound=Callable[..., Tensor])


def takes_inplace(compute: _F) -> _F:
    """With `inplace=True`, assign the result to the input, and return that."""
    op = compute.__name__
    position = inspect.unwrap(compute).__code__.co_varnames.index("inplace")

    @functools.wraps(compute)
    def run(input: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not (args or kwargs):
            return compute(input)
        if not (args[position - 1] if len(args) >= position else kwargs.get("inplace")):
            return compute(input, *args, **kwargs)
        is_unwritable = sys.getrefcount(input) <= _UNSHARED or not isinstance(input, Tensor)
        if is_unwritable and is_lost(
            input if isinstance(input, Tensor) else object(), sys._getframe(1)
        ):
            raise ArgumentError(
                op,
                "this write would vanish: a slice or an array is read as a new tensor; "
                f"store the result, as in x[a:b] = {op}(x[a:b])",
            )
        result = compute(input, *args, **kwargs)
        if result is input or not isinstance(input, Tensor):
            return result
        if _is_differentiated_leaf(input):
            reason = "inplace=True would overwrite a tensor that is being trained; leave it out"
            raise ArgumentError(op, reason)
        input.assign(result)
        return input

    return run  # type: ignore[return-value]


def _is_differentiated_leaf(x: Tensor) -> bool:
    if not is_recorded(x):
        return False
    if isinstance(x, Parameter):
        return True
    return not _core.in_transform() and _core.asarray(x, requires_grad=True) is x
