"""`burnish generate`."""

import argparse
import io
import sys
import time

from burnish._cli.common import read_input

HELP = "continue a prompt with a language model, or answer it if the model has a chat template"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder or a GGUF file")
    add("prompt", metavar="PROMPT", help="the text; - reads it from standard input")
    add("--raw", action="store_true", help="do not apply the chat template")
    add("-n", "--max-new-tokens", type=int, default=256, metavar="N", help="by default, 256")
    add("--temperature", type=float, metavar="T", help="0 is greedy, as is no sampling flag")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that make up P")
    add("--seed", type=int, metavar="N", help="makes sampling repeat")
    add("--quantize", metavar="SCHEME", help="such as q8_0 or q4_0")
    add("--device", help="such as cpu or cuda:0; by default, the best")


def run(arguments: argparse.Namespace) -> int:
    from burnish import models
    from burnish._quantize import quantize
    from burnish.models._generate import Generation, Prompt

    prompt: Prompt = (
        read_input("generate", "the prompt") if arguments.prompt == "-" else arguments.prompt
    )
    model = models.load(arguments.model, device=arguments.device)
    if arguments.quantize:
        model = quantize(model, arguments.quantize)
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer and tokenizer.chat_template is not None and not arguments.raw:
        prompt = [{"role": "user", "content": prompt}]
    sampling = arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
    generation = Generation("generate", model, prompt, arguments.max_new_tokens, *sampling, None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    start, times = time.perf_counter(), []
    for _, token in generation.tokens():
        if token is not None:
            times.append(time.perf_counter())
        print(generation.prompts[0].piece(token), end="", flush=True)
    end = time.perf_counter()
    print(flush=True)
    # The first token reads the prompt, and the second compiles the step.
    steady = times[1:]
    count, seconds = (
        (len(steady) - 1, times[-1] - times[1]) if steady[1:] else (len(times), end - start)
    )
    read = len(generation.prompts[0].ids)
    print(
        f"{read} prompt tokens, {len(times)} new tokens in {end - start:.2f} s, "
        f"{count / seconds if count else 0:.1f} tokens/s",
        file=sys.stderr,
    )
    return 0
