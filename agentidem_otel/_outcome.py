"""Did a write that raised take effect? Clients are recognised by name, never imported."""

import errno
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from . import attributes as attr
from ._frameworks import class_names, is_pause

ExceptionTypes = tuple[type[BaseException], ...]

# Set on an injected error whose operation never ran.
NEVER_RAN = "_agentidem_never_ran"


class _Sign(Enum):
    """What an exception shows about whether the request reached the service."""

    NOT_SENT = auto()
    MAYBE_SENT = auto()
    CONNECTION = auto()  # a connection error, which may be either; its cause may tell which


_NAMES = {
    _Sign.NOT_SENT: """
        builtins.ConnectionRefusedError socket.gaierror ssl.SSLCertVerificationError
        urllib3.NewConnectionError httpx.ConnectError httpcore.ConnectError
        httpx.UnsupportedProtocol httpx.LocalProtocolError http.InvalidURL
        aiohttp.ClientConnectorError botocore.EndpointConnectionError""",
    _Sign.MAYBE_SENT: """
        builtins.ConnectionResetError builtins.ConnectionAbortedError builtins.BrokenPipeError
        builtins.InterruptedError builtins.UnicodeDecodeError builtins.EOFError
        json.JSONDecodeError simplejson.JSONDecodeError xml.ParseError gzip.BadGzipFile zlib.error
        http.HTTPException ssl.SSLError smtplib.SMTPServerDisconnected imaplib.abort
        concurrent.CancelledError
        requests.ChunkedEncodingError requests.ContentDecodingError requests.JSONDecodeError
        requests.RetryError urllib3.ProtocolError urllib3.DecodeError urllib3.ResponseError
        urllib3.SSLError httpx.NetworkError httpx.RemoteProtocolError httpx.DecodingError
        aiohttp.ClientPayloadError aiohttp.ContentTypeError aiohttp.ServerDisconnectedError
        aiohttp.HttpProcessingError botocore.HTTPClientError botocore.IncompleteReadError
        botocore.ResponseParserError stripe.APIError mcp.ConnectionClosedError""",
    _Sign.CONNECTION: "httpx.TransportError",
}
_SIGNS = {name: sign for sign, names in _NAMES.items() for name in names.split()}
_LOST_ROUTE = (errno.ENETRESET, errno.ENETDOWN, errno.ENOTCONN)
_GRPC_MAYBE = ("CANCELLED", "DATA_LOSS", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "UNKNOWN")


def status_of_failed_write(
    error: BaseException,
    handled_before: BaseException | None,
    unknown_on: ExceptionTypes = (),
    failed_on: ExceptionTypes = (),
) -> str:
    """FAILED if the write cannot have taken effect, and else UNKNOWN.

    `handled_before` is the exception that the caller was handling when the call began, as in a
    retry from an `except` block. Python chains it to `error`, but it says nothing of this call.
    """
    links = list(chain(error, handled_before))
    for link in links:
        if isinstance(link, unknown_on + failed_on):
            # Where both options match, the one that names the nearer class wins.
            nearest = next((c for c in type(link).__mro__ if c in unknown_on + failed_on), None)
            if nearest in failed_on and nearest not in unknown_on:
                return attr.FAILED
            return attr.UNKNOWN
    signs = set(map(_sign, links))
    if _Sign.MAYBE_SENT in signs or (_Sign.CONNECTION in signs and _Sign.NOT_SENT not in signs):
        return attr.UNKNOWN
    return attr.FAILED


def chain(error: BaseException, handled_before: BaseException | None) -> Iterator[BaseException]:
    """The error and all that led to it, outermost first."""
    seen = set() if handled_before is error else {id(handled_before)}
    waiting: list[object] = [error]
    while waiting:
        link = waiting.pop(0)
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            if getattr(link, NEVER_RAN, False):
                continue
            # urllib and urllib3 keep the real error in `reason`, requests in its arguments.
            waiting += [link.__cause__, link.__context__, vars(link).get("reason"), *link.args[:2]]
            if isinstance(link, BaseExceptionGroup):
                waiting += link.exceptions


def _sign(error: BaseException) -> _Sign | None:
    if getattr(error, NEVER_RAN, False):
        return _Sign.NOT_SENT
    if not isinstance(error, Exception) or is_pause(error):
        return _Sign.MAYBE_SENT  # cancelled, interrupted or told to exit
    if _is_server_error(error) or (isinstance(error, OSError) and error.errno in _LOST_ROUTE):
        return _Sign.MAYBE_SENT
    if isinstance(code := getattr(error, "returncode", None), int) and code < 0:
        return _Sign.MAYBE_SENT  # a child process was killed
    for name in class_names(error):
        if name in _SIGNS:
            return _SIGNS[name]
        if name == "grpc.RpcError":
            return _grpc_sign(error)
        if "Timeout" in name or "TimedOut" in name or "TimeLimit" in name:
            return _Sign.MAYBE_SENT
        if name.endswith("ConnectionError"):
            return _Sign.CONNECTION
    return None


def _is_server_error(error: Any) -> bool:
    response = getattr(error, "response", None)
    codes = [
        getattr(error, name, None) for name in ("status", "status_code", "http_status", "errcode")
    ]
    codes += [getattr(response, name, None) for name in ("status", "status_code")]
    if isinstance(response, dict):
        codes.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return any(isinstance(code, int) and 500 <= code <= 599 for code in codes)


def _grpc_sign(error: Any) -> _Sign | None:
    if not hasattr(error, "code"):
        return _Sign.MAYBE_SENT
    details = str(error.details() if hasattr(error, "details") else "").lower()
    if error.code().name == "UNAVAILABLE" and "connection refused" in details:
        return _Sign.NOT_SENT
    return _Sign.MAYBE_SENT if error.code().name in _GRPC_MAYBE else None


class Outcome(NamedTuple):
    """A write's status, and what it rests on where that is weak."""

    status: str
    basis: str = ""


def outcome_of_error(
    error: BaseException,
    handled_before: BaseException | None,
    unknown_on: ExceptionTypes = (),
    failed_on: ExceptionTypes = (),
) -> Outcome:
    """The outcome of a write that raised."""
    return Outcome(status_of_failed_write(error, handled_before, unknown_on, failed_on))


def outcome_of_commit_error(error: BaseException, handled_before: BaseException | None) -> Outcome:
    """FAILED if the transaction surely rolled back, and else UNKNOWN."""
    signs = set(map(_sign, chain(error, handled_before)))
    return Outcome(attr.FAILED if signs == {_Sign.NOT_SENT} else attr.UNKNOWN)


def outcome_of_result(result: object) -> Outcome | None:
    """The outcome that a returned HTTP response shows; None for any other result."""
    if "Response" not in type(result).__name__:
        return None
    code = getattr(result, "status_code", None)
    if not isinstance(code, int) or code < 400:
        return None
    return Outcome(attr.FAILED if code < 500 else attr.UNKNOWN)


def can_mean_lost_reply(cls: type[BaseException]) -> bool:
    """Whether an error of this class can follow a write that took effect."""
    return any("Timeout" in c.__name__ or "Connection" in c.__name__ for c in cls.__mro__)
