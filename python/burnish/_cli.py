"""The commands `burnish` and `smoke_test`."""

import argparse
import sys
from collections.abc import Sequence

from burnish import _core
from burnish._errors import BurnishError
from burnish._smoke import smoke_test
from burnish._summary import summary

_SMOKE_TEST = "check values, a gradient and a compiled training step"


def main(argv: Sequence[str] | None = None) -> int:
    """Run `burnish`, and return its exit status."""
    parser = argparse.ArgumentParser(prog="burnish", description="Inspect a Burnish installation.")
    parser.add_argument("--version", action="version", version=f"Burnish {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices and missing backends")
    _add_device(commands.add_parser("smoke-test", help=_SMOKE_TEST, description=_SMOKE_TEST))
    arguments = parser.parse_args(argv)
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
