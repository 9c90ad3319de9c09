"""The clients of the `websockets` library: what they receive can be cut, and a send may write."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from agentidem_otel.channels.cuts import SocketCut
from agentidem_otel.channels.http import HTTP, Request
from agentidem_otel.channels.messages import Body, Break, headers_from
from agentidem_otel.recording.send import start_send
from agentidem_otel.recording.unseen import never_raises
from agentidem_otel.taps.patching import Method, Patches, watching

from .connections import WEBSOCKET_CLIENTS, will_send

# A connection's attributes: its cut, and its server's address.
_CUT = "_agentidem_cut"
_ADDRESS = "_agentidem_address"
_GOING_AWAY = 1001


def _address_of(connection: Any) -> Any:
    """Kept from before its handshake, since a socket that is closed no longer says."""
    if _ADDRESS not in vars(connection):
        with suppress(OSError):
            vars(connection)[_ADDRESS] = connection.remote_address
    return vars(connection).get(_ADDRESS)


@never_raises
def _opened(connection: Any) -> None:
    """The guard has already seen its socket connect."""
    if (watch := watching()) is None:
        return
    uri = getattr(connection.protocol, "uri", None) or connection.protocol.wsuri  # before 15.0
    request = Request(
        method="GET",
        host=uri.host,
        port=uri.port,
        target=connection.request.path,
        headers=headers_from(connection.request.headers.raw_items()),
        body=Body(b""),
    )
    if send := start_send(watch._replace(guard=None), HTTP, request):
        send.replied(connection.response.status_code, dict)
        send.end()
        vars(connection)[_CUT] = send.cut


def _closed_by(cut: SocketCut) -> Exception:
    from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK
    from websockets.frames import Close

    if cut.ending is Break.RESET:
        return ConnectionClosedError(None, None)
    return ConnectionClosedOK(Close(_GOING_AWAY, ""), Close(_GOING_AWAY, ""), True)


def _will_send(connection: Any) -> None:
    if (cut := vars(connection).get(_CUT)) and cut.ending:
        raise _closed_by(cut)
    will_send(_address_of(connection))


def _install_sync(patches: Patches, library: Any) -> None:
    from websockets.exceptions import ConnectionClosed

    def handshake(original: Method, connection: Any, *args: Any, **kwargs: Any) -> None:
        _address_of(connection)
        original(connection, *args, **kwargs)
        _opened(connection)

    def send(original: Method, connection: Any, *args: Any, **kwargs: Any) -> None:
        _will_send(connection)
        original(connection, *args, **kwargs)

    def recv(original: Method, connection: Any, timeout: Any = None, *args: Any, **how: Any) -> Any:
        if (cut := vars(connection).get(_CUT)) is None:
            return original(connection, timeout, *args, **how)
        while (seconds := cut.seconds_to_gather()) is not None:
            message = None
            with suppress(TimeoutError, ConnectionClosed):
                message = original(connection, seconds, *args, **how)
            cut.gather(message)
        if cut.ending:
            connection.close(_GOING_AWAY)
            raise _closed_by(cut)
        while (message := cut.next_message()) is None:
            cut.feed(original(connection, timeout, *args, **how))
        return message

    def hook(ours: Method, original: Method) -> Method:
        return lambda *args, **kwargs: ours(original, *args, **kwargs)

    for each in (handshake, send, recv):
        patches.patch(library.ClientConnection, each.__name__, partial(hook, each))


def _install_asyncio(patches: Patches, library: Any) -> None:
    from websockets.exceptions import ConnectionClosed

    async def handshake(original: Method, connection: Any, *args: Any, **kwargs: Any) -> None:
        _address_of(connection)
        await original(connection, *args, **kwargs)
        _opened(connection)

    async def send(original: Method, connection: Any, *args: Any, **kwargs: Any) -> None:
        _will_send(connection)
        await original(connection, *args, **kwargs)

    async def recv(original: Method, connection: Any, *args: Any, **how: Any) -> Any:
        if (cut := vars(connection).get(_CUT)) is None:
            return await original(connection, *args, **how)
        while (seconds := cut.seconds_to_gather()) is not None:
            message = None
            with suppress(TimeoutError, ConnectionClosed):
                async with asyncio.timeout(seconds):
                    message = await original(connection, *args, **how)
            cut.gather(message)
        if cut.ending:
            await connection.close(_GOING_AWAY)
            raise _closed_by(cut)
        while (message := cut.next_message()) is None:
            cut.feed(await original(connection, *args, **how))
        return message

    def hook(ours: Method, original: Method) -> Method:
        async def method(*args: Any, **kwargs: Any) -> Any:
            return await ours(original, *args, **kwargs)

        return method

    for each in (handshake, send, recv):
        patches.patch(library.ClientConnection, each.__name__, partial(hook, each))


HOOKS: dict[str, Callable[[Patches, ModuleType], None]] = dict(
    zip(WEBSOCKET_CLIENTS, (_install_sync, _install_asyncio), strict=True)
)
