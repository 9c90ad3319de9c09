"""The commands that are timed. A time counts only if the answer is the planted one."""

import json
import os
import re
import sys

from agentidem_analyzer.engine.compiled import SWITCH_OFF

from .inputs import Input
from .measure import Cost, run

_RULES = {
    "tools": "refund:payment_id",
    **dict.fromkeys(("openinference", "everything"), "refund:charge"),
}


def analyze(given: Input, *options: str, memory: bool = False, pure: bool = False) -> Cost:
    command = [sys.executable, "-m", "agentidem_analyzer", "analyze", "--json", str(given.path)]
    if rule := _RULES.get(given.shape):
        command += ["--write", rule]
    env = os.environ | {SWITCH_OFF: str(pure)}
    cost, output = run([*command, *options], exits=(0, 1), memory=memory, env=env)
    report, truth = json.loads(output), given.truth
    duplicates = [each for each in report["findings"] if each["code"] == "duplicate_write"]
    check(given, "duplicates", len(duplicates), truth.duplicates)
    deduplicated = [each for each in report["findings"] if each["code"] == "deduplicated_write"]
    check(given, "deduplicated writes", len(deduplicated), truth.deduplicated)
    check(given, "findings", len(report["findings"]), truth.duplicates + truth.deduplicated)
    check(given, "spans", report["counts"]["spans"], truth.spans)
    check(given, "operations", report["counts"]["operations"], truth.operations)
    if given.shape == "identity":
        check(given, "attempts", duplicates[0]["attempts"], truth.successful_writes)
    for result in report["invariants"]:
        refunds = sum(each["operation"] == "refund" for each in duplicates)
        several = re.search(r"([\d,]+) of [\d,]+ histories", result["message"])
        broken = int(several[1].replace(",", "")) if several else result["outcome"] == "failed"
        check(given, f"breaches of {result['name']}", broken, refunds)
    return cost


def duckdb(given: Input) -> Cost:
    query = [sys.executable, "-m", "benchmarks.baseline_duckdb", str(given.path), given.shape]
    cost, output = run(query)
    check(given, "duplicates by DuckDB", int(output), given.truth.duplicates)
    return cost


def imports() -> Cost:
    return run([sys.executable, "-c", "import pydantic, typer, rich.console"])[0]


def check(given: Input, what: str, found: int, planted: int) -> None:
    if found != planted:
        raise SystemExit(f"WRONG ANSWER on {given.path.name}: {found:,} {what}, not {planted:,}")
