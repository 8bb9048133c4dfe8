"""The command `burnish serve`."""

import argparse
import logging
import os
import re
import sys
from pathlib import Path

from burnish._base import _arguments
from burnish._base._extras import import_extra
from burnish._errors import ArgumentError, BurnishError
from burnish._io._files import unreadable
from burnish.serve._logs import RateLimit

HELP = "answer requests for a .burnish program over HTTP, in the Open Inference Protocol"

_OP = "serve"
_TOKEN_VARIABLE = "BURNISH_SERVE_TOKEN"
# With 16 of them held at once, no machine has the memory for more.
_MAX_BODY_MB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""

    def number(flag: str, kind: type, default: int, meaning: str) -> None:
        text = f"{meaning}; by default, {default}"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)

    add = parser.add_argument
    add("file", metavar="FILE", help="a .burnish program, whose stem is the model's name")
    add("--host", default="127.0.0.1", help="the address to listen on; by default, 127.0.0.1")
    number("--port", int, 8000, "0 takes any free port")
    add("--device", help="such as cpu or cuda:0; by default, the best")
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
    from burnish._export import load_program
    from burnish.serve._app import Limits, Service
    from burnish.serve._server import serve

    if not 0 <= arguments.port <= 65535:
        raise ArgumentError(_OP, f"--port must be from 0 to 65535, got {arguments.port}")
    if not arguments.host:
        raise ArgumentError(_OP, "--host is empty; to listen on every address, give 0.0.0.0")
    if not 0 < (megabytes := arguments.max_body_mb) <= _MAX_BODY_MB:
        raise ArgumentError(_OP, f"--max-body-mb must be in (0, {_MAX_BODY_MB}], got {megabytes}")
    limits = Limits(
        _arguments.integer(_OP, "--max-batch-size", arguments.max_batch_size, low=1),
        _arguments.real(_OP, "--max-wait-ms", arguments.max_wait_ms),
        _arguments.integer(_OP, "--max-queue-size", arguments.max_queue_size, low=1),
        _arguments.integer(_OP, "--max-rows", arguments.max_rows, low=1),
        int(megabytes * 2**20),
        _arguments.integer(_OP, "--max-connections", arguments.max_connections, low=1),
    )
    token, name = _token(arguments), Path(arguments.file).stem
    program = load_program(arguments.file, device=arguments.device)
    service = Service(name, program, limits, token, independent_rows=arguments.independent_rows)
    serve(service, name, arguments.host, arguments.port)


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
