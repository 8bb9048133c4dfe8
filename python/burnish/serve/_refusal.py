"""The error for a request that the server will not run."""

import reprlib

# nginx's status for a request whose client has left. Only the metrics see it.
CLIENT_LEFT = 499

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxlong = _repr.maxother = 60
_repr.maxlist, _repr.maxlevel = 8, 2


class Refusal(Exception):
    """What is wrong with a request, and the HTTP status that says so.

    `param` names the field at fault, and `code` the kind of fault, where a protocol shows those.
    """

    def __init__(
        self, reason: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(reason)
        self.status, self.param, self.code = status, param, code


def quoted(value: object) -> str:
    """Show a value from a request: cut short, and with control characters escaped."""
    return _repr.repr(value)
