"""Name what a photograph shows, with a ResNet trained on ImageNet.

    python examples/classify_image.py PHOTO [--model microsoft/resnet-50]

Needs `burnish[models]` and `pillow`. The first run downloads 100 MB.
"""

import argparse

import numpy as np
from PIL import Image, ImageOps

import burnish as bn

# The model was trained on the middle of each image, with ImageNet's colours standardised.
SIDE, SHORTER_SIDE = 224, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def prepare(path):
    """Return a photograph as a batch of one, of (1, 3, 224, 224)."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    size = [side * SHORTER_SIDE // min(image.size) for side in image.size]
    left, top = ((side - SIDE) // 2 for side in size)
    image = image.resize(size, Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    pixels = (np.asarray(image) / 255 - MEAN) / STD
    return bn.asarray(pixels.transpose(2, 0, 1)[None], bn.float32)


def main():
    parser = argparse.ArgumentParser(description="Name what a photograph shows.")
    parser.add_argument("photo")
    parser.add_argument("--model", default="microsoft/resnet-50")
    arguments = parser.parse_args()

    model = bn.models.load(arguments.model)
    chances = bn.nn.functional.softmax(model(prepare(arguments.photo))[0])
    labels = model.config.labels
    for index in bn.argsort(chances, descending=True)[:3].tolist():
        print(f"{chances[index].item():6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
