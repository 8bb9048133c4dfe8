"""What several commands need."""

import sys

from burnish._errors import FormatError


def read_input(op: str, what: str) -> str:
    """Return the text on standard input, which an error calls `what`."""
    try:
        return sys.stdin.read().removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        reason = f"{what} is not {error.encoding} at byte {error.start}; save it as UTF-8"
        raise FormatError(op, reason) from None
