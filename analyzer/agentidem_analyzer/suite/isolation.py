"""Each run in a fresh process, so that no case sees what another left in memory."""

import atexit
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..errors import AgentidemError, InputError
from ..model import Settings
from .judging import judge_remains
from .loops import OwnLoop
from .running import run_trial
from .targets import load_callable, load_error, load_invariants
from .trial import DEFAULT_TIMEOUT, Subject, Trial, TrialResult, check_timeout

# Seconds: the least that an import may take, and the wait for an agent's exit handlers.
_IMPORT_TIME = 20.0
_EXIT_TIME = 2.0
_EXPORT_TIME = 30.0


@dataclass(frozen=True, kw_only=True)
class NamedSubject:
    """A `Subject` by the names of its parts, which only the fresh process imports."""

    target: str
    args: str | None = None
    reset: str | None = None
    invariants: list[str] = field(default_factory=list)
    error: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    export: bool = False
    settings: Settings = field(default_factory=Settings)
    labels: dict[str, str] = field(default_factory=dict)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        try:
            value = json.loads("[]" if self.args is None else self.args)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--args is not JSON: {error}") from None
        if isinstance(value, dict):
            return [], value
        return value if isinstance(value, list) else [value], {}

    def load(self, journal: Path) -> Subject:
        agent = load_callable(self.target)

        def call() -> object:
            args, kwargs = self.arguments()  # anew for each delivery, as a queue would give them
            return agent(*args, **kwargs)

        return Subject(
            name=self.target,
            call=call,
            reset=load_callable(self.reset) if self.reset else None,
            invariants=load_invariants(self.invariants),
            error=load_error(self.error) if self.error else None,
            timeout=self.timeout,
            export=self.export,
            settings=self.settings,
            labels=self.labels,
            journal=journal,
        )


def run_isolated(named: NamedSubject, trial: Trial) -> TrialResult:
    named.arguments()
    check_timeout(named.timeout)
    # The fork server has this package loaded, and never the agent: quick, and still fresh.
    has_server = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if has_server else "spawn")
    context.set_forkserver_preload([__name__])
    replies, childs_end = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="agentidem-") as folder, replies:
        output = Path(folder, "output")
        child = context.Process(target=_child, args=(named, trial, childs_end, output))
        child.start()
        childs_end.close()
        try:
            reply = _wait_for_reply(named, replies)
            child.join(_EXPORT_TIME if named.export else _EXIT_TIME)
        except EOFError:
            child.join(_EXIT_TIME)
            said = output.read_bytes()[-400:].decode(errors="replace") if output.exists() else ""
            last_words = "".join(f"; it said: {line}" for line in said.strip().splitlines()[-1:])
            reply = f"its process died with exit code {child.exitcode}{last_words}"
        finally:
            with suppress(OSError, AttributeError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join()
        if isinstance(reply, str):
            journal = Path(folder, "spans")
            reply = judge_remains(trial, journal.read_bytes() if journal.exists() else b"", reply)
    if isinstance(reply, AgentidemError):
        raise reply
    return reply


def _wait_for_reply(named: NamedSubject, replies: Connection) -> TrialResult | AgentidemError | str:
    """The result; or the error to raise; or why the run has left only its journal."""
    import_time = max(named.timeout, _IMPORT_TIME)
    if not replies.poll(import_time):
        return InputError(f"importing {named.target} did not finish within {import_time:g} s")
    reply = replies.recv()
    if reply is None:
        # The child ends a hang itself and keeps its spans. This is for one that it cannot end.
        if not replies.poll(2 * named.timeout + 5):
            return f"it hung, and was killed after the timeout of {named.timeout:g} s"
        reply = replies.recv()
    return reply  # type: ignore[no-any-return]


def _child(named: NamedSubject, trial: Trial, replies: Connection, output: Path) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # so that whatever it starts can be ended with it
    multiprocessing.set_start_method(None, force=True)
    sys.argv = [named.target]
    with output.open("wb") as file:  # the agent's prints must not mix with the report
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        subject = named.load(output.with_name("spans"))
        replies.send(None)
        if subject.export:
            _ensure_a_back_end()
        replies.send(run_trial(subject, OwnLoop(), trial))
    except AgentidemError as error:
        replies.send(type(error)(str(error)))
    atexit._run_exitfuncs()  # multiprocessing would skip them, and the app's exporters flush there
    os._exit(0)


def _ensure_a_back_end() -> None:
    from agentidem_otel import configure

    configure()
