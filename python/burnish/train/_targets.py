"""Lining a model's output up with its target, and refusing labels that it cannot predict."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import Tensor
from burnish._errors import DTypeError, IndexOutOfRange, ShapeError
from burnish.train._batches import first_where

# What a loss takes the output for: a score for each class; a yes or no for each element, as a logit
# or a probability; or a plain number. It is `None` for the user's own function.
Kind = Literal["classes", "logits", "probabilities", "values"] | None

IGNORED = -100


@dataclass
class Targets:
    """What is known of the targets of one set of data, which is called `name`."""

    op: str
    name: str
    kind: Kind
    ignore_index: int
    # All of them, so that a bad one in the last batch is found before the first step.
    whole: npt.NDArray[Any] | None
    # A loss from `nn` has its classes on axis 1 wherever the shapes allow that.
    as_pytorch: bool
    _checked: set[int | None] = field(default_factory=set)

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
        axis = self._class_axis(output.shape, target.shape)
        if target.dtype.kind not in "biu":
            reason = f"expected integer labels in {self.name}, got floats; convert them with astype"
            raise DTypeError(self.op, reason, {"dtype": target.dtype})
        classes = output.shape[axis]
        self._check(classes)
        scores = _core.moveaxis(output, axis, -1).reshape(-1, classes)
        return scores, target.reshape(-1).astype(_core.int64)

    def check_binary(self) -> None:
        """Raise if a target is known to lie outside [0, 1]."""
        self._check(None)

    def _class_axis(self, output: tuple[int, ...], target: tuple[int, ...]) -> int:
        axes = sorted({1, len(output) - 1}) if len(output) > 1 else []
        fitting = [axis for axis in axes if output[:axis] + output[axis + 1 :] == target]
        if not fitting:
            raise ShapeError(
                self.op,
                "expected a score for each class, on the output's second or last axis, and a label "
                f"for each of the rest, but a batch of {self.name} has outputs of shape {output} "
                f"and targets of shape {target}",
                {"output": output, "target": target},
            )
        if len(fitting) == 1:
            return fitting[0]
        axis = 2 if len(output) == 3 and not self.as_pytorch else 1
        warnings.warn(
            f"{self.op}: an output of shape {output} could have its classes on axis 1 or "
            f"{fitting[1]}, and axis {axis} is taken; if that is wrong, swap them in the model",
            RuntimeWarning,
            stacklevel=2,
        )
        return axis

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
