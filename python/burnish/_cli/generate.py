"""`burnish generate`, and what `burnish chat` shares with it."""

from __future__ import annotations

import argparse
import io
import sys
import time
from typing import Any

from burnish._cli.common import read_input

HELP = "continue a prompt with a language model, or answer it if the model has a chat template"

# The flags that are keywords of `bn.models.generate`, each with its type, placeholder and help.
_OPTIONS = {
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "sample from the K likeliest tokens"),
    "top_p": (float, "P", "sample from the likeliest that make up P"),
    "min_p": (float, "P", "sample from those at least P times as likely as the likeliest"),
    "seed": (int, "N", "makes sampling repeat"),
    "repetition_penalty": (float, "R", "above 1, discourages the tokens so far"),
    "presence_penalty": (float, "X", "is taken off the logit of a token in the reply"),
    "frequency_penalty": (float, "X", "the same, for each time that it is there"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, max_new_tokens=256)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="the text; - reads it from standard input")
    add("--raw", action="store_true", help="do not apply the chat template")


def add_model_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder or a GGUF file")
    most = f"by default, {max_new_tokens}"
    add("-n", "--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help=most)
    for name, (kind, placeholder, text) in _OPTIONS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=placeholder, help=text)
    add("--stop", action="append", metavar="TEXT", help="end before this; it may be repeated")
    add("--draft", metavar="MODEL", help="ngram, or a small model that guesses the next tokens")
    add("--quantize", metavar="SCHEME", help="such as q8_0 or q4_0")
    add("--device", help="such as cpu or cuda:0; by default, the best")


def load_model(arguments: argparse.Namespace, name: str | None = None) -> Any:
    from burnish import models
    from burnish._quantize import quantize

    model = models.load(arguments.model if name is None else name, device=arguments.device)
    return quantize(model, arguments.quantize) if arguments.quantize else model


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("max_new_tokens", "stop", *_OPTIONS)}


def draft_of(arguments: argparse.Namespace) -> Any:
    name = arguments.draft
    return name if name in (None, "ngram") else load_model(arguments, name)


def show(text: str) -> None:
    """Print a piece of a reply at once, even if the terminal lacks some of its characters."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "replace":
        sys.stdout.reconfigure(errors="replace")
    print(text, end="", flush=True)


def run(arguments: argparse.Namespace) -> int:
    from burnish.models._generate import Generation, Prompt

    prompt: Prompt = (
        read_input("generate", "the prompt") if arguments.prompt == "-" else arguments.prompt
    )
    model = load_model(arguments)
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer and tokenizer.chat_template is not None and not arguments.raw:
        prompt = [{"role": "user", "content": prompt}]
    options = options_of(arguments) | {"draft": draft_of(arguments)}
    generation = Generation("generate", model, prompt, **options)
    start, times = time.perf_counter(), []
    for _, piece in generation.pieces():
        if piece.tokens:
            times.append(time.perf_counter())
        show(piece.text)
    end = time.perf_counter()
    show("\n")
    # The first token reads the prompt, and the second compiles the step.
    steady = times[1:]
    count, seconds = (
        (len(steady) - 1, times[-1] - times[1]) if steady[1:] else (len(times), end - start)
    )
    read = len(generation.prompts[0])
    print(
        f"{read} prompt tokens, {len(times)} new tokens in {end - start:.2f} s, "
        f"{count / seconds if count else 0:.1f} tokens/s",
        file=sys.stderr,
    )
    return 0
