"""One request and its answer, with what is held for it meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.requests import Request
from starlette.types import Send

from burnish.serve import _bodies
from burnish.serve._refusal import CLIENT_LEFT, Refusal

# Past this many unsent bytes, asyncio has a writer wait for the client.
_BUFFERED = 1 << 16


class Exchange:
    """What is entered on `held` lasts until the client has taken the answer, or has left."""

    def __init__(self, request: Request, send: Send, budget: _bodies.Budget) -> None:
        self.request, self._send = request, send
        self.held = AsyncExitStack()
        self.charge = self.held.enter_context(budget.account())
        self.has_begun = False

    async def read(self, limit: int) -> bytes:
        """Return the body. From then on, a client that leaves cancels whatever is awaited."""
        body = await _bodies.read(self.request, limit, self.charge)
        await self.held.enter_async_context(_attended(self.request))
        return body

    async def respond(self, body: bytes, headers: Mapping[str, str]) -> None:
        """Send a whole answer."""
        await self.begin({"content-length": str(len(body)), **headers})
        if len(body) > _BUFFERED:
            # The end waits for the client, so an answer that is not read still counts as held.
            await self.write(body)
            body = b""
        await self.end(body)

    async def begin(self, headers: Mapping[str, str]) -> None:
        """Send the status 200 and the headers."""
        self.has_begun = True
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})

    async def write(self, data: bytes) -> None:
        """Send a part of the answer, once the client has taken most of those before it."""
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes) -> None:
        """Send the last part."""
        await self._send({"type": "http.response.body", "body": data})


@asynccontextmanager
async def _attended(request: Request) -> AsyncIterator[None]:
    """End the block with a refusal as soon as the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError:
        raise Refusal("the client left before its answer", CLIENT_LEFT) from None
    finally:
        watcher.cancel()
