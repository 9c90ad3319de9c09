"""A command that cannot be tested says why, and no process outlives the suite."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from agentidem_analyzer import InputError, test_command
from agentidem_analyzer.targets.command import bytecode
from support import ROOT, assert_refused, command, command_in_process


@pytest.fixture
def refused(service, script):
    def run(*words, way_in=("--upstream", f"API={service.url}")):
        done = command("test", *way_in, *words, cwd=Path.cwd())
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
        assert "unexpected" not in done.stderr
        return done.stderr

    return run


def test_a_command_that_cannot_start(refused, script):
    script("")
    assert "Check its spelling" in refused("--", "no-such-program")
    assert "Make it executable" in refused("--", "./agent.py")
    assert "separate words" in refused("--", "python agent.py")


def test_a_baseline_that_fails_shows_the_end_of_its_output(refused, script):
    argv = script(
        "print('\\n'.join(map(str, range(99))), '\\x1b[31m password=hunter2'); sys.exit(7)"
    )
    message = refused("--", *argv)
    assert "exited with 7" in message
    assert message.endswith("  | 97\n  | 98 \\x1b[31m password=[masked]\n")
    assert "| 50" not in message


def test_a_command_that_sends_nothing(refused, script):
    message = refused("--", *script("print('nothing to do')"))
    assert "sent no request" in message
    assert "address from API" in message
    assert "| nothing to do" in message


def test_a_service_that_is_down(refused, script):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        way_in = ("--upstream", f"API=http://127.0.0.1:{unheard.getsockname()[1]}")
        assert "Connection refused" in refused("--", *script("send()"), way_in=way_in)


def test_a_hang_a_worker_and_a_reset_that_fail(refused, script):
    argv = script("send()")
    assert "hung with no fault" in refused("--timeout", "1", "--", "sleep", "600")
    assert "| boom" in refused("--worker", "echo boom; exit 3", "--", *argv)
    assert "the reset command exited with 1" in refused("--reset-command", "false", "--", *argv)
    assert "effects command exited with 1" in refused("--effects-command", "false", "--", *argv)


def test_options_that_do_not_fit():
    def refused(*words):
        assert_refused(done := command_in_process("test", *words))
        return done.stderr

    assert "--upstream or --proxy" in refused("--", "true")
    assert "--worker is for a command" in refused("--worker", "w", "a:b")
    assert "--args is for a function" in refused(
        "--proxy", "localhost", "--args", "[]", "--", "true"
    )


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"upstream": "UNSET_URL"}, "UNSET_URL is not set"),
        ({"upstream": "https://api.test"}, "name of the variable"),
        ({"upstream": "DB=postgres://me:hunter2@127.0.0.1"}, "must begin with one of http://"),
        ({"upstream": "A=http://127.0.0.1:hunter2"}, "port is not valid"),
        ({"upstream": ["A=http://127.0.0.1:1", "A=http://127.0.0.1:2"]}, "more than once"),
        ({"proxy": "a b"}, "--proxy takes the host"),
        ({"proxy": "localhost", "reset": print, "reset_command": "true"}, "not both"),
    ],
)
def test_bad_options(options, why):
    with pytest.raises(InputError, match=why) as raised:
        test_command(["true"], **options)
    assert "hunter2" not in str(raised.value)


def eventually(condition):
    end = time.monotonic() + 60
    while not (found := condition()) and time.monotonic() < end:
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


# It leaves its process group and its parent, and takes no notice of SIGTERM.
STUBBORN = """
    import signal
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not os.fork():
        os.setsid()
        if os.fork():
            os._exit(0)
    os.mkdir(f"state/{os.getpid()}")
    open("authority", "w").write(os.environ["SSL_CERT_FILE"])
    time.sleep(600)
"""


def heed_signals():
    """Under nohup, or in a shell's background, the suite would inherit that they are ignored."""
    for each in (signal.SIGINT, signal.SIGHUP):
        signal.signal(each, signal.SIG_DFL)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_the_suite(script, stop):
    argv = script(STUBBORN)
    words = ["test", "--proxy", "localhost", "--worker", " ".join(argv), "--", *argv]
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'analyzer'}"}
    with subprocess.Popen(
        [sys.executable, "-m", "agentidem_analyzer", *words],
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=heed_signals,
    ) as suite:
        assert eventually(lambda: len(list(Path("state").iterdir())) == 4)
        assert eventually(lambda: Path("authority").read_text())
        started = [each.pid for each in psutil.Process(suite.pid).children(recursive=True)]
        listening = [x for x in psutil.Process(suite.pid).net_connections() if x.status == "LISTEN"]
        os.killpg(suite.pid, stop)
        assert b"Traceback" not in suite.communicate()[1]
    assert suite.returncode not in (0, 1, 3)
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    assert {int(each.name) for each in Path("state").iterdir()} <= set(started)
    assert eventually(lambda: all(map(is_gone, started)))
    assert not Path(Path("authority").read_text()).parent.exists()


def test_a_python_that_may_write_no_bytecode_is_given_a_cache(suite, script, service, monkeypatch):
    """But not for a module that it writes itself, which may change within a second."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    monkeypatch.setattr(bytecode, "_LEAST_SECONDS", 0)
    Path("library.py").touch()
    argv = script("""
        open("state/made.py", "w").close()
        import library, state.made
        cached = [os.path.exists(each.__cached__) for each in (library, state.made)]
        send(f"/cached/{cached[0]}/{cached[1]}", method="GET", body=None)
        first() and send()
    """)
    assert suite(argv, cases=["duplicate_delivery"], timeout=600).safe
    assert service.got[-1].path == "/cached/True/False"
    assert not list(Path().rglob("*.pyc"))
