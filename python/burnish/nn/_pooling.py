"""Pooling layers, by window or to a given size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from burnish._core import Tensor
from burnish.nn import functional
from burnish.nn._common import settings, sides
from burnish.nn._module import Module
from burnish.nn.functional._adaptive import OutputSize, output_sizes

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]

_Sides = int | Sequence[int]


class _Pool(Module):
    _axes: ClassVar[int]

    def __init__(
        self, kernel_size: _Sides, stride: _Sides | None, padding: _Sides, ceil_mode: bool
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        for name, low in (("kernel_size", 1), ("stride", 1), ("padding", 0)):
            sides(type(self).__name__, name, getattr(self, name), self._axes, low=low)


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: _Sides,
        stride: _Sides | None = None,
        padding: _Sides = 0,
        dilation: _Sides = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        sides(type(self).__name__, "dilation", dilation, self._axes, low=1)
        self.dilation = dilation

    def forward(self, input: _TensorLike) -> Tensor:
        pool = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)[self._axes - 1]
        window = (self.kernel_size, self.stride, self.padding)
        return pool(input, *window, self.dilation, self.ceil_mode)

    def extra_repr(self) -> str:
        return settings(self, "kernel_size", "stride", "padding", "dilation", "ceil_mode")


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: _Sides,
        stride: _Sides | None = None,
        padding: _Sides = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, input: _TensorLike) -> Tensor:
        pool = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[self._axes - 1]
        window = (self.kernel_size, self.stride, self.padding)
        return pool(input, *window, self.ceil_mode, self.count_include_pad)

    def extra_repr(self) -> str:
        return settings(self, "kernel_size", "stride", "padding")


class _AdaptivePool(Module):
    _axes: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        output_sizes(type(self).__name__, output_size, self._axes)
        self.output_size = output_size

    def extra_repr(self) -> str:
        return settings(self, "output_size")


class MaxPool1d(_MaxPool):
    """The maximum of each window of (N, C, L). `stride` defaults to `kernel_size`.

    >>> nn.MaxPool1d(2)(bn.arange(4.0).reshape(1, 1, 4)).tolist()
    [[[1.0, 3.0]]]
    """

    _axes = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window of (N, C, H, W). `stride` defaults to `kernel_size`.

    >>> nn.MaxPool2d(2)(bn.arange(8.0).reshape(1, 1, 2, 4)).tolist()
    [[[[5.0, 7.0]]]]
    """

    _axes = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window of (N, C, D, H, W). `stride` defaults to `kernel_size`.

    >>> nn.MaxPool3d(2)(bn.ones((1, 3, 4, 6, 8))).shape
    (1, 3, 2, 3, 4)
    """

    _axes = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of (N, C, L). `stride` defaults to `kernel_size`.

    >>> nn.AvgPool1d(2)(bn.arange(4.0).reshape(1, 1, 4)).tolist()
    [[[0.5, 2.5]]]
    """

    _axes = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, C, H, W). `stride` defaults to `kernel_size`.

    >>> nn.AvgPool2d(2)(bn.arange(8.0).reshape(1, 1, 2, 4)).tolist()
    [[[[2.5, 4.5]]]]
    """

    _axes = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of (N, C, D, H, W). `stride` defaults to `kernel_size`.

    >>> nn.AvgPool3d(2)(bn.ones((1, 3, 4, 6, 8))).shape
    (1, 3, 2, 3, 4)
    """

    _axes = 3


class AdaptiveMaxPool1d(_AdaptivePool):
    """The maxima of `output_size` windows that cover (N, C, L).

    >>> nn.AdaptiveMaxPool1d(4)(bn.ones((2, 3, 9))).shape
    (2, 3, 4)
    """

    _axes = 1

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.adaptive_max_pool1d(input, self.output_size)


class AdaptiveMaxPool2d(_AdaptivePool):
    """The maxima of `output_size` windows that cover (N, C, H, W).

    >>> nn.AdaptiveMaxPool2d(1)(bn.ones((2, 3, 7, 9))).shape
    (2, 3, 1, 1)
    """

    _axes = 2

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.adaptive_max_pool2d(input, self.output_size)


class AdaptiveMaxPool3d(_AdaptivePool):
    """The maxima of `output_size` windows that cover (N, C, D, H, W).

    >>> nn.AdaptiveMaxPool3d((1, 2, None))(bn.ones((2, 3, 4, 5, 6))).shape
    (2, 3, 1, 2, 6)
    """

    _axes = 3

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.adaptive_max_pool3d(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    """The means of `output_size` windows that cover (N, C, L).

    >>> nn.AdaptiveAvgPool1d(4)(bn.ones((2, 3, 9))).shape
    (2, 3, 4)
    """

    _axes = 1

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """The means of `output_size` windows that cover (N, C, H, W).

    >>> nn.AdaptiveAvgPool2d(1)(bn.ones((2, 3, 7, 9))).shape
    (2, 3, 1, 1)
    """

    _axes = 2

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_AdaptivePool):
    """The means of `output_size` windows that cover (N, C, D, H, W).

    >>> nn.AdaptiveAvgPool3d((1, 2, None))(bn.ones((2, 3, 4, 5, 6))).shape
    (2, 3, 1, 2, 6)
    """

    _axes = 3

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.adaptive_avg_pool3d(input, self.output_size)
