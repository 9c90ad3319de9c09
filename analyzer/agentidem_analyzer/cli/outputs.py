"""Handing a report over: to files, to stdout, and as the exit code."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer

from .. import bundle as bundles
from ..files import check_writable, replacing
from ..model import Span
from ..render import json
from ..report import Report, SuiteReport
from .options import Threshold


@dataclass(frozen=True, kw_only=True)
class Outputs:
    as_json: bool
    out: Path | None
    fail_on: Threshold
    bundle: Path | None = None

    def check(self, *more: Path | None, inputs: Iterable[str] = ()) -> None:
        in_bundle = []
        if self.bundle:
            bundles.check_destination(self.bundle)
            in_bundle = [self.bundle / name for name in (bundles.REPORT, bundles.SPANS)]
        check_writable([self.out, *more, *in_bundle], inputs)

    def finish(self, report: Report | SuiteReport, spans: Iterable[Span] = ()) -> NoReturn:
        if self.bundle:
            bundles.write_bundle(self.bundle, report, spans)
        if self.out:
            with replacing(self.out) as file:
                file.writelines(json.pieces(report))
        try:
            self._print(report)
            sys.stdout.flush()
        except BrokenPipeError:  # `| head` must not change the verdict
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if report.safety == "inconclusive":
            raise typer.Exit(0 if self.fail_on is Threshold.UNSAFE else 3)
        raise typer.Exit(0 if report.safe else 1)

    def _print(self, report: Report | SuiteReport) -> None:
        if self.as_json:
            sys.stdout.buffer.writelines(json.pieces(report))
            return
        from rich.console import Console

        from ..render.terminal import as_text

        wide = not sys.stdout.isatty() and "COLUMNS" not in os.environ
        sys.stdout.write(as_text(report, Console(highlight=False, width=110 if wide else None)))
