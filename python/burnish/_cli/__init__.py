"""The commands `burnish` and `smoke_test`.

Each subcommand is a module with `HELP`, `add_arguments(parser)`, and `run(arguments)`, which
returns the exit status. It imports what is slow to import inside `run`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from burnish import _core
from burnish._cli import smoke_test
from burnish._errors import BurnishError

_COMMANDS = {
    "info": "burnish._cli.info",
    "smoke-test": "burnish._cli.smoke_test",
    "generate": "burnish._cli.generate",
    "embed": "burnish._cli.embed",
    "chat": "burnish._cli.chat",
    "transcribe": "burnish._cli.transcribe",
    "inspect": "burnish._cli.inspect",
    "serve": "burnish._cli.serve",
}


def _parser() -> argparse.ArgumentParser:
    description = "Inspect a Burnish installation or a program, serve one, or run a model."
    parser = argparse.ArgumentParser(prog="burnish", description=description)
    parser.add_argument("--version", action="version", version=f"Burnish {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = importlib.import_module(module)
        own = commands.add_parser(name, help=command.HELP, description=command.HELP)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `burnish`, and return its exit status."""
    arguments = _parser().parse_args(argv)
    # The statuses above 128 are a shell's for the two signals.
    try:
        return int(arguments.run(arguments))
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


def smoke_test_main(argv: Sequence[str] | None = None) -> int:
    """Run `smoke_test`, which is `burnish smoke-test` under another name."""
    parser = argparse.ArgumentParser(prog="smoke_test", description=smoke_test.HELP)
    smoke_test.add_arguments(parser)
    return smoke_test.run(parser.parse_args(argv))
