"""What every hook shares: a tool call, run as an operation under the tool's rule."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack

from .. import attributes as attr
from .._attempt import current_attempt
from .._context import log
from .._execute import execute, execute_async
from .._operation import Operation
from ..tools.config import find_config, load_rules
from ..tools.rules import ABSENT, ToolRule, find, nearest, parsed, paths_in, structured

T = TypeVar("T")


class Rules(TypedDict, total=False):
    """Every hook's arguments. With none, it reads `agentidem.toml` or `pyproject.toml`."""

    write: Iterable[str]  # as `--write` takes them: "refund:payment_id"
    read: Iterable[str]
    config: str | os.PathLike[str]


@dataclass(frozen=True)
class Reply:
    """What a framework's own result object says."""

    value: Any = None
    # The exception behind an error result; True, where the framework has dropped it.
    error: BaseException | bool = False
    paused: bool = False
    never_ran: bool = False


class Hook:
    def __init__(self, layer: str, **given: Unpack[Rules]) -> None:
        self.rules = load_rules(**given) if given else load_rules(config=find_config())
        if not self.rules:
            raise ValueError(
                'no tool rules: pass write=["refund:payment_id"], or add agentidem.toml'
            )
        self._layer = layer
        self._reported: set[str] = set()

    def check_names(self, tools: Iterable[str]) -> None:
        """Warn of each rule that matches none of the agent's tools."""
        names = list(tools)
        for name in self.rules.keys() - set(names):
            self._warn(f"no tool is named {name!r}; the nearest are: {nearest(name, names)}")

    def _warn(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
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
        execute(*self._prepare(name, arguments), lambda: self._seen(name, call(), reply, results))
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
            return self._seen(name, await call(), reply, results)

        await execute_async(*self._prepare(name, arguments), body)
        return results[0]

    def _prepare(self, name: str, arguments: object) -> tuple[Operation, dict[str, Any]]:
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

    def _seen(self, name: str, result: T, read: Callable[[T], Reply], results: list[T]) -> Any:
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
        doubtful = attr.UNKNOWN if rule.kind == "write" else attr.FAILED
        if reply.paused:
            attempt.fault = None  # there is no acknowledgement to lose
        if reply.never_ran:
            attempt.stated_status = attr.FAILED
        elif isinstance(reply.error, BaseException):
            attempt.stated_status = attempt.status_after(reply.error)
        elif reply.error or reply.paused:
            attempt.stated_status = doubtful
        elif rule.effect_id:
            made = rule.effect_id_in(value)
            attempt.set_effect_id(made)
            attempt.stated_status = None if made else doubtful
        return value


def _attributes_of(rule: ToolRule, arguments: Any) -> dict[str, Any]:
    return rule.attributes_for(arguments) if rule.kind == "write" else {}
