"""A summary in GitHub's Markdown, for a pull request or a step's summary.

Escaping is not enough for users' text: GitHub finds @mentions, #references and addresses in the
text that it has rendered. It leaves code alone, so such a word is made code, and any other escaped.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from agentidem_otel.contract.masking import mask_prose

from ..checks.findings import plural
from ..model.report import CaseResult, Report, SuiteReport, Write
from . import text
from .triage import Breach, Bug, Doubt, breaches_of, bugs_of, untested

# A comment holds 65,536 characters. This leaves some for a workflow's own words.
MAX_BYTES = 60_000
_MAX_TEXT = 600
_MAX_COMMAND = 2000
# For the sentence that says what was left out.
_RESERVED = 250
_SIGNS = {"unsafe": "❌", "inconclusive": "⚠️", "safe": "✅"}
_WORD = re.compile(r"""[^ ()'",]+""")
# GitHub also acts on $maths$, an :emoji:, GH-12 and a commit's hash. No emoji is a time's :59:.
_LIVE = re.compile(
    r"(?i)[@#$<&|\\`]|://|www\.|:(?!\d\d:)[\w+-]+:|gh-\d|(?<![^\W_])[0-9a-f]{7,}(?![^\W_])"
)
# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[*~\[\]]|(?<![^\W_])_|_(?![^\W_])")


class _Page:
    """Takes what fits into its room, and counts the rest."""

    def __init__(self, room: int) -> None:
        self._parts: list[str] = []
        self._left_out: Counter[str] = Counter()
        self.room = room - _RESERVED

    def add(self, part: str) -> None:
        self._parts.append(part)
        self.room -= len(part.encode())

    def add_some(
        self, noun: str, items: Iterable[str], *, head: str = "", foot: str = "", share: int = 1
    ) -> None:
        """The first of the items, in at most one `share`th of the room."""
        room, kept, rest = self.room // share - len((head + foot).encode()), [], iter(items)
        for item in rest:
            if (room := room - len(item.encode())) < 0:
                self._left_out[noun] += 1 + sum(1 for _ in rest)
            else:
                kept.append(item)
        if kept:
            self.add(head + "".join(kept) + foot)

    def __str__(self) -> str:
        counts = ", ".join(plural(count, noun) for noun, count in self._left_out.items())
        note = f"**Left out for length:** {counts}. `--html` and `--out` have everything.\n\n"
        return "".join(self._parts) + note * bool(counts)


def render(
    reports: Mapping[str, Report | SuiteReport], errors: Mapping[str, str], room: int = MAX_BYTES
) -> str:
    """By each suite's name, which may be empty: its report, or why it could not run.

    It is at most `room` bytes long, unless the verdict alone is longer.
    """
    if len(reports) == 1 and not errors:
        [(name, report)] = reports.items()
        return _report(name, report, room, "##")
    names = sorted(reports, key=lambda name: list(_SIGNS).index(reports[name].new_safety))
    rows = [_row(_code(name), "⛔ Not run", _prose(error)) for name, error in errors.items()]
    rows += (_row(_code(x), _verdict(reports[x]), _summary(reports[x])) for x in names)
    page = _Page(room)
    page.add(f"## agentidem-otel: {plural(len(rows), 'suite')}\n\n")
    page.add_some("verdict", rows, head=_head("Suite", "Verdict", "Summary"), foot="\n", share=2)
    # What one suite does not need of its share goes to the next.
    for done, name in enumerate(names):
        share = max(page.room // (len(names) - done), min(page.room, MAX_BYTES // 6))
        page.add_some("suite", [_report(name, reports[name], share, "###")])
    return str(page)


def _report(name: str, report: Report | SuiteReport, room: int, level: str) -> str:
    page = _Page(room)
    title = name or _subject(report)
    page.add(f"{level} {_verdict(report)}{f': {_code(title)}' if title else ''}\n\n")
    page.add(f"{_summary(report)}\n\n")
    if isinstance(report, SuiteReport):
        head = _head("Write", "Service or store", "Guarantee", "Evidence", "Fix")
        page.add_some("write", map(_write, report.writes), head=head, foot="\n", share=3)
    bugs = [each for each in bugs_of(report) if each.group.severity != "INFO"]
    items: list[Bug | Breach] = [*bugs, *breaches_of(report)]
    items.sort(key=lambda each: (_is_accepted(each), not _is_certain(each)))
    doubts = [*(_item(x) for x in items if not _is_certain(x)), *map(_untested, untested(report))]
    page.add_some("bug", (_item(x) for x in items if _is_certain(x)), share=2 if doubts else 1)
    page.add_some("open question", doubts)
    head = "<details><summary>What was checked, assumed and not covered</summary>\n\n"
    page.add_some("note", _limits(report), head=head, foot="\n</details>\n\n")
    return str(page)


def _subject(report: Report | SuiteReport) -> str:
    if isinstance(report, SuiteReport):
        return report.target
    return text.inputs_of(report.about) if report.about else ""


def _verdict(report: Report | SuiteReport) -> str:
    is_known = report.new_safety == "safe" and not report.safe
    return f"{_SIGNS[report.safety]} {report.safety.capitalize()}" + " (all accepted)" * is_known


def _summary(report: Report | SuiteReport) -> str:
    return _prose(". ".join(filter(None, (text.count_of(report), text.summary_of(report)))))


def _write(it: Write) -> str:
    words = (text.destination_of(it), text.guarantee_of(it), it.evidence, text.fix_of(it))
    return _row(_code(it.name), *map(_prose, words))


def _is_certain(item: Bug | Breach) -> bool:
    if isinstance(item, Bug):
        return item.group.severity == "ERROR"
    return item.result.outcome == "failed"


def _is_accepted(item: Bug | Breach) -> bool:
    return item.is_accepted if isinstance(item, Bug) else item.result.accepted


def _item(item: Bug | Breach) -> str:
    facts: dict[str, str | None]
    if isinstance(item, Bug):
        group, size = item.group, f" ({item.size})"
        facts = {"Example": item.example.message, "Cause": text.causes_of(group)}
        facts |= {"Source": text.source_of(group), "To settle it": item.settled_by}
        facts |= {"Fix": group.fix, "When": item.when}
    else:
        facts, size = {"It says": item.result.message, "To settle it": item.settled_by}, ""
    kind = "Bug" if _is_certain(item) else "Open question"
    kind += ", accepted" * _is_accepted(item)
    return f"**{kind}:** {_prose(item.heading)}{size}\n\n{_facts(facts)}\n{_rerun(item.case)}"


def _untested(doubt: Doubt) -> str:
    return f"**Not tested:** {_prose(doubt.why)}\n\n{_facts({'To settle it': doubt.settled_by})}\n"


def _facts(facts: Mapping[str, str | None]) -> str:
    return "".join(f"- {name}: {_prose(value)}\n" for name, value in facts.items() if value)


def _rerun(run: CaseResult | None) -> str:
    if run is None:
        return ""
    if not run.command or len(run.command) > _MAX_COMMAND:
        return f"Its simplest case is {_code(run.case.spec)}.\n\n"
    fence = _fence(run.command, 3)
    return f"{fence}sh\n{text.visible(run.command)}\n{fence}\n\n"


def _limits(report: Report | SuiteReport) -> Iterator[str]:
    if isinstance(report, SuiteReport):
        yield _facts({"Checked": text.coverage_of(report, verbose=True)})
    elif report.about:
        yield _facts({"Checked": text.about_of(report.about)})
    yield from (_facts({"Assumed": each}) for each in report.assumptions)
    yield from (_facts({"Not covered": each}) for each in report.not_covered)


def _head(*names: str) -> str:
    return _row(*names) + _row(*["---"] * len(names))


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _prose(words: str) -> str:
    return _WORD.sub(lambda found: _inert(found[0]), _shown(words))


def _inert(word: str) -> str:
    if not _LIVE.search(word):
        return _MARKUP.sub(r"\\\g<0>", word)
    code = word.rstrip(".:;")
    return _span(code) + word[len(code) :]


def _code(words: str) -> str:
    return _span(_shown(words) or " ")


def _shown(words: str) -> str:
    """On one line, and masked before it is cut, so that no part of a secret is left."""
    words = text.visible(mask_prose(words))
    return words if len(words) <= _MAX_TEXT else words[:_MAX_TEXT] + "…"


def _span(code: str) -> str:
    fence, pad = _fence(code, 1), " " * ("`" in code)
    return f"{fence}{pad}{code}{pad}{fence}"


def _fence(code: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", code))])
