"""ResNet, with basic or bottleneck blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._config import Config, Reader
from burnish.models._family import Family, register
from burnish.models._vision import ImageModel
from burnish.nn._lora import like_weight

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["ResNet"]


@dataclass(frozen=True)
class ResNetConfig(Config):
    channels: int
    stem_width: int
    # Of each stage.
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    # Of the features, which is that of the last stage.
    width: int
    bottleneck: bool
    first_stage_strides: bool
    # Whether a bottleneck strides in its first convolution, as in the paper, or in its second.
    strides_early: bool
    classes: int | None


def read_config(options: Mapping[str, Any]) -> ResNetConfig:
    read = Reader("ResNet", options)
    has_head = read.architecture("ResNetForImageClassification", "ResNetModel") != "ResNetModel"
    read.one_of("hidden_act", "relu")
    widths = read.sizes("hidden_sizes", (256, 512, 1024, 2048))
    if len(depths := read.sizes("depths", (3, 4, 6, 3))) != len(widths):
        raise read.error("depths", f"as long as its {len(widths)} hidden_sizes")
    return ResNetConfig(
        read.text(),
        channels=read.size("num_channels", 3),
        stem_width=read.size("embedding_size", 64),
        widths=widths,
        depths=depths,
        width=widths[-1],
        bottleneck=read.one_of("layer_type", "bottleneck", "basic") == "bottleneck",
        first_stage_strides=read.flag("downsample_in_first_stage", False),
        strides_early=read.flag("downsample_in_bottleneck", False),
        classes=read.classes() if has_head else None,
    )


def convolution(before: int, after: int, size: int, stride: int, *, relu: bool) -> nn.Sequential:
    layers: dict[str, nn.Module] = {
        "convolution": nn.Conv2d(before, after, size, stride, size // 2, bias=False),
        "normalization": nn.BatchNorm2d(after),
    }
    return nn.Sequential({**layers, "activation": nn.ReLU()} if relu else layers)


class Block(nn.Module):
    def __init__(self, config: ResNetConfig, before: int, after: int, stride: int) -> None:
        super().__init__()
        keeps_shape = before == after and stride == 1
        self.shortcut = (
            nn.Identity() if keeps_shape else convolution(before, after, 1, stride, relu=False)
        )
        if config.bottleneck:
            first, second = (stride, 1) if config.strides_early else (1, stride)
            self.layer = nn.Sequential(
                convolution(before, after // 4, 1, first, relu=True),
                convolution(after // 4, after // 4, 3, second, relu=True),
                convolution(after // 4, after, 1, 1, relu=False),
            )
        else:
            self.layer = nn.Sequential(
                convolution(before, after, 3, stride, relu=True),
                convolution(after, after, 3, 1, relu=False),
            )

    def forward(self, x: Tensor) -> Tensor:
        return _core.relu(self.layer(x) + self.shortcut(x))


def body(config: ResNetConfig) -> nn.Sequential:
    """Return the layers before the pooling, nested as the checkpoint's names are."""
    before, stages = config.stem_width, nn.Sequential()
    stem = convolution(config.channels, before, 7, 2, relu=True)
    for index, (after, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
        blocks = [Block(config, before, after, 2 if index or config.first_stage_strides else 1)]
        blocks += [Block(config, after, after, 1) for _ in range(depth - 1)]
        stages.append(nn.Sequential({"layers": nn.Sequential(*blocks)}))
        before = after
    return nn.Sequential(
        {
            "embedder": nn.Sequential({"embedder": stem, "pooler": nn.MaxPool2d(3, 2, 1)}),
            "encoder": nn.Sequential({"stages": stages}),
        }
    )


class ResNet(ImageModel):
    """ResNet of any depth, from a Hugging Face config. `bn.models.load` gives a pretrained one.

    A call takes normalised images of (batch, channels, height, width), and returns logits of
    (batch, classes), or `features` while `classifier` is `None`.

    >>> sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    >>> model = bn.models.ResNet({"num_labels": 5, **sizes})
    >>> images = bn.ones((2, 3, 32, 32))
    >>> model(images).shape, model.features(images).shape
    ((2, 5), (2, 16))
    """

    config: ResNetConfig
    _published_head = "classifier.1"
    _image_processor = "ConvNext"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config = read_config({"model_type": "resnet", **config})
        self.resnet = body(self.config)
        self.classifier = None
        if self.config.classes:
            head = nn.Linear(self.config.width, self.config.classes)
            self.classifier = nn.Sequential({"1": head})

    def forward(self, images: _TensorLike) -> Any:
        x = self.features(images)
        return x if self.classifier is None else self.classifier(x)

    def features(self, images: _TensorLike) -> Tensor:
        """Return the last stage's channels averaged over the image, of (batch, width)."""
        return _core.mean(self.resnet(images), (-2, -1))

    def _image_vectors(self, images: Tensor) -> Tensor:
        return self.features(images)

    def _channels(self) -> int:
        return self.config.channels

    def _like(self) -> Tensor:
        return like_weight(next(m for m in self.resnet.modules() if isinstance(m, nn.Conv2d)))

    def _published_config(self) -> dict[str, Any]:
        has_head = self.classifier is not None
        return self._described("ResNetForImageClassification" if has_head else "ResNetModel")

    def _published_name(self, name: str) -> str:
        return self._head_name(name) or name


register(
    "resnet",
    Family(
        ResNet,
        lambda config: sum(read_config(config).depths),
        renames={r"^(?=embedder\.|encoder\.)": "resnet."},
    ),
)
