"""Random tensors, from a counter-based generator (Philox).

A generator's whole state is one uint64 tensor, `[key, counter]`. It is ordinary state to `jit`,
so a compiled function draws new numbers on each call, and the same ones as eager code.
"""

from __future__ import annotations

import numbers
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from burnish import _core
from burnish._array.common import cast, check_rank, compiled, natural, operation, widened
from burnish._array.dtypes import iinfo
from burnish._base import _arguments
from burnish._core import DType, Tensor
from burnish._errors import DTypeError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _Ints, _TensorLike

__all__ = [
    "Generator",
    "bernoulli",
    "categorical",
    "get_state",
    "integers",
    "normal",
    "permutation",
    "seed",
    "set_state",
    "uniform",
]


def _first_state(op: str, seed: int | None) -> Tensor:
    if seed is None:
        seed = int.from_bytes(os.urandom(8))
    key = _arguments.integer(op, "seed", seed, low=0)
    return _core.asarray(np.array([key, 0], np.uint64), device="cpu")


def _index_dtype(dtype: _DTypeLike | None, count: int) -> DType:
    """Return `dtype`, or int64, which must hold the integers below `count`."""
    if dtype is None:
        return _core.int64
    dtype = _core.as_dtype(dtype)
    if dtype.kind not in "iu" or count - 1 > iinfo(dtype).max:
        reason = f"expected an integer dtype that holds {count - 1}, got {dtype}"
        raise DTypeError("", reason, {"got": dtype})
    return dtype


