"""Strict JSON, within a limit on what a text may grow to."""

import json
from typing import Any

from burnish.serve._refusal import Refusal, quoted

KINDS = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", int: "an integer"}

_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
# Python's clients write NaN and Infinity bare. As strings they differ from a number that overflows.
_decoder = json.JSONDecoder(parse_constant=str)


def dumps(message: object) -> bytes:
    """Return strict JSON, as one line of ASCII."""
    return _encoder.encode(message).encode()


def parse(text: bytes, max_containers: int, if_large: str, if_invalid: str) -> dict[str, Any]:
    """Return the object in a body. The last two arguments are the remedies for its errors."""
    # Once parsed, an empty list takes over 40 times its two bytes.
    if (count := text.count(b"[") + text.count(b"{")) > max_containers:
        reason = f"expected at most {max_containers} lists and objects in the JSON, got {count}"
        raise Refusal(f"{reason}; {if_large}", 413)
    try:
        message = _decoder.decode(text.decode())
    except RecursionError:
        raise Refusal("the JSON is nested too deeply") from None
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON ({error}); {if_invalid}") from None
    if not isinstance(message, dict):
        raise Refusal(f"expected the body to be a JSON object, got {quoted(message)}")
    return message
