"""Reading the bodies of requests, within limits on their size, their total and their time."""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burnish._errors import Overloaded
from burnish.serve._refusal import CLIENT_LEFT, Refusal, quoted

# How many of the largest bodies the requests in progress may amount to, with their tensors.
BODIES_HELD = 16
READ_SECONDS = 60
LINGER_SECONDS = 5

# zlib's `wbits` for each encoding.
_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

Charge = Callable[[int], None]


class Budget:
    """Counts the bytes that the requests in progress hold. Only the event loop uses it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @contextmanager
    def account(self) -> Iterator[Charge]:
        """Give a function that counts bytes against the limit until the block ends."""
        own = 0

        def charge(size: int) -> None:
            nonlocal own
            # A request that is alone is let through, since it would fare no better later.
            if self._held > own and self._held + size > self._limit:
                reason = f"the requests in progress hold {self._held} of {self._limit} bytes"
                raise Overloaded("serve", f"{reason}; try again later")
            own += size
            self._held += size

        try:
            yield charge
        finally:
            self._held -= own


async def read(request: Request, limit: int, charge: Charge) -> bytes:
    """Return the body, which may have `limit` bytes both as it is sent and once decompressed."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in _WINDOWS:
        raise Refusal(
            f"expected a Content-Encoding of gzip or deflate, got {quoted(encoding)}", 415
        )
    # The HTTP parser has checked that this is a number.
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), limit)
                charge(len(chunk))
                body += chunk
    except TimeoutError:
        raise Refusal(f"the body did not arrive within {READ_SECONDS} seconds", 408) from None
    except ClientDisconnect:
        raise Refusal("the client left before the end of the body", CLIENT_LEFT) from None
    if encoding == "identity":
        return bytes(body)
    inflated = _inflate(body, encoding, limit)
    charge(len(inflated))
    return inflated


def _inflate(body: bytearray, encoding: str, limit: int) -> bytes:
    stream = zlib.decompressobj(_WINDOWS[encoding])
    try:
        inflated = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(f"the body is not valid {encoding} ({error})") from None
    _check_size(len(inflated), limit)
    if not stream.eof or stream.unused_data:
        raise Refusal(f"expected the body to be one whole {encoding} stream")
    return inflated


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        remedy = "send less at a time, or raise --max-body-mb"
        raise Refusal(f"the body has more than the limit of {limit} bytes; {remedy}", 413)


def lingering(app: ASGIApp) -> ASGIApp:
    """After an early answer, discard the rest of the body for a while before the exchange ends.

    A connection that closed while its client was still sending would be reset, and the client
    would never read why it was refused.
    """

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        unread = True

        async def noting() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def delaying(message: Message) -> None:
            if unread and message["type"] == "http.response.body":
                # Each answer is one message with a Content-Length, so the client has it whole.
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while unread:
                            await noting()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, noting, delaying)

    return wrapped
