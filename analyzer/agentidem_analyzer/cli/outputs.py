"""Handing a report over: to files, to stdout, and as the exit code."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

import typer

from ..errors import InputError
from ..files import append, check_writable, replacing
from ..model.records import Span
from ..model.report import Report, SuiteReport
from ..outputs import accepted, json
from ..outputs import bundle as bundles
from .options import OutputOptions, Threshold

_File = tuple[Path, Iterable[bytes]]

# GitHub shows nothing of a step's summary that is larger.
_MAX_STEP_SUMMARY = 1 << 20
_COULD_NOT_RUN = 2
# A duplicate is certain, whatever the suites that could not run would have shown.
_WORST_FIRST = (1, _COULD_NOT_RUN, 3, 0)


class Outcome(NamedTuple):
    """Of one of several suites: its report and its spans, or else why it could not run."""

    name: str
    report: SuiteReport | None = None
    spans: bytes = b""
    error: str = ""
    is_a_dry_run: bool = False


@dataclass(kw_only=True)
class Outputs(OutputOptions):
    """A command's output options. Call `prepare` before the run, and `finish` after it."""

    # By the suite's name, which is empty where there is none.
    _accepted: dict[str, accepted.Entries] = field(default_factory=dict)

    def prepare(
        self, *more: Path | None, inputs: Iterable[str] = (), suites: Sequence[str] = ("",)
    ) -> None:
        """Check that every output, and `more`, can be written without replacing an input."""
        paths = [self.out, self.html, self.junit, self.sarif, self.markdown, self.csv, *more]
        are_several = len(suites) > 1
        if self.html and are_several:
            paths += (_page_of(self.html, name) for name in suites)
        if self.bundle:
            for folder in [self.bundle / x for x in suites] if are_several else [self.bundle]:
                bundles.check_destination(folder)
                paths += [folder / name for name in (bundles.REPORT, bundles.SPANS)]
        if self.update_accepted and not self.accept:
            raise InputError("--update-accepted needs --accept FILE")
        if self.accept and (self.accept.exists() or not self.update_accepted):
            self._accepted = {x: accepted.read_accepted(self.accept, x) for x in suites}
        if self.accept and not self.update_accepted:
            inputs = [*inputs, str(self.accept)]
        check_writable([*paths, self.accept if self.update_accepted else None], inputs)

    def accepted_for(self, suite: str) -> accepted.Entries:
        return self._accepted.get(suite, {})

    def finish(
        self, report: Report | SuiteReport, spans: Iterable[Span] = (), suite: str = ""
    ) -> NoReturn:
        raise typer.Exit(self.write(report, spans, suite))

    def write(
        self, report: Report | SuiteReport, spans: Iterable[Span] = (), suite: str = ""
    ) -> int:
        """Write every output, and give the exit code. `spans` is read only to make a bundle."""
        report = self._with_accepted(report, suite)
        if self.bundle:
            bundles.write_bundle(self.bundle, report, spans)
        self._save(self._files(report, suite))
        with _printing():
            if self.as_json:
                sys.stdout.buffer.writelines(json.pieces(report))
            else:
                self._print(report)
        return self._exit_code(report)

    def finish_dry_run(self, report: SuiteReport) -> NoReturn:
        """List the cases, and exit. Nothing was tested, so no verdict is given or accepted."""
        if self.out:
            self._save([(self.out, json.pieces(report))])
        with _printing():
            if self.as_json:
                sys.stdout.buffer.writelines(json.pieces(report))
            else:
                _print_plan(report)
        raise typer.Exit(0)

    def write_several(self, outcomes: Iterable[Outcome], spans_out: Path | None) -> int:
        """Each suite is printed as it ends. The files are written once all have."""
        ended = [self._hand_over(each) for each in outcomes]
        reports = {each.name: each.report for each in ended if each.report}
        errors = {each.name: each.error for each in ended if not each.report}
        tested = {x.name: x.report for x in ended if x.report and not x.is_a_dry_run}
        if spans_out:
            self._save([(spans_out, (each.spans for each in ended))])
        if self.out:
            self._save([(self.out, json.pieces_of_suites(reports, errors))])
        if tested or errors:
            self._save(self._files_of_several(tested, errors))
        with _printing():
            if self.as_json:
                sys.stdout.buffer.writelines(json.pieces_of_suites(reports, errors))
            else:
                _print_verdicts(ended)
        codes = [*map(self._exit_code, tested.values()), *(_COULD_NOT_RUN for _ in errors)]
        return min(codes, key=_WORST_FIRST.index, default=0)

    def _hand_over(self, outcome: Outcome) -> Outcome:
        from ..readers.framing.text import spans_in

        name, report = outcome.name, outcome.report
        if report and not outcome.is_a_dry_run:
            report = cast("SuiteReport", self._with_accepted(report, name))
            if self.bundle:
                bundles.write_bundle(self.bundle / name, report, spans_in(outcome.spans))
        if report is None:
            print(f"error: {outcome.error}", file=sys.stderr)
        elif not self.as_json:
            with _printing():
                print(f"== {name} ==\n")
                (_print_plan if outcome.is_a_dry_run else self._print)(report)
                print()
        return outcome._replace(report=report)

    def _with_accepted(self, report: Report | SuiteReport, suite: str) -> Report | SuiteReport:
        if not self.accept:
            return report
        entries = earlier = self.accepted_for(suite)
        if self.update_accepted and _stopped_early(report):
            print(
                f"warning: {self.accept} is unchanged, as the suite stopped early.", file=sys.stderr
            )
        elif self.update_accepted:
            entries = accepted.update_accepted(self.accept, earlier, report, suite)
            own = {key for key, entry in earlier.items() if accepted.suite_of(entry) == suite}
            added, gone = len(entries.keys() - own), len(own - entries.keys())
            title = f"Accepted findings of {suite}" if suite else "Accepted findings"
            print(f"{title}: {added:,} added, {gone:,} removed.", file=sys.stderr)
        report = accepted.mark_accepted(report, entries)
        for warning in accepted.warnings(report, entries):
            print(f"warning: {self.accept} {warning}", file=sys.stderr)
        return report

    def _exit_code(self, report: Report | SuiteReport) -> int:
        if_in_doubt = 3 if self._fails_on_doubt(report) else 0
        return {"safe": 0, "unsafe": 1, "inconclusive": if_in_doubt}[report.new_safety]

    def _fails_on_doubt(self, *reports: Report | SuiteReport) -> bool:
        return self.fail_on is Threshold.INCONCLUSIVE or any(map(_stopped_early, reports))

    def _save(self, files: Iterable[_File]) -> None:
        for path, pieces in files:
            if path == self.markdown and _is_the_step_summary(path):
                append(path, b"".join(pieces))
                continue
            # CI often reads these as another user.
            is_for_ci = path in (self.junit, self.sarif, self.markdown)
            with replacing(path, is_private=not is_for_ci) as file:
                file.writelines(pieces)

    def _files(self, report: Report | SuiteReport, suite: str) -> Iterator[_File]:
        if self.out:
            yield self.out, json.pieces(report)
        if self.html:
            from ..outputs import html

            yield self.html, [html.render(report).encode()]
        if self.csv:
            from ..outputs import csv

            yield self.csv, csv.render(report)
        yield from self._files_for_ci({suite: report}, {})

    def _files_of_several(
        self, reports: Mapping[str, SuiteReport], errors: Mapping[str, str]
    ) -> Iterator[_File]:
        if self.html:
            from ..outputs import html

            for name, report in reports.items():
                yield _page_of(self.html, name), [html.render(report).encode()]
            pages = {name: (_page_of(self.html, name).name, x) for name, x in reports.items()}
            yield self.html, [html.render_index(pages, errors).encode()]
        if self.csv:
            from ..outputs import csv

            yield self.csv, csv.render_suites(reports)
        yield from self._files_for_ci(reports, errors)

    def _files_for_ci(
        self, reports: Mapping[str, Report | SuiteReport], errors: Mapping[str, str]
    ) -> Iterator[_File]:
        if self.junit:
            from ..outputs import junit

            fails = self._fails_on_doubt(*reports.values())
            yield self.junit, [junit.render(reports, errors, inconclusive_fails=fails)]
        if self.sarif:
            from ..outputs import sarif

            yield self.sarif, [sarif.render(reports, Path.cwd())]
        if self.markdown:
            yield self.markdown, [_summary_for(self.markdown, reports, errors)]

    def _print(self, report: Report | SuiteReport) -> None:
        from rich.console import Console

        from ..outputs.terminal import as_text

        wide = not sys.stdout.isatty() and "COLUMNS" not in os.environ
        console = Console(highlight=False, width=110 if wide else None)
        sys.stdout.write(as_text(report, console, verbose=self.verbose))


