"""Transformer layers, and stacks of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Literal

from burnish import _core
from burnish._array.common import named, tensor
from burnish._base import _arguments
from burnish._core import Tensor
from burnish.nn import functional, init
from burnish.nn._attention import MultiheadAttention
from burnish.nn._common import Maker, check_option, layer_count
from burnish.nn._containers import ModuleList, checked
from burnish.nn._layers import Dropout, Linear
from burnish.nn._lora import like_weight
from burnish.nn._module import Module
from burnish.nn._norms import LayerNorm

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = [
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

_Block = Callable[[Tensor], Tensor]


class _TransformerLayer(Module):
    _has_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Literal["relu", "gelu"] | _Block = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        _arguments.integer(op, "dim_feedforward", dim_feedforward, low=1)
        if not callable(activation):
            check_option(op, "activation", activation, ("relu", "gelu"))
            activation = functional.relu if activation == "relu" else functional.gelu

        @named(op)
        def attention() -> MultiheadAttention:
            return MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )

        @named(op)
        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)

        self.norm_first = norm_first
        self.self_attn = attention()
        if self._has_memory:
            self.multihead_attn = attention()
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1, self.dropout1 = norm(), Dropout(dropout)
        self.norm2, self.dropout2 = norm(), Dropout(dropout)
        if self._has_memory:
            self.norm3, self.dropout3 = norm(), Dropout(dropout)
        self.activation: _Block = activation

    def _tensor(self, x: _TensorLike) -> Tensor:
        return x if isinstance(x, Tensor) else tensor(x, like_weight(self.linear1).device)

    def _residual(self, x: Tensor, block: _Block, norm: _Block, dropout: _Block) -> Tensor:
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return output


def _attending(
    attention: MultiheadAttention,
    memory: _TensorLike | None,
    mask: _TensorLike | None,
    padding: _TensorLike | None,
    is_causal: bool,
) -> _Block:
    """Return the block that attends to `memory` or, without one, to its own input."""

    def block(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        output: Tensor = attention(
            x, source, source, padding, need_weights=False, attn_mask=mask, is_causal=is_causal
        )[0]
        return output

    return block


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention, then a feed-forward block, each with a residual path and a layer norm.

    The input is (L, N, d_model), or (N, L, d_model) with `batch_first`. The masks are those of
    `MultiheadAttention`, and `is_causal` needs none.

    >>> layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    >>> layer(bn.ones((3, 5, 8)), is_causal=True).shape
    (3, 5, 8)
    """

    _has_memory = False

    def forward(
        self,
        src: _TensorLike,
        src_mask: _TensorLike | None = None,
        src_key_padding_mask: _TensorLike | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self._tensor(src)
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(x, attend, self.norm1, self.dropout1)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_TransformerLayer):
    """As `TransformerEncoderLayer`, with attention to `memory` between its two blocks.

    >>> layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    >>> layer(bn.ones((3, 5, 8)), bn.ones((3, 7, 8)), tgt_is_causal=True).shape
    (3, 5, 8)
    """

    _has_memory = True

    def forward(
        self,
        tgt: _TensorLike,
        memory: _TensorLike,
        tgt_mask: _TensorLike | None = None,
        memory_mask: _TensorLike | None = None,
        tgt_key_padding_mask: _TensorLike | None = None,
        memory_key_padding_mask: _TensorLike | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x, memory = self._tensor(tgt), self._tensor(memory)
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(x, attend, self.norm1, self.dropout1)
        x = self._residual(x, recall, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        op = type(self).__name__
        self.num_layers = layer_count(op, num_layers)
        self.layers = ModuleList(checked(op, layer).clone() for _ in range(self.num_layers))
        self.norm = norm

    def _run(self, input: _TensorLike, *args: object, **kwargs: object) -> Tensor:
        x = input
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return tensor(x if self.norm is None else self.norm(x))


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer`, which start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` only steer a fast path of PyTorch's, and do nothing.

    >>> stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), num_layers=2)
    >>> stack(bn.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: _TensorLike,
        mask: _TensorLike | None = None,
        src_key_padding_mask: _TensorLike | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._run(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer`, which start with its weights, and then `norm`.

    >>> stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), num_layers=2)
    >>> stack(bn.ones((5, 3, 8)), bn.ones((7, 3, 8))).shape
    (5, 3, 8)
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: _TensorLike,
        memory: _TensorLike,
        tgt_mask: _TensorLike | None = None,
        memory_mask: _TensorLike | None = None,
        tgt_key_padding_mask: _TensorLike | None = None,
        memory_key_padding_mask: _TensorLike | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._run(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder stack, and a decoder stack that attends to its output.

    >>> model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    >>> model(bn.ones((3, 7, 8)), bn.ones((3, 5, 8)), tgt_is_causal=True).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Literal["relu", "gelu"] | _Block = "relu",
        *,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: _DeviceLike | None = None,
        dtype: _DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        layer = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps)
        options = (batch_first, norm_first, bias, device, dtype)
        norm = (d_model, layer_norm_eps, True, bias, device, dtype)
        self.encoder = TransformerEncoder(
            TransformerEncoderLayer(*layer, *options), num_encoder_layers, LayerNorm(*norm)
        )
        self.decoder = TransformerDecoder(
            TransformerDecoderLayer(*layer, *options), num_decoder_layers, LayerNorm(*norm)
        )
        for parameter in self.parameters().values():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: _TensorLike,
        tgt: _TensorLike,
        src_mask: _TensorLike | None = None,
        tgt_mask: _TensorLike | None = None,
        memory_mask: _TensorLike | None = None,
        src_key_padding_mask: _TensorLike | None = None,
        tgt_key_padding_mask: _TensorLike | None = None,
        memory_key_padding_mask: _TensorLike | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        output: Tensor = self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        return output

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: _DeviceLike | None = None, dtype: _DTypeLike | None = None
    ) -> Tensor:
        """Return the float mask of (sz, sz) that hides from each position those after it.

        >>> nn.Transformer.generate_square_subsequent_mask(2).tolist()
        [[0.0, -inf], [0.0, 0.0]]
        """
        op = "generate_square_subsequent_mask"
        places = _core.arange(_arguments.integer(op, "sz", sz, low=0), device=device)
        mask = _core.where(places > places[:, None], -math.inf, 0.0)
        return mask.astype(Maker(op, device, dtype).dtype)
