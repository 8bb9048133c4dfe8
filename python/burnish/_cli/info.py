"""`burnish info`."""

import argparse

from burnish._diagnostics._summary import summary

HELP = "print versions, devices and missing backends"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    print(summary())
    return 0
