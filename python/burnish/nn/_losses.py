"""The losses as modules. A `weight` is a buffer, so it is saved and moved with the module."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from burnish._base import _arguments
from burnish._core import Tensor
from burnish.nn import functional
from burnish.nn._common import check_option
from burnish.nn._module import Module
from burnish.nn.functional._losses import REDUCTIONS, check_delta

if TYPE_CHECKING:
    from burnish._core import _Reduction, _TensorLike

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "NLLLoss",
    "SmoothL1Loss",
]


class _Loss(Module):
    _reductions: ClassVar[tuple[str, ...]] = REDUCTIONS

    def __init__(self, *, reduction: _Reduction = "mean") -> None:
        super().__init__()
        check_option(type(self).__name__, "reduction", reduction, self._reductions)
        self.reduction = reduction


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(
        self, weight: _TensorLike | None = None, *, reduction: _Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """`nn.functional.mse_loss` as a module.

    >>> nn.MSELoss()([1.0, 2.0], [1.0, 4.0]).item()
    2.0
    """

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`nn.functional.l1_loss` as a module.

    >>> nn.L1Loss(reduction="sum")([1.0, 2.0], [0.0, 4.0]).item()
    3.0
    """

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.l1_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """`nn.functional.huber_loss` as a module.

    >>> nn.HuberLoss(delta=2.0)([0.0], [5.0]).item()
    8.0
    """

    def __init__(self, reduction: _Reduction = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = check_delta("HuberLoss", delta)

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """`nn.functional.smooth_l1_loss` as a module.

    >>> nn.SmoothL1Loss(beta=2.0)([0.0], [5.0]).item()
    4.0
    """

    def __init__(self, *, reduction: _Reduction = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = _arguments.real("SmoothL1Loss", "beta", beta)

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(_Loss):
    """`nn.functional.kl_div` as a module.

    >>> nn.KLDivLoss(reduction="batchmean")([[-2.0, -1.0]], [[1.0, 0.0]]).item()
    2.0
    """

    _reductions = (*REDUCTIONS, "batchmean")

    def __init__(
        self, *, reduction: _Reduction | Literal["batchmean"] = "mean", log_target: bool = False
    ) -> None:
        super().__init__(reduction=reduction)  # type: ignore[arg-type]
        self.log_target = log_target

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.kl_div(
            input, target, reduction=self.reduction, log_target=self.log_target
        )


class BCELoss(_WeightedLoss):
    """`nn.functional.binary_cross_entropy` as a module.

    >>> round(nn.BCELoss()([0.5], [1.0]).item(), 4)
    0.6931
    """

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`nn.functional.binary_cross_entropy_with_logits` as a module.

    >>> nn.BCEWithLogitsLoss(pos_weight=[2.0])([-100.0], [1.0]).item()
    200.0
    """

    pos_weight: Tensor | None

    def __init__(
        self,
        weight: _TensorLike | None = None,
        *,
        reduction: _Reduction = "mean",
        pos_weight: _TensorLike | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class NLLLoss(_WeightedLoss):
    """`nn.functional.nll_loss` as a module.

    >>> nn.NLLLoss(ignore_index=0)([[-1.0, -2.0], [-3.0, -4.0]], [1, 0]).item()
    2.0
    """

    def __init__(
        self,
        weight: _TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: _Reduction = "mean",
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = _arguments.integer("NLLLoss", "ignore_index", ignore_index)

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    """`nn.functional.cross_entropy` as a module.

    >>> nn.CrossEntropyLoss()([[0.0, 100.0], [0.0, 100.0]], [1, 0]).item()
    50.0
    """

    def __init__(
        self,
        weight: _TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: _Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        op = "CrossEntropyLoss"
        self.ignore_index = _arguments.integer(op, "ignore_index", ignore_index)
        self.label_smoothing = _arguments.real(op, "label_smoothing", label_smoothing, at_most=1)

    def forward(self, input: _TensorLike, target: _TensorLike) -> Tensor:
        return functional.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
