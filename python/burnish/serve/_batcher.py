"""`Batcher`: single examples in, from any thread, and batches to the model."""

import weakref
from collections.abc import Callable
from typing import Any, Self

from burnish import _core
from burnish._base import _arguments
from burnish._errors import TraceError
from burnish.serve import _models
from burnish.serve._future import Answer
from burnish.serve._runner import Request, Runner
from burnish.serve._scheduler import Scheduler


class Batcher:
    """Gathers single examples from threads or asyncio, and runs them in batches on its own thread.

    `model` is a module, which is compiled in evaluation mode; a function of a batch, which is
    called as it is; or a `Program`. A batch runs once it has `max_batch_size` examples of one shape
    and dtype, or its oldest has waited `max_wait_ms`. At most `max_queue_size` examples wait.

    Examples are merged only where the model's graph shows that no row affects another. Any other
    model, such as one that has side effects or cannot be traced, gets them one by one, and a
    warning is logged. With `independent_rows=True`, a function or a module is always given batches.
    A batch that fails is split until the bad example fails alone.

    >>> with bn.serve.Batcher(nn.Linear(3, 2), max_batch_size=8) as batcher:
    ...     futures = [batcher.submit(np.full(3, i / 10)) for i in range(20)]
    >>> futures[7].result().shape
    (2,)
    """

    __module__ = "burnish.serve"

    def __init__(
        self,
        model: Callable[..., Any],
        max_batch_size: int = 32,
        max_wait_ms: float = 50,
        *,
        max_queue_size: int = 1024,
        independent_rows: bool = False,
    ) -> None:
        op = "Batcher"
        size = _arguments.integer(op, "max_batch_size", max_batch_size, low=1)
        wait = _arguments.real(op, "max_wait_ms", max_wait_ms)
        bound = _arguments.integer(op, "max_queue_size", max_queue_size, low=1)
        self._model = _models.wrap(model)
        runner = Runner(self._model, size, independent_rows=independent_rows)
        self._scheduler = Scheduler(op, runner, wait, bound, self._model.as_example)
        # At exit the schedulers close themselves, in an order that suits one that uses another.
        weakref.finalize(self, self._scheduler.stop).atexit = False

    def submit(self, /, *inputs: object, **named: object) -> Answer:
        """Queue one example, and return a `concurrent.futures.Future`, which can also be awaited.

        The arguments are the model's own without their batch axis, and are copied. The result is
        the model's own without its batch axis, on the CPU. A full queue raises `Overloaded`.

        >>> import asyncio
        >>> async def main():
        ...     with bn.serve.Batcher(lambda x, y: x * y, max_wait_ms=1) as batcher:
        ...         return await batcher.submit([1, 2], y=[3, 4])
        >>> asyncio.run(main()).tolist()
        [3, 8]
        """
        if not inputs and not named:
            raise TypeError("Batcher: submit expected an example, got no argument")
        if _core.in_transform():
            reason = "another thread does the work, so call submit outside jit, grad and vmap"
            raise TraceError("Batcher", reason)
        self._scheduler.check_room()
        given: dict[int | str, object] = dict(enumerate(inputs))
        given.update(sorted(named.items()))
        tensors = [self._model.as_batch(name, example) for name, example in given.items()]
        return self._scheduler.submit(Request(tuple(given), tensors, 1))

    def close(self) -> None:
        """Refuse new examples, and return once those that were accepted have their answers.

        >>> batcher = bn.serve.Batcher(bn.negative, max_wait_ms=60_000)
        >>> future = batcher.submit(2)
        >>> batcher.close()
        >>> future.result(timeout=0).item()
        -2
        """
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
