"""Loading what the command line names: `module:function`, or `path/to/file.py:function`."""

import importlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from agentidem_otel.contract.errors import describe
from agentidem_otel.faults.errors import LOCALS, NamedError, NamedErrors

from ..errors import InputError
from ..invariants.evaluation import Invariant

# In a list of errors, this leaves a fault its default one.
DEFAULT_ERROR = "default"


def locate(name: str) -> tuple[Path, str]:
    """The folder from which a module or a file is imported, and its dotted name there."""
    if not (name.endswith(".py") or "/" in name or "\\" in name):
        return Path.cwd(), name
    path = Path(name.removesuffix(".py") + ".py").resolve()
    if not path.is_file():
        raise InputError(f"cannot import {name}: there is no such file")
    folder, dotted = path.parent, path.stem
    while (folder / "__init__.py").is_file():
        folder, dotted = folder.parent, f"{folder.name}.{dotted}"
    return folder, dotted


def find_on_path(name: str) -> str:
    """Extend `sys.path` so that it can be imported, and give the name to import."""
    folder, dotted = locate(name)
    _put_on_path(Path.cwd())
    _put_on_path(folder)
    return dotted


def load_module(name: str) -> ModuleType:
    dotted = find_on_path(name)
    try:
        return importlib.import_module(dotted)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {name}: {describe(error)}{_place(error)}") from error


def _put_on_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _place(error: BaseException) -> str:
    """The innermost line of the user's that an import error passed through."""
    _our_call, *frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        if "importlib" not in frame.filename:
            return f" ({frame.filename}:{frame.lineno})"
    return ""


def load_callable(spec: str) -> Callable[..., Any]:
    module_name, _, path = spec.rpartition(":")
    if not module_name or not path:
        raise InputError(f"{spec!r} is not of the form module:function")
    module = load_module(module_name)
    try:
        found: Any = reduce(getattr, path.split("."), module)
    except AttributeError:
        near = get_close_matches(path, [name for name in vars(module) if name[0] != "_"])
        hint = f"; did you mean {' or '.join(near)}?" if near else ""
        raise InputError(f"{module_name} has no {path!r}{hint}") from None
    if not callable(found):
        raise InputError(f"{spec} is not callable: it is a {type(found).__name__}")
    return found  # type: ignore[no-any-return]


def load_error(spec: str) -> Callable[..., Any]:
    """`spec` names one error, or several with commas between: one for each fault that raises."""
    errors = tuple(None if name == DEFAULT_ERROR else _named(name) for name in spec.split(","))
    return NamedErrors(errors)


def _named(spec: str) -> NamedError:
    error = NamedError.parse(spec)
    name = error.name
    if error.cls is not None or LOCALS in name.rpartition(":")[2].split("."):
        return error
    found = load_callable(name if ":" in name else f"builtins:{name}")
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise InputError(f"{name} is not an exception class")
    return replace(error, cls=found)


def load_invariants(names: list[str]) -> tuple[Invariant, ...]:
    """Every invariant at the top of each module, lists of them included."""
    found: dict[int, Invariant] = {}
    for name in names:
        values = vars(load_module(name)).values()
        flat = [v for each in values for v in (each if isinstance(each, list | tuple) else [each])]
        in_module = {id(value): value for value in flat if isinstance(value, Invariant)}
        if not in_module:
            raise InputError(
                f"{name} has no invariants. Put @invariant on functions, and assign what a "
                'builder returns to a name: one_refund = at_most_once("refund")'
            )
        found |= in_module
    return tuple(found.values())
