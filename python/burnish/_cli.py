"""The commands `burnish` and `smoke_test`."""

import argparse
import io
import os
import sys
import time
from collections.abc import Sequence

from burnish import _core
from burnish._diagnostics._smoke import smoke_test
from burnish._diagnostics._summary import summary
from burnish._errors import BurnishError, FormatError
from burnish.serve import _command as serving

_SMOKE_TEST = "check values, a gradient and a compiled training step"
_GENERATE = "continue a prompt with a language model, or answer it if the model has a chat template"
_INSPECT = "check a .burnish program, and describe it"
_SERVE = "answer requests for a .burnish program over HTTP, in the Open Inference Protocol"


def _parser() -> argparse.ArgumentParser:
    description = "Inspect a Burnish installation or a program, serve one, or run a language model."
    parser = argparse.ArgumentParser(prog="burnish", description=description)
    parser.add_argument("--version", action="version", version=f"Burnish {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices and missing backends")
    _add_device(commands.add_parser("smoke-test", help=_SMOKE_TEST, description=_SMOKE_TEST))
    _add_generate(commands.add_parser("generate", help=_GENERATE, description=_GENERATE))
    _add_inspect(commands.add_parser("inspect", help=_INSPECT, description=_INSPECT))
    serving.add_arguments(commands.add_parser("serve", help=_SERVE, description=_SERVE))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `burnish`, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if arguments.command == "inspect":
        return _run_inspect(arguments)
    if arguments.command == "serve":
        return serving.run(arguments)
    if arguments.command == "generate":
        return _run_generate(arguments)
    if arguments.command == "smoke-test":
        return _run_smoke_test(arguments.device)
    print(summary())
    return 0


def smoke_test_main(argv: Sequence[str] | None = None) -> int:
    """Run `smoke_test`, which is `burnish smoke-test` under another name."""
    parser = argparse.ArgumentParser(prog="smoke_test", description=_SMOKE_TEST)
    _add_device(parser)
    return _run_smoke_test(parser.parse_args(argv).device)


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", help="such as cpu; by default, every device")


def _run_smoke_test(device: str | None) -> int:
    try:
        print(smoke_test(device))
    except BurnishError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    return 0


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="what bn.export wrote")
    parser.add_argument("--tensors", action="store_true", help="also list each tensor")


def _run_inspect(arguments: argparse.Namespace) -> int:
    from burnish._export.inspection import describe

    try:
        print(describe(arguments.file, tensors=arguments.tensors))
    except BurnishError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _add_generate(parser: argparse.ArgumentParser) -> None:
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


def _run_generate(arguments: argparse.Namespace) -> int:
    # The statuses above 128 are a shell's for the two signals.
    try:
        _generate(arguments)
    except BurnishError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _read_prompt() -> str:
    try:
        return sys.stdin.read().removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        reason = f"the prompt is not {error.encoding} at byte {error.start}; save it as UTF-8"
        raise FormatError("generate", reason) from None


def _generate(arguments: argparse.Namespace) -> None:
    from burnish import models
    from burnish._quantize import quantize
    from burnish.models._generate import Generation

    prompt = _read_prompt() if arguments.prompt == "-" else arguments.prompt
    model = models.load(arguments.model, device=arguments.device)
    if arguments.quantize:
        model = quantize(model, arguments.quantize)
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer and tokenizer.chat_template is not None and not arguments.raw:
        prompt = [{"role": "user", "content": prompt}]
    sampling = arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
    run = Generation("generate", model, prompt, arguments.max_new_tokens, *sampling, None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    start, times = time.perf_counter(), []
    for _, token in run.tokens():
        if token is not None:
            times.append(time.perf_counter())
        print(run.prompts[0].piece(token), end="", flush=True)
    end = time.perf_counter()
    print(flush=True)
    # The first token reads the prompt, and the second compiles the step.
    steady = times[1:]
    count, seconds = (
        (len(steady) - 1, times[-1] - times[1]) if steady[1:] else (len(times), end - start)
    )
    print(
        f"{len(run.prompts[0].ids)} prompt tokens, {len(times)} new tokens in {end - start:.2f} s, "
        f"{count / seconds if count else 0:.1f} tokens/s",
        file=sys.stderr,
    )
