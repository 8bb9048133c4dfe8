"""Reading an image, however it is given and stored, as upright pixels of 8 bits."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish._array.common import widened
from burnish._base._extras import import_extra
from burnish._core import Tensor
from burnish._errors import ArgumentError, BurnishError, DTypeError, FormatError, ShapeError
from burnish._io._files import unreadable

_FORMS = "a path, a PIL image, an array, or the bytes of a file"
_ENDINGS = (
    *(".avif", ".bmp", ".gif", ".heic", ".ico", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm", ".pgm"),
    *(".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
_ORIENTATION = 0x0112
# Pillow widens these formats' 16 bits to its mode "I".
_WIDENED = ("PNG", "PPM")


def import_pillow(op: str, module: str = "Image") -> Any:
    return import_extra(op, f"PIL.{module}", "images")


def is_image(value: object) -> bool:
    """Tell one image from several. Any `str` is taken for a path."""
    if isinstance(value, str | bytes | os.PathLike | io.IOBase) or _is_pil(value):
        return not isinstance(value, io.TextIOBase)
    if not hasattr(value, "__array__") or getattr(value, "ndim", None) not in (2, 3):
        return False
    # A table or an array of paths is no picture.
    return getattr(getattr(value, "dtype", None), "kind", "f") not in "OUS"


def names_an_image(text: str) -> bool:
    """Tell a path from a text, by its ending alone, so that a wrong path is not read as a text."""
    return text.lower().endswith(_ENDINGS)


def read_image(op: str, source: Any, mode: str, name: str) -> Any:
    """Return a PIL image in `mode`. `name` is for messages, if `source` has no path."""
    if not is_image(source):
        got = type(source).__name__ + (f" of {source.shape}" if hasattr(source, "shape") else "")
        raise TypeError(f"{op}: expected {name} to be {_FORMS}, got {got}")
    pillow = import_pillow(op)
    if is_path := isinstance(source, str | os.PathLike):
        source = name = os.path.expanduser(os.fsdecode(source))
    try:
        if _is_pil(source):
            name = getattr(source, "filename", None) or name
            return _converted(op, source, mode, name)
        if is_path or isinstance(source, bytes | io.IOBase):
            with pillow.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
                return _converted(op, file, mode, name)
    except (BurnishError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise _failure(op, name, error) from error
    return _converted(op, pillow.fromarray(_from_array(op, source, name)), mode, name)


def _is_pil(value: object) -> bool:
    # Texts and arrays are told apart without Pillow, and none of its images exists before it does.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _failure(op: str, name: str, error: Exception) -> BurnishError:
    pillow = import_pillow(op)
    if name.startswith(("http://", "https://")):
        return ArgumentError(op, f"expected an image's path, got the URL {name}; download it first")
    if isinstance(error, OSError) and error.errno is not None:
        return unreadable(op, name, error)
    if isinstance(error, pillow.UnidentifiedImageError):
        why = "it is in no format that Pillow knows; convert it to JPEG or PNG"
    elif isinstance(error, pillow.DecompressionBombError):
        why = f"{error} If you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
    else:
        why = f"{error}; it may be damaged or cut short, so fetch or save it again"
    return FormatError(op, f"cannot read {name} as an image: {why}", {"path": name})


def _converted(op: str, image: Any, mode: str, name: str) -> Any:
    """Return an image that has been read, and so outlives its file. `image` is not changed."""
    if 0 in image.size:
        raise ShapeError(op, f"expected pixels in {name}, got a size of {image.size}")
    is_widened = image.mode == "I" and image.format in _WIDENED
    image.load()
    # Pillow would copy an image that is upright already.
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = import_pillow(op, "ImageOps").exif_transpose(image)
    # Pillow's own conversion would clip these to 255.
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.uint16 if is_widened else None)
        image = import_pillow(op).fromarray(_eight_bits(op, values, name))
    elif "transparency" in image.info and image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _from_array(op: str, source: Any, name: str) -> npt.NDArray[np.uint8]:
    if isinstance(source, Tensor):
        source = (widened(source) if source.dtype.kind == "f" else source).to("cpu")
    values = np.asarray(source)
    shape = values.shape
    if values.ndim == 3 and shape[2] > 4 and shape[0] in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if not values.size or (values.ndim == 3 and values.shape[2] > 4):
        reason = (
            f"expected {name} to be (height, width), or to have 1 to 4 channels first or last, "
            f"got shape {shape}; pass several images as a list"
        )
        raise ShapeError(op, reason, {"shape": shape})
    return _eight_bits(op, values[..., 0] if values.shape[2:] == (1,) else values, name)


def _eight_bits(op: str, values: npt.NDArray[Any], name: str) -> npt.NDArray[np.uint8]:
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if kind not in "biuf":
        reason = f"expected the pixels of {name} to be integers or floats, got {values.dtype}"
        raise DTypeError(op, reason)
    low, high = float(values.min()), float(values.max())
    if kind == "u" and values.itemsize == 2:
        white = 65535
    # Arithmetic leaves floats a rounding outside their range.
    elif kind in "bf" and low > -1 / 510 and high < 1 + 1 / 510:
        white = 1
    elif low >= 0 and high <= 255 and (kind != "f" or (values % 1 == 0).all()):
        white = 255
    else:
        reason = (
            f"expected the pixels of {name} to be whole numbers from 0 to 255, floats from 0 to 1, "
            f"or uint16, got {values.dtype} from {low:g} to {high:g}; scale them, or if they are "
            "prepared already, call the model itself"
        )
        raise ArgumentError(op, reason, {"low": low, "high": high})
    scaled: npt.NDArray[np.float32] = np.rint(values.astype(np.float32) * (255 / white))
    return scaled.astype(np.uint8)
