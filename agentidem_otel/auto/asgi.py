"""Each request to an ASGI app as a delivery."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from ..taps.patching import Method
from .webhooks import Webhooks

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# In the scope, which a mounted app is given too. A context variable would not do: a server may
# start a connection's next request in the context of the last.
_SEEN = "agentidem.seen"


def around(webhooks: Webhooks, original: Method) -> Method:
    async def call(app: Any, scope: Message, receive: Receive, send: Send) -> Any:
        if scope["type"] != "http" or _SEEN in scope:
            return await original(app, scope, receive, send)
        headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in scope.get("headers", ())
        }
        delivery = webhooks.delivery(scope["method"], headers, lambda: _url(scope, headers))
        if delivery is None:
            return await original(app, scope, receive, send)
        scope[_SEEN] = True

        async def receive_request() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                delivery.was_read(message.get("body", b""), is_last=not message.get("more_body"))
            return message

        async def send_reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                delivery.status = str(message["status"])
            await send(message)

        with delivery.running():
            result = await original(app, scope, receive_request, send_reply)
            delivery.end()
        return result

    return call


def _url(scope: Message, headers: dict[str, str]) -> str:
    return f"{scope.get('scheme', 'http')}://{headers.get('host', '')}{scope['path']}"
