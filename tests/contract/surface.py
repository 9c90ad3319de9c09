"""Everything that users program against, a line each. `python surface.py` prints it."""

import dataclasses
import inspect

import msgspec.inspect
import typer

import agentidem_analyzer
import agentidem_otel
from agentidem_analyzer import Report, SuiteReport
from agentidem_analyzer.checks.anomalies.causes import EXPLANATIONS
from agentidem_analyzer.checks.findings import _CODES
from agentidem_analyzer.checks.grouping import WriteKey
from agentidem_analyzer.cli import app
from agentidem_analyzer.engine.rows import Stage
from agentidem_analyzer.state import database, findings, layouts, ledgers
from agentidem_analyzer.state.cursors import Cursor
from agentidem_analyzer.state.judging import StoredGroup
from agentidem_analyzer.state.memory import Memory
from agentidem_analyzer.suite.options import COMMAND, FUNCTION, Options
from agentidem_analyzer.watch.alerts import Message
from agentidem_otel import attributes
from agentidem_otel.faults.scenarios import SCENARIOS


def parameters(name, function):
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        yield f"{name}({each.name})" + f" at {at}" * positional


def python_names():
    for package in (agentidem_otel, agentidem_analyzer):
        for short in package.__all__:
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif not issubclass(value, BaseException) and not hasattr(value, "model_fields"):
                yield from parameters(name, value) if short != "History" else ()
                yield from (f"{name}.{member}" for member in vars(value) if member[0] != "_")
    for option in dataclasses.fields(Options):
        only_for = option.metadata["flag"].only_for if option.metadata else FUNCTION
        for call, kind in (("test_agent", FUNCTION), ("test_command", COMMAND)):
            if only_for in (None, kind):
                yield f"agentidem_analyzer.{call}({option.name})"


def state_format():
    """A change to the state's own tables or rows needs a new version, and a migration."""
    yield f"state version {database.VERSION}"
    yield from (f"state table {name} {columns}" for name, columns in database._TABLES.items())
    yield from (f"state stage {stage}" for stage in Stage)
    own = (StoredGroup, findings._Stored, ledgers._Stored, Memory, Cursor, Message, WriteKey)
    for kind in msgspec.inspect.multi_type_info(own):
        yield from stored_fields(kind)
    # The engine's rows are read by name. One that a row loses goes into FORMER_FIELDS.
    names = layouts.names_in(layouts.present_layout()) | layouts.FORMER_FIELDS.keys()
    yield from (f"state field {name}" for name in names)


def stored_fields(kind):
    if inner := layouts._inside(kind):
        yield from stored_fields(inner)
    for at, field in enumerate(getattr(kind, "fields", ())):
        name = kind.cls.__name__
        if kind.cls is StoredGroup:
            name = "groups"
        elif name == "_Stored":
            name = kind.cls.__module__.rpartition(".")[2]
        is_a_list = issubclass(kind.cls, tuple) or getattr(kind, "array_like", False)
        yield f"state row {name.strip('_')}.{field.name}" + f" at {at}" * is_a_list
        yield from stored_fields(field.type)


def surface():
    yield from state_format()
    yield from python_names()
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (
            f"command {name} {flag}" for p in command.params for flag in p.opts if flag[0] == "-"
        )
    for model in (Report, SuiteReport):
        schema = model.model_json_schema(mode="serialization")
        for name, part in {model.__name__: schema, **schema["$defs"]}.items():
            yield from (f"json {name}.{key}" for key in part["properties"])
    values = (value for value in vars(attributes).values() if isinstance(value, str))
    yield from (
        f"attribute {value}"
        for value in values
        if value.count(".") > 1 and value.startswith("agentidem.")
    )
    yield from (f"finding {code} {severity}" for code, (severity, _) in _CODES.items())
    yield from (f"cause {cause}" for cause in EXPLANATIONS)
    yield from (f"scenario {name}" for name in SCENARIOS)


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))
