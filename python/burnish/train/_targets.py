"""Lining a model's output up with its target, and refusing labels that it cannot predict."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, IndexOutOfRange, ShapeError
from burnish.data._sample import spread
from burnish.train._batches import first_where

# What a loss takes the output for: a score for each class; a yes or no for each element, as a logit
# or a probability; or a plain number. It is `None` for the user's own function.
Kind = Literal["classes", "logits", "probabilities", "values"] | None

IGNORED = -100
# How much of the targets is looked at, to see along which axis they are probabilities.
_ROWS_SEEN, _VALUES_SEEN = 64, 2**22


class Reading:
    """How a model's outputs are read, by training and validation alike: as given, or as found."""

    def __init__(self, op: str, class_axis: int | None, threshold: float | None) -> None:
        if class_axis is not None:
            class_axis = _arguments.integer(op, "class_axis", class_axis, low=-64, high=64)
        if threshold is not None:
            threshold = _arguments.as_float(op, "threshold", threshold)
            if not np.isfinite(threshold):
                raise ArgumentError(op, f"threshold must be finite, got {threshold}")
        self.class_axis, self.threshold = class_axis, threshold
        # The axis that the classes have turned out to be on, by the number of axes.
        self.found_axes: dict[int, int] = {}
        # What a yes or no has turned out to be, for a loss that does not say.
        self.found_kind: Kind = None


