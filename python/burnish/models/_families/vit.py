"""ViT: a transformer over the patches of an image, with layer norms before each part."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks import vision
from burnish.models._blocks.patch_model import PatchModel
from burnish.models._config import Config, Reader
from burnish.models._family import Family, register, renamed

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["ViT"]

# From the name of a layer in `transformers` to that in its files.
_STORED = {
    r"\blayers\.": "encoder.layer.",
    **vision.STORED_ATTENTION,
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


@dataclass(frozen=True)
class ViTConfig(vision.Tower, Config):
    patches: vision.Patches
    pooler_width: int
    classes: int | None


def read_config(options: Mapping[str, Any]) -> ViTConfig:
    read = Reader("ViT", options)
    has_head = read.architecture("ViTModel", "ViTForImageClassification") != "ViTModel"
    read.one_of("pooler_act", "tanh")
    tower = vision.read_tower(
        read, width=768, heads=12, inner_width=3072, eps=1e-12, hidden_act="gelu"
    )
    return ViTConfig(
        read.text(),
        **vars(tower),
        patches=vision.read_patches(read, 16),
        pooler_width=read.size("pooler_output_size", tower.width),
        classes=read.classes() if has_head else None,
    )


class Block(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.layernorm_before = nn.LayerNorm(config.width, config.eps)
        self.attention = vision.Attention(config)
        self.layernorm_after = nn.LayerNorm(config.width, config.eps)
        self.mlp = vision.mlp(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, first_only: bool = False) -> Any:
        mixed = self.attention(self.layernorm_before(x), first_only=first_only)
        x = vision.leading(x, first_only) + self.drop(mixed)
        return x + self.drop(self.mlp(self.layernorm_after(x)))


class ViT(PatchModel):
    """ViT of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes prepared images of (batch, channels, height, width). While `classifier` is `None`
    it returns `features`, and with one it returns logits of (batch, classes). For images of
    another size than the config's, the positions are interpolated.

    >>> sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    >>> model = bn.models.ViT({"image_size": 32, "num_hidden_layers": 1, **sizes})
    >>> model(bn.ones((2, 3, 32, 32))).shape
    (2, 5, 16)
    >>> model.classifier = nn.Linear(16, 7)
    >>> model(bn.ones((2, 3, 32, 32))).shape
    (2, 7)
    """

    config: ViTConfig
    _image_processor = "ViT"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "vit", **config})
        self.embeddings = vision.Embeddings("ViT", settings, settings.patches)
        self.layers = [Block(settings) for _ in range(settings.layers)]
        self.layernorm = nn.LayerNorm(settings.width, settings.eps)
        self.pooler: nn.Module | None = nn.Sequential(
            {"dense": nn.Linear(settings.width, settings.pooler_width), "activation": nn.Tanh()}
        )
        self.classifier = nn.Linear(settings.width, settings.classes) if settings.classes else None

    def forward(self, images: _TensorLike) -> Any:
        if self.classifier is None:
            return self.features(images)
        return self.classifier(self._states(images, first_only=True)[:, 0])

    def pool(self, features: Tensor) -> Tensor:
        """Return the class token's features, through the pooler if the checkpoint has one."""
        first = _core.asarray(features)[..., 0, :]
        return first if self.pooler is None else self.pooler(first)

    def _blocks(self) -> list[Block]:
        return self.layers

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        if not any(name.startswith("pooler.") for name in names):
            self.pooler = None

    def _published_config(self) -> dict[str, Any]:
        has_head = self.classifier is not None
        return self._described("ViTForImageClassification" if has_head else "ViTModel")

    def _published_name(self, name: str) -> str:
        return name if self.classifier is None else self._head_name(name) or f"vit.{name}"

    def _published_weights(self) -> dict[str, Tensor]:
        return {renamed(name, _STORED): x for name, x in super()._published_weights().items()}


register(
    "vit",
    Family(
        ViT,
        lambda config: read_config(config).layers,
        renames={
            r"^vit\.": "",
            r"^encoder\.layer\.": "layers.",
            **vision.ATTENTION_RENAMES,
            r"\.intermediate\.dense\.": ".mlp.fc1.",
            r"\.output\.dense\.": ".mlp.fc2.",
        },
    ),
)
