"""Run the matrix: `python -m examples.fault_matrix [FOLDER]`. Each case leaves a bundle."""

import subprocess
import sys
from pathlib import Path

from agentidem_analyzer import Report

from .cases import CASES


def run(name: str, folder: Path) -> bool:
    case, python = CASES[name], [sys.executable, "-m"]
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run([*python, "examples.fault_matrix.cases", name, str(folder)], check=True)
    analyze = ["analyze", str(folder / "spans.jsonl"), "--bundle", str(folder / "bundle"), "--json"]
    done = subprocess.run(
        [*python, "agentidem_analyzer", *analyze], stdout=subprocess.PIPE, check=False
    )
    report = Report.model_validate_json(done.stdout)
    found = {finding.code for finding in report.findings}
    notes = len((folder / "notes.txt").read_text().split())
    expected = (report.safety, found, notes) == (case.safety, case.findings, case.notes)
    reasons = ", ".join(sorted(found))
    print(f"{'ok' if expected else 'WRONG':6}{name:23}{report.safety:14}{notes:<7}{reasons}")
    return expected


out = Path(sys.argv[1] if len(sys.argv) > 1 else "out/fault_matrix")
print(f"{'':6}{'case':23}{'safety':14}{'notes':7}findings")
results = [run(name, out / name) for name in CASES]
print(f"\nSee any of them again with: agentidem-otel report {out}/CASE/bundle")
sys.exit(not all(results))
