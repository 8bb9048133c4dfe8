"""`evaluate` and `predict`: a model in evaluation mode, batch by batch."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from burnish import _core, tree
from burnish._base import _arguments
from burnish._base._devices import autocast
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish._jit import jit
from burnish.nn._modes import Mode
from burnish.nn._module import Module
from burnish.train import _foreign, _metrics
from burnish.train._batches import Batches, call, count_rows
from burnish.train._losses import Function, Loss
from burnish.train._scores import Scores
from burnish.train._tables import Tables
from burnish.train._targets import Reading

__all__ = ["evaluate", "predict"]

Metrics = Iterable[str | Function] | Mapping[str, str | Function]


class Evaluation:
    """Scores a model on one set of data, as often as it is asked, with one compiled function."""

    def __init__(
        self, model: Module, batches: Batches, scores: Scores, dtype: DType | None, compile: bool
    ) -> None:
        def score(batch: Any) -> None:
            with autocast(dtype):
                loss, rest = scores.forward(batch)
            scores.add(loss, *rest)

        self._model, self._scores, self.batches = model, scores, batches
        # `fit` has the model to itself, and plain Python may hand work to other threads.
        self._is_private, self._lends = batches.op != "fit", not compile
        self._score = jit(score) if compile else score

    def run(self) -> dict[str, float]:
        """Return the loss and the metrics over all the data."""
        with self.batches.opened(), closing(self.batches.epoch()) as batches:
            self._over(batches)
        return self._scores.results()

    def dry_run(self) -> None:
        """Score one batch, to raise now what would otherwise be raised after an epoch."""
        if self.batches.loader is not None:
            with self.batches.opened():
                self._over([self.batches.sample()])
            self._scores.check()

    def _over(self, batches: Iterable[Any]) -> None:
        self._scores.reset()
        modules = [self._model, *self._scores.modules()]
        with Mode(modules, training=False, private=self._is_private, lends=self._lends) as mode:
            for batch in batches:
                # A rank may have no part in a short batch.
                if batch is not None or self.batches.team.size == 1:
                    self._scores.meet(batch)
                    with mode.turn():
                        self._score(batch)


def evaluate(
    model: Module,
    data: Any,
    *,
    loss: str | Function,
    metrics: Metrics = (),
    batch_size: int = 32,
    compile: bool = True,
    class_axis: int | None = None,
    threshold: float | None = None,
) -> dict[str, float]:
    """Return `"loss"` and each metric over all of `data`, in evaluation mode.

    The arguments are as in `fit`. The numbers do not depend on `batch_size`, beyond rounding.

    >>> logits, labels = np.array([[2.0, 0.0], [0.0, 2.0], [2.0, 0.0]]), np.array([0, 1, 1])
    >>> bn.train.evaluate(nn.Identity(), (logits, labels), loss="cross_entropy", metrics=["recall"])
    ... # doctest: +ELLIPSIS
    {'loss': 0.7935..., 'recall': 0.5}
    """
    op = "evaluate"
    size = _arguments.integer(op, "batch_size", batch_size, low=1)
    objective = Loss(op, loss)
    tables = Tables(op, model, text_labels=objective.kind not in (None, "values"))
    batches = Batches(op, "data", data, model, tables, batch_size=size)
    reading = Reading(op, class_axis, threshold)
    scores = Scores(model, batches, objective, _metrics.resolve(op, metrics), reading)
    return Evaluation(model, batches, scores, _core.autocast_dtype(), compile).run()


def predict(model: Module, x: Any, *, batch_size: int = 32, compile: bool = True) -> Any:
    """Return the model's output for every row of `x`, in evaluation mode.

    `x` is an array, a frame, a tuple or dict of several inputs, a dataset or a loader, without
    targets. A frame is read by the columns and categories that the model was fitted on. A
    model that returns a tuple or dict of tensors gives the same, each joined by rows.

    >>> bn.train.predict(nn.Linear(3, 2), np.ones((100, 3))).shape
    (100, 2)
    """
    op = "predict"
    size = _arguments.integer(op, "batch_size", batch_size, low=1)
    batches = Batches(op, "x", x, model, Tables(op, model), batch_size=size)
    if not _keeps_order(batches):
        raise ArgumentError(
            op,
            "the outputs would not line up with the rows; pass a loader that gives them all in "
            "order, with no shuffle or drop_last, or pass its dataset",
        )

    def forward(batch: Any) -> Any:
        output, rows = call(model, batches.inputs(batch)), count_rows(batch)
        for leaf in tree.leaves(output):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (rows,):
                got = f"shape {leaf.shape}" if isinstance(leaf, Tensor) else type(leaf).__name__
                raise ShapeError(
                    op,
                    f"expected an output with the batch's {rows} rows on its first axis, got "
                    f"{got}; return only such tensors, or call the model yourself",
                )
        # A view, such as the first token's features, would keep all that it is a part of.
        return tree.map(lambda x: x[_core.arange(rows, device=x.device)], output)

    run = jit(forward) if compile else forward
    outputs = []
    mode = Mode([model], training=False, private=True, lends=not compile)
    with batches.opened(), mode, closing(batches.epoch()) as epoch:
        for batch in epoch:
            with mode.turn():
                outputs.append(run(batch))
    return tree.map(_joined, *outputs)


def _keeps_order(batches: Batches) -> bool:
    if (loader := batches.loader) is None:
        return _foreign.keeps_order(batches.iterable)
    is_resumed = loader._resumes and loader.state_dict()["batches"]
    return not (loader._shuffle or loader._examples < len(loader._source) or is_resumed)


def _joined(*parts: Tensor) -> Tensor:
    if other := next((part.shape for part in parts if part.shape[1:] != parts[0].shape[1:]), None):
        raise ShapeError(
            "predict",
            f"cannot join outputs of shapes {parts[0].shape} and {other}; pad every batch alike",
            {"shapes": [parts[0].shape, other]},
        )
    return _core.concat(parts)
