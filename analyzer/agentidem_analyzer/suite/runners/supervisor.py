"""A process between the command and the agent, which ends the agent however the command ends.

The command holds one end of a pipe, the lifeline. It sends a message to end a run in the usual way.
If the pipe closes with no message, the command was stopped or killed. The watcher is a process and
not a thread of the agent's, because an agent that is stuck in C code lets no other thread run.
"""

import ctypes
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

# Options of Linux's prctl(2).
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def continue_supervised(*, lifeline: Connection, replies: Connection, folder: Path) -> None:
    """Fork, and return in the child only. The parent supervises it, and exits as it does."""
    if not hasattr(os, "fork"):
        threading.Thread(target=_exit_with_command, args=(lifeline,), daemon=True).start()
        return
    os.setsid()  # out of reach of a signal to the command's whole group
    _prctl(_SET_CHILD_SUBREAPER, 1)  # the agent's orphans become our children, and not init's
    if agent := os.fork():
        replies.close()
        _supervise(agent, lifeline, folder)
    lifeline.close()
    os.setsid()  # so that whatever it starts can be ended with it
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _exit_with_command(lifeline: Connection) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv()
    os._exit(1)


def _supervise(agent: int, lifeline: Connection, folder: Path) -> NoReturn:
    abandoned = threading.Event()

    def abandon(*_: object) -> None:
        abandoned.set()
        _kill(agent)

    def watch() -> None:
        try:
            lifeline.recv()
        except (EOFError, OSError):
            abandon()
        else:
            _kill(agent)

    for stop in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(stop, abandon)
    threading.Thread(target=watch, daemon=True).start()
    ended, status = os.wait()
    while ended != agent:
        ended, status = os.wait()
    with suppress(OSError):
        os.killpg(agent, signal.SIGKILL)
    # After an ordinary run, a server that the agent put in a session of its own may stay.
    if abandoned.is_set():
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    _exit_as(os.waitstatus_to_exitcode(status))


def _kill(process: int) -> bool:
    try:
        os.kill(process, signal.SIGKILL)
    except OSError:  # it has ended, or runs as another user
        return False
    return True


def _kill_descendants() -> None:
    """A generation at a time: the children of each process that is killed become ours."""
    while killed := [child for child in _children() if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _children() -> list[int]:
    """Those of this process, where there is a /proc to say so."""
    children = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _state, parent, *_ = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(entry.name))
    return children


def _exit_as(code: int) -> NoReturn:
    """A negative code is the signal that ended the agent."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
