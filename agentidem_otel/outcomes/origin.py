"""Where an error came from, as its traceback shows: whose code raised it, and how."""

import dis
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from itertools import takewhile
from types import FrameType, TracebackType
from typing import Any

from ..contract.code_owners import ANALYZER_PACKAGE, is_installed, is_standard
from ..contract.libraries import package_of, rejects_tool_arguments
from . import databases, errors

_OUR_PACKAGE = package_of(__name__)
_CLIENTS = (errors.PACKAGES | databases.PACKAGES) - sys.stdlib_module_names
RETRY_LIBRARIES = frozenset({"backoff", "stamina", "tenacity"})
_SCHEDULERS = frozenset(
    {"asyncio.events", "concurrent.futures.thread", "threading", "trio._core._run"}
)
_is_app_file: dict[str, bool] = {}
_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
# How Python words a call whose arguments do not fit the function.
_BAD_ARGUMENTS = re.compile(
    r"\S+\(\) (missing \d+ required|takes .* positional argument|got an unexpected keyword"
    r"|got multiple values|got some positional-only)"
)


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that the error has passed through, outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_app_frame(frame: FrameType, app_module: str) -> bool:
    return _is_app(module_of(frame), frame.f_globals, app_module)


def app_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost of the app's own frames on a stack."""
    while frame is not None:
        # Most frames are a library's, and the look-up saves a call for each of those.
        if _is_app_file.get(frame.f_code.co_filename, True) and _is_the_apps(frame):
            break
        frame = frame.f_back
    return frame


def app_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """All of them, innermost first."""
    while frame := app_frame(frame):
        yield frame
        frame = frame.f_back


def library_call(frame: FrameType) -> FrameType:
    """The frame of the library function that the app called, and that this frame runs under.

    A retry library counts as part of the client, though it calls a function of the app's.
    """
    stack = list(takewhile(_is_in_its_task, (each for each, _ in traceback.walk_stack(frame))))
    loops = (at for at, each in enumerate(stack) if package_of(module_of(each)) in RETRY_LIBRARIES)
    start = next(loops, 0)
    outermost = [*takewhile(lambda each: not _is_the_apps(each), stack[start:])]
    return outermost[-1] if outermost else frame


def _is_in_its_task(frame: FrameType) -> bool:
    return module_of(frame) not in _SCHEDULERS