def _is_the_step_summary(path: Path) -> bool:
    """Earlier commands of a GitHub Actions step may have written to it."""
    named = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(named and path.resolve() == Path(named).resolve())


def _summary_for(
    path: Path, reports: Mapping[str, Report | SuiteReport], errors: Mapping[str, str]
) -> bytes:
    from ..outputs import markdown

    used = path.stat().st_size if _is_the_step_summary(path) and path.is_file() else 0
    gap = b"\n\n" * bool(used)
    room = min(markdown.MAX_BYTES, _MAX_STEP_SUMMARY - used - len(gap))
    summary = markdown.render(reports, errors, room).encode()
    if len(summary) <= room:
        return gap + summary
    print(f"warning: {path} is at GitHub's limit of 1 MiB, so it is unchanged.", file=sys.stderr)
    return b""


def _stopped_early(report: Report | SuiteReport) -> bool:
    return isinstance(report, SuiteReport) and report.coverage.stopped is not None


def _page_of(index: Path, suite: str) -> Path:
    return index.with_name(f"{index.stem}.{suite}{index.suffix}")


@contextmanager
def _printing() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` must not change the verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_plan(report: SuiteReport) -> None:
    from ..outputs.text import plan_of, visible

    print(*map(visible, plan_of(report)), sep="\n")


def _print_verdicts(outcomes: Iterable[Outcome]) -> None:
    for name, report, _spans, _error, is_a_dry_run in outcomes:
        if report is None:
            print(f"{'NOT RUN':12}  {name}")
        else:
            verdict = "DRY RUN" if is_a_dry_run else report.safety.upper()
            remarks = {
                "accepted": report.new_safety != report.safety,
                "chosen cases": report.coverage.chosen,
                "stopped early": report.coverage.stopped,
            }
            print(f"{verdict:12}  {name}", *(f"({x})" for x, holds in remarks.items() if holds))
