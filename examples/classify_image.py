"""Name what a photograph shows, with a model trained on ImageNet.

    python examples/classify_image.py PHOTO [--model microsoft/resnet-50]

Needs `burnish[models,images]`. The first run downloads 100 MB.
"""

import argparse

import burnish as bn


def main():
    parser = argparse.ArgumentParser(description="Name what a photograph shows.")
    parser.add_argument("photo")
    parser.add_argument("--model", default="microsoft/resnet-50")
    arguments = parser.parse_args()

    model = bn.models.load(arguments.model)
    for label, probability in model.classify(arguments.photo, top_k=3).items():
        print(f"{probability:6.1%}  {label}")


if __name__ == "__main__":
    main()
