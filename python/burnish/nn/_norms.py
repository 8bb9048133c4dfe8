"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from burnish import _core
from burnish._array.common import device_of, tensor
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn import functional
from burnish.nn._common import Maker, settings
from burnish.nn._module import Module
from burnish.nn.functional._norms import trailing_shape

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


class _ChannelNorm(Module):
    """A scale, a shift and running statistics for each channel, any of which may be absent."""

    # The axes after the channels, by the rank of each input that the layer takes.
    _layouts: ClassVar[dict[int, str]]

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        self.num_features = _arguments.integer(op, "num_features", num_features, low=0)
        self.eps = _arguments.real(op, "eps", eps)
        self.momentum = (
            None if momentum is None else _arguments.real(op, "momentum", momentum, at_most=1)
        )
        self.affine = affine
        self.track_running_stats = track_running_stats
        make, shape = Maker(op, device, dtype), (self.num_features,)
        self.weight = make.full(shape, 1.0) if affine else None
        self.bias = make.full(shape, 0.0) if affine and bias else None
        for name, start in (
            ("running_mean", make.buffer(shape, 0.0)),
            ("running_var", make.buffer(shape, 1.0)),
            ("num_batches_tracked", _core.zeros((), _core.int64, device=device)),
        ):
            self.register_buffer(name, start if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far.

        >>> layer = nn.BatchNorm1d(1)
        >>> _ = layer(bn.asarray([[1.0], [5.0]]))
        >>> layer.reset_running_stats()
        >>> layer.running_mean.tolist(), layer.num_batches_tracked.item()
        ([0.0], 0)
        """
        buffers = (self.running_mean, self.running_var, self.num_batches_tracked)
        for buffer, start in zip(buffers, (0, 1, 0), strict=True):
            if buffer is not None:
                buffer.assign(_core.full_like(buffer, start))

    def extra_repr(self) -> str:
        shown = settings(self, "eps", "momentum", "affine", "track_running_stats")
        return f"{self.num_features}, {shown}"


class _BatchNorm(_ChannelNorm):
    def forward(self, input: _TensorLike) -> Tensor:
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        x = input if isinstance(input, Tensor) else tensor(input, device_of(self.weight, mean))
        if x.ndim not in self._layouts or x.shape[1] != self.num_features:
            shapes = (f"(batch, {self.num_features}{rest})" for rest in self._layouts.values())
            reason = f"expected an input of {' or '.join(shapes)}, got shape {x.shape}"
            raise ShapeError(type(self).__name__, reason, {"input": x.shape})
        if mean is not None and (self._frozen or not self.training):
            return functional.batch_norm(x, mean, var, self.weight, self.bias, eps=self.eps)
        if mean is None or batches is None or not self.track_running_stats:
            return functional.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        step: float | Tensor | None = self.momentum
        if step is None:
            step = 1 / (batches + 1).astype(_core.result_type(mean, _core.float32))
        y = functional.batch_norm(x, mean, var, self.weight, self.bias, True, step, self.eps)
        batches.assign(batches + 1)
        return y


class BatchNorm1d(_BatchNorm):
    """Standardise each channel of (N, C) or (N, C, L) over the batch; then scale and shift.

    Training moves the buffers `running_mean` and `running_var` by `momentum`, or with `None` keeps
    a plain average. In evaluation mode, and when frozen, the layer uses them and leaves them be.

    >>> layer = nn.BatchNorm1d(1, eps=0, momentum=0.5)
    >>> layer(bn.asarray([[1.0], [3.0]])).tolist(), layer.running_mean.tolist()
    ([[-1.0], [1.0]], [1.0])
    """

    _layouts: ClassVar = {2: "", 3: ", length"}


class BatchNorm2d(_BatchNorm):
    """As `BatchNorm1d`, for (N, C, H, W).

    >>> list(nn.BatchNorm2d(3).state_dict())
    ['weight', 'bias', 'running_mean', 'running_var', 'num_batches_tracked']
    """

    _layouts: ClassVar = {4: ", height, width"}


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm1d`, for (N, C, D, H, W).

    >>> nn.BatchNorm3d(3)(bn.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 4, 4, 4)
    """

    _layouts: ClassVar = {5: ", depth, height, width"}


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: _TensorLike) -> Tensor:
        mean, var = self.running_mean, self.running_var
        x = input if isinstance(input, Tensor) else tensor(input, device_of(self.weight, mean))
        [(rank, rest)] = self._layouts.items()
        if x.ndim not in (rank - 1, rank) or x.shape[1 - rank] != self.num_features:
            one = f"{self.num_features}{rest}"
            reason = f"expected an input of (batch, {one}) or ({one}), got shape {x.shape}"
            raise ShapeError(type(self).__name__, reason, {"input": x.shape})
        is_fixed = mean is not None and (self._frozen or not self.training)
        batch, step = x if x.ndim == rank else x[None], self.momentum or 0.0
        y = functional.instance_norm(
            batch, mean, var, self.weight, self.bias, not is_fixed, step, self.eps
        )
        return y if x.ndim == rank else y[0]


