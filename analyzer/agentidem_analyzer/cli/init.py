"""The `init` command: write a first config from tool spans."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError


def init(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Span exports with tool calls.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write it.")] = Path(
        "agentidem.toml"
    ),
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """List the tools in some spans, and write a starter config for them."""
    from ..dialects.survey import survey
    from ..dialects.tools import MARKERS
    from ..files import check_writable, replacing
    from ..model import Problem
    from ..outputs.starter import guess_kind, starter_config
    from ..outputs.text import visible
    from ..readers.framing.splits import read_all
    from ..readers.read_state import Prefilter
    from ..readers.sources.files import opened

    if out.exists() and not force:
        raise InputError(f"{out} exists already; use --out FILE, or --force to replace it")
    problems: list[Problem] = []
    with opened(inputs) as files:
        check_writable([out], (file.location for file in files))
        tools = survey(read_all(files, Prefilter(MARKERS), problems))
    for problem in problems:
        print(visible(f"warning: {problem}"), file=sys.stderr)
    if not tools:
        raise InputError(
            f"there are no tool spans in {', '.join(inputs)}; spans from @write need no config"
        )
    with replacing(out) as file:
        file.write(starter_config(tools).encode())
    width = max(len(visible(name)) for name in ("tool", *tools))
    print(f"{'tool':{width}}  {'spans':>7}  guess  arguments")
    for name, seen in tools.items():
        arguments = visible(", ".join(sorted(seen.arguments))) or "(none recorded)"
        print(f"{visible(name):{width}}  {seen.calls:7,}  {guess_kind(name):5}  {arguments}")
    print()
    print(visible(f"Wrote {out}. Check its guesses, then run `agentidem-otel analyze` again."))
