"""Which other errors would take a fault to a handler that its own error does not reach."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from .. import attributes as attr
from .._operation import Operation
from .._outcome import Outcome, can_mean_lost_reply, outcome_of_commit_error, outcome_of_error
from .databases import database_of
from .errors import (
    BAD_GATEWAY,
    ErrorClass,
    InjectedServerError,
    build_error,
    carries_status,
    name_of,
    package_of,
    short_name,
    subclasses_of,
)
from .handlers import Handler, Handlers, translations_in
from .stack import current_stack, stack_passed_by

# The handlers that take an error, and how each of their tests comes out. Errors that have the same
# route are treated alike, so one run does for them all.
Route = tuple[str, ...]

# Classes that only group others. An agent may rightly rely on never getting one of them as such.
_GROUPING_CLASSES = {
    "builtins": "BaseException",
    "requests": "RequestException Timeout",
    "urllib3": "HTTPError TimeoutError",
    "httpx": "HTTPError RequestError TransportError TimeoutException NetworkError",
    "httpx2": "HTTPError RequestError TransportError TimeoutException NetworkError",
    "aiohttp": "ClientError ClientConnectionError",
    "botocore": "BotoCoreError",
    "stripe": "StripeError",
    "openai": "OpenAIError APIError",
    "anthropic": "AnthropicError APIError",
    "azure": "AzureError",
    "psycopg": "Error DatabaseError",
    "psycopg2": "Error",
    "sqlalchemy": "SQLAlchemyError StatementError DatabaseError",
    "sqlite3": "Error",
    "redis": "RedisError",
    "pymongo": "PyMongoError",
}
# These steer the interpreter or wrap other errors, and no service causes one.
_NOT_FAILURES = (StopIteration, StopAsyncIteration, BaseExceptionGroup, Warning)


@dataclass(frozen=True, kw_only=True)
class ErrorToTry:
    # As `error=` takes it in a case.
    name: str
    route: Route
    can_mean_lost_reply: bool


@dataclass(frozen=True, kw_only=True)
class Reach:
    """What one fault showed of the handlers around its operation. It is plain data."""

    operation: str
    # Of the error that was injected.
    route: Route = ()
    # One for each other route.
    errors: list[ErrorToTry] = field(default_factory=list)
    # Handled classes, as "module:Class", that this fault is not known to be able to raise.
    unfit: list[str] = field(default_factory=list)
    # The places of handlers that could not be read.
    unread: list[str] = field(default_factory=list)
    # The error may have gone on to code that was not read.
    is_partial: bool = False
    # The operation has a `fault_error=`, which nothing overrides.
    has_own_error: bool = False


class Survey:
    """Gathers the handlers around one attempt, and chooses an error for each."""

    def __init__(self, operation: Operation, *, lost: bool) -> None:
        """`lost` says that the operation takes effect, so that the error hides a success."""
        self._operation = operation
        self._lost = lost
        self._database = database_of(operation)
        self._module = _module_of(operation)
        self._handlers = Handlers(self._module)
        self._stack_is_whole = True
        self._injected: tuple[ErrorClass, int | None] | None = None
        self._error: BaseException | None = None
        self._failure: Exception | None = None

    def look(self) -> None:
        """Read the calling code, which is about to be given the error."""
        try:
            stack = current_stack()
            self._handlers.read(stack)
        except Exception as error:  # the agent must not get it; `reach` reports it
            self._failure = error
        else:
            self._stack_is_whole = self._stack_is_whole and stack.is_whole

    @property
    def handled(self) -> list[ErrorClass]:
        return list(dict.fromkeys(c for handler in self._handlers.found for c in handler.classes))

    def injected(self, error: BaseException, status: int | None) -> None:
        if status is None and carries_status(type(error)):
            status = BAD_GATEWAY
        self._injected = (type(error), status)
        # Its traceback will show the handlers in other threads. But it also keeps the agent's
        # variables alive, such as a connection that holds a lock, so it is kept only if needed.
        if not (self._stack_is_whole and self._route(*self._injected)):
            self._error = error

    def reach(self) -> Reach | None:
        if self._injected is None:
            return None
        if self._failure is not None:
            raise self._failure
        escaped = False
        if self._error is not None:
            passed = stack_passed_by(self._error)
            self._handlers.read(passed)
            escaped = passed.is_whole
        own_route = self._route(*self._injected)
        errors: dict[Route, ErrorToTry] = {}
        for cls, status in self._candidates():
            route = self._route(cls, status)
            if route and route not in errors and self._fits(cls, status):
                errors[route] = ErrorToTry(
                    name=name_of(cls, status),
                    route=route,
                    can_mean_lost_reply=self._means_lost_reply(cls, status),
                )
        handlers = self._handlers
        vanished = not own_route and not escaped
        return Reach(
            operation=self._operation.name,
            route=own_route,
            errors=[error for route, error in errors.items() if route != own_route],
            unfit=[name_of(cls) for cls in self.handled if self._is_left_untried(cls)],
            unread=list(dict.fromkeys(handlers.unread)),
            is_partial=bool(handlers.unread) or handlers.keeps_any_error or vanished,
            has_own_error=self._operation.fault_error is not None,
        )

    def _taken_by(self, cls: ErrorClass) -> Iterator[tuple[int, Handler]]:
        """Each handler that would take it, after its position among its block's clauses."""
        blocks: dict[str, list[Handler]] = {}
        for handler in self._handlers.found:
            blocks.setdefault(handler.block, []).append(handler)
        for clauses in blocks.values():
            for position, handler in enumerate(clauses):
                if issubclass(cls, handler.catches):
                    yield position, handler
                    break

    def _route(self, cls: ErrorClass, status: int | None) -> Route:
        steps = []
        for position, handler in self._taken_by(cls):
            answers = [issubclass(cls, classes) for classes in handler.class_tests]
            if handler.reads_status and status is not None:
                answers += [status >= 500, *(status in test for test in handler.status_tests)]
            steps.append(f"{handler.block} {position} {answers}")
        return tuple(steps)

    def _candidates(self) -> Iterator[tuple[ErrorClass, int | None]]:
        """The likeliest first, since the first of each route is the one that is tried."""
        classes = [each for cls in self.handled for each in _raisable_as(cls)]
        # The default error is both of these at once, and a handler may treat them differently.
        classes += [TimeoutError, ConnectionResetError]
        classes.sort(key=lambda cls: cls is Exception)
        if any(each.reads_status and each.status_tests for _, each in self._taken_by(Exception)):
            classes.append(InjectedServerError)
        for cls in dict.fromkeys(classes):
            yield from ((cls, status) for status in self._statuses(cls))

    def _statuses(self, cls: ErrorClass) -> list[int | None]:
        tests = [h.status_tests for _, h in self._taken_by(cls) if h.reads_status]
        named = sorted({status for each in tests for test in each for status in test} - {600})
        if carries_status(cls):
            # And one of each kind that no test names, for such tests as `status < 500`.
            server_errors = [each for each in (BAD_GATEWAY, 504, 500, 503) if each not in named]
            refusals = [each for each in (400, 409, 429) if each not in named]
            return [*named, *server_errors[:1], *refusals[:1]] if tests else [None]
        if _is_own_status_error(cls):
            return [*named, None]
        return [None]

    def _fits(self, cls: ErrorClass, status: int | None) -> bool:
        """Whether this fault could really show itself as that error."""
        if self._sample(cls, status) is None:
            return False
        if self._lost:
            return self._means_lost_reply(cls, status)
        if self._database is not None:
            return self._database.is_its_error(cls) or _is_a_broken_connection(cls)
        return True

    def _means_lost_reply(self, cls: ErrorClass, status: int | None) -> bool:
        if self._is_a_refusal(cls, status):
            return False
        if self._database is not None:
            if not self._database.can_lose_reply_as(cls):
                return False
            if self._database.is_its_error(cls):
                return can_mean_lost_reply(cls)
            return _is_a_broken_connection(cls)
        if status is not None:
            return status >= 500
        if issubclass(cls, self._operation.unknown_on) or carries_status(cls):
            return True
        return can_mean_lost_reply(cls) or self._is_made_of_a_lost_reply(cls)

    def _is_a_refusal(self, cls: ErrorClass, status: int | None) -> bool:
        """Whether the status rules, or the write's `failed_on=`, know it to mean no effect."""
        error, operation = self._sample(cls, status), self._operation
        if error is None:
            return False
        if self._database is not None:
            return outcome_of_commit_error(error, None).status == attr.FAILED
        outcome = outcome_of_error(error, None, operation.unknown_on, operation.failed_on)
        return outcome == Outcome(attr.FAILED)

    def _is_made_of_a_lost_reply(self, cls: ErrorClass) -> bool:
        """As by `except requests.Timeout: raise GatewayDown` in the write's own body."""
        attributes = self._operation.attributes
        file, line = attributes.get(attr.CODE_FILE), attributes.get(attr.CODE_LINE)
        if not isinstance(file, str) or not isinstance(line, int):
            return False
        return any(
            caught is Exception or any(map(_is_a_broken_connection, _raisable_as(caught)))
            for caught, raised in translations_in(file, line, self._module)
            if raised == cls.__name__
        )

    def _is_left_untried(self, cls: ErrorClass) -> bool:
        if cls is Exception or not _is_a_failure(cls):
            return False
        if self._lost and package_of(cls) == "sqlite3":
            return False  # it runs in this process, and has no reply to lose
        if any(issubclass(made, cls) for each in self._handlers.found for made in each.raises):
            return False  # another handler leads to it
        if self._injected is not None and issubclass(self._injected[0], cls):
            return False
        for each in _raisable_as(cls):
            if any(self._fits(each, status) for status in self._statuses(each)):
                return False
        return not (self._lost and self._is_a_refusal(cls, None))

    def _sample(self, cls: ErrorClass, status: int | None) -> BaseException | None:
        """None if no usable instance can be built."""
        with suppress(Exception):
            if self._database is None:
                error = build_error(cls, "timed out", status)
            else:
                error = build_error(cls, self._database.message(lost=self._lost), status)
                self._database.complete(error, lost=self._lost)
            str(error)
            return error
        return None


