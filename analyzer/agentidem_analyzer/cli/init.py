"""The `init` command: write a suite from a command's baseline, or rules from some spans."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import InputError
from ..suite.options import FUNCTION, Options
from .inputs import Stores
from .options import Group, suite_options, takes

if TYPE_CHECKING:
    from ..model.records import Span

_MAX_NAMES_COUNTED = 10_000
# A suite has these two as well, so each flag serves both.
_SHARED = ("service", "timeout")
# They are about one run of `test`, and not about the suite.
_NOT_KEPT = ("cases", "config", "dry_run", "spans_out")
_OF_A_SUITE = [
    each.name
    for each in fields(Options)
    if each.metadata and each.metadata["flag"].only_for != FUNCTION
    if each.name not in (*_SHARED, *_NOT_KEPT)
]


@takes(stores=Group.of(Stores), options=suite_options(*_OF_A_SUITE))
def init(
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="-- COMMAND... | INPUT...",
            help="The agent, as any command; or span exports with tool calls.",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write it; by default agentidem.toml.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The suite's; by default the script's.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the rules in it, if any.")] = False,
    *,
    stores: Stores,
    options: Options,
) -> None:
    """Add a suite for a command to the config, or rules for the tools and requests in some spans.

    \b
      agentidem-otel init --stand-in STRIPE_URL=stripe -- node agent.mjs
      agentidem-otel init spans.jsonl

    A command is run with no fault, under the guard and with copies of the stores that its variables
    name. The suite keeps what that showed and the options given here, --service and --timeout too.
    """
    from agentidem_otel.catalogue.config import FILE_NAME, find_config

    if "--" not in sys.argv and not options.serve:
        flags = [*(flag for flag, _, _ in options.given()), *["name"] * bool(name)]
        if flags:
            raise InputError(f"--{flags[0]} is for a suite; put its command after --")
        _write_rules(inputs, out, stores, force=force)
        return
    from .init_suite import add_a_suite

    given = {key: value for key, value in vars(stores).items() if value}
    if others := sorted(given.keys() - _SHARED):
        raise InputError(f"--{others[0]} is for spans, and not for a command")
    config = out or find_config() or Path(FILE_NAME)
    add_a_suite(inputs or [], replace(options, **given), config, name)


def _write_rules(
    inputs: list[str] | None, out: Path | None, stores: Stores, *, force: bool
) -> None:
    from agentidem_otel.catalogue import config as configs
    from agentidem_otel.catalogue.own import load_catalogue

    from ..dialects.survey import survey
    from ..files import check_writable, replacing
    from ..model.records import Problem
    from ..outputs import starter
    from ..outputs.text import say, visible
    from ..readers.framing.splits import read_all
    from ..readers.read_state import Prefilter
    from ..readers.sources.files import opened

    sources, has_a_choice = stores.added_to(inputs), out is None
    out = out or Path(configs.FILE_NAME)
    config = out if out.is_file() else configs.find_config()
    is_valid = is_nested = has_rules = False
    try:
        columns, catalogue = configs.load_columns(config), load_catalogue(config)
        if config and has_a_choice and configs.load_suites(config):
            out = config  # a new file would hide the suites in pyproject.toml
        if config == out:
            is_nested = configs.section_of_suites(out) != "test"
            is_valid, has_rules = True, bool(configs.rules_in(out))
    except ValueError as error:
        if config != out:
            raise InputError(str(error)) from None
        columns, catalogue = None, load_catalogue(None)
    if is_nested and has_rules:
        raise InputError(f"{out} has rules already; remove them, or use --out FILE")
    if out.exists() and not force and (has_rules or not is_valid):
        raise InputError(f"{out} exists already; use --out FILE, or --force to replace its rules")
    problems: list[Problem] = []
    names: Counter[str] = Counter()
    with opened(sources, columns) as files:
        check_writable([out], (file.location for file in files))
        tools = survey(_counting(read_all(files, Prefilter(None), problems), names), catalogue)
    for problem in problems:
        say(f"warning: {problem}")
    if not tools:
        raise InputError(_why_there_is_none(", ".join(inputs or ["the store"]), names))
    rules = starter.starter_config(tools)
    if is_nested:
        starter.add_to(out, starter.for_a_pyproject(rules))
    else:
        # Settings go above all tables, so what is kept comes first.
        kept = starter.without_rules(out) if is_valid else starter.columns_table(columns).strip()
        with replacing(out, is_private=False) as file:
            file.write("\n\n".join(filter(None, [kept, rules])).encode())
    width = max(len(visible(name)) for name in ("tool", *tools))
    print(f"{'tool':{width}}  {'spans':>7}  guess  arguments")
    for name, seen in tools.items():
        arguments, kind = starter.arguments_of(seen), starter.guess_kind(name)
        print(f"{visible(name):{width}}  {seen.calls or seen.requests:7,}  {kind:5}  {arguments}")
    option = "" if out == configs.find_config() else f" with --config {out}"
    wrote = f"Wrote {out}. Check its guesses, then run `agentidem-otel analyze` again{option}."
    print(f"\n{visible(wrote)}")


def _counting(spans: "Iterable[Span]", names: Counter[str]) -> "Iterator[Span]":
    """Counts the names of other instrumentations' spans, as they go by."""
    from agentidem_otel import attributes as attr

    for span in spans:
        is_ours = attr.KIND in span.attributes or attr.OPERATION_COUNT in span.attributes
        if not is_ours and (span.name in names or len(names) < _MAX_NAMES_COUNTED):
            names[span.name] += 1
        yield span


def _why_there_is_none(where: str, names: Counter[str]) -> str:
    from agentidem_otel.contract.masking import mask_text

    message = (
        f"there are no tool spans or requests in {where} to give a rule; spans from @write, and "
        "calls that the catalogue lists, need none"
    )
    if not names:
        return message
    commonest = ", ".join(mask_text(name)[:60] for name, _ in names.most_common(8))
    return (
        f"{message}. The other spans are named {commonest}. If one of those is a write, give "
        "analyze --write NAME:ATTRIBUTE. If none is, put @write on the function that makes it"
    )
