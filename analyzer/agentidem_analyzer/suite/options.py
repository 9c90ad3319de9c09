"""The options of a suite. The command line, the config, Python and pytest all take these.

This module imports little, since every command of the command line loads it.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from datetime import timedelta
from typing import Any, NamedTuple

from ..errors import InputError

_Duration = str | float | timedelta
_Path = str | os.PathLike[str]
_Program = str | Sequence[_Path]
# The thing itself, or its name as "module:function".
_Function = Callable[[], object] | str

FUNCTION, COMMAND = "a function", "a command"
_NAME = "MODULE:FUNCTION"


class Flag(NamedTuple):
    """How an option is given on the command line."""

    metavar: str | None
    help: str
    # Where it is not the keyword's own.
    name: str | None = None
    # The one kind of target that it is for.
    only_for: str | None = None
    # It can change a case's result, so the command that runs a case again has it.
    in_rerun: bool = True


def _option(default: object, metavar: str | None, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(metavar, help, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those whose default is `()` take one value or several, and are kept as a tuple."""

    # From Python, the arguments themselves.
    args: str | Sequence[Any] | None = _option(
        None, "JSON", "The agent's arguments: a list, or an object for keywords.", only_for=FUNCTION
    )
    kwargs: Mapping[str, Any] | None = None
    serve: _Program | None = _option(
        None, "COMMAND", "Test this server; it gets a free port in PORT.", only_for=COMMAND
    )
    deliver: Iterable[str] = _option(
        (), "'METHOD PATH FILE'", "Send this to the server; several are steps.", only_for=COMMAND
    )
    sender: str | None = _option(
        None, "NAME[:VAR]", "Deliver as this service does; VAR has its secret.", only_for=COMMAND
    )
    replicas: int = _option(2, "N", "How many processes serve a race.", only_for=COMMAND)
    sandbox: Iterable[str] = _option((), "HOST", "Writes may go to this host; * matches anything.")
    store: Iterable[str] | Mapping[str, str] = _option(
        (), "VAR[=URL]", "Give each run a copy of this database or folder, and check it."
    )
    stand_in: Iterable[str] | Mapping[str, str] = _option(
        (), "VAR[=SERVICE]", "Put the address of a built-in service in this variable."
    )
    tape: _Path | None = _option(
        None, "FILE", "Save the model's and the sandbox's replies here, or replay them."
    )
    model_script: _Path | None = _option(None, "FILE", "Answer model calls from this script.")
    harmless: Iterable[str] = _option(
        (), "NAME", "Repeats of this operation, table, column or file mean nothing."
    )
    reset: _Function | None = _option(None, _NAME, "Restores the starting state before each run.")
    effects: _Function | None = _option(
        None, _NAME, "Lists the effects that the sandbox really holds."
    )
    upstream: Iterable[str] | Mapping[str, str] = _option(
        (), "VAR[=URL]", "The command reads a service's URL here.", only_for=COMMAND
    )
    proxy: Iterable[str] = _option(
        (), "HOST", "The command has this host fixed in its code.", only_for=COMMAND
    )
    worker: str | Iterable[_Program] = _option(
        (), "COMMAND", "Runs beside the command, and again if killed.", only_for=COMMAND
    )
    settle: _Duration | None = _option(
        None, "DURATION", "How long workers must be quiet; by default 2s.", only_for=COMMAND
    )
    max_stall: _Duration | None = _option(
        None,
        "DURATION",
        "How long a client gets to time out; by default 35s, or 95s if skipped.",
        only_for=COMMAND,
    )
    reset_command: _Program | None = _option(None, "COMMAND", "As --reset, but run by the shell.")
    effects_command: _Program | None = _option(
        None, "COMMAND", "As --effects; it prints one effect a line."
    )
    exactly_once: bool = _option(False, None, "A write that a fault causes to be lost is an error.")
    hold: _Duration | None = _option(
        None, "DURATION", "Delay a concurrent delivery, so that a lease runs out."
    )
    scenarios: Iterable[str] | None = _option(
        (), "NAME", "Run only this scenario, or 'core'.", name="scenario", in_rerun=False
    )
    depth: int = _option(1, "N", "How many faults one run may have.", in_rerun=False)
    max_runs: int = _option(
        1000, "N", "Cases with several faults stop at this many runs.", in_rerun=False
    )
    max_time: _Duration | None = _option(
        None, "DURATION", "Start no run after this long; what is left is a doubt.", in_rerun=False
    )
    jobs: int = _option(
        0,
        "N",
        "How many runs go side by side, if they share nothing; 0 for all cores.",
        in_rerun=False,
    )
    exhaustive: bool = _option(
        False, None, "Fault every write, and not only a few of each kind.", in_rerun=False
    )
    fail_fast: bool = _option(False, None, "Stop at the first new bug.", in_rerun=False)
    # From Python, a `FaultCase` too.
    cases: Any = _option(
        (), "SPEC", "Run only this case, as a result prints it.", name="case", in_rerun=False
    )
    error: str | BaseException | Callable[..., BaseException] | None = _option(
        None, "MODULE:CLASS", "The exception to inject at an operation.", only_for=FUNCTION
    )
    write: Iterable[str] = _option((), "NAME[:FIELD,...]", "This request is a write.")
    read: Iterable[str] = _option((), "NAME", "This request changes nothing.")
    config: _Path | None = _option(
        None, "FILE", "Rules and settings; by default agentidem.toml or pyproject.toml."
    )
    clients: bool = _option(
        True, None, "Neither record nor fault requests.", name="no-clients", only_for=FUNCTION
    )
    dry_run: bool = _option(
        False, None, "Run only the baseline, and list the cases.", in_rerun=False
    )
    replay_model: bool = _option(False, None, "Answer a repeated model request as it first was.")
    timeout: float = _option(60.0, "SECONDS", "End a run that takes longer.")
    spans_out: _Path | None = _option(
        None, "FILE", "Write the runs' spans as OTLP JSON lines.", in_rerun=False
    )
    export: bool = _option(
        False,
        None,
        "Also send the runs' spans to the app's own back end.",
        only_for=FUNCTION,
        in_rerun=False,
    )
    service: Iterable[str] | Mapping[str, str] = _option(
        (), "HOST=NAME", "This host stands for that service of the catalogue."
    )
    trust_keys: Iterable[str] = _option((), "HOST", "This host honours idempotency keys.")
    key_lifetime: _Duration | None = _option(
        None, "DURATION", "How long a key holds, where the catalogue does not say."
    )
    # From Python, the invariants themselves too.
    invariants: Iterable[Any] = _option((), "MODULE", "Check this module's invariants.")
    preload: Iterable[str] = _option(
        (), "PACKAGE", "Import this library once for all runs.", only_for=FUNCTION
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.default == ():
                object.__setattr__(self, each.name, _as_tuple(getattr(self, each.name)))
            value = getattr(self, each.name)
            if each.type in (int, float) and not isinstance(value, int | float):
                raise InputError(f"{each.name}= is a number, not {value!r}")
            if each.type == Iterable[str] and not all(isinstance(x, str) for x in value):
                raise InputError(f"{each.name}= is text, or a list of texts")

    def given(self, *also: str) -> Iterable[tuple[str, Flag, Any]]:
        """The flags that do not have their default, and these fields': each name and value."""
        for each in fields(self):
            value = getattr(self, each.name)
            if each.metadata and (value != each.default or each.name in also):
                yield flag_name(each), each.metadata["flag"], value

    def check_they_are_for(self, kind: str) -> None:
        for name, flag, _value in self.given():
            if flag.only_for == FUNCTION and kind != FUNCTION:
                raise InputError(f"--{name} is for a function, not a command")
            if flag.only_for == COMMAND and kind != COMMAND:
                raise InputError(f"--{name} is for a command, not a function")


def flag_name(option: Field[Any]) -> str:
    return str(option.metadata["flag"].name or option.name.replace("_", "-"))


def _as_tuple(given: object) -> tuple[object, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{name}={value}" for name, value in given.items())
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(given)
    return () if given is None else (given,)
