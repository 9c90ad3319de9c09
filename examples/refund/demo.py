"""The main job, end to end: test two agents and a script, analyze, and audit the database."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from agentidem_analyzer import Finding, Report, SuiteReport

from .service import serving


def command(*words: str | Path) -> None:
    print(f"\n$ agentidem-otel {' '.join(map(str, words))}\n", flush=True)
    done = subprocess.run([sys.executable, "-m", "agentidem_analyzer", *words], check=False)
    if done.returncode not in (0, 1):
        sys.exit(f"The command exited with {done.returncode}.")


def duplicates(findings: list[Finding]) -> set[tuple[str, ...]]:
    found = (each for each in findings if each.code == "duplicate_write")
    return {tuple(attempt.span_id for attempt in each.operations) for each in found}


def database_agrees(suite: SuiteReport, database: Path) -> bool:
    """Every run is unsafe exactly where the service's own rows hold a second refund or order."""
    query = (
        "SELECT count(*) FROM entries WHERE run = (SELECT run FROM entries WHERE id = ?) "
        "GROUP BY kind ORDER BY 1 DESC"
    )
    with closing(sqlite3.connect(database)) as db:
        for result in (suite.baseline, *suite.results):
            made = [each.effect_id for each in result.requests if each.effect_id]
            row = made[0].rpartition("_")[2] if made else None
            [most] = db.execute(query, (row,)).fetchone() or [0]
            if result.safety != ("unsafe" if most > 1 else "safe"):
                return False
    return True


def show(version: str, expected: str, out: Path) -> dict[str, bool]:
    spans, tested, analyzed = (
        out / f"{version}{end}" for end in (".jsonl", ".json", "-spans.json")
    )
    command(
        *("test", f"examples.refund.{version}:agent", "--reset", "examples.refund.client:reset"),
        *("--invariants", "examples.refund.invariants", "--spans-out", spans, "--out", tested),
    )
    command("analyze", spans, "--out", analyzed)
    suite = SuiteReport.model_validate_json(tested.read_bytes())
    report = Report.model_validate_json(analyzed.read_bytes())
    found = duplicates(suite.findings)
    return {
        f"the {version} agent is {expected}": suite.safety == report.safety == expected,
        f"the {version} span file gives the same {len(found)} duplicates": found
        == duplicates(report.findings),
        f"the database agrees on all {len(suite.results) + 1} {version} runs": database_agrees(
            suite, out / "payments.db"
        ),
    }


def show_script(out: Path) -> dict[str, bool]:
    script, tested = Path(__file__).with_name("script.py"), out / "script.json"
    command(
        *("test", "--upstream", "PAYMENTS_URL", "--reset", "examples.refund.client:reset"),
        *("--out", tested, "--", sys.executable, os.path.relpath(script)),
    )
    suite = SuiteReport.model_validate_json(tested.read_bytes())
    query = (
        "SELECT max(n) FROM (SELECT count(*) AS n FROM entries WHERE payment_id = ? GROUP BY run)"
    )
    with closing(sqlite3.connect(out / "payments.db")) as db:
        [most] = db.execute(query, ("pay_script",)).fetchone()
    return {
        "the unedited script is unsafe": suite.safety == "unsafe",
        "the database holds its second refund": most > 1,
    }


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "payments.db").unlink(missing_ok=True)
    with serving(out / "payments.db") as os.environ["PAYMENTS_URL"]:
        checks = show("naive", "unsafe", out) | show("fixed", "safe", out) | show_script(out)
    print()
    for claim, holds in checks.items():
        print("ok    " if holds else "WRONG ", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out"))
