"""A model's trainable parameters, without a search on each step.

The search looks into all that the model holds, which takes longer than a small model's gradient.
So its answer is kept under the guards that `jit` would have for it.
"""

import weakref

from burnish import _core
from burnish._core import Tensor
from burnish._guards import Guards, Watch
from burnish._trees._tree import Member

# How many searches come before a proof, which takes as long as several. The number doubles with
# each proof and falls as one serves, so a model that keeps changing is seldom proved.
MIN_PATIENCE, MAX_PATIENCE = 8, 1024


class _Answer:
    """What is known of one model. It keeps neither the model nor a parameter alive."""

    __slots__ = ("kept", "patience", "reference", "searches")

    def __init__(self, model: Member) -> None:
        key, answers = id(model), _answers
        self.reference = weakref.ref(model, lambda _: answers.pop(key, None))
        self.kept: tuple[Guards, dict[str, weakref.ref[Tensor]]] | None = None
        self.searches, self.patience = 0, MIN_PATIENCE

    def recall(self, model: Member) -> dict[str, Tensor] | None:
        if (kept := self.kept) is None or not kept[0].hold(_search, [model]):
            return None
        if self.patience > MIN_PATIENCE:
            self.patience -= 1
        found = {name: p for name, weak in kept[1].items() if (p := weak()) is not None}
        return found if len(found) == len(kept[1]) else None

    def search(self, model: Member) -> dict[str, Tensor]:
        self.searches += 1
        if self.searches <= self.patience:
            return _search(model)
        self.searches, self.patience = 0, min(2 * self.patience, MAX_PATIENCE)
        with (watch := Watch(_search, [model])):
            found = _search(model)
        if not watch.unproved and all(map(watch.reached, found.values())):
            self.kept = watch.guards(), {name: weakref.ref(p) for name, p in found.items()}
        return found


# By the model's id, since a model may not be hashable.
_answers: dict[int, _Answer] = {}


def _search(model: Member) -> dict[str, Tensor]:
    return model._trainable_parameters()


def trainable_parameters(model: Member) -> dict[str, Tensor]:
    """Return `model._trainable_parameters()`."""
    # A proof of `jit` has to see the search, to guard what it reads.
    if _core.is_tracing():
        return _search(model)
    answer = _answers.get(id(model)) or _answers.setdefault(id(model), _Answer(model))
    found = answer.recall(model)
    return answer.search(model) if found is None else found
