import json

import pytest

from agentidem_analyzer import InputError, at_most_once
from agentidem_analyzer.outputs.starter import guess_kind
from support import codes, judge, op, span


def tool(arguments, result="{}", name="pay", **placing):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    attributes |= {
        "gen_ai.tool.call.arguments": json.dumps(arguments),
        "gen_ai.tool.call.result": result,
    }
    return span(attributes | placing.pop("more", {}), **placing)


def mcp(parent, name="pay", **placing):
    return span(
        {"mcp.method.name": "tools/call"}, name=f"tools/call {name}", parent=parent, **placing
    )


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "rules.toml").write_bytes(text.encode(encoding))
        return tmp_path / "rules.toml"

    return write


SAME, LOOSE, DIFFERENT = ("unsafe", "unsafe"), ("inconclusive", "unsafe"), ("safe", "safe")


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (2500, "2500", SAME),
        ({"a": 1, "b": 2}, {"b": 2.0, "a": 1}, SAME),
        ("222.00", "$222.00", LOOSE),
        ("1,200.50", 1200.5, LOOSE),
        ("1.200,50 €", "1200.5", LOOSE),
        ("ACME  Corp", "acme corp ", LOOSE),
        ("$222", "€222", DIFFERENT),
        ("100", "1", DIFFERENT),
        ("1.50", "150", DIFFERENT),
        ("007", "7", DIFFERENT),
        ("-5", "5", DIFFERENT),
        ("1,2", "12", DIFFERENT),
    ],
)
def test_exact_and_loose(config, one, other, expected):
    spans = [tool({"to": {"sum": value}}) for value in (one, other)]
    for match, safety in zip(("exact", "loose"), expected, strict=True):
        report = judge(
            *spans, config=config(f'[tools.pay]\nidentity = ["to.sum"]\nmatch = "{match}"')
        )
        assert report.safety == safety
        assert expected != LOOSE or report.findings[0].cause == "respelled"


def test_keys_and_effect_ids(config):
    rules = config('[tools.pay]\nidempotency_key = "ref"\neffect_id = "id"')

    def judged(*calls):
        return judge(
            *(tool({"to": "a", "ref": ref}, result) for ref, result in calls), config=rules
        )

    assert judged(("k", '{"id": 1}'), ("k", '{"id": 1}')).safe
    assert judged(("k", '{"id": 1}'), ("j", '{"id": 2}')).findings[0].cause == "key_changed"
    assert judged(("k", '{"id": 1}'), ("k", '{"id": 2}')).findings[0].cause == "key_ignored"
    assert codes(judged(("k", "Rejected"), ("j", '{"id": 2}'))) == ["possible_duplicate_write"]


def test_an_argument_named_idempotency_key_is_no_part_of_the_identity():
    spans = [tool({"to": "a", "idempotency_key": key}) for key in "jk"]
    assert (
        judge(*spans, write=["pay"], invariants=[at_most_once("pay")]).invariants[0].outcome
        == "failed"
    )


def test_a_call_that_never_ran_is_not_an_attempt():
    invalid = tool({"to": "a"}, failed=True, more={"pydantic_ai.tool.failure_stage": "validation"})
    assert judge(invalid, tool({"to": "a"}), write=["pay"]).safe


def test_adk():
    def call(arguments, response):
        fields = {"tool_call_args": arguments, "tool_response": response}
        return span(
            {f"gcp.vertex.agent.{k}": v for k, v in fields.items()}, name="execute_tool pay"
        )

    assert codes(judge(*(call('{"to": 1}', '{"ok": 1}') for _ in "ab"), write=["pay:to"])) == [
        "duplicate_write"
    ]
    assert codes(judge(*(call("{}", "{}") for _ in "ab"), write=["pay"])) == ["identity_missing"]


def test_nested_spans_are_one_call_and_a_retry_inside_is_two():
    outer = tool({"to": "a"}, name="billing_pay")
    http = span({}, parent=outer)
    client = mcp(http)
    spans = [outer, http, client, mcp(client)]
    assert judge(*spans, *spans, write=["pay:to"]).counts.writes == 1
    assert codes(judge(*spans, mcp(http), write=["billing_pay:to"])) == ["duplicate_write"]


def test_a_tool_span_around_our_writes_adds_nothing_and_each_of_those_counts():
    outer = tool({"to": "p1"})
    middle = span({}, parent=outer)
    report = judge(outer, middle, op(parent=middle), op(parent=middle), write=["pay:to"])
    assert (report.counts.writes, [f.operation for f in report.findings]) == (2, ["refund"])


