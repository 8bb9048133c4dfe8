"""ResNet, ResNeXt and Wide ResNet as timm stores and names them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._blocks.vision import DropPath
from burnish.models._config import Reader
from burnish.models._families.resnet import ResNet, ResNetConfig
from burnish.models._family import Family, register
from burnish.models._image_recipe import ImageRecipe, timm_recipe

__all__ = ["TimmResNet"]

_STAGES = {
    10: (1, 1, 1, 1),
    14: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_BASIC = (10, 18, 34)
# What a letter after the depth stands for.
_DEEP = {"stem_type": "deep", "stem_width": 32}
_LETTERS: dict[str, dict[str, Any]] = {
    "-": {},
    "c": _DEEP,
    "d": _DEEP | {"avg_down": True},
    "s": _DEEP | {"stem_width": 64},
    "t": _DEEP | {"stem_type": "deep_tiered", "avg_down": True},
}
_VARIANTS = {10: "t", 14: "t", 18: "-d", 26: "-dt", 34: "-d", 50: "-cdst"}
_VARIANTS |= {101: "-cds", 152: "-cds", 200: "-d"}
_GROUPED = [(50, "-", 32, 4), (50, "d", 32, 4), (101, "-", 64, 4)]
_GROUPED += [(101, "-", 32, width) for width in (4, 8, 16, 32)]
# The depth of each architecture, and its arguments.
_ARCHITECTURES: dict[str, tuple[int, dict[str, Any]]] = {
    **{
        f"resnet{depth}{letter.strip('-')}": (depth, _LETTERS[letter])
        for depth, letters in _VARIANTS.items()
        for letter in letters
    },
    **{f"wide_resnet{depth}_2": (depth, {"base_width": 128}) for depth in (50, 101)},
    **{
        f"resnext{depth}{letter.strip('-')}_{groups}x{width}d": (
            depth,
            _LETTERS[letter] | {"cardinality": groups, "base_width": width},
        )
        for depth, letter, groups, width in _GROUPED
    },
}
_ARGUMENTS = {
    *("layers", "channels", "in_chans", "num_classes", "stem_type", "stem_width", "avg_down"),
    *("cardinality", "base_width", "global_pool", "drop_rate", "drop_path_rate", "zero_init_last"),
}
# timm's configs leave out the names of ImageNet's classes, which this model's has.
_IMAGENET, _IMAGENET_CLASSES = "microsoft/resnet-50", 1000


@dataclass(frozen=True)
class TimmConfig(ResNetConfig):
    # The widths of the first two of a deep stem's three convolutions.
    deep_stem: tuple[int, ...]
    pools_shortcut: bool
    groups: int
    group_width: int
    dropout: float
    drop_path: float


def read_config(options: Mapping[str, Any]) -> TimmConfig:
    read = Reader("ResNet", options)
    if str(read.get("architecture")) not in _ARCHITECTURES:
        raise read.unsupported("architecture", f"one of timm's {', '.join(_ARCHITECTURES)}")
    depth, usual = _ARCHITECTURES[read.get("architecture")]
    given, pretrained = read.section("model_args"), read.section("pretrained_cfg")
    for key in given.options.keys() - _ARGUMENTS:
        raise given.unsupported(key, "unset")
    pretrained.refuse("label_offset")
    arguments = Reader("ResNet", usual | dict(given.options), "model_args.")
    read.one_of("global_pool", arguments.one_of("global_pool", "avg"))

    stem = arguments.one_of("stem_type", "", "deep", "deep_tiered")
    half = arguments.size("stem_width", 64)
    channels = arguments.sizes("channels", (64, 128, 256, 512))
    if len(depths := arguments.sizes("layers", _STAGES[depth])) != len(channels):
        raise arguments.error("layers", f"as long as its {len(channels)} channels")
    widths = tuple(each * (1 if depth in _BASIC else 4) for each in channels)
    counted = next((r for r in (arguments, read) if r.get("num_classes") is not None), pretrained)
    classes = counted.get("num_classes") != 0 and counted.size("num_classes", _IMAGENET_CLASSES)
    return TimmConfig(
        read.text(),
        channels=arguments.size("in_chans", 3),
        stem_width=2 * half if stem else 64,
        widths=widths,
        depths=depths,
        width=widths[-1],
        bottleneck=depth not in _BASIC,
        first_stage_strides=False,
        strides_early=False,
        classes=len(read.section("id2label").options) or classes or None,
        deep_stem=(half // 4 * 3 if stem == "deep_tiered" else half, half) if stem else (),
        pools_shortcut=arguments.flag("avg_down", False),
        groups=arguments.size("cardinality", 1),
        group_width=arguments.size("base_width", 64),
        dropout=arguments.probability("drop_rate", 0.0),
        drop_path=arguments.probability("drop_path_rate", 0.0),
    )


def _conv(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)


class Block(nn.Module):
    def __init__(
        self, config: TimmConfig, before: int, after: int, stride: int, skip: float
    ) -> None:
        super().__init__()
        self.bottleneck = config.bottleneck
        if config.bottleneck:
            inner = after // 4 * config.group_width // 64 * config.groups
            self.conv1, self.bn1 = _conv(before, inner, 1), nn.BatchNorm2d(inner)
            self.conv2 = _conv(inner, inner, 3, stride, config.groups)
            self.bn2 = nn.BatchNorm2d(inner)
            self.conv3, self.bn3 = _conv(inner, after, 1), nn.BatchNorm2d(after)
        else:
            self.conv1, self.bn1 = _conv(before, after, 3, stride), nn.BatchNorm2d(after)
            self.conv2, self.bn2 = _conv(after, after, 3), nn.BatchNorm2d(after)
        self.drop_path = DropPath(skip)
        self.downsample: nn.Module = nn.Identity()
        if before != after or stride != 1:
            self.downsample = _shortcut(config, before, after, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(_core.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(_core.relu(y)))
        return _core.relu(self.drop_path(y) + self.downsample(x))


def _shortcut(config: TimmConfig, before: int, after: int, stride: int) -> nn.Sequential:
    if not config.pools_shortcut:
        return nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))
    pool = nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False) if stride > 1 else nn.Identity()
    return nn.Sequential(pool, _conv(before, after, 1), nn.BatchNorm2d(after))


def body(config: TimmConfig) -> nn.Sequential:
    before = config.stem_width
    stem: nn.Module = _conv(config.channels, before, 7, 2)
    if config.deep_stem:
        first, second = config.deep_stem
        stem = nn.Sequential(
            *(_conv(config.channels, first, 3, 2), nn.BatchNorm2d(first), nn.ReLU()),
            *(_conv(first, second, 3), nn.BatchNorm2d(second), nn.ReLU()),
            _conv(second, before, 3),
        )
    layers = {"conv1": stem, "bn1": nn.BatchNorm2d(before), "act1": nn.ReLU()}
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    count = sum(config.depths)
    skips = (config.drop_path * index / max(count - 1, 1) for index in range(count))
    for index, (after, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
        blocks = [Block(config, before, after, 2 if index else 1, next(skips))]
        blocks += [Block(config, after, after, 1, next(skips)) for _ in range(depth - 1)]
        layers[f"layer{index + 1}"], before = nn.Sequential(*blocks), after
    return nn.Sequential(layers)


class TimmResNet(ResNet):
    """A `ResNet` from a config of timm, with timm's names. It is saved as timm reads it.

    >>> sizes = {"layers": [1, 1], "channels": [8, 16]}
    >>> config = {"architecture": "resnet18d", "num_classes": 5, "model_args": sizes}
    >>> bn.models.TimmResNet(config)(bn.ones((2, 3, 32, 32))).shape
    (2, 5)
    """

    config: TimmConfig
    _published_head = "fc"

    def __init__(self, config: Mapping[str, Any]) -> None:
        nn.Module.__init__(self)
        self.config = settings = read_config({"pretrained_cfg": {}, **config})
        self.resnet = body(settings)
        self.classifier = None
        if settings.classes:
            head = nn.Linear(settings.width, settings.classes)
            self.classifier = nn.Sequential({"drop": nn.Dropout(settings.dropout), "fc": head})
            if names := _label_names(config, settings.classes):
                self.labels = names

    def _recipe(self, op: str) -> ImageRecipe:
        return timm_recipe(op, self.config.source.get("pretrained_cfg") or {}, self._channels())

    def _published_config(self) -> dict[str, Any]:
        config, names = self.config.source, self._described("").get("id2label") or {}
        labels = [] if self.classifier is None else [names[str(i)] for i in range(len(names))]
        for section in (
            config,
            *(config.get(key) or {} for key in ("pretrained_cfg", "model_args")),
        ):
            for key in ("id2label", "label2id", "num_labels", "label_names"):
                section.pop(key, None)
            if section is config or "num_classes" in section:
                section["num_classes"] = len(labels)
            if not set(section.get("label_descriptions") or ()) <= set(labels):
                del section["label_descriptions"]
        return config if _are_unnamed(labels) else config | {"label_names": labels}

    def _published_name(self, name: str) -> str:
        return self._head_name(name) or name.removeprefix("resnet.")


def _label_names(config: Mapping[str, Any], classes: int) -> list[str] | None:
    read = Reader("ResNet", config)
    if read.get("label_names") is None:
        read = read.section("pretrained_cfg")
    if not (names := read.get("label_names")) or config.get("id2label"):
        return None
    if isinstance(names, Mapping):
        names = [names.get(str(index), f"LABEL_{index}") for index in range(classes)]
    if not isinstance(names, list) or len(names) != classes:
        raise read.error("label_names", f"a name for each of the {classes} classes")
    return list(map(str, names))


def _labels_from(config: Mapping[str, Any]) -> str | None:
    names = Reader("ResNet", config).section("id2label").options.values()
    is_imagenet = read_config(config).classes == _IMAGENET_CLASSES
    return _IMAGENET if is_imagenet and _are_unnamed(list(names)) else None


def _are_unnamed(labels: list[str]) -> bool:
    return labels == [f"LABEL_{index}" for index in range(len(labels))]


register(
    "timm_wrapper",
    Family(
        TimmResNet,
        lambda config: sum(read_config(config).depths),
        claims=lambda config: "architecture" in config and "pretrained_cfg" in config,
        renames={
            r"^timm_model\.": "",
            r"^fc\.": "classifier.fc.",
            r"^(?=conv1\.|bn1\.|layer\d)": "resnet.",
        },
        labels_from=_labels_from,
    ),
)
