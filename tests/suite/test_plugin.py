import pytest

from support import python

TESTS = """
import asyncio, sys, threading
import pytest
from agentidem_otel import FaultCase, write

refund = write(name="refund")(lambda: None)

def naive():
    try:
        refund()
    except TimeoutError:
        refund()

def test_recorded(agentidem_spans):
    refund()
    agentidem_spans.assert_safe()
    thread = threading.Thread(target=refund)
    thread.start(), thread.join()
    assert agentidem_spans.analyze().safety == "unsafe"

@pytest.mark.asyncio
async def test_recorded_async(agentidem_spans):
    agentidem_spans.inject(FaultCase("lost_acknowledgement"))
    await asyncio.to_thread(naive)
    assert agentidem_spans.analyze().findings[0].cause == "lost_acknowledgement"

@pytest.mark.asyncio
async def test_safe_async(fault_suite):
    await fault_suite.run_async(write(idempotent=True)(asyncio.sleep), args=(0,))

def test_missed(agentidem_spans):
    agentidem_spans.inject(FaultCase("lost_acknowledgement", operation_name="other"))
    refund()
    report = agentidem_spans.analyze()
    assert (report.safety, len(report.findings)) == ("inconclusive", 1)
    assert "never fired" in report.findings[0].message

def test_unsafe(fault_suite):
    fault_suite(naive)
"""


@pytest.mark.parametrize("words", [[], ["-n", "2"]])
def test_the_fixtures(tmp_path, words):
    (tmp_path / "test_shop.py").write_text(TESTS)
    shown = python("-m", "pytest", *words, cwd=tmp_path).stdout
    assert "1 failed, 4 passed" in shown
    assert "refund took effect 2 times" in shown
    assert "--fault-case lost_acknowledgement@refund" in shown


def test_one_case_can_be_rerun(tmp_path):
    (tmp_path / "test_shop.py").write_text(TESTS)
    words = ["-k", "test_unsafe", "--fault-case", "late_commit@refund"]
    assert "Found 1 bug. 1 case:" in python("-m", "pytest", *words, cwd=tmp_path).stdout


def test_it_costs_nothing_unused_and_collects_nothing_of_its_own(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import sys\n"
        "def test_light(): assert not {'opentelemetry', 'pydantic', 'msgspec'} & set(sys.modules)"
    )
    (tmp_path / "test_b.py").write_text(
        "from agentidem_analyzer import test_agent, test_agent_async"
    )
    assert "1 passed" in python("-m", "pytest", "test_a.py", cwd=tmp_path).stdout
    assert "no tests ran" in python("-m", "pytest", "test_b.py", cwd=tmp_path).stdout
