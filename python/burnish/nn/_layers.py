"""The built-in layers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from burnish import _arguments, _core, random
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish.nn import functional
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

_Pair = int | tuple[int, int]


def _weight_and_bias(
    op: str,
    shape: tuple[int, ...],
    bias: bool,
    device: _DeviceLike | None,
    dtype: _DTypeLike | None,
) -> tuple[Parameter, Parameter | None]:
    """Draw both evenly from within 1 / sqrt(fan_in) of zero, which is PyTorch's default."""
    kind = _core.float32 if dtype is None else _core.as_dtype(dtype)
    if kind.kind != "f":
        raise DTypeError(op, f"dtype must be a float type, got {kind.name}", {"dtype": kind})
    fan_in = math.prod(shape[1:])
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0

    def draw(shape: tuple[int, ...]) -> Parameter:
        return Parameter(random.uniform(shape, low=-bound, high=bound, dtype=kind, device=device))

    return draw(shape), draw(shape[:1]) if bias else None


class Linear(Module):
    """`x @ weight.T + bias`, from (..., in_features) to (..., out_features).

    `weight` is (out_features, in_features) and `bias` is (out_features,) or `None`.

    >>> nn.Linear(3, 5)(bn.ones((2, 7, 3))).shape
    (2, 7, 5)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.in_features = _arguments.integer("Linear", "in_features", in_features, low=0)
        self.out_features = _arguments.integer("Linear", "out_features", out_features, low=0)
        shape = (self.out_features, self.in_features)
        self.weight, self.bias = _weight_and_bias("Linear", shape, bias, device, dtype)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class Conv2d(Module):
    """A 2-D convolution, from (N, in_channels, H, W) to (N, out_channels, H', W').

    `weight` is (out_channels, in_channels / groups, *kernel_size) and `bias` is (out_channels,)
    or `None`. Padding is with zeros: there is no `padding_mode`.

    >>> nn.Conv2d(3, 8, 3, stride=2, padding=1)(bn.ones((4, 3, 28, 28))).shape
    (4, 8, 14, 14)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Pair,
        stride: _Pair = 1,
        padding: _Pair | Literal["valid", "same"] = 0,
        dilation: _Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        op = "Conv2d"
        self.in_channels = _arguments.integer(op, "in_channels", in_channels, low=1)
        self.out_channels = _arguments.integer(op, "out_channels", out_channels, low=1)
        self.kernel_size = _arguments.pair(op, "kernel_size", kernel_size, low=1)
        self.stride = _arguments.pair(op, "stride", stride, low=1)
        self.padding: tuple[int, int] | Literal["valid", "same"] = (
            padding if isinstance(padding, str) else _arguments.pair(op, "padding", padding, low=0)
        )
        self.dilation = _arguments.pair(op, "dilation", dilation, low=1)
        self.groups = _arguments.integer(op, "groups", groups, low=1)
        if isinstance(padding, str) and padding not in ("valid", "same"):
            raise ArgumentError(
                op,
                f"padding must be one int, two, 'valid' or 'same', got {padding!r}",
                {"padding": padding},
            )
        if padding == "same" and self.stride != (1, 1):
            raise ArgumentError(
                op,
                f"padding='same' needs a stride of 1, got {stride}; give the padding as a number",
                {"stride": stride},
            )
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ArgumentError(
                op,
                f"groups must divide both {in_channels} input and {out_channels} output "
                f"channels, got {groups}",
                {"in_channels": in_channels, "out_channels": out_channels, "groups": groups},
            )
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        self.weight, self.bias = _weight_and_bias(op, shape, bias, device, dtype)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.conv2d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        optional = (
            ("padding", self.padding, (0, 0)),
            ("dilation", self.dilation, (1, 1)),
            ("groups", self.groups, 1),
            ("bias", self.bias is not None, True),
        )
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}"
        ) + "".join(f", {name}={value}" for name, value, default in optional if value != default)


class MaxPool2d(Module):
    """The maximum of each window, from (N, C, H, W) to (N, C, H', W').

    `stride` defaults to `kernel_size`. There is no `return_indices`.

    >>> nn.MaxPool2d(2)(bn.arange(8.0).reshape(1, 1, 2, 4)).tolist()
    [[[[5.0, 7.0]]]]
    """

    def __init__(
        self,
        kernel_size: _Pair,
        stride: _Pair | None = None,
        padding: _Pair = 0,
        dilation: _Pair = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode
        for name, low in (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1)):
            _arguments.pair("MaxPool2d", name, getattr(self, name), low=low)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.max_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, ceil_mode={self.ceil_mode}"
        )


class Flatten(Module):
    """Merge the axes from `start_dim` to `end_dim`, both included; by default all but the batch.

    >>> nn.Flatten()(bn.ones((2, 3, 4))).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim = _arguments.integer("Flatten", "start_dim", start_dim)
        self.end_dim = _arguments.integer("Flatten", "end_dim", end_dim)

    def forward(self, input: _TensorLike) -> Tensor:
        x = input if isinstance(input, Tensor) else _core.asarray(input)
        shape = x.shape or (1,)
        start, end = (dim + len(shape) * (dim < 0) for dim in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < len(shape):
            raise ShapeError(
                "Flatten",
                f"axes {self.start_dim} to {self.end_dim} are not a range within shape {x.shape}",
                {"shape": x.shape, "start_dim": self.start_dim, "end_dim": self.end_dim},
            )
        # The size is spelled out because -1 is ambiguous for an empty batch.
        return x.reshape((*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Dropout(Module):
    """In training mode, zero each element with probability `p` and scale the rest to match.

    `inplace` is accepted for code written for PyTorch; the input is never changed.

    >>> sorted(set(nn.Dropout(0.5)(bn.ones(1000)).tolist()))
    [0.0, 2.0]
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _arguments.real("Dropout", "p", p, at_most=1)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.dropout(input, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class ReLU(Module):
    """`max(x, 0)`, element by element.

    `inplace` is accepted for code written for PyTorch; the input is never changed.

    >>> nn.ReLU()(bn.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.relu(input)
