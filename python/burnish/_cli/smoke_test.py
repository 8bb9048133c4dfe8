"""`burnish smoke-test`."""

import argparse
import sys

from burnish._diagnostics._smoke import smoke_test
from burnish._errors import BurnishError

HELP = "check values, a gradient and a compiled training step"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", help="such as cpu; by default, every device")


def run(arguments: argparse.Namespace) -> int:
    try:
        print(smoke_test(arguments.device))
    except BurnishError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    return 0