def test_hooks_on_both_sides_are_one_attempt_and_parallel_calls_are_two():
    client = op("UNKNOWN", hook="mcp.client", ledger__id="l", at=0, lasts=5)
    server = op(hook="mcp.server", at=1, parent=client)
    assert judge(client, server).safe
    assert (
        judge(client, server, op(hook="mcp.client", at=9)).findings[0].cause
        == "lost_acknowledgement"
    )
    assert judge(op(hook="strands", at=0, lasts=5), op(hook="strands", at=1)).safety == "unsafe"


def test_a_loop_of_parents_ends():
    one, other = span({}), span({})
    one["parentSpanId"], other["parentSpanId"] = other["spanId"], one["spanId"]
    assert (
        judge(one, other, tool({}, parent=one), op(parent=other), write=["pay"]).counts.writes == 2
    )


def test_a_configured_tool_that_was_not_called_is_only_mentioned(config):
    report = judge(tool({"to": "a"}), config=config("[tools.pay]\n[tools.send_email]"))
    assert (report.safety, codes(report)) == ("safe", ["unmatched_rule"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(config, encoding):
    rules = config('[tools.pay]\r\nidentity = ["to"]\r\n', encoding)
    assert judge(tool({"to": "a"}), tool({"to": "a"}), config=rules).safety == "unsafe"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tools.pay\n", "line 1"),
        ("[tools.pay]\nidentiy = []", "did you mean identity"),
        ('[tools.pay]\nkind = "send"', r'\[tools.pay\]: kind is "write" or "read"'),
        ("[tools.pay]\nidentity = [1]", "a list of argument names"),
        ("[tools.shop.pay]", "quote a tool name"),
        ("[tool.pay]", "did you mean tools"),
        ("", "no rules"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_config_names_the_file_the_place_and_the_cause(config, text, cause):
    with pytest.raises(InputError, match=f"rules.toml.*{cause}"):
        judge(op(), config=config(text))


def test_a_scrubbed_key_is_no_key(config):
    rules = config('[tools.pay]\nidentity = ["to"]\nidempotency_key = "k"')
    calls = [tool({"to": "a", "k": "[REDACTED]"}) for _ in range(2)]
    assert codes(judge(*calls, config=rules, write=["pay:to,k"])) == ["duplicate_write"]


def test_the_most_telling_rule_of_a_nested_call_is_used(config):
    outers = [tool({"to": "a", "why": why}, name="billing_pay") for why in "xy"]
    rules = config('[tools.pay]\n[tools.billing_pay]\nidentity = ["to"]')
    assert judge(*outers, *map(mcp, outers), config=rules).safety == "unsafe"


@pytest.mark.parametrize("ours", [{"name": "check_pay"}, {"name": "pay", "identity": "b"}])
def test_our_span_of_something_else_hides_no_call(ours):
    above = op(at=0, lasts=9, **ours)
    parent = above if ours["name"] != "pay" else None
    calls = [tool({"to": "a"}, at=at, parent=parent) for at in (1, 2)]
    assert judge(above, *calls, write=["pay:to"]).safety == "unsafe"


def test_an_outer_result_belongs_to_the_last_attempt_alone(config):
    outer = tool({"to": "a"}, '{"id": "r2"}')
    clients = [mcp(outer), mcp(outer)]
    rules = config('[tools.pay]\neffect_id = "id"')
    assert judge(outer, *clients, *map(mcp, clients), config=rules).safety == "unsafe"


def test_arguments_are_never_taken_for_an_envelope():
    calls = [tool({"type": "text", "text": text, "id": "u1"}) for text in "xy"]
    assert judge(*calls, write=["pay:id"]).safety == "unsafe"
    assert codes(judge(tool(["a", "x"]), tool(["a", "y"]), write=["pay:to"])) == [
        "identity_missing"
    ]


def test_a_missing_field_weakens_only_a_partial_match():
    assert (
        judge(*(tool({"to": to, "sum": 5}) for to in "ab"), write=["pay:payee,sum"]).safety
        == "inconclusive"
    )
    assert judge(*(tool({"to": to}) for to in "aa"), write=["pay:to,memo"]).safety == "unsafe"


@pytest.mark.parametrize(
    "name", ["execute_query", "mark_as_read", "get_or_create_user", "frobnicate"]
)
def test_a_tool_is_guessed_to_write_unless_it_clearly_only_looks(name):
    assert (guess_kind(name), guess_kind("getUser")) == ("write", "read")
