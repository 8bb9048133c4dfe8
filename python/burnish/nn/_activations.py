"""The activations as modules. With `inplace`, one assigns its result to its input."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import tensor
from burnish._base import _arguments
from burnish._core import Tensor
from burnish.nn import functional
from burnish.nn._common import Maker, check_option, number, settings
from burnish.nn._layers import Linear
from burnish.nn._module import Module
from burnish.nn.functional._activations import bounds

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SwiGLU",
    "Tanh",
]


class _Activation(Module):
    # Stored pickles may lack the attribute.
    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = bool(inplace)


class ReLU(_Activation):
    """`max(x, 0)`.

    >>> nn.ReLU()(bn.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.relu(input, True) if self.inplace else _core.relu(input)


class ReLU6(_Activation):
    """`min(max(x, 0), 6)`.

    >>> nn.ReLU6()(bn.asarray([-1.0, 7.0])).tolist()
    [0.0, 6.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.relu6(input, self.inplace)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`.

    >>> nn.Sigmoid()(bn.asarray([0.0, 100.0])).tolist()
    [0.5, 1.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.sigmoid(input)


class LogSigmoid(Module):
    """`log(sigmoid(x))`.

    >>> nn.LogSigmoid()(bn.asarray([-1000.0])).tolist()
    [-1000.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.logsigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent.

    >>> nn.Tanh()(bn.asarray([0.0, 100.0])).tolist()
    [0.0, 1.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.tanh(input)


class SiLU(_Activation):
    """`x * sigmoid(x)`.

    >>> nn.SiLU()(bn.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.silu(input, True) if self.inplace else _core.silu(input)


class Mish(_Activation):
    """`x * tanh(softplus(x))`.

    >>> nn.Mish()(bn.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.mish(input, self.inplace)


class SELU(_Activation):
    """`ELU`, scaled so that it keeps a mean of 0 and a variance of 1.

    >>> nn.SELU()(bn.asarray([0.0])).tolist()
    [0.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.selu(input, self.inplace)


class Hardsigmoid(_Activation):
    """`relu6(x + 3) / 6`.

    >>> nn.Hardsigmoid()(bn.asarray([0.0, 4.0])).tolist()
    [0.5, 1.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.hardsigmoid(input, self.inplace)


class Hardswish(_Activation):
    """`x * relu6(x + 3) / 6`.

    >>> nn.Hardswish()(bn.asarray([-1.5, 4.0])).tolist()
    [-0.375, 4.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.hardswish(input, self.inplace)


class LeakyReLU(_Activation):
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    >>> nn.LeakyReLU(0.25)(bn.asarray([-2.0, 2.0])).tolist()
    [-0.5, 2.0]
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = number("LeakyReLU", "negative_slope", negative_slope)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)

    def extra_repr(self) -> str:
        return settings(self, "negative_slope")


class PReLU(Module):
    """`LeakyReLU` with learned slopes in `weight`: one, or one for each channel on axis 1.

    >>> nn.PReLU()(bn.asarray([-2.0, 2.0])).tolist()
    [-0.5, 2.0]
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters = _arguments.integer("PReLU", "num_parameters", num_parameters, low=1)
        self.init = number("PReLU", "init", init)
        self.weight = Maker("PReLU", device, dtype).full((self.num_parameters,), self.init)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return settings(self, "num_parameters")


class ELU(_Activation):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    >>> nn.ELU()(bn.asarray([-100.0, 2.0])).tolist()
    [-1.0, 2.0]
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = number("ELU", "alpha", alpha)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)

    def extra_repr(self) -> str:
        return settings(self, "alpha")


class GELU(Module):
    """`x` times the normal distribution function at `x`, or its approximation by `tanh`.

    >>> nn.GELU()(bn.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        super().__init__()
        check_option("GELU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.gelu(input, self.approximate)

    def extra_repr(self) -> str:
        return settings(self, "approximate")


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`.

    >>> nn.Softplus()(bn.asarray([-1000.0, 1000.0])).tolist()
    [0.0, 1000.0]
    """

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta = number("Softplus", "beta", beta)
        self.threshold = number("Softplus", "threshold", threshold)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)

    def extra_repr(self) -> str:
        return settings(self, "beta", "threshold")


class Hardtanh(_Activation):
    """`x`, held between `min_val` and `max_val`.

    >>> nn.Hardtanh()(bn.asarray([-3.0, 0.5])).tolist()
    [-1.0, 0.5]
    """

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = bounds("Hardtanh", min_val, max_val)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.hardtanh(input, self.min_val, self.max_val, self.inplace)

    def extra_repr(self) -> str:
        return settings(self, "min_val", "max_val")


class _Softmax(Module):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = None if dim is None else _arguments.integer(type(self).__name__, "dim", dim)

    def _axis(self, x: Tensor) -> int:
        if self.dim is not None:
            return self.dim
        return 0 if x.ndim in (0, 1, 3) else 1

    def extra_repr(self) -> str:
        return settings(self, "dim")


class Softmax(_Softmax):
    """`exp(x) / sum(exp(x))` along `dim`. As in PyTorch, `None` is 0 for 1 or 3 axes, or else 1.

    >>> nn.Softmax(-1)(bn.asarray([1000.0, 1000.0])).tolist()
    [0.5, 0.5]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        x = tensor(input)
        return functional.softmax(x, self._axis(x))


class LogSoftmax(_Softmax):
    """The logarithm of `Softmax`, without overflow or underflow.

    >>> nn.LogSoftmax(-1)(bn.asarray([0.0, -1000.0])).tolist()
    [0.0, -1000.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        x = tensor(input)
        return functional.log_softmax(x, self._axis(x))


class GLU(Module):
    """The first half along `dim`, times the sigmoid of the second half.

    >>> nn.GLU()(bn.asarray([4.0, 0.0])).tolist()
    [2.0]
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = _arguments.integer("GLU", "dim", dim)

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.glu(input, self.dim)

    def extra_repr(self) -> str:
        return settings(self, "dim")


class SwiGLU(Module):
    """The gated feed-forward block `down_proj(silu(gate_proj(x)) * up_proj(x))`.

    It maps (..., features) to the same shape. The weights have the names that Llama gives them.

    >>> list(nn.SwiGLU(8, 20).parameters())
    ['gate_proj.weight', 'up_proj.weight', 'down_proj.weight']
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        outer = _arguments.integer("SwiGLU", "features", features, low=1)
        hidden = _arguments.integer("SwiGLU", "hidden_features", hidden_features, low=1)
        dtype = Maker("SwiGLU", device, dtype).dtype
        self.gate_proj = Linear(outer, hidden, bias, device, dtype)
        self.up_proj = Linear(outer, hidden, bias, device, dtype)
        self.down_proj = Linear(hidden, outer, bias, device, dtype)

    def forward(self, input: _TensorLike) -> Tensor:
        hidden = functional.swiglu(self.gate_proj(input), self.up_proj(input))
        output: Tensor = self.down_proj(hidden)
        return output
