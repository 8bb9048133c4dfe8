"""Metrics, each as sums that batches add to on the device, and a formula over the final sums."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.train import _losses
from burnish.train._targets import Targets

Mode = Literal["min", "max"]
Sums = dict[str, Tensor | int]
# The same sums over all batches, read as numbers or nested lists of them.
Totals = dict[str, Any]


class Metric(NamedTuple):
    # From the output, the target, the number of rows and what is known of the targets.
    sums: Callable[[Any, Any, int, Targets], Sums]
    result: Callable[[Totals, Targets], float]
    # Which way is better, if that is known.
    mode: Mode | None
    # The user's own function, which may be a module with a mode.
    function: object = None


def resolve(op: str, metrics: Any) -> dict[str, Metric]:
    """Return the metrics by the names that they are reported under."""
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    if not isinstance(metrics, Iterable):
        raise TypeError(f"{op}: metrics must be a list or a dict, got {type(metrics).__name__}")
    pairs = metrics.items() if isinstance(metrics, Mapping) else [(_name(m), m) for m in metrics]
    found: dict[str, Metric] = {}
    for name, metric in pairs:
        if not isinstance(name, str):
            raise TypeError(f"{op}: a metric's name must be a str, got {type(name).__name__}")
        if name in found or name in ("epoch", "loss", "lr") or name.startswith("val_"):
            raise ArgumentError(
                op,
                f"the name {name!r} is taken; pass metrics as a dict from names of your choice, "
                "other than 'epoch', 'loss', 'lr' and those that begin with 'val_'",
                {"name": name},
            )
        found[name] = _metric(op, name, metric)
    return found


def _name(metric: object) -> str:
    named = metric.func if isinstance(metric, functools.partial) else metric
    return named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)


def _metric(op: str, name: str, given: object) -> Metric:
    if not isinstance(given, str):
        if not callable(given):
            got = type(given).__name__
            raise TypeError(f"{op}: a metric must be a name or a function, got {got}")
        return Metric(functools.partial(_of_function, name, given), mean, None, given)
    if given == "accuracy":
        return _of_classes(_accuracy_sums, _accuracy)
    if top := re.fullmatch(r"top_?([1-9][0-9]*)(_accuracy)?", given):
        return _of_classes(functools.partial(_top_k_sums, int(top[1])), _accuracy)
    if given in _FORMULAS:
        return _of_classes(_class_sums, functools.partial(_by_class, _FORMULAS[given]))
    if given == "rmse":
        return _of_loss(op, "mse", lambda *arguments: math.sqrt(mean(*arguments)))
    if given == "mae" or _losses.is_name(given):
        return _of_loss(op, "l1" if given == "mae" else given, mean)
    raise ArgumentError(
        op,
        "a metric must be 'accuracy', 'top5_accuracy' (for any k), 'precision', 'recall', 'f1', "
        f"'mae', 'rmse', the name of a loss or a function, got {given!r}",
        {"metric": given},
    )


def weighted(value: Tensor, count: Tensor | int) -> Sums:
    """Return the sums of a batch whose `count` terms have the mean `value`."""
    return {"sum": value * count, "count": count}


def mean(totals: Totals, targets: Targets) -> float:
    """Return the mean of all that `weighted` was given."""
    return float(totals["sum"] / totals["count"]) if totals["count"] else math.nan


def _of_function(
    name: str, function: _losses.Function, output: Any, target: Any, rows: int, targets: Targets
) -> Sums:
    what = f"the metric {name!r}"
    return weighted(*_losses.mean_of(targets.op, what, function(output, target), rows))


def _of_loss(op: str, name: str, result: Callable[[Totals, Targets], float]) -> Metric:
    loss = _losses.Loss(op, name)
    return Metric(lambda *batch: weighted(*loss(*batch)), result, "min")


def _of_classes(sums: Callable[..., Sums], score: Callable[[Totals, int], float]) -> Metric:
    return Metric(sums, functools.partial(_of_decisions, score), "max")


class _Decisions(NamedTuple):
    """What the model chose, and what was right, as labels or as a yes or no in each column."""

    # (readings, rows, columns). A yes or no is read by each threshold that may apply.
    guess: Tensor
    # (rows, columns), and (rows, 1).
    truth: Tensor
    counted: Tensor
    # The number of classes, if these are labels.
    classes: int | None
    sums: Sums


def _decide(output: Any, target: Any, targets: Targets) -> _Decisions:
    targets.require_tensors("a metric of classes", output, target)
    if not _is_yes_or_no(output, target, targets):
        scores, labels, counted, sums = _labelled(output, target, targets)
        guess = scores.argmax(1)[None, :, None]
        return _Decisions(guess, labels[:, None], counted[:, None], scores.shape[1], sums)
    targets.require_same_shape("a metric of yes or no", output, target)
    targets.check_binary()
    columns = output.shape[1] if output.ndim == 2 else 1
    scores, truth = (x.reshape(-1, columns).astype(_core.float32) for x in (output, target))
    given = targets.reading.threshold
    cuts = _core.asarray([0.0, 0.5] if given is None else [given] * 2, device=scores.device)
    counted = _core.ones((len(scores), 1), _core.bool, device=scores.device)
    sums = {
        "count": scores.size,
        "strays": (~((truth >= 0) & (truth <= 1))).sum(),
        "logits": ((scores < 0) | (scores > 1)).sum(),
        "nans": _core.isnan(scores).sum(),
    }
    return _Decisions(scores > cuts.reshape(2, 1, 1), truth > 0.5, counted, None, sums)


def _is_yes_or_no(output: Tensor, target: Tensor, targets: Targets) -> bool:
    if targets.kind in ("logits", "probabilities", "classes"):
        return targets.kind != "classes"
    has_one_column = output.ndim < 2 or 1 in (output.shape[1], output.shape[-1])
    is_told = targets.reading.threshold is not None
    return output.shape == target.shape and (
        is_told or (has_one_column and not targets.has_class_axis)
    )


def _labelled(
    output: Tensor, target: Tensor, targets: Targets
) -> tuple[Tensor, Tensor, Tensor, Sums]:
    """Return the scores, the labels, which of them count, and the sums that every metric needs."""
    if output.shape == target.shape and output.ndim > 1:
        scores, shares = targets.as_class_rows(output, target)
        shares = shares.astype(_core.float32)
        labels, strays = shares.argmax(1), ~(abs(shares.sum(1) - 1) < 0.01)
        counted = labels >= 0
    else:
        scores, labels = targets.labelled(output, target)
        counted = labels != targets.ignore_index
        strays = counted & ((labels < 0) | (labels >= scores.shape[1]))
    # No class is the highest in a row that has a NaN, or only -inf.
    nans = counted & (_core.isnan(scores).any(1) | (scores == -math.inf).all(1))
    sums: Sums = {"count": counted.sum(), "strays": strays.sum(), "nans": nans.sum()}
    return scores, labels, counted, sums


def refuse_bad_classes(totals: Totals, targets: Targets) -> None:
    """Raise if a metric of classes has counted targets that are none."""
    if totals.get("strays"):
        raise ArgumentError(
            targets.op,
            f"a metric of classes met {totals['strays']:.0f} targets in {targets.name} that are "
            "neither one of the model's classes nor probabilities that add up to 1; for several "
            "labels in a row, use a binary cross-entropy by name or from nn, or pass threshold",
            {"count": int(totals["strays"])},
        )


def _of_decisions(score: Callable[[Totals, int], float], totals: Totals, targets: Targets) -> float:
    """Score the right reading of the outputs: 0 for logits, and -1 for anything else."""
    refuse_bad_classes(totals, targets)
    if totals.get("nans") or not totals["count"]:
        return math.nan
    reading = targets.reading
    if targets.kind is None and reading.found_kind is None and totals.get("logits"):
        reading.found_kind = "logits"
    if kind := targets.kind or reading.found_kind:
        return score(totals, 0 if kind == "logits" else -1)
    if score(totals, 0) != score(totals, -1):
        raise ArgumentError(
            targets.op,
            f"every output for {targets.name} lies in [0, 1], and the loss does not say whether "
            "they are logits; pass threshold=0.5 for probabilities, or threshold=0 for logits",
        )
    return score(totals, 0)


def _accuracy_sums(output: Any, target: Any, rows: int, targets: Targets) -> Sums:
    guess, truth, counted, _, sums = _decide(output, target, targets)
    return {**sums, "right": ((guess == truth) & counted).sum((1, 2))}


def _top_k_sums(k: int, output: Any, target: Any, rows: int, targets: Targets) -> Sums:
    targets.require_tensors("top-k accuracy", output, target)
    scores, labels, counted, sums = _labelled(output, target, targets)
    classes = scores.shape[1]
    places = _core.clip(labels, 0, classes - 1)[:, None]
    own = _core.take_along_axis(scores, places, 1)
    # A tie goes to the lower class, as in `argmax`, so a constant output is not always right.
    is_earlier = _core.arange(classes, device=scores.device) < places
    ahead = (~(scores <= own) | ((scores == own) & is_earlier)).sum(1)
    return {**sums, "right": ((ahead < k) & counted).sum(keepdims=True)}


def _accuracy(totals: Totals, reading: int) -> float:
    return float(totals["right"][reading] / totals["count"])


def _class_sums(output: Any, target: Any, rows: int, targets: Targets) -> Sums:
    guess, truth, counted, classes, sums = _decide(output, target, targets)
    if classes is not None:
        # Of two classes, only the second is scored.
        scored = _core.arange(int(classes == 2), classes, device=guess.device)
        guess, truth = guess == scored, truth == scored
    guess, truth = guess & counted, truth & counted
    return {**sums, "hits": (guess & truth).sum(1), "guessed": guess.sum(1), "actual": truth.sum(0)}


# What a class's hits are divided by, from how often it was guessed and how often it was right.
_FORMULAS: dict[str, Callable[[float, float], float]] = {
    "precision": lambda guessed, actual: guessed,
    "recall": lambda guessed, actual: actual,
    "f1": lambda guessed, actual: (guessed + actual) / 2,
}


def _by_class(divisor: Callable[[float, float], float], totals: Totals, reading: int) -> float:
    """Return the plain mean over the classes that were guessed or were right at least once."""
    counts = zip(totals["hits"][reading], totals["guessed"][reading], totals["actual"], strict=True)
    scores = [hits and hits / divisor(*both) for hits, *both in counts if any(both)]
    return math.fsum(scores) / len(scores) if scores else 0.0
