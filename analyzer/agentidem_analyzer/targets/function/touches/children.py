"""The programs that the agent starts. Each runs under the tracer, and its run is an exchange."""

import os
import re
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from agentidem_otel import attributes as attr
from agentidem_otel.channels.stores import PROGRAM, PROGRAM_WITH_NO_TIMEOUT
from agentidem_otel.contract.errors import SimulatedCrash
from agentidem_otel.recording.context import OpenInvocation
from agentidem_otel.recording.send import Send
from agentidem_otel.taps.patching import Method, Patches

from ....relay import tool_work
from ....running.calls import Alters, Binds, Call, Connects, Opens, Reserves
from ....running.tracer import Tracer
from ...children import parent_of
from ...command.bypasses import is_a_look_up
from .child_writes import ChildWrites
from .connections import guarding, names
from .scene import (
    Scene,
    agents_scene,
    as_the_suite,
    conclude,
    hold,
    is_harmless,
    is_in_an_operation,
    is_the_agent,
    stop_if_crashed,
)

_CHILD = "_agentidem_child"
# Where `Popen._execute_child` takes these, after the program's words and its file.
_FOLDER, _ENVIRONMENT, _SHELL = 3, 4, 7
# In place of a program that is to time out with nothing done.
_DOES_NOTHING = ["/bin/sh", "-c", "exit 124"]
_OLDER_THAN_THE_RUN = (
    "tool_crash was not tried at the writes of a program that was older than the run, since it "
    "would end that for good. Start the program inside the agent."
)


class _Child:
    def __init__(self, scene: Scene, name: str) -> None:
        self.is_harmless, self.is_in_an_operation = is_harmless(), is_in_an_operation()
        self.name = name
        self.writes = ChildWrites(scene)
        self.has_touched = self.times_out = False
        self.send: Send | None = scene.start_send(PROGRAM, "run", name)
        self._context = copy_context()
        if self.send is not None:
            hold(self.send)
            if self.send.instead() is not None:
                self.send, self.times_out = None, True

    def end(self, *, has_a_timeout: bool = False) -> None:
        """Raises a crash that is to follow it."""
        send, self.send = self.send, None
        if send is None:
            return
        if not has_a_timeout:
            send.at_end[attr.SERVICE] = PROGRAM_WITH_NO_TIMEOUT
        answer = self._context.run(conclude, send, has_changed=self.has_touched)
        self.times_out = answer is not None


# By the id of each process that belongs to one, in this run.
_children: dict[int, _Child] = {}
# A child may be at work before its id is known.
_starting = threading.RLock()
# They are left untraced: one may be a server that has to outlast this process, and its tracer.
started_on_import: list[Any] = []


@cache
def _tracer(_process: int) -> Tracer:
    """It is never closed, since a child may serve one run after another."""

    def note_blind_spot(sentence: str) -> None:
        if scene := Scene.current:
            scene.discovery.note_blind_spot(sentence)

    def hears_telling() -> bool:
        return bool((scene := Scene.current) and scene.stage.faults.kills_a_child)

    def make() -> Tracer:
        with as_the_suite():  # or its socket would pass for one that the agent listens on
            return Tracer(_on_call, note_blind_spot, hears_telling)

    return Context().run(make)


def _child_with(process: int) -> _Child | None:
    ancestor = process
    with suppress(OSError), _starting:
        while ancestor > 1 and ancestor not in _children:
            ancestor = parent_of(ancestor)
    if child := _children.get(ancestor):
        _children[process] = child
    return child


def _on_call(call: Call) -> None:
    if (scene := Scene.current) is None:
        return
    tool_work.hear(call)
    child, has_touched = _child_with(call.process), False
    if isinstance(call, Opens | Alters):
        paths = [call.path] if isinstance(call, Opens) else call.paths
        appends = isinstance(call, Opens) and bool(call.flags & os.O_APPEND)
        tell = partial(
            scene.will_change, appends=appends, harmless=bool(child and child.is_harmless)
        )
        has_touched = any([tell(each) for each in paths])  # noqa: C419
    elif isinstance(call, Binds):
        scene.discovery.note_listening(call.address)
    elif isinstance(call, Reserves):
        scene.discovery.note_locking(call.path)
    elif isinstance(call, Connects) and not is_a_look_up(call.host, call.port):
        has_touched, host = True, names.get(call.host, call.host)
        with as_the_suite():
            if child and child.is_in_an_operation:
                scene.discovery.check_connection(host, call.port)
                scene.note_explained_connection(host, call.port)
            else:
                scene.bypasses.will_connect(host, call.port)
    if child is None:
        if has_touched:
            scene.discovery.note_blind_spot(_OLDER_THAN_THE_RUN)
        return
    child.has_touched |= has_touched
    if not child.is_harmless:
        _follow_writes(scene, child, call)


def _follow_writes(scene: Scene, child: _Child, call: Call) -> None:
    child.writes.hear(call)
    if not isinstance(call, Connects):
        return
    scene.children.hear(call, os.getpid())
    if not child.is_in_an_operation:
        with as_the_suite():
            scene.dead_ends.hear(call)
    if not (is_a_look_up(call.host, call.port) or call.port in scene.bypasses.local_ports):
        scene.discovery.note_blind_spot(
            f"tool_crash was not tried at what {child.name} sends past the relay. Give it its "
            "service's address with --stand-in or --store, or test the agent as a command."
        )


