"""The function `jit`, and what it returns."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from burnish import _core
from burnish._base._decorators import global_name
from burnish._errors import TraceError
from burnish._guards.atoms import PLAIN
from burnish._jit.cache import Cache
from burnish._jit.call import Call
from burnish._jit.replay import MISSED

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Arguments of these types hold no array, so a plain call can take them as they are.
_FLAT = frozenset({_core.Tensor, *PLAIN})


class Jitted(Generic[_P, _R]):
    """A compiled function, as `jit` returns it.

    One of Burnish's own, whose compilations a user could do nothing about, is made without `warns`.
    """

    _is_compiled = True

    def __init__(self, function: Callable[_P, _R], *, warns: bool = True) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache = Cache(warns=warns)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        cache = self._cache
        if (recent := cache.recent) is not None and not kwargs:
            result = recent.repeat(self._function, args, cache.axes)
            if result is not MISSED:
                return result  # type: ignore[no-any-return]
            # The replay may be dropped during this call, and its tensors with it.
            del recent
        elif cache.unchecked > 0 and not kwargs:
            for arg in args:
                if type(arg) not in _FLAT:
                    break
            else:
                cache.unchecked -= 1
                return self._function(*args)  # type: ignore[call-arg]
        call = Call(args, kwargs, cache.reached)
        try:
            # Inside a trace, its operations have to join that.
            if _core.jit_is_off():
                return call.run_plain(self._function)
            return cache.run(self._function, call)  # type: ignore[no-any-return]
        finally:
            call.write_back()

    def explain(self, /, *args: _P.args, **kwargs: _P.kwargs) -> str:
        """Return, as text, whether a call with these arguments runs its Python, and its plan.

        It changes no tensor, but it may run the function's Python once.

        >>> print(bn.jit(lambda x: bn.exp(x) + 1).explain(bn.ones(4)).splitlines()[-1].strip())
        1. fused[exp add]: in0 float32(4,) -> buf1 float32(4,)
        """
        if _core.in_transform():
            raise TraceError("explain", "call it outside jit and grad, where there is a plan")
        return self._cache.explain(self._function, Call(args, kwargs, self._cache.reached))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "Jitted[_P, _R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "_Method[_R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return global_name(self) or (jit, (self._function,))


class _Method(Generic[_R]):
    """A compiled method, bound to its instance."""

    _is_compiled = True

    def __init__(self, jitted: Jitted[..., _R], instance: object) -> None:
        self._jitted, self.__self__ = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> _R:
        return self._jitted(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self._jitted.explain(self.__self__, *args, **kwargs)


def jit(f: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Compile a function. A call has the result and the effects of `f`, printing aside, or raises.

    Tensors that `f` reaches by itself, such as parameters and optimizer state, are read and
    assigned on every call. Where nothing else that `f` reads has changed, its Python is skipped.
    `BURNISH_JIT=0` turns compilation off.

    >>> total = bn.zeros(())
    >>> @bn.jit
    ... def add(x):
    ...     total.assign(total + x.sum())
    >>> add(bn.ones(3)), add(bn.ones(3)), total.item()
    (None, None, 6.0)
    """
    if not callable(f):
        raise TypeError(f"jit expected a function, got {type(f).__name__}")
    return Jitted(f)