@compiled
def _first_to_finish(logits: Tensor, words: Tensor, dtype: DType) -> Tensor:
    """Each class waits an exponential time at its own rate, and the first to finish is drawn."""
    logits = widened(logits)
    peak = logits.max(-1, keepdims=True)
    reason = "expected a finite logit in each row and no NaN or +inf; mask a class with -inf"
    zero = _core.require("categorical", _core.isfinite(peak[..., 0]), reason)
    # Short waits decide, so they get all 32 bits, and no wait is 0 or infinite.
    unit = _core.minimum((words.astype(logits.dtype) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    scores = logits - peak - _core.log(-_core.log1p(-unit))
    return cast(scores.argmax(-1) + zero, dtype)


class Generator:
    """A stream of random numbers of its own, with the functions of `bn.random` as methods.

    `seed` is an int in [0, 2**64); `None` takes one from the operating system, and gives each
    forked child other numbers.

    >>> a, b = bn.random.Generator(7), bn.random.Generator(7)
    >>> a.normal(3).tolist() == b.normal(3).tolist()
    True
    """

    def __init__(self, seed: int | None = None) -> None:
        self._state = _first_state("Generator", seed)
        if seed is None and not _core.is_tracing():
            _forks[self] = 0

    def seed(self, n: int | None = None) -> None:
        """Restart this stream, as `bn.random.seed` does the global one."""
        self._state.assign(_first_state("seed", n))
        self._restart_forks()

    def get_state(self) -> Tensor:
        """Return a snapshot of this stream's position, as `bn.random.get_state` does."""
        return self._state.copy()

    def set_state(self, state: _TensorLike) -> None:
        """Go back to a position that `get_state` returned."""
        state = _core.asarray(state, device=self._state.device)
        remedy = "pass what get_state returned"
        if state.shape != self._state.shape:
            raise ShapeError(
                "set_state",
                f"expected a state of shape (2,), got {state.shape}; {remedy}",
                {"shape": state.shape},
            )
        if state.dtype != _core.uint64:
            raise DTypeError(
                "set_state",
                f"expected a uint64 state, got {state.dtype.name}; {remedy}",
                {"dtype": state.dtype},
            )
        self._state.assign(state)
        self._restart_forks()

    def _restart_forks(self) -> None:
        """The same state has to give the same children again."""
        if not _core.is_tracing() and self in _forks:
            _forks[self] = 0

    def spawn(self, n: int) -> list[Generator]:
        """Return `n` independent generators, seeded by one draw from this one.

        >>> left, right = bn.random.Generator(0).spawn(2)
        >>> left.uniform(4).tolist() == right.uniform(4).tolist()
        False
        """
        n = _arguments.integer("spawn", "n", n, low=0)
        halves = self.integers((n, 2), high=2**32, dtype=_core.int64, device="cpu").tolist()
        return [Generator(high << 32 | low) for high, low in halves]

    def uniform(
        self,
        shape: _Ints,
        *,
        low: _TensorLike = 0.0,
        high: _TensorLike = 1.0,
        dtype: _DTypeLike | None = None,
        device: _DeviceLike | None = None,
    ) -> Tensor:
        """Draw from this stream as `bn.random.uniform` does."""
        return _core.random_uniform(self._state, shape, low, high, dtype, device)

    def normal(
        self,
        shape: _Ints,
        *,
        loc: _TensorLike = 0.0,
        scale: _TensorLike = 1.0,
        dtype: _DTypeLike | None = None,
        device: _DeviceLike | None = None,
    ) -> Tensor:
        """Draw from this stream as `bn.random.normal` does."""
        return _core.random_normal(self._state, shape, loc, scale, dtype, device)

    def integers(
        self,
        shape: _Ints,
        *,
        low: int = 0,
        high: int,
        dtype: _DTypeLike | None = None,
        device: _DeviceLike | None = None,
    ) -> Tensor:
        """Draw from this stream as `bn.random.integers` does."""
        return _core.random_integers(self._state, shape, low, high, dtype, device)

    def bernoulli(
        self,
        shape: _Ints,
        *,
        p: _TensorLike,
        dtype: _DTypeLike | None = None,
        device: _DeviceLike | None = None,
    ) -> Tensor:
        """Draw from this stream as `bn.random.bernoulli` does."""
        return _core.random_bernoulli(self._state, shape, p, dtype, device)

    @operation
    def permutation(
        self,
        n: int | _TensorLike,
        *,
        dtype: _DTypeLike | None = None,
        device: _DeviceLike | None = None,
    ) -> Tensor:
        """Draw from this stream as `bn.random.permutation` does."""
        if not isinstance(n, numbers.Number):
            x = _core.asarray(n, dtype, device=device)
            check_rank(x, 1, name="an int or a tensor")
            return x[self.permutation(len(x), device=x.device)]
        count = natural("n", _arguments.integer("permutation", "n", n))
        dtype = _index_dtype(dtype, count)
        # Ties would favour the first order. With 64 bits they are too rare to matter.
        keys = self.integers(count, high=2**64, dtype=_core.uint64, device=device)
        return cast(_core.argsort(keys, 0, False), dtype)

    @operation
    def categorical(
        self,
        *,
        logits: _TensorLike,
        dtype: _DTypeLike | None = None,
        device: _DeviceLike | None = None,
    ) -> Tensor:
        """Draw from this stream as `bn.random.categorical` does."""
        logits = _core.stop_gradient(_core.asarray(logits, device=device))
        if logits.shape[-1:] in ((), (0,)):
            reason = f"expected logits with a last axis of classes, got shape {logits.shape}"
            raise ShapeError("", reason, {"shape": logits.shape})
        if logits.dtype.kind == "c":
            raise DTypeError("", f"expected real logits, got {logits.dtype}", {"got": logits.dtype})
        dtype = _index_dtype(dtype, logits.shape[-1])
        words = self.integers(logits.shape, high=2**32, dtype=_core.uint32, device=logits.device)
        return _first_to_finish(logits, words, dtype)


class _Local(threading.local):
    # Replaces the global stream where draws must not depend on other threads, as in a seeded `fit`.
    generator: Generator | None = None


# The streams that part ways at a fork, and how often each has since it was last seeded.
_forks: weakref.WeakKeyDictionary[Generator, int] = weakref.WeakKeyDictionary()
_global, _local = Generator(), _Local()


def _stream() -> Generator:
    return _local.generator or _global


@contextmanager
def _using(generator: Generator) -> Iterator[None]:
    """Make `generator` the stream behind `bn.random`, for this thread and this block."""
    outer, _local.generator = _local.generator, generator
    try:
        yield
    finally:
        _local.generator = outer


def _branched(state: Tensor, number: int) -> Tensor:
    """Return the start of a stream that is independent of `state`, and of its other branches."""
    [key] = np.random.SeedSequence([number, *state.tolist()]).generate_state(1, np.uint64)
    return _first_state("", int(key))


def _count_fork() -> None:
    for reference in _forks.keyrefs():
        if (generator := reference()) is not None:
            _forks[generator] += 1


def _part_from_parent() -> None:
    """Without this, every worker of a PyTorch loader would draw the same numbers in every epoch."""
    for generator, number in list(_forks.items()):
        generator.set_state(_branched(generator._state, number))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_count_fork, after_in_child=lambda: _core.untraced(_part_from_parent)
    )


def seed(n: int | None = None) -> None:
    """Restart the global stream, which also feeds weight initialisation, dropout and shuffling.

    `n` is an int in [0, 2**64); `None` takes one from the operating system. Each forked child
    gets a stream of its own, which follows from this one.

    >>> bn.random.seed(3)
    >>> bn.random.uniform(2).tolist() == bn.random.Generator(3).uniform(2).tolist()
    True
    """
    _stream().seed(n)


def get_state() -> Tensor:
    """Return a snapshot of the global stream's position: a uint64 tensor of shape (2,).

    >>> bn.random.get_state().shape
    (2,)
    """
    return _stream().get_state()


def set_state(state: _TensorLike) -> None:
    """Put the global stream back at a position that `get_state` returned.

    >>> state = bn.random.get_state()
    >>> first = bn.random.normal(3).tolist()
    >>> bn.random.set_state(state)
    >>> bn.random.normal(3).tolist() == first
    True
    """
    _stream().set_state(state)


def uniform(
    shape: _Ints,
    *,
    low: _TensorLike = 0.0,
    high: _TensorLike = 1.0,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
) -> Tensor:
    """Draw floats evenly from [low, high), as float32 by default. The bounds broadcast to `shape`.

    >>> x = bn.random.uniform((2, 3), low=-1, high=1)
    >>> x.shape, bool((abs(x) <= 1).all())
    ((2, 3), True)
    """
    return _stream().uniform(shape, low=low, high=high, dtype=dtype, device=device)


def normal(
    shape: _Ints,
    *,
    loc: _TensorLike = 0.0,
    scale: _TensorLike = 1.0,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
) -> Tensor:
    """Draw normal floats, as float32 by default. The mean and deviation broadcast to `shape`.

    >>> round(bn.random.normal(10_000, loc=5).mean().item())
    5
    """
    return _stream().normal(shape, loc=loc, scale=scale, dtype=dtype, device=device)


def integers(
    shape: _Ints,
    *,
    low: int = 0,
    high: int,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
) -> Tensor:
    """Draw integers evenly from [low, high), as int64 by default.

    >>> sorted(set(bn.random.integers(1000, low=1, high=4).tolist()))
    [1, 2, 3]
    """
    return _stream().integers(shape, low=low, high=high, dtype=dtype, device=device)


def bernoulli(
    shape: _Ints,
    *,
    p: _TensorLike,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
) -> Tensor:
    """Draw values that are true with probability `p`, which broadcasts to `shape`; bool by default.

    >>> bn.random.bernoulli(2, p=np.array([0.0, 1.0])).tolist()
    [False, True]
    """
    return _stream().bernoulli(shape, p=p, dtype=dtype, device=device)


def permutation(
    n: int | _TensorLike, *, dtype: _DTypeLike | None = None, device: _DeviceLike | None = None
) -> Tensor:
    """Draw an order of the integers below `n`, as int64 by default, or of the rows of a tensor.

    >>> sorted(bn.random.permutation(4).tolist())
    [0, 1, 2, 3]
    """
    return _stream().permutation(n, dtype=dtype, device=device)


def categorical(
    *, logits: _TensorLike, dtype: _DTypeLike | None = None, device: _DeviceLike | None = None
) -> Tensor:
    """Draw a class from the last axis of each row, by the softmax of `logits`; int64 by default.

    A class at -inf is never drawn. A row with NaN, +inf or only -inf raises, on a GPU at the
    next read.

    >>> bn.random.categorical(logits=[[0, -np.inf], [-np.inf, 5]]).tolist()
    [0, 1]
    """
    return _stream().categorical(logits=logits, dtype=dtype, device=device)
