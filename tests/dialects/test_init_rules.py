"""What `init` writes from spans, and what `analyze` makes of that before anyone edits it."""

import http.client
import json

import pytest
from opentelemetry import trace

from agentidem_analyzer import analyze, at_most_once
from agentidem_otel import configure, uninstrument_clients
from agentidem_otel.integrations._hook import Hook
from support import batch, codes, command_in_process, judge, lines, op, request, span

TWICE, MAYBE, ONCE = ["duplicate_write"], ["possible_duplicate_write"], ["deduplicated_write"]
RULE = ["refund:payment_id"]


def tool(name="refund", arguments=None, result="ok", **placing):
    given = {"payment_id": "p1"} if arguments is None else arguments
    attributes = {
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.arguments": given if isinstance(given, str) else json.dumps(given),
        "gen_ai.tool.call.result": json.dumps(result),
    }
    return span(attributes, **placing)


def client_span(path, **placing):
    given = {"http.request.method": "POST", "url.full": f"https://shop.example{path}"}
    return span(given | {"http.response.status_code": 200}, name="POST", **placing)


def sent(call, **more):
    return [call, request(call, request__in_operation=None, **more)]


@pytest.fixture
def init(tmp_path):
    """Runs `init` on spans, or on those in its file. Gives the rows of its table, by name."""

    def run(*spans):
        if spans:
            (tmp_path / "spans.jsonl").write_bytes(lines(batch(spans)))
        done = command_in_process("init", "spans.jsonl", "--force", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        rows = (line.split("  ") for line in done.stdout.splitlines()[1:-2])
        return {name: [x.strip() for x in rest if x] for name, *rest in rows}

    return run


@pytest.fixture
def config(tmp_path):
    return tmp_path / "agentidem.toml"


@pytest.fixture
def unedited(init, config, tmp_path):
    def run(*spans, **options):
        init(*spans)
        return analyze(tmp_path / "spans.jsonl", config=config, **options)

    return run


@pytest.fixture
def hooks_off_afterwards():
    yield
    uninstrument_clients()


def confirm(config):
    config.write_text(config.read_text().replace("\nguess = true", ""))


# A call that sent nothing


@pytest.mark.parametrize("layer", ["tool span", "hook"])
@pytest.mark.parametrize("again", ["looks first", "writes unseen", "sends again"])
@pytest.mark.usefixtures("hooks_off_afterwards")
def test_a_call_with_the_client_hooks_on(layer, again, service, spans, unedited, config, tmp_path):
    elsewhere = []

    def refund():
        if service.effects and again != "sends again":
            return elsewhere.extend(["p1"] * (again == "writes unseen"))
        connection = http.client.HTTPConnection("127.0.0.1", service.port)
        connection.request("POST", "/refunds", b'{"payment": "p1"}')
        connection.getresponse().read()
        return connection.close()

    given = {"gen_ai.tool.name": "refund", "gen_ai.tool.call.arguments": '{"payment_id": "p1"}'}

    def recorded(**rules):
        earlier = len(spans())
        for _ in range(2):
            with trace.get_tracer("app").start_as_current_span("refund", attributes=given):
                if layer == "hook":
                    Hook("langchain", **rules).run("refund", {"payment_id": "p1"}, refund)
                else:
                    refund()
        return spans()[earlier:]

    configure(file=(journal := tmp_path / "spans.jsonl"), fsync=False)
    recorded(write=RULE)
    assert len(service.effects + elsewhere) == (1 if again == "looks first" else 2)
    expected = TWICE if again == "sends again" else MAYBE
    assert codes(unedited()) == codes(analyze(journal, write=RULE)) == expected
    if again == "looks first":
        assert "idempotent = true" in unedited().findings[0].fix
        config.write_text('[tools.refund]\nidentity = ["payment_id"]\nidempotent = true')
        service.reset()
        assert analyze(recorded(config=config), config=config).safety == "safe"


def test_only_the_calls_that_sent_are_confirmed():
    [first_silent] = judge(tool(), *sent(tool()), write=RULE).findings
    [two_sent] = judge(tool(), *sent(tool()), *sent(tool()), write=RULE).findings
    assert (first_silent.effects.least, first_silent.effects.most) == (1, 2)
    assert (two_sent.code, two_sent.effects.least, two_sent.effects.most) == (*TWICE, 2, 3)


def test_a_call_for_another_identity_shows_how_the_tool_writes():
    other = sent(tool(arguments={"payment_id": "p2"}, trace=2), trace=2)
    report = judge(tool(), tool(), *other, write=RULE, invariants=[at_most_once("refund")])
    assert (codes(report), report.invariants[0].outcome) == (MAYBE, "inconclusive")


def test_a_state_takes_that_into_account_when_it_comes_later(tmp_path):
    folder, state = tmp_path / "spans", tmp_path / "state.db"
    folder.mkdir()
    (folder / "1.jsonl").write_bytes(lines(batch([tool(), tool()])))
    assert codes(analyze(folder, write=RULE, state=state)) == TWICE
    other = sent(tool(arguments={"payment_id": "p2"}, trace=2), trace=2)
    (folder / "2.jsonl").write_bytes(lines(batch(other)))
    analyze(folder, write=RULE, state=state)
    held = command_in_process("report", state).stdout
    assert "may have taken effect 2 times" in held
    assert "took effect 2 times" not in held


def test_a_put_is_not_the_effect_of_a_tool_that_also_posts():
    assert codes(judge(*sent(tool()), *sent(tool(), name="PUT /status"), write=RULE)) == MAYBE


def test_the_users_rule_stands_for_a_tool_that_was_never_seen_to_write():
    assert codes(judge(tool(), tool(), write=RULE)) == TWICE
    assert codes(judge(tool(), tool(), *sent(tool("notify")), write=[*RULE, "notify"])) == TWICE
    first = tool()
    assert codes(judge(first, client_span("/refunds", parent=first), tool(), write=RULE)) == TWICE


def test_a_marked_write_is_its_own_proof():
    first = op()
    assert codes(judge(first, request(first), op())) == TWICE


@pytest.mark.parametrize(("second_id", "expected"), [("re_1", ONCE), ("re_2", TWICE)])
def test_an_effect_id_settles_it(second_id, expected, config):
    config.write_text('[tools.refund]\nidentity = ["payment_id"]\neffect_id = "id"')
    calls = [*sent(tool(result={"id": "re_1"})), tool(result={"id": second_id})]
    assert codes(judge(*calls, config=config)) == expected


# A guess is no proof


def comment(text, number):
    return tool("add_comment", {"ticket_id": "t1", "text": text}, {"id": number})


def twice_inside(call, make):
    return [call, make(parent=call), make(parent=call)]


CORRECT = {
    "it only computes": lambda: [tool("calculate", {"sum": "2+2"}) for _ in "12"],
    "it only looks": lambda: [tool("check_order", result={"request_id": n}) for n in (1, 2)],
    "it finds the same thing": lambda: [tool("ensure_user", result={"id": 1}) for _ in "12"],
    "it takes the next": lambda: [tool("claim_job", {"queue": "a"}, {"id": n}) for n in (1, 2)],
    "two comments": lambda: [comment("a", 1), comment("b", 2)],
    "two comments, sent": lambda: [
        *sent(comment("a", 1), body="a", effect_id="1"),
        *sent(comment("b", 2), body="b", effect_id="2"),
    ],
    "a look by POST in a tool": lambda: [*sent(tool("quote")), *sent(tool("quote"))],
    "a look by POST": lambda: [request(name="POST /quote") for _ in "12"],
    "a session's events": lambda: [client_span("/sessions/71/events") for _ in "12"],
    "two posts in a tool": lambda: twice_inside(tool(), lambda **x: client_span("/events", **x)),
    "two posts in a write": lambda: twice_inside(op(), lambda **x: client_span("/events", **x)),
    "a tool that skips its write": lambda: [first := tool(), op(parent=first), tool()],
}


@pytest.mark.parametrize("agent", CORRECT)
def test_a_correct_agent_gets_doubt_and_no_error(agent, unedited):
    assert codes(unedited(*CORRECT[agent]())) == MAYBE


def test_an_id_in_a_path_is_not_taken_for_the_identity(unedited, config):
    assert codes(unedited(*(client_span(f"/sessions/{n}/events") for n in (71, 72)))) == []
    assert '\n[requests."POST /sessions/{id}/events"]' in config.read_text()
    assert 'name it "POST /sessions/{session_id}/events"' in config.read_text()


SLACK = {"name": "POST /api/chat.postMessage", "server": "slack.com"}
DUPLICATING = {
    "results with two ids": lambda: [tool(result={"refund_id": n}) for n in (1, 2)],
    "replies with two ids": lambda: [*sent(tool(), effect_id="1"), *sent(tool(), effect_id="2")],
    "a request that is known to make something": lambda: [
        *sent(tool(), **SLACK),
        *sent(tool(), **SLACK),
    ],
    "a request outside any tool": lambda: [request(effect_id=n) for n in "12"],
    "a marked write": lambda: [a := tool(), op(parent=a), b := tool(), op(parent=b)],
}


@pytest.mark.parametrize("agent", DUPLICATING)
def test_a_measured_duplicate_is_an_error_all_the_same(agent, unedited):
    assert codes(unedited(*DUPLICATING[agent]())) == TWICE


def test_the_user_confirms_a_guess(unedited, config):
    calls = [tool(), tool()]
    assert "delete its guess = true" in unedited(*calls).findings[0].fix
    assert codes(judge(*calls, config=config, write=["refund"])) == TWICE
    confirm(config)
    assert codes(judge(*calls, config=config)) == TWICE


@pytest.mark.parametrize("in_a_tool", [False, True])
def test_a_guessed_read_clears_nothing(in_a_tool, unedited, config):
    def look(number):
        more = {"name": "POST /search", "effect_id": number}
        return sent(tool("search"), **more) if in_a_tool else [request(**more)]

    calls = [*look("1"), *look("2")]
    assert codes(unedited(*calls)) == TWICE
    confirm(config)
    assert set(codes(judge(*calls, config=config))) <= {"no_writes"}


# What it counts and lists


def test_each_span_is_counted_once(init):
    call, post, own = tool(), client_span("/events"), request(name="POST /notes")
    started = request(name="POST /notes", status=None, pending=True)
    started |= {key: own[key] for key in ("spanId", "startTimeUnixNano")}
    rows = init(call, post, started, own, call, post, tool())
    assert {name: row[0] for name, row in rows.items()} == {
        "POST /events": "1",
        "POST /notes": "1",
        "refund": "2",
    }


def test_ids_that_a_seeded_generator_repeats_are_other_spans(init):
    first = tool()
    assert init(first, tool() | {"spanId": first["spanId"]})["refund"][0] == "2"


def test_a_request_that_two_instrumentations_saw_is_one(init, config):
    outer = client_span("/refunds")
    assert init(*sent(outer))["POST /refunds"][0] == "1"
    assert "To record" not in config.read_text()


@pytest.mark.parametrize(
    ("make", "is_compared"),
    [
        (lambda: tool(arguments="pay_42"), True),
        (lambda: tool(arguments={}), True),
        (request, True),
        (lambda: tool(arguments=""), False),
        (lambda: tool(arguments="[REDACTED]"), False),
        (lambda: client_span("/refunds"), False),
    ],
)
def test_it_asks_for_arguments_only_where_analyze_does(make, is_compared, init, unedited, config):
    [row] = init(make(), make()).values()
    assert row[-1] == ("(compared as a whole)" if is_compared else "(none recorded)")
    assert ("To record" not in config.read_text()) == is_compared
    assert ("identity_missing" not in codes(unedited())) == is_compared


def test_a_guess_hides_no_request_beside_its_tool(unedited):
    calls = [tool(trace=each) for each in (1, 2)]
    beside = [request(None, trace=n, effect_id=f"re_{n}") for n in (1, 2)]
    found = [(x.operation, x.code) for x in unedited(*calls, *beside).findings]
    assert found == [("POST /refunds", "duplicate_write"), ("refund", *MAYBE)]
