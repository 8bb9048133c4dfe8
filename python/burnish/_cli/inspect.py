"""`burnish inspect`."""

import argparse

HELP = "check a .burnish program, and describe it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="what bn.export wrote")
    parser.add_argument("--tensors", action="store_true", help="also list each tensor")


def run(arguments: argparse.Namespace) -> int:
    from burnish._export.inspection import describe

    print(describe(arguments.file, tensors=arguments.tensors))
    return 0
