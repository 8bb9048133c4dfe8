"""A loss by name, module or function, and how much each batch counts towards its mean."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from burnish import _core, nn
from burnish._array.common import widened
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, error_context
from burnish.nn import functional
from burnish.train._targets import IGNORED, Kind, Targets

Function = Callable[[Any, Any], Any]

_KNOWN: dict[str, tuple[type[nn.Module], Kind]] = {
    "cross_entropy": (nn.CrossEntropyLoss, "classes"),
    "nll_loss": (nn.NLLLoss, "classes"),
    "binary_cross_entropy_with_logits": (nn.BCEWithLogitsLoss, "logits"),
    "binary_cross_entropy": (nn.BCELoss, "probabilities"),
    "mse_loss": (nn.MSELoss, "values"),
    "l1_loss": (nn.L1Loss, "values"),
    "huber_loss": (nn.HuberLoss, "values"),
    "smooth_l1_loss": (nn.SmoothL1Loss, "values"),
    "kl_div": (nn.KLDivLoss, "values"),
}
NAMES = {name.removesuffix("_loss"): name for name in _KNOWN}


def is_name(name: str) -> bool:
    """Tell whether `name` stands for a loss."""
    return name.removesuffix("_loss") in NAMES


class Loss:
    """A function of `(output, target)`, with what Burnish knows of it if it is one of its own."""

    def __init__(self, op: str, given: object) -> None:
        if isinstance(given, str):
            if not is_name(given):
                reason = f"loss must be a function or one of {listed(NAMES, 20)}, got {given!r}"
                raise ArgumentError(op, reason, {"loss": given})
            given = getattr(functional, NAMES[given.removesuffix("_loss")])
        if not callable(given) or isinstance(given, type):
            got = f"the class {given.__name__}" if isinstance(given, type) else type(given).__name__
            raise TypeError(
                f"{op}: loss must be a name or a function of (output, target), got {got}"
            )
        self.function: Function = given
        self.name, self.kind, self.options = _recognise(given)
        self.ignore_index: int = self.options.get("ignore_index", IGNORED)
        if (reduction := self.options.get("reduction", "mean")) not in ("mean", "batchmean"):
            raise ArgumentError(
                op,
                f"expected a loss that is a mean, so that it does not depend on the batch's size, "
                f"got reduction={reduction!r}; leave that argument out",
                {"reduction": reduction},
            )

    def __call__(
        self, output: Any, target: Any, rows: int, targets: Targets
    ) -> tuple[Tensor, Tensor | int]:
        """Return a batch's mean loss, and the number or weight of the terms in that mean."""
        if self.kind is None:
            return mean_of(targets.op, "the loss", self.function(output, target), rows)
        targets.require_tensors(self.name, output, target)
        if self.kind == "classes" and (output.shape != target.shape or output.ndim < 2):
            return self._of_labels(*targets.labelled(output, target), targets)
        targets.require_same_shape(self.name, output, target)
        terms = rows if self.options.get("reduction") == "batchmean" else target.size
        if self.kind == "classes":
            output, target = targets.as_class_rows(output, target.astype(output.dtype))
            terms = len(target)
        elif self.kind != "values":
            targets.check_binary()
        with error_context(targets.op, f"in {self.name}, "):
            return self.function(output, target), terms

    def _of_labels(self, scores: Tensor, labels: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        if targets.ignore_index != self.ignore_index:
            # As a metric, it leaves out what the loss leaves out.
            labels = _core.where(labels == targets.ignore_index, self.ignore_index, labels)
        with error_context(targets.op, f"in {self.name}, "):
            mean = self.function(scores, labels)
        counted = labels != self.ignore_index
        shares = counted.astype(mean.dtype)
        if (weight := self.options.get("weight")) is not None:
            weights = _core.asarray(weight, mean.dtype, device=mean.device)
            shares = shares * weights.take(_core.where(counted, labels, 0))
        total = shares.sum()
        # A batch whose labels are all ignored has a mean of 0 / 0, and counts for nothing.
        return _core.where(total > 0, mean, 0), total


def _recognise(function: object) -> tuple[str, Kind, dict[str, Any]]:
    """Return the name, kind and settings of a loss from `nn`."""
    given: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        given, function = function.keywords, function.func
    for name, (module, kind) in _KNOWN.items():
        if function is (plain := getattr(functional, name)) or type(function) is module:
            given = given if function is plain else vars(function)
            settings = list(inspect.signature(plain).parameters.values())[2:]
            return name, kind, {each.name: given.get(each.name, each.default) for each in settings}
    return "", None, {}


def mean_of(op: str, what: str, value: object, rows: int) -> tuple[Tensor, int]:
    """Return the mean of what the user's function returned, in at least float32, and its terms."""
    if not isinstance(value, Tensor):
        reason = f"{what} must return a tensor, got {type(value).__name__}"
        raise DTypeError(op, f"{reason}; compute it with Burnish's operations")
    value = widened(value) if value.dtype.kind == "f" else value.astype(_core.float32)
    # A value for each element counts by the elements, which may differ from row to row.
    return (value.mean(), value.size) if value.ndim else (value, rows)
