"""DINOv2: a vision transformer with a learned scale on each branch."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks import vision
from burnish.models._blocks.patch_model import PatchModel
from burnish.models._config import Config, Reader
from burnish.models._family import Family, register, renamed
from burnish.nn._common import Maker

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["DINOv2"]

# From the name of a layer in `transformers` to that in its files.
_STORED = {**vision.STORED_ATTENTION, r"\.down_proj\.": ".weights_out."}


@dataclass(frozen=True)
class DINOv2Config(vision.Tower, Config):
    patches: vision.Patches
    gated: bool
    layer_scale: float
    drop_path: float
    classes: int | None


def read_config(options: Mapping[str, Any]) -> DINOv2Config:
    read = Reader("DINOv2", options)
    has_head = read.architecture("Dinov2Model", "Dinov2ForImageClassification") != "Dinov2Model"
    inner = int(read.size("hidden_size", 768) * read.number("mlp_ratio", 4))
    if gated := read.flag("use_swiglu_ffn", False):
        # Two thirds, since there are three matrices, and then up to a multiple of 8.
        inner = -(-(inner * 2 // 3) // 8) * 8
    tower = vision.read_tower(
        read, width=768, heads=12, inner_width=inner, eps=1e-6, hidden_act="gelu"
    )
    return DINOv2Config(
        read.text(),
        **vars(replace(tower, inner_width=inner)),
        patches=vision.read_patches(read, 14),
        gated=gated,
        layer_scale=read.number("layerscale_value", 1.0),
        drop_path=read.probability("drop_path_rate", 0.0),
        classes=read.classes() if has_head else None,
    )


class Embeddings(vision.Embeddings):
    def __init__(self, config: DINOv2Config) -> None:
        super().__init__("DINOv2", config, config.patches)
        # Only pretraining reads it, but `transformers` expects it in a checkpoint.
        self.mask_token = Maker("DINOv2", None, None).full((1, config.width), 0.0)


class SwiGLU(nn.Module):
    def __init__(self, config: DINOv2Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.width, config.inner_width)
        self.up_proj = nn.Linear(config.width, config.inner_width)
        self.down_proj = nn.Linear(config.inner_width, config.width)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class LayerScale(nn.Module):
    def __init__(self, config: DINOv2Config) -> None:
        super().__init__()
        self.lambda1 = Maker("DINOv2", None, None).full((config.width,), config.layer_scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.lambda1


class Block(nn.Module):
    def __init__(self, config: DINOv2Config) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width, config.eps)
        self.attention = vision.Attention(config)
        self.layer_scale1 = LayerScale(config)
        self.norm2 = nn.LayerNorm(config.width, config.eps)
        self.mlp = SwiGLU(config) if config.gated else vision.mlp(config)
        self.layer_scale2 = LayerScale(config)
        self.drop_path = vision.DropPath(config.drop_path)

    def forward(self, x: Tensor, first_only: bool = False) -> Any:
        mixed = self.attention(self.norm1(x), first_only=first_only)
        x = vision.leading(x, first_only) + self.drop_path(self.layer_scale1(mixed))
        return x + self.drop_path(self.layer_scale2(self.mlp(self.norm2(x))))


class DINOv2(PatchModel):
    """DINOv2 of any size, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes prepared images of (batch, channels, height, width), of any size. While
    `classifier` is `None` it returns `features`, and with one it returns logits of (batch,
    classes). A head reads the class token and then the mean of the patches, which is twice
    `config.width`. An `nn.Linear` of `config.width` inputs is widened with zeros.

    >>> sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model = bn.models.DINOv2(sizes)
    >>> model(bn.ones((2, 3, 28, 42))).shape
    (2, 7, 16)
    >>> model.classifier = nn.Linear(2 * 16, 5)
    >>> model(bn.ones((2, 3, 28, 42))).shape
    (2, 5)
    """

    config: DINOv2Config
    embeddings: Embeddings
    _image_processor = "Bit"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = settings = read_config({"model_type": "dinov2", **config})
        self.embeddings = Embeddings(settings)
        self.encoder = {"layer": [Block(settings) for _ in range(settings.layers)]}
        self.layernorm = nn.LayerNorm(settings.width, settings.eps)
        classes = settings.classes
        self.classifier = nn.Linear(2 * settings.width, classes) if classes else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "classifier":
            for layer in value.children() if isinstance(value, nn.Sequential) else [value]:
                if type(layer) is nn.Linear and layer.in_features == self.config.width:
                    _widen(layer)
                if not isinstance(layer, nn.Dropout):
                    break
        super().__setattr__(name, value)

    def forward(self, images: _TensorLike) -> Any:
        x = self.features(images)
        if self.classifier is None:
            return x
        return self.classifier(_core.concat([x[:, 0], _core.mean(x[:, 1:], 1)], axis=1))

    def pool(self, features: Tensor) -> Tensor:
        """Return the class token's features."""
        return _core.asarray(features)[..., 0, :]

    def _blocks(self) -> list[Block]:
        return self.encoder["layer"]

    def _stacked(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """A file holds the first two layers of SwiGLU as one."""
        parted = dict(weights)
        for name, x in weights.items():
            if ".weights_in." in name and isinstance(x, Tensor) and x.ndim:
                del parted[name]
                parted[name.replace("weights_in", "gate_proj")] = x[: len(x) // 2]
                parted[name.replace("weights_in", "up_proj")] = x[len(x) // 2 :]
        return parted

    def _fit_checkpoint(self, names: Collection[str]) -> None:
        if "embeddings.mask_token" not in names:
            del self.embeddings.mask_token

    def _published_config(self) -> dict[str, Any]:
        has_head = self.classifier is not None
        return self._described("Dinov2ForImageClassification" if has_head else "Dinov2Model")

    def _published_name(self, name: str) -> str:
        return name if self.classifier is None else self._head_name(name) or f"dinov2.{name}"

    def _published_weights(self) -> dict[str, Tensor]:
        weights = super()._published_weights()
        for gate in [name for name in weights if re.search(r"gate_proj\.(weight|bias)$", name)]:
            if (up := gate.replace("gate_proj", "up_proj")) in weights:
                halves = [weights.pop(gate), weights.pop(up)]
                weights[gate.replace("gate_proj", "weights_in")] = _core.concat(halves)
        return {renamed(name, _STORED): x for name, x in weights.items()}


def _widen(layer: nn.Linear) -> None:
    """Give a head inputs for the mean of the patches, which at first count for nothing."""
    weight = _core.concat([layer.weight, _core.zeros_like(layer.weight)], axis=1)
    _core.rebind(layer.weight, weight)
    layer.in_features *= 2


register(
    "dinov2",
    Family(
        DINOv2,
        lambda config: read_config(config).layers,
        renames={r"^dinov2\.": "", r"\.weights_out\.": ".down_proj.", **vision.ATTENTION_RENAMES},
    ),
)
