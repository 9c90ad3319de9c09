"""What the agent's names hold, found without running any of its code."""

import ast
import builtins
import inspect
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from .errors import ErrorClass


def values_of(node: ast.expr, names: Mapping[str, Any]) -> list[object]:
    """What an expression holds, with its collections spread out. Empty if that is unknown."""
    match node:
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Set(elts=parts):
            return [value for part in parts for value in values_of(part, names)]
        case ast.Starred(value=inner):
            return values_of(inner, names)
        case ast.BinOp(left=left, right=right, op=ast.Add() | ast.BitOr()):
            return values_of(left, names) + values_of(right, names)
        case ast.Call(func=ast.Name(id="tuple" | "list" | "set" | "range"), args=[first, *_]):
            return values_of(first, names)
    value = _value(node, names)
    return [] if value is None else flat(value)


def _value(node: ast.expr, names: Mapping[str, Any]) -> object:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return names.get(name, outside_any_scope(name))
        case ast.Attribute(value=owner, attr=name):
            return stored_attribute(_value(owner, names), name)
        case ast.Subscript(value=owner, slice=key):
            table, index = _value(owner, names), _value(key, names)
            if type(table) is dict and isinstance(index, str | int):
                return table.get(index)
    return None


def outside_any_scope(name: str) -> object:
    return vars(builtins).get(name, sys.modules.get(name))


def stored_attribute(owner: object, name: str) -> object:
    """None for a property, which could call an operation."""
    if isinstance(owner, ModuleType | type):
        return getattr(owner, name, None)
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, FunctionType | staticmethod | classmethod):
        return getattr(owner, name)
    is_field = inspect.ismemberdescriptor(found) or type(found).__name__ == "_tuplegetter"
    return getattr(owner, name, None) if is_field else found


def flat(value: Any) -> list[object]:
    if type(value) in (tuple, list, set, frozenset, dict):
        items = list(value)
        if isinstance(value, set | frozenset) and classes_in(items):
            items.sort(key=repr)  # a set of classes has another order in each process
        return [each for item in items for each in (item if type(item) is tuple else [item])]
    return [value.start] if isinstance(value, range) else [value]


def classes_in(values: Iterable[object]) -> tuple[ErrorClass, ...]:
    return tuple(v for v in values if isinstance(v, type) and issubclass(v, BaseException))


def names_of(function: FunctionType, owner: object) -> dict[str, Any]:
    """The variables that a function has before it is called. `owner` is a method's `self`."""
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            names[name] = cell.cell_contents
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        names[parameter.name] = owner if position == 0 and owner is not None else parameter.default
    return names


def code_run_on_exit(manager: Any) -> object:
    """Given a context manager, its class, or a `@contextmanager` function."""
    if isinstance(manager, FunctionType | MethodType):
        inner = inspect.unwrap(manager)
        is_generator = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        return manager if is_generator else None
    return stored_attribute(manager, "__exit__") or stored_attribute(manager, "__aexit__")
