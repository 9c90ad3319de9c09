"""What every hook shares: a tool call, run as an operation under the tool's rule."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Unpack

from .. import attributes as attr
from ..catalogue.config import RuleOptions, rules_or_default
from ..catalogue.rules import ABSENT, ToolRule, find, nearest, parsed, paths_in, structured
from ..contract.in_steps import is_large
from ..contract.logs import log
from ..marks.execute import execute, execute_async
from ..outcomes import Outcome
from ..recording.attempt import current_attempt
from ..recording.background import aside
from ..recording.context import locate
from ..recording.operation import Operation

T = TypeVar("T")


HookOptions = RuleOptions


@dataclass(frozen=True)
class Reply:
    """What a framework's own result object says about a call, in terms common to all."""

    value: Any = None
    # The exception behind an error result; True, where the framework has dropped it.
    error: BaseException | bool = False
    # It stopped to wait for a person, and will be called again.
    paused: bool = False
    # The framework turned it away before it reached the tool.
    never_ran: bool = False


class Hook:
    """Runs one framework's tool calls. `layer` names the framework in the spans."""

    def __init__(self, layer: str, **options: Unpack[HookOptions]) -> None:
        rules = rules_or_default(options)
        self.rules = {name: rule for name, rule in rules.items() if not rule.for_requests}
        if not self.rules:
            raise ValueError(
                'no tool rules: pass write=["refund:payment_id"], or add agentidem.toml'
            )
        self._layer = layer
        self._warned: set[str] = set()

    def check_names(self, tools: Iterable[str]) -> None:
        """Warn of each rule that matches none of the agent's tools."""
        names = list(tools)
        for name in self.rules.keys() - set(names):
            self._warn(f"no tool is named {name!r}; the nearest are: {nearest(name, names)}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def run(
        self,
        name: str,
        arguments: object,
        call: Callable[[], T],
        reply: Callable[[T], Reply] = Reply,
    ) -> T:
        """Call a tool. An injected fault is raised from here, for the hook to pass on."""
        if name not in self.rules:
            return call()
        results: list[T] = []
        operation, named = self._prepare(name, arguments)
        execute(operation, named, lambda: self._record_result(name, call(), reply, results))
        return results[0]

    async def run_async(
        self,
        name: str,
        arguments: object,
        call: Callable[[], Awaitable[T]],
        reply: Callable[[T], Reply] = Reply,
    ) -> T:
        if name not in self.rules:
            return await call()
        results: list[T] = []

        async def body() -> Any:
            result = await call()
            return await _aside_if_large(result, self._record_result, name, result, reply, results)

        operation, named = await _aside_if_large(arguments, self._prepare, name, arguments)
        await execute_async(operation, named, body)
        return results[0]

    def _prepare(self, name: str, arguments: object) -> tuple[Operation, dict[str, Any]]:
        """The operation of one call, and its arguments by name."""
        rule, given = self.rules[name], parsed(arguments)
        operation = Operation(
            kind=rule.kind.upper(),
            name=name,
            attributes={attr.HOOK: self._layer},
            describe=partial(_attributes_of, rule, given),
        )
        if isinstance(given, Mapping):
            known = paths_in(given)
            for path in rule.identity or ():
                if find(given, path) is ABSENT:
                    self._warn(f"{name} got no {path!r}; the nearest are: {nearest(path, known)}")
        return operation, dict(given) if isinstance(given, Mapping) else {"input": given}

    def _record_result(
        self, name: str, result: T, read: Callable[[T], Reply], results: list[T]
    ) -> Any:
        """Set the attempt's status from a result, and return the data in it to be captured.

        The framework's own result object is appended to `results`, for the caller to return.
        """
        results.append(result)
        attempt, rule = current_attempt.get(), self.rules[name]
        if attempt is None or attempt.operation.name != name:  # no SDK is set up
            return None
        try:
            reply = read(result)
            value = structured(reply.value)
        except Exception:
            log.exception("could not read the result of %s", name)
            reply, value = Reply(error=True), None
        if_unclear = Outcome(attr.UNKNOWN if rule.kind == "write" else attr.FAILED)
        if reply.paused:
            attempt.strike = None  # there is no acknowledgement to lose
        if reply.never_ran:
            attempt.stated = Outcome(attr.FAILED)
        elif isinstance(reply.error, BaseException):
            attempt.stated = attempt.outcome_of_error(reply.error)
        elif reply.error or reply.paused:
            attempt.stated = if_unclear
        elif response := attempt.outcome_of_result(reply.value):
            attempt.stated = attempt.stated or response
        elif rule.effect_id:
            made = rule.effect_id_in(value)
            attempt.set_effect_id(made)
            attempt.stated = None if made else if_unclear
        return value


async def _aside_if_large(data: object, work: Callable[..., T], *args: object) -> T:
    if locate()[0] is None and is_large(data):
        return await aside(partial(work, *args))
    return work(*args)


def _attributes_of(rule: ToolRule, arguments: Any) -> dict[str, Any]:
    return rule.attributes_for(arguments) if rule.kind == "write" else {}
