"""What `test` says on stderr while a suite runs: how far it is, and each bug as it is found."""

import shlex
import sys
import time
from contextlib import suppress

from agentidem_otel.contract.masking import mask_text

from ..model.masking import without_secrets
from ..model.report import CaseResult
from ..outputs.accepted import Entries, marked_alone
from ..outputs.text import visible
from ..suite.progress import SuiteProgress
from .progress import Bar

# In seconds, where there is no bar: until the first line, and between lines.
_FIRST_LINE_AFTER, _LINE_EVERY = 2.0, 5.0


class PrintedProgress(SuiteProgress):
    """`suite` is empty for one that has no name."""

    def __init__(self, suite: str, accepted: Entries) -> None:
        super().__init__(self._show)
        self.bar: Bar | None = None
        self._suite = f"{suite}: " if suite else ""
        self._accepted = accepted
        self._began = time.monotonic()
        self._next_line_at = _FIRST_LINE_AFTER
        self._printed: set[str] = set()

    def found(self, result: CaseResult) -> bool:
        result = without_secrets(marked_alone(result, self._accepted))
        bugs = [
            " of ".join(filter(None, (each.code, each.operation)))
            for each in result.findings
            if each.severity == "ERROR" and not each.accepted
        ]
        bugs += (
            f"broken invariant {each.name}"
            for each in result.invariants
            if each.outcome == "failed" and not each.accepted
        )
        for bug in bugs:
            if bug not in self._printed:
                self._printed.add(bug)
                self._say("found", f"{bug}, with --case {shlex.quote(result.case.spec)}")
        return bool(bugs)

    def note(self, line: str) -> None:
        self._say("note", line)

    def _show(self, done: int, known: int, case: str) -> None:
        if self.bar:
            self.bar.update(done, known, case)
        elif (seconds := time.monotonic() - self._began) >= self._next_line_at:
            self._next_line_at = seconds + _LINE_EVERY
            self._say(
                "progress", f"{done:,} of about {known:,} cases in {seconds:.0f} s; now {case}"
            )

    def _say(self, label: str, words: str) -> None:
        line = visible(mask_text(f"{label}: {self._suite}{words}"))
        if self.bar:
            self.bar.print_above(line)
        else:
            with suppress(OSError):  # a reader that has gone must not change the verdict
                print(line, file=sys.stderr, flush=True)
