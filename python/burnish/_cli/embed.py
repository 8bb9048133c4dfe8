"""`burnish embed`."""

import argparse
import json
from pathlib import Path

from burnish._cli.common import read_input
from burnish._errors import ArgumentError, FileError

HELP = "print a vector for each text or image, as a line of JSON"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("inputs", metavar="TEXT", nargs="*", help="by default, each line of standard input")
    add("--images", action="store_true", help="the inputs are the paths of images")
    add("-o", "--output", type=Path, metavar="FILE.npy", help="write one NumPy array instead")
    add("--prompt", metavar="TEXT", help="goes before each text")
    add("--prompt-name", metavar="NAME", help="one of the model's own prompts, such as query")
    add("--normalize", action="store_true", help="scale each vector to length 1")
    add("--truncate", action="store_true", help="cut long texts, even if the model does not say to")
    add("--quantize", metavar="SCHEME", help="such as int8")
    add("--device", help="such as cpu or cuda:0; by default, the best")


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from burnish import models
    from burnish._quantize import quantize

    op, inputs, output = "embed", arguments.inputs, arguments.output
    # Before the work, which a slip here would waste.
    if output and output.suffix != ".npy":
        raise ArgumentError(op, f"expected a name that ends in .npy for --output, got {output}")
    if output and not output.parent.is_dir():
        raise FileError(op, f"there is no folder {output.parent} for --output; make it first")
    if inputs in ([], ["-"]):
        text = read_input(op, "the input")
        inputs = text.removesuffix("\n").split("\n") if text else []
    model = models.load(arguments.model, device=arguments.device)
    if arguments.quantize:
        model = quantize(model, arguments.quantize)
    try:
        vectors = model.embed(
            [Path(name) for name in inputs] if arguments.images else inputs,
            prompt=arguments.prompt,
            prompt_name=arguments.prompt_name,
            normalize=arguments.normalize,
            truncation=arguments.truncate or None,
        ).numpy()
    except TypeError as error:
        raise ArgumentError(op, "this model takes no images; leave out --images") from error
    if output is None:
        for vector in vectors:
            # The shortest digits that give the same float32 back.
            print(json.dumps([float(str(x)) for x in vector]))
        return 0
    try:
        np.save(output, vectors)
    except OSError as error:
        raise FileError(op, f"cannot write {output}: {error.strerror}") from error
    return 0
