"""The loop on several ranks, which agree on all that a clock, a signal or a callback decides."""

from collections.abc import Callable
from typing import TypeVar

from burnish.distributed._notes import Facts
from burnish.train._loop import Loop
from burnish.train._ranks.replica import Replica
from burnish.train._ranks.shards import Shards
from burnish.train._ranks.team import Ranks

_T = TypeVar("_T")


class SharedLoop(Loop):
    """One rank's part in a call of `fit`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._team, self._replica = Ranks(), Replica(self.run, self.loss)
        self._owes_save = False

    def train(self) -> None:
        held_out = self.validation and self.validation.batches
        sets = [each for each in (self.batches, held_out) if isinstance(each, Shards)]
        facts = {**self._replica.facts(), **self._settings()}
        for each in sets:
            facts |= each.facts()
        self._team.require_same("is starting fit", facts)
        for each in sets:
            each.require_same_rows()
        self._replica.copy_first()
        with self._replica.own_streams():
            super().train()
        self._replica.reconcile(frozen_too=True)
        self._replica.average_buffers(1)

    def _settings(self) -> Facts:
        settings = {
            **vars(self.step.settings),
            "epochs": self.run.epochs,
            "loss": self.step.scores._loss.name or "a function",
            "metrics": list(self.step.scores._metrics),
            "checkpoint_every": self.checkpoint_every,
        }
        return {name: str(value) for name, value in settings.items()}

    def _end_step(self) -> None:
        run, flags = self.run, (self.run._stopped, self._interrupts.is_pending, *self._due())
        run._stopped, is_interrupted, look, save = self._team.any("has ended a step", *flags)
        if look:
            self._check()
            self.progress.show(self.step.scores.loss())
        # Gathered gradients are each rank's own, and as large as the model, so a save waits.
        self._owes_save |= save
        if run._gathered:
            return
        if is_interrupted:
            self._save_interrupted()
            raise KeyboardInterrupt
        if self._owes_save:
            self._save()

    def _save(self) -> None:
        self._owes_save = False
        super()._save()

    def _undoably(self, action: Callable[[], _T]) -> _T:
        """A signal waits for the end of a step, where the ranks can save together."""
        return action()

    def _agree_to_stop(self) -> None:
        [self.run._stopped] = self._team.any("has run its callbacks", self.run._stopped)

    def _end_steps(self) -> None:
        self._replica.average_buffers(self.step.scores.weight())

    def _end_callbacks(self, logs: dict[str, float]) -> None:
        self._agree_to_stop()
        first = dict(self._team.share("has ended an epoch", logs))
        logs.clear()
        logs.update(first)
        self._replica.reconcile(frozen_too=False)
