"""What one compiled function keeps, and the way that each call takes."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from burnish import _core
from burnish._errors import TraceError
from burnish._jit.call import Call
from burnish._jit.replay import Proof, Replay, with_snapshots
from burnish._locks import lock

# For replays, and for programs. The one that was used longest ago goes first.
MAX_ENTRIES = 64
MAX_BYTES = 256 << 20
COMPILATIONS_BEFORE_WARNING = 10

_clock = itertools.count()


class Backoff:
    """Spaces out attempts that keep being in vain: after `free` of them, the gaps double."""

    __slots__ = ("_free", "_gap", "failures")

    def __init__(self, free: int) -> None:
        self._free, self.failures, self._gap = free, 0, 0

    def is_due(self) -> bool:
        self._gap -= 1
        return self._gap < 0

    def note(self, *, succeeded: bool) -> None:
        self.failures = 0 if succeeded else self.failures + 1
        self._gap = int(2 ** min(self.failures - self._free, 12))


class Cache:
    def __init__(self) -> None:
        self.programs = _core.Programs(MAX_ENTRIES, MAX_BYTES)
        # Replaced whole and never changed, so calls read it without the lock.
        self._replays: dict[Hashable, list[Replay]] = {}
        # A proof costs several plain calls, so it is put off while proofs fail, and for a kind of
        # call whose replays are never used, as when a number changes each time.
        self._proving = Backoff(3)
        self._unused: dict[Hashable, Backoff] = {}
        # A trace is only a cost while its structure never comes again.
        self._tracing = Backoff(8)
        self._has_warned = False

    def run(self, function: Callable[..., Any], call: Call) -> Any:
        kind, numbers, objects = call.signature()
        unused, cause = self._unused.get(kind), None
        is_due = unused is None or unused.is_due()
        # So many stale replays take longer to check than they are likely to save.
        is_hopeless = unused is not None and not is_due and unused.failures > 8
        for replay in () if is_hopeless else self._replays.get((kind, numbers), ()):
            outcome = replay.guards.mismatch(function, objects) or replay.program.call(call.inputs)
            if not isinstance(outcome, str):
                replay.last_used = next(_clock)
                if cause is not None:
                    self._arrange()
                if unused is not None:
                    self._unused.pop(kind, None)
                return replay.result(outcome, call.inputs)
            cause = cause or outcome
        if not self._tracing.is_due():
            return function(*call.args, **call.kwargs)
        if is_due and self._proving.is_due():
            result = self._prove(function, call, (kind, numbers), objects)
        else:
            recording, (result, has_snapshots) = call.trace(
                lambda: with_snapshots(function(*call.args, **call.kwargs))
            )
            self._finish(recording, has_snapshots)
        if not self._has_warned and self.programs.compilations >= COMPILATIONS_BEFORE_WARNING:
            self._warn(function, call, cause)
        return result

    def _finish(self, recording: _core.Recording, has_snapshots: bool) -> None:
        # Only a trace can tell which results to copy, so a function that needs that keeps tracing.
        self._tracing.note(succeeded=recording.finish(self.programs) or has_snapshots)

    def _prove(
        self,
        function: Callable[..., Any],
        call: Call,
        key: tuple[Hashable, Hashable],
        objects: list[Any],
    ) -> Any:
        proof = Proof(function, call, objects)
        self._proving.note(succeeded=proof.obstacle is None)
        if len(self._unused) > 4 * MAX_ENTRIES:
            self._unused.clear()
        self._unused.setdefault(key[0], Backoff(3)).note(succeeded=False)
        if proof.obstacle:
            self._finish(proof.recording, proof.has_snapshots)
            return proof.result
        replay = Replay(proof, self.programs, at_once=False)
        self._tracing.note(succeeded=replay.program.is_compiled or proof.has_snapshots)
        outcome = replay.program.call(call.inputs)
        if isinstance(outcome, str):
            raise TraceError("jit", f"another thread interfered with tracing: {outcome}")
        if replay.program.is_compiled:
            self._keep(key, replay)
        return replay.result(outcome, call.inputs)

    def explain(self, function: Callable[..., Any], call: Call) -> str:
        kind, numbers, objects = call.signature()
        for replay in self._replays.get((kind, numbers), ()):
            if not (
                replay.guards.mismatch(function, objects) or replay.program.mismatch(call.inputs)
            ):
                break
        else:
            proof = Proof(function, call, objects)
            if proof.obstacle:
                plan = proof.recording.explain(self.programs)
                return f"python: runs on each call, since {proof.obstacle}\n{plan}"
            replay = Replay(proof, self.programs, at_once=True)
            self._keep((kind, numbers), replay)
        plan = replay.program.explain()
        return f"python: not run again, since guards cover all that it reads\n{plan}"

    @property
    def has_replays(self) -> bool:
        return bool(self._replays)

    def _keep(self, key: Hashable, replay: Replay) -> None:
        """Hold a replay, and so the tensors that it captured, until an object in it dies."""
        # The callback holds both weakly, to keep them out of a cycle.
        owner, weak = weakref.ref(self), weakref.ref(replay)

        def forget(_: object) -> None:
            if (cache := owner()) is not None and (dead := weak()) is not None:
                dead.last_used = -1
                cache._arrange()

        replay.last_used = next(_clock)
        replay.expire_with_referents(forget)
        self._arrange((key, replay))

    def _arrange(self, *new: tuple[Hashable, Replay]) -> None:
        """Order the replays by their last use, without those that are dead or too many."""
        with lock("replays"):
            old = [(key, replay) for key, group in self._replays.items() for replay in group]
            alive = [entry for entry in (*new, *old) if entry[1].last_used >= 0]
            replays: dict[Hashable, list[Replay]] = {}
            total = 0
            for key, replay in sorted(alive, key=lambda entry: -entry[1].last_used)[:MAX_ENTRIES]:
                total += replay.nbytes
                if total <= MAX_BYTES or not replays:
                    replays.setdefault(key, []).append(replay)
            self._replays = replays

    def _warn(self, function: Callable[..., Any], call: Call, cause: str | None) -> None:
        self._has_warned = True
        types = ", ".join(f"{x.dtype.name}{x.shape}" for x in call.inputs[:8]) or "no tensors"
        name = getattr(function, "__qualname__", type(function).__name__)
        warnings.warn(
            f"jit: {name} has been compiled {self.programs.compilations} times, which is slow; "
            f"this time {cause or f'it was passed {types}'}. Each new shape, and each new way "
            "through its Python, is a new program",
            RuntimeWarning,
            stacklevel=5,
        )
