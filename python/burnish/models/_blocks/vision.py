"""The parts of a vision transformer, whose blocks CLIP's text tower has too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._base._sizes import is_always
from burnish._core import Tensor
from burnish._errors import DTypeError, ShapeError
from burnish.models._blocks.activations import activation, read_activation
from burnish.models._blocks.attention import join_heads, split_heads
from burnish.models._config import Reader
from burnish.models._image_recipe import read_sides
from burnish.nn._common import Maker
from burnish.nn._lora import like_weight

if TYPE_CHECKING:
    from burnish._core import _TensorLike

# The files of ViT and DINOv2 have other names for these layers than `transformers` has.
_ATTENTION = {f"{part[0]}_proj": f"attention.{part}" for part in ("query", "key", "value")}
_ATTENTION["o_proj"] = "output.dense"
ATTENTION_RENAMES = {rf"\.attention\.{a}\.": f".attention.{b}." for b, a in _ATTENTION.items()}
STORED_ATTENTION = {rf"\.attention\.{a}\.": f".attention.{b}." for a, b in _ATTENTION.items()}


@dataclass(frozen=True)
class Tower:
    """The settings of a stack of blocks."""

    width: int
    inner_width: int
    layers: int
    heads: int
    eps: float
    activation: str
    qkv_bias: bool
    dropout: float
    attention_dropout: float


@dataclass(frozen=True)
class Patches:
    """How an image is cut up. Each pair is a height and a width."""

    channels: int
    image_size: tuple[int, int]
    size: tuple[int, int]

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.size[0], self.image_size[1] // self.size[1]

    @property
    def count(self) -> int:
        return self.grid[0] * self.grid[1]


def read_tower(
    read: Reader, *, width: int, heads: int, inner_width: int, eps: float, hidden_act: str
) -> Tower:
    """Read the keys that ViT has. The keywords are the family's defaults."""
    read.refuse("pruned_heads", "is_causal", "is_decoder")
    width = read.size("hidden_size", width)
    heads = read.divisor("num_attention_heads", heads, of=width)
    read.one_of("head_dim", width // heads)
    return Tower(
        width=width,
        inner_width=read.size("intermediate_size", inner_width),
        layers=read.size("num_hidden_layers", 12),
        heads=heads,
        eps=read.number("layer_norm_eps", eps),
        activation=read_activation(read, "hidden_act", hidden_act),
        qkv_bias=read.flag("qkv_bias", True),
        dropout=read.probability("hidden_dropout_prob", 0.0),
        attention_dropout=read.probability("attention_probs_dropout_prob", 0.0),
    )


def read_patches(read: Reader, size: int) -> Patches:
    sides = read_sides(read, "image_size", 224), read_sides(read, "patch_size", size)
    if not (patches := Patches(read.size("num_channels", 3), *sides)).count:
        raise read.error("image_size", f"at least a patch of {patches.size}")
    return patches


def as_pixels(op: str, images: _TensorLike, first: nn.Module, patches: Patches) -> Tensor:
    """Return prepared images in the dtype of the layer `first`."""
    like = like_weight(first)
    x = images if isinstance(images, Tensor) else _core.asarray(images, device=like.device)
    remedy = "model.preprocess(images) gives that"
    if x.ndim != 4 or x.shape[1] != patches.channels:
        reason = f"expected images of (batch, {patches.channels}, height, width), got {x.shape}"
        raise ShapeError(op, f"{reason}; {remedy}", {"shape": x.shape})
    if x.dtype.kind != "f":
        raise DTypeError(op, f"expected normalised floats, got {x.dtype.name}; {remedy}")
    return x.astype(like.dtype)


def embed_patches(
    x: Tensor, projection: nn.Module, token: Tensor, positions: Tensor, patches: Patches
) -> Tensor:
    """Return the class token and the patches with their positions, as (batch, length, width)."""
    x = projection(x)
    batch, width, rows, columns = x.shape
    positions = positions.reshape(-1, width)
    own, table = positions[:1], positions[1:].reshape(1, *patches.grid, width)
    table = table.transpose(0, 3, 1, 2)
    if not (is_always(rows, patches.grid[0]) and is_always(columns, patches.grid[1])):
        table = nn.functional.interpolate(table, (rows, columns), mode="bicubic")
    x = (x + table.astype(x.dtype)).transpose(0, 2, 3, 1).reshape(batch, rows * columns, width)
    first = (token.reshape(width) + own).astype(x.dtype)
    return _core.concat([_core.broadcast_to(first, (batch, 1, width)), x], axis=1)


class Embeddings(nn.Module):
    """With the names that ViT and DINOv2 have."""

    def __init__(self, op: str, tower: Tower, patches: Patches) -> None:
        super().__init__()
        self.op, self.patches, make = op, patches, Maker(op, None, None)
        self.cls_token = make.normal((1, 1, tower.width), 0.02)
        self.position_embeddings = make.normal((1, patches.count + 1, tower.width), 0.02)
        projection = nn.Conv2d(patches.channels, tower.width, patches.size, patches.size)
        self.patch_embeddings = {"projection": projection}
        self.drop = nn.Dropout(tower.dropout)

    def forward(self, images: _TensorLike) -> Any:
        projection = self.patch_embeddings["projection"]
        x = as_pixels(self.op, images, projection, self.patches)
        tables = self.cls_token, self.position_embeddings
        return self.drop(embed_patches(x, projection, *tables, self.patches))


class Heads(nn.Module):
    """Self-attention up to its last layer, whose name differs among the families."""

    def __init__(self, tower: Tower) -> None:
        super().__init__()
        self.head_width, self.dropout = tower.width // tower.heads, tower.attention_dropout
        self.q_proj = nn.Linear(tower.width, tower.width, tower.qkv_bias)
        self.k_proj = nn.Linear(tower.width, tower.width, tower.qkv_bias)
        self.v_proj = nn.Linear(tower.width, tower.width, tower.qkv_bias)

    def mixed(
        self,
        x: Tensor,
        visible: Tensor | None = None,
        causal: bool = False,
        first_only: bool = False,
    ) -> Tensor:
        """With `first_only`, the result is that of the class token alone."""
        projected = self.q_proj(leading(x, first_only)), self.k_proj(x), self.v_proj(x)
        q, k, v = (split_heads(each, self.head_width) for each in projected)
        dropout = self.dropout if self.training else 0.0
        x = nn.functional.scaled_dot_product_attention(q, k, v, visible, dropout, causal)
        return join_heads(x)


class Attention(Heads):
    def __init__(self, tower: Tower) -> None:
        super().__init__(tower)
        self.o_proj = nn.Linear(tower.width, tower.width)

    def forward(self, x: Tensor, first_only: bool = False) -> Any:
        return self.o_proj(self.mixed(x, first_only=first_only))


def leading(x: Tensor, first_only: bool) -> Tensor:
    return x[:, :1] if first_only else x


def through(blocks: list[Any], x: Tensor, *, first_only: bool) -> Tensor:
    """Run the blocks. If only the class token is wanted, the last one computes no other."""
    for block in blocks[:-1]:
        x = block(x)
    last: Tensor = blocks[-1](x, first_only=first_only)
    return last


def mlp(tower: Tower) -> nn.Sequential:
    return nn.Sequential(
        {
            "fc1": nn.Linear(tower.width, tower.inner_width),
            "activation": activation(tower.activation),
            "fc2": nn.Linear(tower.inner_width, tower.width),
        }
    )


class DropPath(nn.Module):
    """Stochastic depth: in training, each example skips a branch with probability `dropout`."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return x
        ones = _core.ones((x.shape[0], *[1] * (x.ndim - 1)), x.dtype, device=x.device)
        return x * nn.functional.dropout(ones, self.dropout)
