"""How a checkpoint wants its images resized, cropped and normalised."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._errors import ArgumentError
from burnish.models._config import Reader
from burnish.models._images import read_image

# Pillow's filters, in the order of their numbers.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_MODES = {1: "L", 3: "RGB"}
# Of a thin strip that would grow past this many pixels, only the part that is kept is resized.
_MOST_PIXELS = 2**24

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_COMMON = {"resample": 3, "image_mean": 0.5, "image_std": 0.5, "default_to_square": True}
_CLIP = _COMMON | {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# What each image processor of `transformers` takes for the options that its file lacks.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _COMMON | {"size": 224, "resample": 2},
    "DeiT": _COMMON | {"size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": _COMMON | {"size": 384, "default_to_square": False},
    "Bit": _CLIP,
    "CLIP": _CLIP,
}


@dataclass(frozen=True)
class ImageRecipe:
    channels: int
    # The length of the shorter side, or the height and width, after resizing.
    size: int | tuple[int, int] | None
    filter: int
    crop: tuple[int, int] | None
    # A pixel becomes `(pixel * factor - mean) / std`.
    factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Whether an odd margin is halved to the even number, as in torchvision, or rounded down.
    rounds_margin: bool = False

    def prepare(self, op: str, images: Sequence[Any], first: int) -> list[npt.NDArray[np.float32]]:
        """Return each image as (channels, height, width). Messages number them from `first`."""
        if self.channels not in _MODES:
            reason = f"expected a model of 1 or 3 channels, got {self.channels}"
            raise ArgumentError(op, f"{reason}; prepare the arrays, and call the model itself")
        mean, std = (np.reshape(x, (-1, 1, 1)) for x in (self.mean, self.std))
        factor, shift = (self.factor / std).astype(np.float32), (mean / std).astype(np.float32)

        def prepared(place: int) -> npt.NDArray[np.float32]:
            image = read_image(op, images[place], _MODES[self.channels], f"image {first + place}")
            pixels = np.atleast_3d(np.asarray(self._framed(image))).transpose(2, 0, 1)
            values = pixels.astype(np.float32, order="C")
            values *= factor
            values -= shift
            return values

        # Pillow reads a file on first use, which two threads must not do to one image.
        places: dict[int, int] = {}
        for place, image in enumerate(images):
            places.setdefault(id(image), place)
        if (threads := min(len(places), _core.get_num_threads())) > 1:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(threads) as pool:
                done = dict(zip(places, pool.map(prepared, places.values()), strict=True))
        else:
            done = {key: prepared(place) for key, place in places.items()}
        return [done[id(image)] for image in images]

    def _framed(self, image: Any) -> Any:
        width, height = image.size
        if isinstance(self.size, int):
            shorter = min(width, height)
            width, height = (int(self.size * side / shorter) for side in (width, height))
        elif self.size:
            height, width = self.size
        if self.crop is None:
            return image.resize((width, height), self.filter)
        rows, columns = self.crop
        halved = round if self.rounds_margin else math.floor
        left, top = halved((width - columns) / 2), halved((height - rows) / 2)
        box = left, top, left + columns, top + rows
        if width * height > _MOST_PIXELS and min(left, top) >= 0:
            scales = 2 * (image.width / width, image.height / height)
            inside = [edge * scale for edge, scale in zip(box, scales, strict=True)]
            return image.resize((columns, rows), self.filter, inside)
        return image.resize((width, height), self.filter).crop(box)


def transformers_recipe(
    op: str, options: Mapping[str, Any], usual: str, channels: int
) -> ImageRecipe:
    """Read the options of an image processor, which is the `usual` one unless they name another."""
    read = Reader(op, options, "image processor option ")
    key = "image_processor_type" if read.get("image_processor_type") else "feature_extractor_type"
    kind = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(read.get(key, usual)))
    if kind not in _PROCESSORS:
        raise read.unsupported(key, f"that of {', '.join(_PROCESSORS)}")
    stated = {key: value for key, value in options.items() if value is not None}
    read = Reader(op, _PROCESSORS[kind] | stated, "image processor option ")
    read.refuse("do_pad", "use_square_size", "auto_map")

    crop = _sides(read, "crop_size") if read.flag("do_center_crop", False) else None
    size = _size(read) if read.flag("do_resize", True) else None
    if kind == "ConvNext" and size is not None:
        read.refuse("do_center_crop")
        if not isinstance(size, int):
            raise read.error("size", "a shortest_edge")
        # From 384 pixels on, this processor squeezes the whole image into the square.
        crop = size, size
        size = int(size / read.number("crop_pct", 0.875)) if size < 384 else crop
    normalises = read.flag("do_normalize", True)
    return ImageRecipe(
        channels,
        size,
        read.one_of("resample", *range(len(_FILTERS))),
        crop,
        factor=read.number("rescale_factor", 1 / 255) if read.flag("do_rescale", True) else 1.0,
        mean=_per_channel(read, "image_mean", channels) if normalises else (0.0,),
        std=_per_channel(read, "image_std", channels, divides=True) if normalises else (1.0,),
    )


def timm_recipe(op: str, options: Mapping[str, Any], channels: int) -> ImageRecipe:
    """Read a `pretrained_cfg`, for the size at which the model was trained."""
    stated = {key: value for key, value in options.items() if value is not None}
    read = Reader(op, _IMAGENET | stated, "pretrained_cfg.")
    if len(shape := read.sizes("input_size", (3, 224, 224))) != 3:
        raise read.error("input_size", "channels, height and width")
    if (share := read.number("crop_pct", 0.875)) > 1:
        raise read.unsupported("crop_pct", "at most 1")
    height, width = (math.floor(side / share) for side in shape[1:])
    squashes = read.one_of("crop_mode", "center", "squash") == "squash"
    if height != width and not squashes:
        raise read.unsupported("input_size", "square")
    return ImageRecipe(
        channels,
        (height, width) if squashes else height,
        _FILTERS.index(read.one_of("interpolation", "bicubic", *_FILTERS[:3], *_FILTERS[4:])),
        (shape[1], shape[2]),
        factor=1 / 255,
        mean=_per_channel(read, "mean", channels),
        std=_per_channel(read, "std", channels, divides=True),
        rounds_margin=True,
    )


def _size(read: Reader) -> int | tuple[int, int]:
    size = read.get("size")
    if isinstance(size, int) and not read.flag("default_to_square", True):
        return read.size("size")
    if isinstance(size, Mapping) and _keys(size) == {"shortest_edge"}:
        return read.section("size").size("shortest_edge")
    return _sides(read, "size")


def _sides(read: Reader, key: str) -> tuple[int, int]:
    if not isinstance(value := read.get(key), Mapping):
        return read_sides(read, key)
    if _keys(value) != {"height", "width"}:
        raise read.unsupported(
            key, "a height and a width" + ", or a shortest_edge" * (key == "size")
        )
    return read.section(key).size("height"), read.section(key).size("width")


def read_sides(read: Reader, key: str, default: int | None = None) -> tuple[int, int]:
    """Return a height and a width, for which one number may stand."""
    if not isinstance(read.get(key), list | tuple):
        return read.size(key, default), read.size(key, default)
    if len(sides := read.sizes(key, ())) != 2:
        raise read.error(key, "a size, or a height and a width")
    return sides[0], sides[1]


def _keys(size: Mapping[str, Any]) -> set[str]:
    return {key for key, value in size.items() if value is not None}


def _per_channel(
    read: Reader, key: str, channels: int, *, divides: bool = False
) -> tuple[float, ...]:
    values = value if isinstance(value := read.get(key), list | tuple) else [value]
    are_numbers = all(type(x) in (int, float) and abs(x) < 1e38 for x in values)
    if not are_numbers or len(values) not in (1, channels) or (divides and 0 in values):
        expected = f"a number for each of {channels} channels"
        raise read.error(key, expected + ", none of them 0" * divides)
    return tuple(map(float, values))