def _is_the_apps(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file not in _is_app_file:  # it is asked for every frame under every request
        is_the_analyzers = package_of(module_of(frame)) == ANALYZER_PACKAGE
        _is_app_file[file] = is_app_frame(frame, "") and not is_the_analyzers
    return _is_app_file[file]


def is_app_class(cls: type, app_module: str = "") -> bool:
    module = sys.modules.get(cls.__module__) or sys.modules.get(package_of(cls.__module__))
    return _is_app(cls.__module__, getattr(module, "__dict__", {}), app_module)


def _is_app(module: str, namespace: Mapping[str, Any], app_module: str) -> bool:
    """Code is the app's if it is not installed, or is in the decorated function's package."""
    package, file = package_of(module), namespace.get("__file__")
    if package == _OUR_PACKAGE:
        return False
    if not isinstance(file, str):  # built into Python, or typed into a notebook
        return package not in sys.stdlib_module_names | _CLIENTS
    if not is_installed(file):
        return not is_standard(file)
    return package == package_of(app_module) and package not in _CLIENTS


def raising_frame(error: BaseException) -> FrameType | None:
    """The frame whose `raise` statement first raised the error.

    None if the interpreter or a C function raised it, even if it was then caught and raised again.
    """
    entry = error.__traceback__
    if entry is None:
        return None
    while entry.tb_next is not None:
        entry = entry.tb_next
    instruction = entry.tb_frame.f_code.co_code[entry.tb_lasti : entry.tb_lasti + 1]
    return entry.tb_frame if instruction == _RAISE else None


def is_own_error(error: BaseException, app_module: str) -> bool:
    """Whether the app's own code chose to raise it, with a built-in class or one of its own."""
    frame, cls = raising_frame(error), type(error)
    if frame is None or isinstance(error, AssertionError):  # an assertion is a surprise
        return False
    # A mock raises the `side_effect` that the app gave it.
    if not is_app_frame(frame, app_module) and module_of(frame) != "unittest.mock":
        return False
    return cls.__module__ == "builtins" or is_app_class(cls, app_module)


def is_bad_call(error: BaseException) -> bool:
    """Whether the arguments did not fit the decorated function, whose body then never began."""
    frames = frames_of(error)
    if not frames:
        return False
    if rejects_tool_arguments(error):
        return not any(is_app_frame(frame, "") for frame in frames)
    if not all(map(_only_passes_the_call_on, frames)):
        return False
    if module_of(frames[-1]) == "pydantic._internal._validate_call":
        # `res` holds the body's result, which `validate_call` may check as well.
        return "res" in frames[-1].f_code.co_varnames and "res" not in frames[-1].f_locals
    return type(error) is TypeError and _BAD_ARGUMENTS.match(str(error)) is not None


def _only_passes_the_call_on(frame: FrameType) -> bool:
    """Our own frames do, and so does another decorator's `wrapper(*args, **kwargs)`."""
    code = frame.f_code
    takes_any_arguments = code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS
    is_wrapper = takes_any_arguments and (bool(code.co_freevars) or code.co_name == "__call__")
    return is_wrapper or package_of(module_of(frame)) == _OUR_PACKAGE


def translates_its_context(error: BaseException, app_module: str) -> bool:
    """Whether an `except` block raised it for the error that it caught, without saying `from`."""
    raiser = raising_frame(error)
    if raiser is None or error.__context__ is None or error.__context__.__traceback__ is None:
        return False
    catcher = error.__context__.__traceback__.tb_frame
    if is_app_frame(raiser, app_module):
        return catcher is raiser
    # A library often leaves the `raise` to a helper of its own.
    is_same_package = package_of(module_of(catcher)) == package_of(module_of(raiser))
    return is_same_package and catcher in frames_of(error)[-2:]


def came_from_a_callback(error: BaseException) -> bool:
    """Whether it came from a function that the app gave to a third party's library to call."""
    inside_a_library = False
    for frame in frames_of(error):
        package = package_of(module_of(frame))
        # Django's hook may be a library's function too, which leaves no frame of the app's.
        if _runs_commit_hooks(frame):
            return True
        if is_app_frame(frame, ""):
            if inside_a_library:
                return True
        elif package != _OUR_PACKAGE and package not in sys.stdlib_module_names:
            inside_a_library = True
    return False


def _runs_commit_hooks(frame: FrameType) -> bool:
    is_django = package_of(module_of(frame)) == "django"
    return is_django and frame.f_code.co_name == "run_and_clear_commit_hooks"


def came_from_a_commit_hook(error: BaseException) -> bool:
    """Whether it came from a Django `on_commit` hook, which starts once a commit has held."""
    return any(map(_runs_commit_hooks, frames_of(error)))


def had_siblings(error: BaseException, app_module: str) -> bool:
    """Whether it ended a group of tasks, of which another may have acted, cancelled or not."""
    if isinstance(error, BaseExceptionGroup) and error.__traceback__ is not None:
        return not is_own_error(error, app_module)
    entry = error.__traceback__
    while entry is not None:
        if _awaits_gather(entry):
            return True
        entry = entry.tb_next
    return False


def _awaits_gather(entry: TracebackType) -> bool:
    """`asyncio.gather` leaves no frame, so look for its name in the expression that failed."""
    code = entry.tb_frame.f_code
    if "gather" not in code.co_names:
        return False
    instructions = list(dis.get_instructions(code))
    failed = [each for each in instructions if each.offset <= entry.tb_lasti][-1].positions
    if failed is None or failed.lineno is None or failed.end_lineno is None:
        return False
    lines = range(failed.lineno, failed.end_lineno + 1)
    return any(
        each.argval == "gather" and each.positions and each.positions.lineno in lines
        for each in instructions
    )
