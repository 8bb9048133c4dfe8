"""What a transform returns: a function that can be copied and pickled with what it wraps."""

import functools
import types
from collections.abc import Callable
from typing import Any

from burnish._base._decorators import global_name


class Transformed:
    """`transform(function, **settings)`. A call is `run(function, ...)`."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        run: Callable[..., Any],
        transform: Callable[..., Any],
        function: Callable[..., Any],
        **settings: Any,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._run, self._transform, self._settings = run, transform, settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        make = functools.partial(self._transform, **self._settings)
        return global_name(self) or (make, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"{self._transform.__name__}({self.__wrapped__!r})"
