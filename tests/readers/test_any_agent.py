"""any-agent's trace files, as `AgentTrace.model_dump_json()` writes them."""

import json

import pytest

from agentidem_analyzer import analyze
from support import analyze_bytes, codes, command_in_process

RULE = ["refund:payment_id"]
TRACE_ID = 0xF0E1D2C3B4A5968778695A4B3C2D1E0F  # more digits than a float or 64 bits can hold
ROOT_ID = 2**64 - 1


def ids(span_id, trace_id=TRACE_ID):
    flags = {"is_remote": False, "trace_flags": {"value": 0}, "trace_state": {"entries": {}}}
    return {"trace_id": trace_id, "span_id": span_id, **flags}


def agent_span(name, number, attributes, status="ok"):
    start = 1_760_000_000_000_000_000 + number % 100 * 10**9
    return {
        "name": name,
        "kind": "internal",
        "parent": ids(None, None) if number == ROOT_ID else ids(ROOT_ID),
        "start_time": start,
        "end_time": start + 10**6,
        "status": {"status_code": status, "description": None},
        "context": ids(number),
        "attributes": {"gen_ai.operation.name": name.split()[0], **attributes},
        "links": [],
        "events": [],
        "resource": {"attributes": {"service.name": "shop"}, "schema_url": ""},
    }


def refund(number, output="{}", status="ok", arguments='{"payment_id": "p1"}'):
    given = {"gen_ai.tool.name": "refund", "gen_ai.tool.args": arguments}
    given |= {} if output is None else {"gen_ai.output": output}
    return agent_span("execute_tool refund", number, given, status)


def trace_of(*calls, **layout):
    turn = agent_span("call_llm model", 50, {"gen_ai.output": '[{"tool.name": "refund"}]'})
    root = agent_span("invoke_agent [shop]", ROOT_ID, {"user.id": "ann"}, "unset")
    return json.dumps({"spans": [turn, *calls, root], "final_output": "Done."}, **layout).encode()


@pytest.mark.parametrize("indent", [None, 2])
def test_a_repeated_call_is_found_with_its_ids(indent):
    other = refund(3, arguments='{"payment_id": "p2"}')
    report = analyze_bytes(trace_of(refund(1), refund(2), other, indent=indent), write=RULE)
    [found] = report.findings
    assert (found.code, found.identity, report.counts.spans) == ("duplicate_write", "p1", 5)
    assert (found.service, found.attributes) == ("shop", {"user.id": "ann"})
    assert [(x.trace_id, x.span_id, x.start_us) for x in found.operations] == [
        (f"{TRACE_ID:032x}", f"{n:016x}", 1_760_000_000_000_000 + n * 10**6) for n in (1, 2)
    ]


def test_a_list_of_its_spans_is_read_too():
    data = json.dumps([refund(1), refund(2)]).encode()
    assert codes(analyze_bytes(data, write=RULE)) == ["duplicate_write"]


@pytest.mark.parametrize(
    ("output", "status"),
    [("{}", "ok"), ("null", "ok"), ('"None"', "ok"), ("None", "ok"), (None, "unset")],
)
def test_each_frameworks_way_to_return_nothing_is_a_success(output, status):
    report = analyze_bytes(trace_of(refund(1, output, status), refund(2)), write=RULE)
    assert codes(report) == ["duplicate_write"]


@pytest.mark.parametrize(
    ("output", "status"),
    [
        ("Error calling tool: slow", "error"),
        ("Error calling MCP tool refund: slow", "ok"),
        ("?", "error"),
    ],
)
def test_a_call_that_raised_may_have_taken_effect(output, status):
    [found] = analyze_bytes(trace_of(refund(1, output, status), refund(2)), write=RULE).findings
    assert (found.code, found.cause) == ("possible_duplicate_write", "lost_acknowledgement")


def test_a_result_is_read_as_json_or_as_pythons_repr(tmp_path):
    (config := tmp_path / "rules.toml").write_text('[tools.refund]\neffect_id = "id"')
    data = trace_of(refund(1, '{"id": "re_1"}'), refund(2, "{'id': 're_1'}"))
    assert codes(analyze_bytes(data, config=config)) == ["deduplicated_write"]


def test_calls_by_position_are_not_taken_to_be_alike():
    data = trace_of(refund(1, arguments="{}"), refund(2, arguments="{}"))
    [found] = analyze_bytes(data, write=["refund"]).findings
    assert (found.code, "keywords" in found.fix) == ("identity_missing", True)


def test_a_call_that_is_listed_twice_has_taken_the_place_of_another():
    report = analyze_bytes(trace_of(refund(1), refund(1)), write=RULE)
    assert (report.safety, report.evidence) == ("inconclusive", "incomplete")
    assert "execute_tool refund is listed twice" in report.findings[0].message


@pytest.mark.parametrize("span_id", [-1, 2**64, 1.5e19])
def test_a_damaged_id_is_reported(span_id, tmp_path):
    (file := tmp_path / "trace.json").write_bytes(trace_of(refund(1) | {"context": ids(span_id)}))
    (tmp_path / "other.json").write_bytes(trace_of(refund(2)))
    report = analyze(file, tmp_path / "other.json", write=RULE)
    assert report.evidence == "incomplete"
    assert "trace.json" in report.findings[0].message


def test_from_a_file_to_a_finding(tmp_path):
    calls = (refund(n, json.dumps({"refund_id": n})) for n in (1, 2))
    (tmp_path / "trace.json").write_bytes(trace_of(*calls))
    assert "agentidem-otel init" in command_in_process("analyze", "trace.json", cwd=tmp_path).stdout
    assert "payment_id" in command_in_process("init", "trace.json", cwd=tmp_path).stdout
    assert command_in_process("analyze", "trace.json", cwd=tmp_path).returncode == 1
