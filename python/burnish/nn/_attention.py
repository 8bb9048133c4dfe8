"""Attention with several heads, and the rotary encoding of positions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import cast, compiled, named, tensor, widened
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish.nn import functional
from burnish.nn._common import Maker, check_floats, check_shapes, settings
from burnish.nn._layers import Linear
from burnish.nn._lora import like_weight
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter
from burnish.nn._quantized import Quantized, layout_of, linear_by
from burnish.nn.functional._attention import rope_settings

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = ["MultiheadAttention", "RoPE"]

_Operands = tuple[list[Tensor], list[Tensor]]
# The names of the input projections' weights.
_JOINED, _SEPARATE = ("in_proj_weight",), ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class MultiheadAttention(Module):
    """Attention with `num_heads` heads over (L, N, E), (N, L, E) with `batch_first`, or (L, E).

    A call returns the output and the attention weights; `need_weights=False` saves their cost.
    As in PyTorch, a bool mask of this layer is true where a key is hidden, and a float mask adds
    to the scores. `is_causal` needs no mask. A query that sees no key has weights of zero.

    >>> x = bn.ones((2, 5, 8))
    >>> output, weights = nn.MultiheadAttention(8, 4, batch_first=True)(x, x, x, is_causal=True)
    >>> output.shape, weights[0, 1].tolist()
    ((2, 5, 8), [0.5, 0.5, 0.0, 0.0, 0.0])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        op = "MultiheadAttention"
        self.embed_dim = width = _arguments.integer(op, "embed_dim", embed_dim, low=1)
        self.num_heads = _arguments.integer(op, "num_heads", num_heads, low=1)
        self.head_dim, rest = divmod(width, self.num_heads)
        if rest:
            reason = f"the number of heads must divide the {width} features, got {num_heads}"
            raise ArgumentError(op, reason, {"embed_dim": width, "num_heads": num_heads})
        self.kdim = width if kdim is None else _arguments.integer(op, "kdim", kdim, low=1)
        self.vdim = width if vdim is None else _arguments.integer(op, "vdim", vdim, low=1)
        self.dropout = _arguments.real(op, "dropout", dropout, at_most=1)
        self.add_zero_attn = add_zero_attn
        self.batch_first = batch_first

        make = Maker(op, device, dtype)

        def glorot(rows: int, columns: int) -> Parameter:
            return make.uniform((rows, columns), (rows + columns) / 6)

        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = glorot(3 * width, width) if is_packed else None
        self.q_proj_weight = None if is_packed else glorot(width, width)
        self.k_proj_weight = None if is_packed else glorot(width, self.kdim)
        self.v_proj_weight = None if is_packed else glorot(width, self.vdim)
        self.in_proj_bias = make.full((3 * width,), 0.0) if bias else None
        self.bias_k = make.normal((1, 1, width), width**-0.5) if add_bias_kv else None
        self.bias_v = make.normal((1, 1, width), width**-0.5) if add_bias_kv else None
        self.out_proj = Linear(width, width, False, device, dtype)
        if bias:
            self.out_proj.bias = make.full((width,), 0.0)

    @named("MultiheadAttention")
    def forward(
        self,
        query: _TensorLike,
        key: _TensorLike,
        value: _TensorLike,
        key_padding_mask: _TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: _TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        given = [
            x if isinstance(x, Tensor) else tensor(x, like_weight(self.out_proj).device)
            for x in (query, key, value)
        ]
        names = self._projections()
        # The last of the inputs stands for those after it too, and one product serves them.
        if names is _JOINED and key is value:
            del given[1 if query is key else 2 :]
        p = self.dropout if self.training else 0.0
        heads, *shares = (_attend if p else _attend_without_draws)(
            *self._operands(given, names),
            self.in_proj_bias,
            (self.bias_k, self.bias_v, self.add_zero_attn),
            (attn_mask, key_padding_mask, is_causal),
            (self.num_heads, self.batch_first, need_weights, average_attn_weights),
            p,
        )
        return self.out_proj(heads), shares[0] if shares else None

    def _projections(self) -> tuple[str, ...]:
        # A packed weight is not among the attributes, and reading it would unpack it.
        return _SEPARATE if vars(self).get("in_proj_weight", True) is None else _JOINED

    def _operands(self, given: list[Tensor], names: Sequence[str]) -> _Operands:
        """Return the inputs and the weights of `_attend`."""
        return given, [getattr(self, name) for name in names]


class QuantizedMultiheadAttention(Quantized, MultiheadAttention, plain=MultiheadAttention):
    """A `MultiheadAttention` that projects its inputs without unpacking the weights."""

    def _operands(self, given: list[Tensor], names: Sequence[str]) -> _Operands:
        _check(given, [layout_of(self, name)[0][1] for name in names], self.batch_first)
        products = [functools.partial(linear_by, self, name) for name in names]
        return _projected(given, products, self.in_proj_bias, self.embed_dim), []


def _attend(
    given: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    extras: tuple[Tensor | None, Tensor | None, bool],
    masks: tuple[_TensorLike | None, _TensorLike | None, bool],
    options: tuple[int, bool, bool, bool],
    p: float,
) -> list[Tensor]:
    """Return the heads side by side in the inputs' layout, and the weights if they are needed.

    With no `weights`, the inputs are projected already.
    """
    bias_k, bias_v, add_zero_attn = extras
    attn_mask, key_padding_mask, is_causal = masks
    num_heads, batch_first, need_weights, average_attn_weights = options
    if weights:
        for x, weight in zip(given, weights * 3, strict=False):
            check_floats(x, weight=weight)
        _check(given, [weight.shape[1] for weight in weights], batch_first)
        products = [functools.partial(_linear, weight) for weight in weights]
        given = _projected(given, products, bias, weights[0].shape[1])
    is_batched = given[0].ndim == 3
    q, k, v = (x[None] if not is_batched else x if batch_first else x.swapaxes(0, 1) for x in given)
    (batch, queries, width), keys = q.shape, k.shape[1]
    mask = _mask(q, k, attn_mask, key_padding_mask, num_heads, is_batched)
    # Beside a mask, PyTorch takes `is_causal` only as a hint of what the mask holds.
    is_causal = is_causal and (attn_mask is None or queries == keys)
    if is_causal and queries != keys:
        reason = f"is_causal is ambiguous for {queries} queries and {keys} keys; give attn_mask"
        raise ArgumentError("", reason, {"queries": queries, "keys": keys})

    k, v = _extended(k, bias_k, add_zero_attn), _extended(v, bias_v, add_zero_attn)
    if is_causal and (need_weights or k.shape[1] > keys):
        places = _core.arange(keys, device=q.device)
        mask, is_causal = _added(mask, places > places[:, None], q), False
    if mask is not None and k.shape[1] > keys:
        mask = functional.pad(mask, (0, k.shape[1] - keys))

    q, k, v = (
        x.reshape(batch, x.shape[1], num_heads, width // num_heads).swapaxes(1, 2)
        for x in (q, k, v)
    )
    wanted = []
    if need_weights:
        shares = cast(functional.dropout(_weights(q, k, mask), p), v.dtype)
        heads = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
        wanted = [shares if is_batched else shares[0]]
    else:
        heads = functional.scaled_dot_product_attention(q, k, v, mask, p, is_causal)
    if is_batched and not batch_first:
        return [_core.permute_dims(heads, (2, 0, 1, 3)).reshape(queries, batch, width), *wanted]
    joined = heads.swapaxes(1, 2).reshape(batch, queries, width)
    return [joined if is_batched else joined[0], *wanted]


_attend_without_draws = compiled(_attend, list)


def _check(given: list[Tensor], columns: list[int], batch_first: bool) -> None:
    (q, k, v), axis = [*given, given[-1], given[-1]][:3], 0 if batch_first else 1
    widths = tuple(columns * 3)[:3]
    if not (
        q.ndim in (2, 3)
        and q.ndim == k.ndim
        and k.shape[:-1] == v.shape[:-1]
        and (q.shape[-1], k.shape[-1], v.shape[-1]) == widths
        and (q.ndim == 2 or q.shape[axis] == k.shape[axis])
    ):
        layout = "(batch, {}, {})" if batch_first else "({}, batch, {})"
        query, key, value = map(layout.format, "LSS", widths)
        raise ShapeError(
            "",
            f"expected a query of {query}, a key of {key} and a value of {value}, or all "
            f"three without the batch axis, got {q.shape}, {k.shape} and {v.shape}",
            {"query": q.shape, "key": k.shape, "value": v.shape},
        )


def _linear(
    weight: Tensor, x: Tensor, bias: Tensor | None, rows: Callable[[Tensor], Tensor]
) -> Tensor:
    return functional.linear(x, rows(weight), bias)


def _projected(
    given: list[Tensor], products: Sequence[Callable[..., Tensor]], bias: Tensor | None, width: int
) -> list[Tensor]:
    """Return the queries, keys and values, by three weights or by one that holds them all.

    Each of `products` is `_linear` with one of them.
    """
    parts, is_joined = [], len(products) == 1
    for at, x in enumerate(given):
        count = 3 - at if at == len(given) - 1 else 1
        rows = slice(at * width, (at + count) * width)
        own = operator.itemgetter(rows if is_joined else slice(None))
        y = products[0 if is_joined else at](x, None if bias is None else bias[rows], own)
        parts += [y[..., i * width : (i + 1) * width] for i in range(count)]
    return parts


def _extended(x: Tensor, learned: Tensor | None, add_zeros: bool) -> Tensor:
    """Append the rows of `add_bias_kv` and `add_zero_attn` to keys or values."""
    if learned is not None:
        row = _core.broadcast_to(cast(learned, x.dtype), (len(x), 1, x.shape[2]))
        x = _core.concat([x, row], 1)
    return functional.pad(x, (0, 0, 0, 1)) if add_zeros else x


def _mask(
    q: Tensor,
    k: Tensor,
    attn_mask: _TensorLike | None,
    key_padding_mask: _TensorLike | None,
    num_heads: int,
    is_batched: bool,
) -> Tensor | None:
    """Return the two masks as one that adds to scores of (batch, heads, queries, keys)."""
    (batch, queries, _), keys, total = q.shape, k.shape[1], None
    if attn_mask is not None:
        mask = tensor(attn_mask, q.device)
        if mask.ndim == 3:
            check_shapes((batch * num_heads, queries, keys), attn_mask=mask)
            mask = mask.reshape(batch, num_heads, queries, keys)
        else:
            check_shapes((queries, keys), attn_mask=mask)
        total = _added(total, mask, q)
    if key_padding_mask is not None:
        mask = tensor(key_padding_mask, q.device)
        check_shapes((batch, keys) if is_batched else (keys,), key_padding_mask=mask)
        total = _added(total, mask.reshape(batch, 1, 1, keys), q)
    return total


def _added(total: Tensor | None, mask: Tensor, q: Tensor) -> Tensor:
    """Return `total` plus `mask`, in which true counts as minus infinity."""
    if mask.dtype.kind not in "bf":
        reason = (
            f"expected a mask of bools or floats, got {mask.dtype.name}; convert it with astype"
        )
        raise DTypeError("", reason, {"dtype": mask.dtype})
    term = _core.where(mask, -math.inf, 0.0) if mask.dtype.kind == "b" else mask
    term = cast(term, _core.result_type(q, _core.float32))
    return term if total is None else total + term


def _weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    scores = widened((q * q.shape[-1] ** -0.5) @ k.mT)
    if mask is None:
        return functional.softmax(scores)
    is_blind = (mask == -math.inf).all(-1, keepdims=True)
    return _core.where(is_blind, 0.0, functional.softmax(scores + _core.where(is_blind, 0.0, mask)))


class RoPE(Module):
    """`nn.functional.rope` as a module. A call takes (..., L, E) and the first row's position.

    >>> x = bn.ones((2, 4, 3, 8))
    >>> bn.all(nn.RoPE()(x)[:, :, 2:] == nn.RoPE()(x[:, :, 2:], offset=2)).item()
    True
    """

    def __init__(
        self, dims: int | None = None, *, base: float = 10000.0, interleaved: bool = False
    ) -> None:
        super().__init__()
        self.dims, self.base = rope_settings("RoPE", dims, base)
        self.interleaved = interleaved

    def forward(self, input: _TensorLike, offset: _TensorLike = 0) -> Tensor:
        return functional.rope(
            input, offset, dims=self.dims, base=self.base, interleaved=self.interleaved
        )

    def extra_repr(self) -> str:
        return settings(self, "dims", "base", "interleaved")
