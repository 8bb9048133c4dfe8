"""`checkpoint`."""

from collections.abc import Callable
from typing import Any, TypeVar

from burnish import _core
from burnish._core import Tensor
from burnish._jit.call import Call
from burnish._jit.caught import refuse_placeholders
from burnish._transforms.control import nested
from burnish._transforms.leaves import check_callable
from burnish._transforms.transformed import Transformed

__all__ = ["checkpoint"]

_R = TypeVar("_R")


def checkpoint(f: Callable[..., _R]) -> Callable[..., _R]:
    """Make a function that keeps only its inputs for a gradient, and computes the rest again.

    The second run draws the same random numbers, and does not repeat assignments. `f` is traced,
    so it cannot branch on its tensors' values. It may be a module.

    >>> bn.grad(bn.checkpoint(lambda x: bn.sin(bn.sin(x))))(0.0).item()
    1.0
    """
    check_callable("checkpoint", f)

    def checkpointed(f: Callable[..., _R], /, *args: Any, **kwargs: Any) -> Any:
        call, results = Call(args, kwargs), []

        def body(_: list[Tensor]) -> list[Any]:
            # A tensor that outlives the body gets its value, so the result is the function's own.
            results.append(call.run_plain(f))
            return []

        nested("checkpoint", lambda: _core.checkpoint(body))
        call.write_back()
        refuse_placeholders("checkpoint", results)
        return results.pop()

    return Transformed(checkpointed, checkpoint, f)
