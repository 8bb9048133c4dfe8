"""What makes a run the run that it is: its data, its loss and its settings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from burnish import _core, random
from burnish._core import Tensor
from burnish.nn._module import Module
from burnish.nn._summary import restoring_state
from burnish.optim._optimizer import Optimizer
from burnish.optim._selection import is_trainable
from burnish.train import _foreign, _host_random
from burnish.train._attributes import Attribute, Walk, code_of, hyperparameters_of, text_of
from burnish.train._batches import Batches
from burnish.train._data_facts import data_facts, first_batch_facts, probed_first_batch
from burnish.train._losses import Loss

Facts = dict[str, str]


class Setup:
    """Describes a call of `fit`, only when asked. `arguments` are those that shape each update."""

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        loss: Loss,
        data: Batches,
        validation: Batches | None,
        arguments: Mapping[str, Any],
    ) -> None:
        self._model, self._optimizer, self._loss = model, optimizer, loss
        self._data, self._validation, self._arguments = data, validation, arguments
        # Two scripts that come to `fit` with the same state have drawn the same first weights.
        self.first_random = text_of(random.get_state())
        self._described: dict[str, tuple[Tensor, str]] = {}

    def facts(self) -> Facts:
        """Return what cannot change during the call."""
        given = {name: value for name, value in self._arguments.items() if name != "accumulate"}
        if (loader := self._data.loader) is not None:
            given |= {"shuffle": loader._shuffle, "drop_last": loader._drop_last}
            given["the seed of the order"] = loader._seed
        texts = {name: str(value) for name, value in given.items()}
        return self._trained_on | self._validated_on | texts

    def first_batches(self) -> Facts:
        """Return facts that fill in as each iterable that has no dataset gives its first batch.

        A new run only watches, since starting a stream to look might use some of it up.
        """
        facts: Facts = {}

        def note(name: str, batch: Any) -> None:
            facts.update(first_batch_facts(name, batch))

        for batches in self._iterables():
            batches.on_next = partial(note, batches.name)
        return facts

    def probed_first_batches(self, saved: Facts) -> Facts:
        """Return those facts at once. Only a run that has been through its data may ask."""
        return {
            k: v for each in self._iterables() for k, v in probed_first_batch(each, saved).items()
        }

    def _iterables(self) -> list[Batches]:
        foreign = [b for b in (self._data, self._validation) if b is not None and b.loader is None]
        return [batches for batches in foreign if _foreign.dataset_of(batches.iterable) is None]

    def pace(self) -> Facts:
        """Return what a run may change from one epoch to the next, such as in a second phase."""
        size = getattr(self._data.loader or self._data.iterable, "batch_size", None)
        ranks = self._data.team.size
        frozen = sum(not is_trainable(p) for p in self._optimizer._params.values())
        return {
            "batch_size" if ranks == 1 else f"the batch of {ranks} ranks": str(size),
            "accumulate": str(self._arguments["accumulate"]),
            "the number of frozen parameters": str(frozen),
            **code_of(self._model),
        }

    def attributes(self, *, of_weights: bool = False) -> dict[str, Attribute]:
        """Return the values in the model, the loss, the optimizer and the data, as they are now.

        With `of_weights`, that includes parameters that only the loss's code holds.
        """
        walk, loss = Walk(self._model), self._loss
        if loss.kind is None:
            walk.add("loss", loss.function)
        else:
            # A name, a partial and a module that mean the same are the same.
            for name, value in loss.options.items():
                walk.add(f"loss.{name}", value)
        walk.add("the schedule", self._optimizer._custom_schedule)
        texts = {"the loss": loss.name or "your own", **dict(_settings(self._optimizer))}
        found = walk.found | {name: Attribute(text) for name, text in texts.items()}
        found |= hyperparameters_of("data", self._data.maker())
        return found | dict(self._weights(walk) if of_weights else ())

    def _weights(self, walk: Walk) -> Iterator[tuple[str, Attribute]]:
        loss = self._loss.function
        held = loss.parameters().values() if isinstance(loss, Module) else ()
        saved = set(map(id, (*self._optimizer._params.values(), *held)))
        for name, weight in walk.parameters.items():
            if id(weight) not in saved:
                known = self._described.get(name)
                if known is None or not _core.same_value(known[0], weight):
                    known = self._described[name] = weight.copy(), text_of(weight)
                yield name, Attribute(known[1], True, weight)

    @contextmanager
    def dry_running(self) -> Iterator[None]:
        """Afterwards, undo what running the model and the loss has done to their Python state."""
        before = self.attributes()
        with (
            restoring_state([self._model, self._loss.function]),
            _host_random.rewound(self._data.maker()),
        ):
            yield
        # What is left is in closures and globals.
        for name, now in self.attributes().items():
            if name in before and now.bind and now.value is not before[name].value:
                now.bind(before[name].value)

    def facts_for(self, monitor: str) -> Facts:
        """Return what two runs have to share, for their numbers of this name to be comparable."""
        facts = self._validated_on if monitor.startswith("val_") else self._trained_on
        if monitor.removeprefix("val_") != "loss":
            return facts
        # The values in a loss of the user's may be state, which differs from call to call.
        starts = ("the loss", "the code of loss", *["loss."] * (self._loss.kind is not None))
        return facts | {k: v.text for k, v in self.attributes().items() if k.startswith(starts)}

    @cached_property
    def _trained_on(self) -> Facts:
        return data_facts(self._data)

    @cached_property
    def _validated_on(self) -> Facts:
        return {} if self._validation is None else data_facts(self._validation)


def _settings(optimizer: Optimizer) -> Iterator[tuple[str, str]]:
    for name, value in vars(optimizer).items():
        items = value if isinstance(value, tuple) else [value]
        if all(isinstance(item, bool | int | float) for item in items):
            yield f"optimizer.{name.lstrip('_')}", text_of(value)
    for name in optimizer._params:
        yield f"the group of {name!r}", str(dict(sorted(optimizer._groups.get(name, {}).items())))


def differences(there: Mapping[str, str], here: Mapping[str, str]) -> dict[str, str]:
    """Say how the facts that both have differ, by name. One that only one has proves nothing."""
    return {
        name: f"{name} is {there[name]} there and {text} here"
        for name, text in here.items()
        if there.get(name, text) != text
    }
