"""Building the error to inject, including those of the HTTP clients."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..internal.errors import InjectedFaultError

if TYPE_CHECKING:
    from .._operation import ErrorSource


def _grpc_deadline(grpc: Any, message: str) -> Any:
    metadata = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, metadata, metadata, message)


# By "module:Class": how each client's own timeout is made, given its module and a message.
_CLIENT_TIMEOUTS: dict[str, Callable[[Any, str], Any]] = {
    "requests.exceptions:ReadTimeout": lambda module, text: module.ReadTimeout(text),
    "httpx:ReadTimeout": lambda module, text: module.ReadTimeout(text),
    "aiohttp:ServerTimeoutError": lambda module, text: module.ServerTimeoutError(text),
    "urllib3.exceptions:ReadTimeoutError": lambda module, text: module.ReadTimeoutError(
        None, "", text
    ),
    "urllib.error:URLError": lambda module, text: module.URLError(TimeoutError(text)),
    "botocore.exceptions:ReadTimeoutError": lambda module, text: module.ReadTimeoutError(
        endpoint_url=text
    ),
    "grpc:RpcError": _grpc_deadline,
    "stripe:APIConnectionError": lambda module, text: module.APIConnectionError(text),
}


def imported_client_timeouts() -> list[str]:
    return [name for name in _CLIENT_TIMEOUTS if name.partition(":")[0] in sys.modules]


def make_error(source: ErrorSource | None, message: str) -> BaseException:
    if source is None:
        return InjectedFaultError(message)
    if isinstance(source, BaseException):
        return source
    return _instance_of(source, message) if isinstance(source, type) else source()


def _instance_of(cls: type[BaseException], message: str) -> BaseException:
    for name, build in _CLIENT_TIMEOUTS.items():
        module_name, _, class_name = name.partition(":")
        module = sys.modules.get(module_name)
        if getattr(module, class_name, None) is cls:
            return build(module, message)  # type: ignore[no-any-return]
    try:
        return cls(message)
    except Exception:  # its constructor wants more than a message
        error = cls.__new__(cls)
        error.args = (message,)
        return error
