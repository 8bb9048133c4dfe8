"""Convolutions in one to three dimensions, and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from burnish import _core
from burnish._array.common import named, tensor
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn import functional
from burnish.nn._common import Maker, check_option, sides
from burnish.nn._module import Module
from burnish.nn._quantized import INT8, Quantized, as_operand, layout_of, scheme_of, smoothed

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

_Sides = int | Sequence[int]
_Padding = tuple[int, ...] | Literal["valid", "same"]

# By the number of spatial axes.
_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSES = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}
_PADDINGS = {axes: named(f"conv{axes}d")(functional.pad) for axes in _CONVOLUTIONS}


class _Convolution(Module):
    """What a convolution and its transpose share."""

    _axes: ClassVar[int]

    padding: _Padding
    padding_mode: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sides,
        stride: _Sides,
        dilation: _Sides,
        groups: int,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        self.in_channels = _arguments.integer(op, "in_channels", in_channels, low=1)
        self.out_channels = _arguments.integer(op, "out_channels", out_channels, low=1)
        self.kernel_size = sides(op, "kernel_size", kernel_size, self._axes, low=1)
        self.stride = sides(op, "stride", stride, self._axes, low=1)
        self.dilation = sides(op, "dilation", dilation, self._axes, low=1)
        self.groups = _arguments.integer(op, "groups", groups, low=1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ArgumentError(
                op,
                f"groups must divide both {in_channels} input and {out_channels} output "
                f"channels, got {groups}",
                {"in_channels": in_channels, "out_channels": out_channels, "groups": groups},
            )

    def _draw(self, make: Maker, whole: int, grouped: int, bias: bool) -> None:
        shape = (whole, grouped // self.groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = make.uniform(shape, fan_in)
        self.bias = make.uniform((self.out_channels,), fan_in) if bias else None

    def _spans(self) -> list[int]:
        """Return how far the last tap of the kernel is from the first, on each axis."""
        return [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]

    def extra_repr(self) -> str:
        zeros = (0,) * self._axes
        optional = (
            ("padding", self.padding, zeros),
            ("dilation", self.dilation, (1,) * self._axes),
            ("output_padding", getattr(self, "output_padding", zeros), zeros),
            ("groups", self.groups, 1),
            ("bias", self.bias is not None, True),
            ("padding_mode", self.padding_mode, "zeros"),
        )
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}"
        ) + "".join(f", {name}={value}" for name, value, default in optional if value != default)


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sides,
        stride: _Sides = 1,
        padding: _Sides | Literal["valid", "same"] = 0,
        dilation: _Sides = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        op = type(self).__name__
        if not isinstance(padding, str):
            self.padding = sides(op, "padding", padding, self._axes, low=0)
        elif padding in ("valid", "same"):
            self.padding = "same" if padding == "same" else "valid"
        else:
            reason = f"padding must be sizes, 'valid' or 'same', got {padding!r}"
            raise ArgumentError(op, reason, {"padding": padding})
        if padding == "same" and max(self.stride) > 1:
            raise ArgumentError(
                op,
                f"padding='same' needs a stride of 1, got {stride}; give the padding as a number",
                {"stride": stride},
            )
        check_option(
            op, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular")
        )
        self.padding_mode = padding_mode
        self._draw(Maker(op, device, dtype), self.out_channels, self.in_channels, bias)

    def forward(self, input: _TensorLike) -> Tensor:
        x = input if isinstance(input, Tensor) else tensor(input, layout_of(self)[2])
        padding = self.padding
        # The convolution refuses too few axes in its own words.
        if self.padding_mode != "zeros" and padding != "valid" and x.ndim > self._axes:
            if padding == "same":
                ends = [(span // 2, span - span // 2) for span in self._spans()]
            else:
                ends = [(side, side) for side in padding]
            amounts = [amount for pair in reversed(ends) for amount in pair]
            x, padding = _PADDINGS[self._axes](x, amounts, self.padding_mode), "valid"
        return self._convolve(x, padding)

    def _convolve(self, x: Tensor, padding: _Padding) -> Tensor:
        conv = _CONVOLUTIONS[self._axes]
        return conv(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _QuantizedConv(Quantized, _Conv, plain=_Conv):
    """A convolution that does not unpack an int8 weight."""

    def _convolve(self, x: Tensor, padding: _Padding) -> Tensor:
        if scheme_of(self, "weight") != INT8 or self.groups > 1:
            return super()._convolve(x, padding)
        return _INT8_CONVOLUTIONS[self._axes](self, x, padding)


def _convolve_int8(layer: _QuantizedConv, x: Tensor, padding: _Padding) -> Tensor:
    x, (scales, *smoothing) = as_operand(x), layer._scales("weight")
    x = smoothed(x, smoothing[0], -layer._axes - 1) if smoothing else x
    weight = layer._shaped("weight", layer._blocks("weight"))
    options = layer.stride, padding, layer.dilation, layer.groups
    return _core.int8_conv(x, weight, scales, layer.bias, *options)


_INT8_CONVOLUTIONS = {axes: named(f"conv{axes}d")(_convolve_int8) for axes in _CONVOLUTIONS}


class _ConvTranspose(_Convolution):
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Sides,
        stride: _Sides = 1,
        padding: _Sides = 0,
        output_padding: _Sides = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Sides = 1,
        padding_mode: Literal["zeros"] = "zeros",
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        op = type(self).__name__
        self.padding = sides(op, "padding", padding, self._axes, low=0)
        self.output_padding = sides(op, "output_padding", output_padding, self._axes, low=0)
        check_option(op, "padding_mode", padding_mode, ("zeros",))
        self.padding_mode = padding_mode
        self._draw(Maker(op, device, dtype), self.in_channels, self.out_channels, bias)

    def forward(self, input: _TensorLike, output_size: Sequence[int] | None = None) -> Tensor:
        weight, conv = self.weight, _TRANSPOSES[self._axes]
        x = input if isinstance(input, Tensor) else tensor(input, weight.device)
        extra = self.output_padding if output_size is None else self._reaching(x, output_size)
        return conv(
            x, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _reaching(self, x: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        """Return the output padding that gives `output_size`, which may be a whole shape."""
        op, axes = type(self).__name__, self._axes
        if x.ndim <= axes:
            # The convolution refuses this input in its own words.
            return self.output_padding
        spatial = output_size[-axes:] if len(output_size) == x.ndim else output_size
        wanted = sides(op, "output_size", spatial, axes, low=1)
        rows = zip(x.shape[-axes:], self.stride, self.padding, self._spans(), strict=True)
        least = tuple((size - 1) * stride - 2 * pad + span + 1 for size, stride, pad, span in rows)
        most = tuple(size + stride - 1 for size, stride in zip(least, self.stride, strict=True))
        if not all(a <= size <= b for a, size, b in zip(least, wanted, most, strict=True)):
            reason = f"expected an output_size from {least} to {most} for an input of {x.shape}"
            raise ShapeError(op, f"{reason}, got {wanted}", {"output_size": wanted})
        return tuple(size - low for size, low in zip(wanted, least, strict=True))


class Conv1d(_Conv):
    """As `Conv2d`, from (N, in_channels, L) to (N, out_channels, L').

    >>> nn.Conv1d(3, 8, 5, padding="same", padding_mode="reflect")(bn.ones((4, 3, 20))).shape
    (4, 8, 20)
    """

    _axes = 1


class Conv2d(_Conv):
    """A 2-D convolution, from (N, in_channels, H, W) to (N, out_channels, H', W').

    `weight` is (out_channels, in_channels / groups, *kernel_size) and `bias` is (out_channels,)
    or `None`. `padding_mode` is "zeros", "reflect", "replicate" or "circular".

    >>> nn.Conv2d(3, 8, 3, stride=2, padding=1)(bn.ones((4, 3, 28, 28))).shape
    (4, 8, 14, 14)
    """

    _axes = 2


class Conv3d(_Conv):
    """As `Conv2d`, from (N, in_channels, D, H, W) to (N, out_channels, D', H', W').

    >>> nn.Conv3d(3, 8, 3)(bn.ones((2, 3, 5, 6, 7))).shape
    (2, 8, 3, 4, 5)
    """

    _axes = 3


class ConvTranspose1d(_ConvTranspose):
    """As `ConvTranspose2d`, for (N, in_channels, L).

    >>> nn.ConvTranspose1d(3, 8, 3, stride=2)(bn.ones((4, 3, 5)), output_size=[12]).shape
    (4, 8, 12)
    """

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of a 2-D convolution, from (N, in_channels, H, W) to (N, out_channels, ...).

    `weight` is (in_channels, out_channels / groups, *kernel_size). A call may give `output_size`,
    which then decides the output padding.

    >>> nn.ConvTranspose2d(8, 3, 4, stride=2, padding=1)(bn.ones((4, 8, 7, 7))).shape
    (4, 3, 14, 14)
    """

    _axes = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, for (N, in_channels, D, H, W).

    >>> nn.ConvTranspose3d(4, 2, 2, stride=2)(bn.ones((1, 4, 2, 3, 4))).shape
    (1, 2, 4, 6, 8)
    """

    _axes = 3