class InstanceNorm1d(_InstanceNorm):
    """Standardise each channel of each example of (N, C, L) or (C, L).

    By default it has no weights, and does the same in both modes. With `track_running_stats` it
    keeps running statistics, and uses them in evaluation mode and when frozen.

    >>> nn.InstanceNorm1d(2, eps=0)(bn.asarray([[1.0, 3.0], [8.0, 0.0]])).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    _layouts: ClassVar = {3: ", length"}


class InstanceNorm2d(_InstanceNorm):
    """As `InstanceNorm1d`, for (N, C, H, W) or (C, H, W).

    >>> list(nn.InstanceNorm2d(3, affine=True).state_dict())
    ['weight', 'bias']
    """

    _layouts: ClassVar = {4: ", height, width"}


class InstanceNorm3d(_InstanceNorm):
    """As `InstanceNorm1d`, for (N, C, D, H, W) or (C, D, H, W).

    >>> nn.InstanceNorm3d(3)(bn.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 4, 4, 4)
    """

    _layouts: ClassVar = {5: ", depth, height, width"}


class LayerNorm(Module):
    """Standardise the last axes, of `normalized_shape`; then scale and shift each element.

    >>> nn.LayerNorm(2, eps=0)(bn.asarray([[1.0, 5.0]])).tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = trailing_shape("LayerNorm", normalized_shape)
        self.eps = _arguments.real("LayerNorm", "eps", eps)
        self.elementwise_affine = elementwise_affine
        make = Maker("LayerNorm", device, dtype)
        self.weight = make.full(self.normalized_shape, 1.0) if elementwise_affine else None
        self.bias = make.full(self.normalized_shape, 0.0) if elementwise_affine and bias else None

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class RMSNorm(Module):
    """Divide by the root mean square over the last axes; then scale each element.

    >>> nn.RMSNorm(2, eps=0)(bn.asarray([[2.0, -2.0]])).tolist()
    [[1.0, -1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = trailing_shape("RMSNorm", normalized_shape)
        self.eps = None if eps is None else _arguments.real("RMSNorm", "eps", eps)
        self.elementwise_affine = elementwise_affine
        make = Maker("RMSNorm", device, dtype)
        self.weight = make.full(self.normalized_shape, 1.0) if elementwise_affine else None

    def forward(self, input: _TensorLike) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class GroupNorm(Module):
    """Standardise each group of channels in each example of (N, C, ...); then scale and shift.

    >>> nn.GroupNorm(2, 4, eps=0)(bn.asarray([[1.0, 3.0, 8.0, 0.0]])).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        op = "GroupNorm"
        self.num_groups = _arguments.integer(op, "num_groups", num_groups, low=1)
        self.num_channels = _arguments.integer(op, "num_channels", num_channels, low=0)
        if self.num_channels % self.num_groups:
            raise ArgumentError(
                op,
                f"num_groups must divide the {num_channels} channels, got {num_groups}",
                {"num_groups": num_groups, "num_channels": num_channels},
            )
        self.eps = _arguments.real(op, "eps", eps)
        self.affine = affine
        make = Maker(op, device, dtype)
        self.weight = make.full((self.num_channels,), 1.0) if affine else None
        self.bias = make.full((self.num_channels,), 0.0) if affine and bias else None

    def forward(self, input: _TensorLike) -> Tensor:
        x = input if isinstance(input, Tensor) else tensor(input, device_of(self.weight))
        if self.affine and x.shape[1:2] != (self.num_channels,):
            reason = f"expected an input of (batch, {self.num_channels}, ..), got shape {x.shape}"
            raise ShapeError("GroupNorm", reason, {"input": x.shape})
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {settings(self, 'eps', 'affine')}"
