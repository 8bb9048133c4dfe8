"""What int8 costs in accuracy, without and with calibration on other inputs than those scored."""

import argparse
import time

import numpy as np

import burnish as bn
from jobs.int8 import EMBEDDERS, crops
from perplexity import CONTEXT, our_perplexity, prose

MODELS = [
    *EMBEDDERS.values(),
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "timm/resnet18.a1_in1k",
    "microsoft/resnet-50",
]
EXAMPLES, SCORED, CHUNKS = 16, 64, 4


def task(model):
    """Return the name of a measure, examples to calibrate on, and the measure of a model."""
    paragraphs = prose().split("\n\n")
    if hasattr(model, "generate"):
        tokens = bn.asarray(model.tokenizer.encode(prose())[: CHUNKS * CONTEXT]).reshape(CHUNKS, -1)
        return "perplexity", paragraphs[-EXAMPLES:], lambda each: our_perplexity(each, tokens)
    if hasattr(model, "preprocess"):
        inputs = crops(SCORED + EXAMPLES)
        examples = [model.preprocess(inputs[SCORED:])]
    else:
        inputs, examples = paragraphs, paragraphs[-EXAMPLES:]

    def vectors(each):
        return each.embed(inputs[:SCORED], normalize=True, verbose=False).numpy()

    exact = vectors(model)
    return "mean cosine", examples, lambda each: np.sum(vectors(each) * exact, axis=1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    print("| Model | Measure | float32 | int8 | Calibrated | Quantizing, s |\n" + "|---" * 6 + "|")
    for name in parser.parse_args().models:
        measure, examples, score = task(model := bn.models.load(name))
        began = time.perf_counter()
        small = bn.quantize(model, "int8")
        seconds = time.perf_counter() - began
        forms = model, small, bn.quantize(model, "int8", calibration=examples)
        scores = " | ".join(f"{score(each):.5g}" for each in forms)
        print(f"| {name} | {measure} | {scores} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
