"""What several commands need."""

import sys

from burnish._errors import FormatError


def read_input(op: str, what: str) -> str:
    """Return the text on standard input, which an error calls `what`."""
    try:
        # Python translates the line ends of standard input only on Windows.
        return sys.stdin.read().removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        reason = f"{what} is not {error.encoding} at byte {error.start}; save it as UTF-8"
        raise FormatError(op, reason) from None
