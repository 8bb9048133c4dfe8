"""Linear maps, embeddings, dropout, and the layers that only change a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from burnish._array.common import axis_index, check_rank, named, resized, tensor
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish.nn import functional
from burnish.nn._common import Maker, check_floats, check_option, settings
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter
from burnish.nn.functional._indices import padding_row
from burnish.nn.functional._resizing import MODES

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = [
    "Dropout",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "Identity",
    "Linear",
    "Unflatten",
    "Upsample",
]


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
        make = Maker("Linear", device, dtype)
        self.weight = make.uniform((self.out_features, self.in_features), self.in_features)
        self.bias = make.uniform((self.out_features,), self.in_features) if bias else None

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{settings(self, 'in_features', 'out_features')}, bias={self.bias is not None}"


class Embedding(Module):
    """A table of vectors, from integer indices (...) to (..., embedding_dim).

    The row `padding_idx` of `weight` starts as zeros and gets no gradient.

    >>> nn.Embedding(10, 2, padding_idx=0)(bn.asarray([0])).tolist()
    [[0.0, 0.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        op = "Embedding"
        self.num_embeddings = _arguments.integer(op, "num_embeddings", num_embeddings, low=0)
        self.embedding_dim = _arguments.integer(op, "embedding_dim", embedding_dim, low=0)
        self.padding_idx = padding_row(op, padding_idx, self.num_embeddings)
        shape = (self.num_embeddings, self.embedding_dim)
        self.weight = Maker(op, device, dtype).normal(shape, 1.0)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0.0

    @classmethod
    @named("from_pretrained")
    def from_pretrained(
        cls, embeddings: _TensorLike, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """Make a layer whose weight is `embeddings`, frozen unless `freeze` is false.

        >>> nn.Embedding.from_pretrained([[1.0], [2.0]])(bn.asarray([1])).tolist()
        [[2.0]]
        """
        table = tensor(embeddings)
        check_floats(table)
        check_rank(table, 2, 2, name="embeddings")
        # An empty table costs no draws.
        layer = cls(table.shape[0], 0, padding_idx, device=table.device)
        layer.embedding_dim, layer.weight = table.shape[1], Parameter(table)
        return layer.freeze() if freeze else layer

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class Identity(Module):
    """Return the input. As in PyTorch it takes any arguments, so that it can stand for any layer.

    >>> nn.Identity(64)(bn.ones(2)).tolist()
    [1.0, 1.0]
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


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
        x, start, end = tensor(input), self.start_dim, self.end_dim
        shape = x.shape or (1,)
        start, end = start + len(shape) * (start < 0), end + len(shape) * (end < 0)
        if not 0 <= start <= end < len(shape):
            raise ShapeError(
                "Flatten",
                f"axes {self.start_dim} to {self.end_dim} are not a range within shape {x.shape}",
                {"shape": x.shape, "start_dim": self.start_dim, "end_dim": self.end_dim},
            )
        # The size is spelled out because -1 is ambiguous for an empty batch.
        return x.reshape((*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))

    def extra_repr(self) -> str:
        return settings(self, "start_dim", "end_dim")


class Unflatten(Module):
    """Split the axis `dim` into axes of `unflattened_size`, one of which may be -1.

    >>> nn.Unflatten(1, (3, -1))(bn.ones((2, 12))).shape
    (2, 3, 4)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim = _arguments.integer("Unflatten", "dim", dim)
        self.unflattened_size = tuple(
            _arguments.integer("Unflatten", "each size", size, low=-1) for size in unflattened_size
        )

    @named("Unflatten")
    def forward(self, input: _TensorLike) -> Tensor:
        x, sizes = tensor(input), self.unflattened_size
        axis = axis_index(self.dim, x.ndim)
        known = math.prod(size for size in sizes if size != -1)
        if known and sizes.count(-1) == 1:
            sizes = tuple(x.shape[axis] // known if size == -1 else size for size in sizes)
        if -1 in sizes or math.prod(sizes) != x.shape[axis]:
            reason = f"cannot split axis {self.dim} of {x.shape} into {self.unflattened_size}"
            raise ShapeError("", reason, {"shape": x.shape, "sizes": self.unflattened_size})
        return x.reshape(resized(x.shape, axis, *sizes))

    def extra_repr(self) -> str:
        return settings(self, "dim", "unflattened_size")


class Upsample(Module):
    """`nn.functional.interpolate` as a module.

    >>> nn.Upsample(scale_factor=2)(bn.asarray([[[1.0, 2.0]]])).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        check_option("Upsample", "mode", mode, tuple(MODES))
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: _TensorLike) -> Tensor:
        options = (self.mode, self.align_corners, self.recompute_scale_factor)
        return functional.interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        return settings(self, "size" if self.scale_factor is None else "scale_factor", "mode")


class _Dropout(Module):
    # Stored pickles may lack the attribute.
    inplace = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _arguments.real(type(self).__name__, "p", p, at_most=1)
        self.inplace = bool(inplace)

    def extra_repr(self) -> str:
        return settings(self, "p")


class Dropout(_Dropout):
    """In training mode, zero each element with probability `p` and scale the rest to match.

    With `inplace`, it assigns the result to its input.

    >>> sorted(set(nn.Dropout(0.5)(bn.ones(1000)).tolist()))
    [0.0, 2.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        if self.p == 0 or not self.training:
            return tensor(input)
        return functional.dropout(input, self.p, True, self.inplace)


class Dropout2d(_Dropout):
    """As `Dropout`, for whole channels of (N, C, H, W).

    >>> sorted(set(nn.Dropout2d(0.5)(bn.ones((1, 100, 2, 2))).sum(axis=(0, 2, 3)).tolist()))
    [0.0, 8.0]
    """

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.dropout2d(input, self.p, self.training, self.inplace)
