"""What kind of callable a decorator was given."""

import inspect
from collections.abc import Callable
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def require_plain_function(decorator: str, function: Any) -> None:
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"@{decorator} takes a function, not {function!r}. Give its options by keyword, "
            "and put it directly on the function, under any tool decorator."
        )
    for candidate in (function, inspect.unwrap(function), type(function).__call__):
        if inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
            name = getattr(function, "__name__", function)
            raise TypeError(
                f"@{decorator} cannot wrap the generator {name}: "
                "its body runs after the call returns. Decorate the function that does the work."
            )
