"""What the families that look at images share: preparing those, and offering the jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError, TraceError
from burnish.models._image_recipe import ImageRecipe, transformers_recipe
from burnish.models._jobs.batching import as_items
from burnish.models._jobs.hook import JobFunctions, Output
from burnish.models._layout import IMAGE_PROCESSOR, PROCESSOR
from burnish.models._pretrained import Classifier

# How many images are read together.
_AHEAD = 16


class ImageModel(Classifier):
    """A model of images, whose checkpoint says how those are prepared."""

    # The kind of image processor that `transformers` takes for the family, if a file names none.
    _image_processor: str

    def preprocess(self, images: Any) -> Tensor:
        """Return images as a call takes them: read, resized and normalised as the checkpoint says.

        An image is a path, a PIL image, an array or the bytes of a file. One gives a tensor of
        (channels, height, width), and a list of them one of (batch, channels, height, width).

        >>> sizes = {"layers": [1], "channels": [8]}
        >>> recipe = {"input_size": [3, 32, 32]}
        >>> config = {"architecture": "resnet18", "model_args": sizes, "pretrained_cfg": recipe}
        >>> model = bn.models.TimmResNet(config)
        >>> model.preprocess([np.zeros((480, 640, 3), np.uint8), np.ones((50, 20))]).shape
        (2, 3, 32, 32)
        """
        op = "preprocess"
        if _core.in_transform():
            raise TraceError(op, "it reads files and values, so call it outside jit and grad")
        (items, is_single), batch = as_items(op, images), None
        for index, pixels in enumerate(self._pixels(op, items)):
            if batch is None:
                batch = np.empty((len(items), *pixels.shape), np.float32)
            if pixels.shape != batch.shape[1:]:
                sizes = f"{batch.shape[2:]} for image 0, and {pixels.shape[1:]} for image {index}"
                reason = f"the model's recipe gives a size of {sizes}; pass them one at a time"
                raise ShapeError(op, reason, {"index": index})
            batch[index] = pixels
        if batch is None:
            raise ArgumentError(op, "expected at least one image, got none")
        like = self._like()
        return _core.asarray(batch[0] if is_single else batch, like.dtype, device=like.device)

    def _pixels(self, op: str, images: Sequence[Any]) -> Iterator[Any]:
        recipe = self._recipe(op)
        for first in range(0, len(images), _AHEAD):
            yield from recipe.prepare(op, images[first : first + _AHEAD], first)

    def _job_functions(self) -> JobFunctions:
        functions: dict[Output, Callable[[Any], Tensor]] = {
            "image_embedding": lambda x: self._image_vectors(x.astype(self._like().dtype))
        }
        if self.classifier is not None:
            functions["image_logits"] = lambda x: self(x.astype(self._like().dtype))
        return functions

    def _image_vectors(self, images: Tensor) -> Tensor:
        """Return what `embed` gives for prepared images."""
        raise NotImplementedError

    def _channels(self) -> int:
        raise NotImplementedError

    def _like(self) -> Tensor:
        """Return a tensor with the model's dtype and device."""
        raise NotImplementedError

    def _recipe(self, op: str) -> ImageRecipe:
        options = self._side_json(op, PROCESSOR, dict).get("image_processor")
        if options is None and self._side_file(IMAGE_PROCESSOR) is None:
            reason = (
                f"the model came with no {IMAGE_PROCESSOR}, which says how to prepare its images; "
                "put that of its base model in its folder, or call it on arrays that you prepare"
            )
            raise ArgumentError(op, reason)
        options = options or self._side_json(op, IMAGE_PROCESSOR, dict)
        return transformers_recipe(op, options, self._image_processor, self._channels())
