"""Naming and embedding photographs, from JPEG files of 640 by 427 pixels."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jobs.job import Job, Peer, equal
from timing import Mismatch

MODELS = {
    "classify-resnet-18": "timm/resnet18.a1_in1k",
    "classify-resnet-50": "microsoft/resnet-50",
    "classify-vit": "google/vit-base-patch16-224",
    "embed-dinov2": "facebook/dinov2-small",
}
# The peer is no faster with larger batches, and takes more memory.
MANY, BATCH = 16, 8


def photographs(count: int) -> list[str]:
    """Return scikit-learn's two photographs in turn, without the memory of importing it."""
    folder = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets" / "images"
    return [str(folder / ("china.jpg", "flower.jpg")[index % 2]) for index in range(count)]


def _ours(name: str, count: int, *, embeds: bool) -> Callable[[], Any]:
    import burnish as bn

    model, paths = bn.models.load(name), photographs(count)
    if embeds:
        return lambda: model.embed(paths, verbose=False).numpy()
    return lambda: [next(iter(scores)) for scores in model.classify(paths, verbose=False)]


def _transformers(name: str, count: int, *, embeds: bool) -> Callable[[], Any]:
    """The processor and the model are called directly, which is quicker than a pipeline."""
    import torch
    import transformers
    from transformers.image_utils import load_image

    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModel if embeds else transformers.AutoModelForImageClassification
    model, paths = kind.from_pretrained(name), photographs(count)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    @torch.inference_mode()
    def call() -> Any:
        batches = (paths[first : first + BATCH] for first in range(0, count, BATCH))
        inputs = (processor([*map(load_image, each)], return_tensors="pt") for each in batches)
        if embeds:
            return torch.cat([model(**x).pooler_output for x in inputs]).numpy()
        best = torch.cat([model(**x).logits.softmax(-1) for x in inputs]).argmax(-1)
        return [model.config.id2label[index] for index in best.tolist()]

    return call


def _alike(ours: Any, theirs: Any) -> None:
    """The peer resizes with torchvision, which is quicker and rounds a few pixels another way."""
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    if not cosines.min() > 1 - 1e-5:
        raise Mismatch(f"the vectors have a cosine of {cosines.min():.6f}")


def _job(job: str, name: str, count: int) -> Job:
    embeds = job.startswith("embed")
    ours, theirs = (partial(side, name, count, embeds=embeds) for side in (_ours, _transformers))
    label = f"image-{job}-{'one' if count == 1 else 'many'}"
    return Job(label, ours, {"transformers": Peer(theirs)}, _alike if embeds else equal)


JOBS = [_job(job, name, count) for job, name in MODELS.items() for count in (1, MANY)]
