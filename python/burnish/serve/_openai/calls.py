"""One call of the API: its fields, the thread that checks them, and the forms of its answer."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any, TypeVar

from burnish._errors import BurnishError, OutOfMemory, Overloaded, ShapeError
from burnish.serve._app import JSON
from burnish.serve._exchange import Exchange
from burnish.serve._json import dumps, parse
from burnish.serve._openai.fields import TOO_LONG, Fields
from burnish.serve._refusal import Refusal

_T = TypeVar("_T")

OP = "serve"
# Brackets inside strings count too, so this is well above what a prompt of source code has.
_MAX_CONTAINERS = 1 << 19
# nginx holds an answer back until it ends, unless it sees the last of these.
_EVENTS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Call:
    """What the handler of a route gets. `check_name` refuses the name of another model."""

    def __init__(
        self,
        exchange: Exchange,
        model_name: str,
        limit: int,
        pool: Executor,
        check_name: Callable[[str], None],
    ) -> None:
        self.exchange, self.model_name, self.limit = exchange, model_name, limit
        self._pool, self._check_name = pool, check_name

    async def read(
        self, reader: Callable[[Fields], _T], decode: Callable[[bytes], Any] | None = None
    ) -> _T:
        """Return what `reader` makes of the body, which is JSON unless `decode` is given."""
        body = await self.exchange.read(self.limit)
        return await self.offload(self._checked, reader, decode or _from_json, body)

    async def offload(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run what may be slow on another thread, so that it holds up no stream."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    async def answer(self, message: object) -> None:
        """Send JSON, which may be bytes already."""
        await self.send(message if isinstance(message, bytes) else dumps(message), JSON)

    async def send(self, body: bytes, headers: dict[str, str]) -> None:
        self.exchange.charge(len(body))
        await self.exchange.respond(body, headers)

    async def begin_events(self) -> None:
        await self.exchange.begin(_EVENTS)

    def _checked(
        self, reader: Callable[[Fields], _T], decode: Callable[[bytes], Any], body: bytes
    ) -> _T:
        fields = Fields(decode(body))
        if (name := fields.get("model", str)) is not None:
            self._check_name(name)
        fields.get("user", str)
        try:
            return reader(fields)
        except (Overloaded, OutOfMemory):
            raise
        except BurnishError as error:
            code = TOO_LONG if isinstance(error, ShapeError) else None
            raise Refusal(error.reason, param=error.details.get("param"), code=code) from None
        except TypeError as error:
            # Burnish's checks name their operation. Any other is a fault of the server.
            if not str(error).startswith(f"{OP}: "):
                raise
            raise Refusal(str(error).removeprefix(f"{OP}: ")) from None
        except RecursionError:
            raise Refusal("the JSON is nested too deeply") from None


def events(messages: Iterable[object]) -> bytes:
    """Return server-sent events. JSON in ASCII has no line break, so no text can end one early."""
    return b"".join([b"data: %b\n\n" % dumps(message) for message in messages])


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


def _from_json(body: bytes) -> dict[str, Any]:
    return parse(body, _MAX_CONTAINERS, "send less at a time", "send one JSON object, in UTF-8")
