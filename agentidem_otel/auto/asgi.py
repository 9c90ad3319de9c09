"""Each request to an ASGI app as a delivery."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ..export.configure import flush
from ..taps.patching import Method
from .delivery import is_recorded
from .webhooks import MAX_BODY, Webhooks

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# In the scope, which a mounted app is given too. A context variable would not do: a server may
# start a connection's next request in the context of the last.
_SEEN = "agentidem.seen"


def around(webhooks: Webhooks, original: Method, *, opens: bool = True) -> Method:
    """Wrap an app's method. Without `opens`, a hook further in opens the invocation."""

    async def call(app: Any, scope: Message, receive: Receive, send: Send) -> Any:
        if scope["type"] == "lifespan":
            return await original(app, scope, receive, _flushing(send))
        if scope["type"] != "http" or _SEEN in scope:
            return await original(app, scope, receive, send)
        headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in scope.get("headers", ())
        }
        arrival = webhooks.arrival(scope["method"], headers, lambda: _url(scope, headers))
        if arrival is None or not is_recorded():
            return await original(app, scope, receive, send)
        scope[_SEEN] = True
        body, receive = await _read_ahead(receive) if arrival.needs_body else (b"", receive)
        delivery = arrival.delivery(body)

        async def send_reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                delivery.has_failed = message["status"] >= 500
            await send(message)

        with delivery.running():
            if opens:
                delivery.open()
            result = await original(app, scope, receive, send_reply)
            delivery.end()
        return result

    return call


def _url(scope: Message, headers: dict[str, str]) -> str:
    return f"{scope.get('scheme', 'http')}://{headers.get('host', '')}{scope['path']}"


async def _read_ahead(receive: Receive) -> tuple[bytes, Receive]:
    """The body, unless it is too large; and what gives the app the very same messages."""
    messages: list[Message] = []
    size = 0
    while size <= MAX_BODY and (not messages or messages[-1].get("more_body")):
        messages.append(await receive())
        size += len(messages[-1].get("body", b""))
    body = b"".join(each.get("body", b"") for each in messages) if size <= MAX_BODY else b""
    messages.reverse()

    async def receive_again() -> Message:
        return messages.pop() if messages else await receive()

    return body, receive_again


def _flushing(send: Send) -> Send:
    """After SIGTERM, uvicorn ends its process with no exit handlers, and so with no last batch."""

    async def send_after_flush(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            flush()
        await send(message)

    return send_after_flush
