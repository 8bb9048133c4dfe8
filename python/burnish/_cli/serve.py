"""The command `burnish serve`."""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from burnish import _core
from burnish._base import _arguments
from burnish._base._extras import import_extra
from burnish._cli.generate import draft_of, load_model
from burnish._errors import ArgumentError, BurnishError
from burnish._io._files import unreadable
from burnish.serve._logs import RateLimit

if TYPE_CHECKING:
    from burnish.serve._app import Limits, Service

HELP = "serve a pretrained model through OpenAI's API, or a program in the Open Inference Protocol"

_OP = "serve"
_TOKEN_VARIABLE = "BURNISH_SERVE_TOKEN"
# No machine has the memory for a larger body or cache.
_MAX_MB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""

    def number(flag: str, kind: type, default: int, meaning: str) -> None:
        text = f"{meaning}; by default, {default}"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)

    add = parser.add_argument
    add("file", metavar="MODEL", help="a Hugging Face name, a folder, a GGUF file or a program")
    add("--name", help="what requests call the model; by default, its name or its file's stem")
    add("--host", default="127.0.0.1", help="the address to listen on; by default, 127.0.0.1")
    number("--port", int, 8000, "0 takes any free port")
    add("--device", help="such as cpu or cuda:0; by default, the best")
    add("--threads", type=int, metavar="N", help="for the CPU; by default, one for each core")
    add("--quantize", metavar="SCHEME", help="such as int8, q8_0 or q4_0")
    cache = "the MiB for a language model's cache; by default, a quarter of the device's memory"
    add("--cache-mb", type=float, metavar="N", help=cache)
    add("--draft", metavar="MODEL", help="decode with drafts from this small model, or from ngram")
    number("--max-batch-size", int, 32, "the rows in a batch; 1 runs each request as it came")
    add("--independent-rows", action="store_true", help="merge requests, whatever the graph shows")
    number("--max-wait-ms", float, 2, "how long a request waits for others")
    number("--max-queue-size", int, 1024, "the requests that may wait")
    number("--max-rows", int, 1024, "the rows in one request")
    number("--max-body-mb", float, 32, "the MiB in one request's body, and in its outputs")
    number("--max-connections", int, 2048, "the connections that may be open")
    token = parser.add_mutually_exclusive_group().add_argument
    token("--token", help=f"require this bearer token; {_TOKEN_VARIABLE} keeps it out of ps")
    token("--token-file", metavar="PATH", help="require the bearer token in this file")


def run(arguments: argparse.Namespace) -> int:
    """Serve until a signal comes, and return the exit status."""
    handler = logging.StreamHandler()
    handler.addFilter(RateLimit())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    try:
        _serve(arguments)
    except BurnishError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _serve(arguments: argparse.Namespace) -> None:
    for module in ("prometheus_client", "starlette", "uvicorn"):
        import_extra(_OP, module, "serve")
    from burnish.serve._server import serve

    if not 0 <= arguments.port <= 65535:
        raise ArgumentError(_OP, f"--port must be from 0 to 65535, got {arguments.port}")
    if not arguments.host:
        raise ArgumentError(_OP, "--host is empty; to listen on every address, give 0.0.0.0")
    if arguments.name == "":
        raise ArgumentError(_OP, "--name is empty; leave it out, or give the model's name")
    limits, token = _limits(arguments), _token(arguments)
    if arguments.threads is not None:
        _core.set_num_threads(_arguments.integer(_OP, "--threads", arguments.threads, low=1))
    service = _of_program if _is_program(Path(arguments.file)) else _of_model
    serve(service(arguments, limits, token), arguments.host, arguments.port)


def _is_program(path: Path) -> bool:
    """A program's file may have any name, and so may a GGUF file."""
    if path.suffix in (".gguf", ".safetensors") or os.path.isdir(path):
        return False
    if not os.path.isfile(path):
        return path.suffix == ".burnish" or os.path.exists(path)
    try:
        with path.open("rb") as file:
            return file.read(4) != b"GGUF"
    except OSError as error:
        raise unreadable(_OP, str(path), error) from error


def _of_program(arguments: argparse.Namespace, limits: Limits, token: str | None) -> Service:
    from burnish._export import load_program
    from burnish.serve._program import ProgramService

    _refuse(arguments, "a pretrained model, not a program", "quantize", "cache_mb", "draft")
    program = load_program(arguments.file, device=arguments.device)
    name, is_vouched_for = arguments.name or Path(arguments.file).stem, arguments.independent_rows
    return ProgramService(name, program, limits, token, independent_rows=is_vouched_for)


def _of_model(arguments: argparse.Namespace, limits: Limits, token: str | None) -> Service:
    from burnish.serve._openai.service import ModelService, writes_text

    _refuse(arguments, "a program, not a pretrained model", "independent_rows")
    cache = None if arguments.cache_mb is None else _bytes("--cache-mb", arguments.cache_mb)

    model = load_model(arguments, source := arguments.file)
    if not writes_text(model):
        _refuse(arguments, f"a language model, not {type(model).__name__}", "cache_mb", "draft")
    draft = draft_of(arguments)
    # Loading and quantizing leave several times the model's size reserved.
    _core.empty_cache()
    name = arguments.name or source
    if not arguments.name and os.path.exists(path := os.path.expanduser(source)):
        name = os.path.basename(os.path.abspath(path)).removesuffix(".gguf")
    return ModelService(name, model, limits, token, alias=source, cache_bytes=cache, draft=draft)


def _refuse(arguments: argparse.Namespace, purpose: str, *names: str) -> None:
    for name in names:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise ArgumentError(_OP, f"--{name.replace('_', '-')} is for {purpose}; leave it out")


def _limits(arguments: argparse.Namespace) -> Limits:
    from burnish.serve._app import Limits

    return Limits(
        _arguments.integer(_OP, "--max-batch-size", arguments.max_batch_size, low=1),
        _arguments.real(_OP, "--max-wait-ms", arguments.max_wait_ms),
        _arguments.integer(_OP, "--max-queue-size", arguments.max_queue_size, low=1),
        _arguments.integer(_OP, "--max-rows", arguments.max_rows, low=1),
        _bytes("--max-body-mb", arguments.max_body_mb),
        _arguments.integer(_OP, "--max-connections", arguments.max_connections, low=1),
    )


def _bytes(flag: str, megabytes: float) -> int:
    if not 0 < megabytes <= _MAX_MB:
        raise ArgumentError(_OP, f"{flag} must be in (0, {_MAX_MB}], got {megabytes}")
    return int(megabytes * 2**20)


def _token(arguments: argparse.Namespace) -> str | None:
    """Return the token, if one is asked for. An empty one is a mistake, and never means none."""
    token: str | None
    if arguments.token_file is not None:
        try:
            source, token = "--token-file", Path(arguments.token_file).read_text("latin-1")
        except OSError as error:
            raise unreadable(_OP, arguments.token_file, error) from error
    elif arguments.token is not None:
        source, token = "--token", arguments.token
    else:
        source, token = _TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE)
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        got = "other characters" if token else "nothing"
        reason = f"expected {source} to give one word of printable ASCII, got {got}"
        raise ArgumentError(_OP, reason)
    return token
