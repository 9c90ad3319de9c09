"""The options that several commands share."""

from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Context, Option

from ..suite.options import Options, flag_name


class Threshold(StrEnum):
    UNSAFE = "unsafe"
    INCONCLUSIVE = "inconclusive"


Target = Annotated[
    str, Argument(metavar="MODULE:FUNCTION", help="The agent; path/to/file.py:function works too.")
]
Retain = Annotated[
    str | None,
    Option(metavar="DURATION", help="How long the state remembers a write; by default 30d."),
]


def _file(about: str) -> Any:
    return Option(metavar="FILE", help=about)


@dataclass(kw_only=True)
class OutputOptions:
    as_json: Annotated[
        bool, Option("--json", help="Print the report as JSON, and nothing else.")
    ] = False
    out: Annotated[Path | None, _file("Write the report as JSON.")] = None
    html: Annotated[Path | None, _file("Write the report as one HTML file.")] = None
    junit: Annotated[Path | None, _file("Write the report as JUnit XML.")] = None
    sarif: Annotated[Path | None, _file("Write the report as SARIF 2.1.0.")] = None
    markdown: Annotated[
        Path | None, _file("Write a summary as Markdown; $GITHUB_STEP_SUMMARY is appended to.")
    ] = None
    csv: Annotated[Path | None, _file("Write a row for each ERROR or WARNING finding.")] = None
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Print each case and finding, and not only the bugs.")
    ] = False
    bundle: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep the report and the spans behind it, with hashes."),
    ] = None
    accept: Annotated[Path | None, _file("Known findings: fail only on others.")] = None
    update_accepted: Annotated[
        bool, Option("--update-accepted", help="Rewrite the --accept file with what is found now.")
    ] = False
    fail_on: Annotated[Threshold, Option(help="With unsafe, an inconclusive result exits 0.")] = (
        Threshold.INCONCLUSIVE
    )


class Group(NamedTuple):
    """Options that several commands take, and what makes one object of their values."""

    parameters: list[Parameter]
    make: Callable[..., object]

    @classmethod
    def of(cls, options: type) -> "Group":
        """The fields of a dataclass, each annotated as Typer wants a parameter."""
        return cls(list(signature(options).parameters.values()), options)


def takes(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Typer sees each group's options in place of the command's parameter of that name."""

    def expand(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def expanded(*arguments: Any, **given: Any) -> None:
            for name, (options, make) in groups.items():
                given[name] = make(**{x.name: given.pop(x.name, x.default) for x in options})
            command(*arguments, **given)

        parameters = [
            each.replace(kind=Parameter.KEYWORD_ONLY)
            for name, own in signature(command).parameters.items()
            for each in (groups[name].parameters if name in groups else [own])
        ]
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        expanded.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return expanded

    return expand


def suite_options(*names: str) -> Group:
    """By default all of them."""
    chosen = [x for x in fields(Options) if x.metadata and (not names or x.name in names)]

    def make(**given: Any) -> Options:
        # A flag such as --no-clients switches off what is on by default.
        given.update({x.name: not given[x.name] for x in chosen if x.default is True})
        return Options(**given)

    return Group(list(map(_parameter, chosen)), make)


def typed_in(context: Context) -> tuple[str, ...]:
    """The fields of `Options` that the command line gives, even if with their default."""
    sources = {each.name: context.get_parameter_source(each.name) for each in fields(Options)}
    return tuple(name for name, source in sources.items() if source and source.name != "DEFAULT")


def _parameter(option: Field[Any]) -> Parameter:
    flag, default = option.metadata["flag"], option.default
    kind: Any = str | None if default is None else type(default)
    if repeats := default == ():
        kind, default = list[str] | None, None
    text = flag.help + " Repeatable." * repeats
    typed = Annotated[kind, Option(f"--{flag_name(option)}", metavar=flag.metavar, help=text)]
    default = False if kind is bool else default
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=typed)


def output_options(*, of_a_new_report: bool = True) -> Group:
    """They are given to the command as a dict of the keywords of `Outputs`."""
    left_out = () if of_a_new_report else ("bundle", "accept", "update_accepted")
    return Group([x for x in Group.of(OutputOptions).parameters if x.name not in left_out], dict)