@dataclass
class Targets:
    """What is known of the targets of one set of data, which is called `name`."""

    op: str
    name: str
    kind: Kind
    ignore_index: int
    # All of them, so that a bad one in the last batch is found before the first step.
    whole: npt.NDArray[Any] | None
    reading: Reading
    _checked: set[int | None] = field(default_factory=set)
    # The axes along which targets of three or more axes add up to 1.
    _summing: list[int] = field(default_factory=list)

    def meet(self, target: object) -> None:
        """Look at a first batch's targets, while their values can still be read."""
        if not isinstance(target, Tensor) or target.ndim < 3 or not target.size:
            return
        rows, size = target if self.whole is None else self.whole, target[0].size
        sample = spread(rows, min(max(_VALUES_SEEN // size, 1), _ROWS_SEEN), size)
        sample = sample.real.reshape(-1, *target.shape[1:])
        sums = {axis: sample.sum(axis, dtype=np.float64) for axis in (1, target.ndim - 1)}
        ones = {axis: abs(total - 1) < 0.01 for axis, total in sums.items()}
        # Padding may be all zeros.
        padded = [axis for axis in sums if (ones[axis] | (sums[axis] == 0)).all()]
        self._summing = [axis for axis in sums if ones[axis].all()] or padded

    def reconciled(self, output: Any, target: Any) -> tuple[Any, Any]:
        """Drop a trailing axis of 1 that only one of the two has, and widen half precision."""
        output, target = _widened(output), _widened(target)
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return output, target
        if self.kind == "classes":
            return output, _without_column(output, target)
        if output.shape == (*target.shape, 1):
            return output[..., 0], target
        return output, (target[..., 0] if target.shape == (*output.shape, 1) else target)

    def require_tensors(self, what: str, output: object, target: object) -> None:
        """Raise unless the loss or metric `what` has one tensor on each side."""
        if isinstance(target, list) and target and isinstance(target[0], str):
            reason = f"{what} expects numbers, but a batch of {self.name} has labels of text"
            remedy = "have the dataset or its collate_fn give each class's number"
            raise DTypeError(self.op, f"{reason}, such as {target[0]!r}; {remedy}")
        for side, value in (("the model to return", output), ("the target to be", target)):
            if not isinstance(value, Tensor):
                raise DTypeError(
                    self.op,
                    f"{what} expects {side} one tensor, got a {type(value).__name__}; pass a "
                    "function of (output, target) that picks from it",
                )

    def require_same_shape(self, what: str, output: Tensor, target: Tensor) -> None:
        """Raise unless the loss or metric `what` can compare the two element by element."""
        if output.shape != target.shape:
            raise ShapeError(
                self.op,
                f"{what} compares element by element, but a batch of {self.name} has outputs of "
                f"shape {output.shape} and targets of shape {target.shape}",
                {"output": output.shape, "target": target.shape},
            )

    def labelled(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores of shape (rows, classes), and int64 labels of shape (rows,)."""
        target = _without_column(output, target)
        axis = self._labelled_axis(output.shape, target.shape)
        if target.dtype.kind not in "biu":
            reason = f"expected integer labels in {self.name}, got floats; convert them with astype"
            raise DTypeError(self.op, reason, {"dtype": target.dtype})
        classes = output.shape[axis]
        self._check(classes)
        scores = _core.moveaxis(output, axis, -1).reshape(-1, classes)
        return scores, target.reshape(-1).astype(_core.int64)

    def as_class_rows(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores and targets of one shape, both as (rows, classes)."""
        axes = self._axes(output.shape)
        axis = self._chosen(output.shape, [a for a in axes if a in self._summing] or axes)
        scores, shares = (
            _core.moveaxis(x, axis, -1).reshape(-1, output.shape[axis]) for x in (output, target)
        )
        return scores, shares

    def check_binary(self) -> None:
        """Raise if a target is known to lie outside [0, 1]."""
        self._check(None)

    @property
    def has_class_axis(self) -> bool:
        """Whether the caller has named the axis of the classes."""
        return self.reading.class_axis is not None

    def _axes(self, output: tuple[int, ...]) -> list[int]:
        """Return the axes that may hold classes."""
        if (given := self.reading.class_axis) is None:
            return sorted({1, len(output) - 1}) if len(output) > 1 else []
        if not 0 < (axis := given + len(output) * (given < 0)) < len(output):
            reason = f"class_axis={given} is no axis after the rows of an output of shape {output}"
            raise ShapeError(self.op, reason, {"class_axis": given, "output": output})
        return [axis]

    def _labelled_axis(self, output: tuple[int, ...], target: tuple[int, ...]) -> int:
        axes = self._axes(output)
        # To try the other axis too would ask whether a free length is the number of classes.
        known = self.reading.found_axes.get(len(output))
        if known in axes and output[:known] + output[known + 1 :] == target:
            return known
        fitting = [a for a in axes if output[:a] + output[a + 1 :] == target]
        if not fitting:
            axis = (
                f"axis {self.reading.class_axis}" if self.has_class_axis else "second or last axis"
            )
            raise ShapeError(
                self.op,
                f"expected a score for each class, on the output's {axis}, and a label for each of "
                f"the rest, but a batch of {self.name} has outputs of shape {output} and targets "
                f"of shape {target}",
                {"output": output, "target": target},
            )
        return self._chosen(output, fitting)

    def _chosen(self, output: tuple[int, ...], fitting: list[int]) -> int:
        """Return the one axis that fits. If two do, as a length may, go by earlier batches."""
        found, ndim = self.reading.found_axes, len(output)
        if len(fitting) == 1:
            if ndim > 2 and ndim not in found:
                found[ndim] = fitting[0]
            return fitting[0]
        if ndim not in found:
            raise ShapeError(
                self.op,
                f"an output of shape {output} could have its classes on axis 1 or {ndim - 1}; pass "
                "class_axis=1 for (rows, classes, ...), or class_axis=-1 for (rows, ..., classes)",
                {"output": output},
            )
        return found[ndim]

    def _check(self, classes: int | None) -> None:
        if self.whole is None or classes in self._checked:
            return
        self._checked.add(classes)
        highest = 1 if classes is None else classes - 1
        ignored = np.nan if classes is None else self.ignore_index
        place = first_where(self.whole, lambda x: ((x < 0) | (x > highest)) & (x != ignored))
        if place is None:
            return
        row, label = place[0], self.whole[place].item()
        if classes is None:
            expected, remedy = "targets from 0 to 1", "make them 0 for no and 1 for yes"
        elif classes == 1:
            expected = "the label 0, since the model has one output"
            remedy = "give it one for each class, or use 'binary_cross_entropy_with_logits'"
        else:
            expected = f"labels from 0 to {classes - 1}, since the model has {classes} outputs"
            remedy = "number the classes from 0, and give the model an output for each"
        raise IndexOutOfRange(
            self.op,
            f"expected {expected}, but row {row} of {self.name} has {label}; {remedy}",
            {"index": label, "row": row, "size": classes or 2},
        )


def _widened(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (_core.float16, _core.bfloat16)
    return value.astype(_core.float32) if is_half else value


def _without_column(output: Tensor, labels: Tensor) -> Tensor:
    """Labels from a frame of one column have an axis too many."""
    is_column = labels.ndim == output.ndim > 1 and labels.shape[-1] == 1
    is_soft = labels.shape == output.shape and labels.dtype.kind == "f" and output.shape[1:] != (1,)
    return labels[..., 0] if is_column and not is_soft else labels