def _module_of(operation: Operation) -> str:
    """Of the operation's function; empty for a hooked tool."""
    name = str(operation.attributes.get(attr.CODE_FUNCTION, ""))
    while name and name not in sys.modules:
        name = name.rpartition(".")[0]
    return name


def _only_groups(cls: type) -> bool:
    return cls.__name__ in _GROUPING_CLASSES.get(package_of(cls), "").split()


def _is_a_failure(cls: ErrorClass) -> bool:
    is_ours = package_of(cls) == "agentidem_otel"
    steers_a_retry = short_name(cls) in ("tenacity.TryAgain", "tenacity.RetryError")
    if is_ours or steers_a_retry:
        return False
    return issubclass(cls, Exception) and not issubclass(cls, _NOT_FAILURES)


def _raisable_as(cls: ErrorClass) -> list[ErrorClass]:
    """The class and its own library's subclasses, as far as they are ever raised."""
    family = [cls]
    if package_of(cls) != "builtins":
        # Not the local ones, since those of earlier runs may still be listed.
        relatives = [
            each
            for each in subclasses_of(cls)
            if package_of(each) == package_of(cls)
            and ("<locals>" not in each.__qualname__ or "<locals>" in cls.__qualname__)
        ]
        family += sorted(relatives, key=lambda each: not each.__name__.startswith("ReadTimeout"))
    return [c for c in family if _is_a_failure(c) and not _only_groups(c)]


def _is_a_broken_connection(cls: ErrorClass) -> bool:
    return can_mean_lost_reply(cls) and not carries_status(cls)


def _is_own_status_error(cls: ErrorClass) -> bool:
    """Whether it may hold any status that its handler asks about, as an app's `ApiError` does."""
    from_a_known_client = any(
        _only_groups(base) or carries_status(base) for base in cls.__mro__[:-2]
    )
    has_a_fixed_status = any(
        isinstance(getattr(cls, name, None), int) for name in ("status", "status_code", "code")
    )
    return package_of(cls) != "builtins" and not from_a_known_client and not has_a_fixed_status
