"""Many calls of a model's compiled functions, between which nobody changes the model's objects."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._jit.call import Call
from burnish._jit.jitted import Jitted
from burnish._jit.replay import Replay


class Steady:
    """Checks the guards on Python objects once for each kind of call, and those on tensors always.

    For a deep model they take longer than all other Python of a step. They also tell whether
    results that were kept are still what the model gives. It keeps no model and no weight alive.
    """

    def __init__(self) -> None:
        self._replays: dict[Hashable, weakref.ref[Replay]] = {}
        # Each replay that has run: its function, and the stamp that its tensors had at first.
        self._used: dict[weakref.ref[Replay], tuple[Any, int | None]] = {}
        self._settings, self._is_vouched = _settings(), True

    def __call__(
        self,
        jitted: Jitted[..., Any],
        kind: Hashable,
        model: object,
        tensors: list[Tensor],
        free: Sequence[int],
    ) -> Any:
        """Return `jitted(model, *tensors)`. Calls of one `kind` have one function and shapes.

        `free` has, for each of the first tensors, a bit for each axis whose size will vary. Its
        last entry goes for the rest.
        """
        if (weak := self._replays.get(kind)) is not None and (replay := weak()) is not None:
            outputs = replay.program.call(tensors)
            if not isinstance(outputs, str):
                return replay.result(outputs, tensors)
        cache, function = jitted._cache, jitted._function
        call, is_on = Call((model, *tensors), {}), not _core.jit_is_off()
        replay = cache.find(function, call) if is_on else None
        # A trace with free sizes takes more memory, so the first has none. The next frees them all.
        if replay is None and cache.has_replays:
            wanted = [*free, *[free[-1]] * (len(tensors) - len(free))]
            cache.axes.settle(tensors, wanted, [0] * len(tensors))
        result = jitted(model, *tensors)
        if replay is None and is_on:
            replay = cache.find(function, call)
        if replay is None or _settings() != self._settings:
            self._is_vouched = False
        if replay is not None:
            # The cache will not see the calls that pay for the proof.
            cache.forgive()
            weak = self._replays[kind] = weakref.ref(replay)
            self._used.setdefault(weak, (function, replay.program.stamp()))
        return result

    def holds(self, model: object) -> bool:
        """Return whether all calls so far would give the same now."""
        if not self._is_vouched or _settings() != self._settings or _core.jit_is_off():
            return False
        for weak, (function, stamp) in self._used.items():
            if (replay := weak()) is None or stamp is None or replay.program.stamp() != stamp:
                return False
            if not replay.guards.hold(function, [model]):
                return False
        return True


def _settings() -> tuple[object, ...]:
    precisions = _core.swap_precision("highest", "highest", None)
    _core.swap_precision(*precisions)
    return *precisions, _core.autocast_dtype()