def file_to_run(program: str, folder: Any, environment: Any) -> Path | None:
    """None unless it will start. The error must be the one that the agent would have had."""
    for each in [""] if "/" in program else os.get_exec_path(environment):
        path = Path(os.fsdecode(folder or ""), each, program).absolute()
        with suppress(OSError), path.open("rb") as file:
            if os.access(path, os.X_OK):
                start = file.readline(256)
                runner = start[2:].split()[:1] if start.startswith(b"#!") else None
                can_start = Path(os.fsdecode(runner[0])).exists() if runner else b"ELF" in start[:4]
                return path if can_start else None
    return None


def _hook_start(original: Method) -> Method:
    def _execute_child(process: Any, args: Any, executable: Any, *rest: Any) -> None:
        if guarding and is_the_agent():
            started_on_import.append(process)
        if (scene := agents_scene()) is None or os.name != "posix":
            return original(process, args, executable, *rest)  # type: ignore[no-any-return]
        given = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
        words, settings = [os.fsdecode(each) for each in given], list(rest)
        program = executable and os.fsdecode(executable)
        first = re.match(r"\s*([\w./-]+)(\s|$)", words[0]) if rest[_SHELL] else None
        if rest[_SHELL]:
            words, settings[_SHELL] = [program or "/bin/sh", "-c", *words], False
        name = Path(first[1] if first else program or words[0]).name
        child = _Child(scene, name)
        setattr(process, _CHILD, child)
        file = file_to_run(program or words[0], rest[_FOLDER], rest[_ENVIRONMENT])
        try:
            with as_the_suite(), _starting:
                if child.times_out:
                    original(process, _DOES_NOTHING, None, *settings)
                elif file and _tracer(os.getpid()).address():
                    original(process, _tracer(os.getpid()).wrap(words, str(file)), None, *settings)
                else:
                    original(process, given, executable, *rest)
                    child.has_touched = True
                    _note_untraced(name)
                _children[process.pid] = child
        except Exception:
            child.end()
            raise
        return None

    return _execute_child


def _note_untraced(name: str) -> None:
    if (scene := Scene.current) and not is_in_an_operation():
        scene.discovery.note_unseen(name, f"ran {name}, which could not be watched")


def _hook_wait(original: Method) -> Method:
    def wait(process: Any, timeout: float | None = None) -> Any:
        child = vars(process).get(_CHILD)
        code = original(process, timeout)
        if child is not None:
            child.end(has_a_timeout=timeout is not None)
            if child.times_out and timeout is not None:
                child.times_out = False
                raise subprocess.TimeoutExpired(process.args, timeout)
        return code

    return wait


def _hook_poll(original: Method) -> Method:
    def poll(process: Any) -> Any:
        if (code := original(process)) is not None and (child := vars(process).get(_CHILD)):
            with suppress(SimulatedCrash):  # an event loop may be asking
                child.end()
        return code

    return poll


def _hook_exited(original: Method) -> Method:
    def _process_exited(transport: Any, code: int) -> Any:
        if child := getattr(transport._proc, _CHILD, None):
            with suppress(SimulatedCrash):  # its delivery meets that at its next step
                child.end()
        return original(transport, code)

    return _process_exited


def _hook_system(original: Method) -> Method:
    def system(command: Any) -> Any:
        if agents_scene() is None or os.name != "posix":
            return original(command)
        code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return code << 8 if code >= 0 else -code

    return system


def _hook_process_start(original: Method) -> Method:
    def start(process: Any) -> Any:
        _on_untraced("multiprocessing")
        with as_the_suite():
            return original(process)

    return start


def _on_untraced(name: str, *_args: object) -> None:
    if agents_scene():
        stop_if_crashed()
        _note_untraced(name)


def end_children(invocation: OpenInvocation | None) -> None:
    """The exchanges of those that a delivery has not waited for. With None, the run is over."""
    for child in set(_children.copy().values()):
        child.writes.finish(invocation)
        if child.send and invocation in (None, child.send.watch.invocation):
            with suppress(SimulatedCrash):
                child.end()
    if invocation is None:
        _children.clear()


def _install_subprocess(patches: Patches, library: Any) -> None:
    patches.patch(library.Popen, "_execute_child", _hook_start)
    patches.patch(library.Popen, "wait", _hook_wait)
    patches.patch(library.Popen, "poll", _hook_poll)


EVENTS: dict[str, Callable[..., None]] = {
    each: partial(_on_untraced, each)
    for each in (
        "os.fork",
        "os.forkpty",
        "os.posix_spawn",
        "os.spawn",
        "os.system",
        "subprocess.Popen",
    )
}
HOOKS: dict[str, Callable[[Patches, ModuleType], None]] = {
    "subprocess": _install_subprocess,
    "os": lambda patches, library: patches.patch(library, "system", _hook_system),
    "asyncio.base_subprocess": lambda patches, library: patches.patch(
        library.BaseSubprocessTransport, "_process_exited", _hook_exited
    ),
    "multiprocessing.process": lambda patches, library: patches.patch(
        library.BaseProcess, "start", _hook_process_start
    ),
}
