"""What the vision transformers with a class token and a last norm have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from burnish import nn
from burnish._core import Tensor
from burnish.models._blocks import vision
from burnish.models._vision import ImageModel
from burnish.nn._lora import like_weight

if TYPE_CHECKING:
    from burnish._core import _TensorLike


class PatchModel(ImageModel):
    config: Any
    embeddings: vision.Embeddings
    layernorm: nn.LayerNorm

    def features(self, images: _TensorLike) -> Tensor:
        """Return the last state of the class token and each patch, of (batch, length, width)."""
        return self._states(images, first_only=False)

    def pool(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def _blocks(self) -> list[Any]:
        raise NotImplementedError

    def _states(self, images: _TensorLike, *, first_only: bool) -> Tensor:
        x = vision.through(self._blocks(), self.embeddings(images), first_only=first_only)
        normed: Tensor = self.layernorm(x)
        return normed

    def _image_vectors(self, images: Tensor) -> Tensor:
        return self.pool(self._states(images, first_only=True))

    def _channels(self) -> int:
        channels: int = self.config.patches.channels
        return channels

    def _like(self) -> Tensor:
        return like_weight(self.layernorm)
