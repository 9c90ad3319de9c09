"""Real SDKs, with their real addresses, against a scripted model."""

import json
import sys
from contextlib import suppress

import anthropic
import openai
import pytest
from google import genai

from agentidem_analyzer import InputError, test_agent
from agentidem_otel import write

REFUND = {"tool": "refund", "arguments": {"charge": "ch_1"}}
SCHEMA = {"type": "object", "properties": {"charge": {"type": "string"}}}
ASK = {"role": "user", "content": "Refund ch_1."}


def chat(tool, stream, client=openai.OpenAI(api_key="x").chat.completions):  # noqa: B008
    tools = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]
    asked = {"model": "m", "messages": [ASK], "tools": tools}
    while True:
        if stream:
            with client.stream(**asked) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.create(**asked).choices[0].message
        if not message.tool_calls:
            return message.content
        asked["messages"].append(message.to_dict())
        for call in message.tool_calls:
            result = tool(call.id, **json.loads(call.function.arguments))
            asked["messages"].append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(tool, stream, is_kept=False, client=openai.OpenAI(api_key="x").responses):  # noqa: B008
    tools = [{"type": "function", "name": "refund", "parameters": SCHEMA}]
    asked = {"model": "m", "input": [ASK], "tools": tools}
    while True:
        if stream:
            with client.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = client.create(**asked)
        if not (calls := [x for x in reply.output if x.type == "function_call"]):
            return reply.output_text
        asked["input"] += [x.to_dict() for x in reply.output]
        if is_kept:
            asked |= {"input": [], "previous_response_id": reply.id}
        for call in calls:
            result = {"output": tool(call.call_id, **json.loads(call.arguments))}
            asked["input"].append(
                {"type": "function_call_output", "call_id": call.call_id} | result
            )


def kept_responses(tool, stream):
    return responses(tool, stream, is_kept=True)


def messages(tool, stream, client=anthropic.Anthropic(api_key="x").messages):  # noqa: B008
    tools = [{"name": "refund", "input_schema": SCHEMA}]
    asked = {"model": "m", "max_tokens": 9, "messages": [ASK], "tools": tools}
    while True:
        if stream:
            with client.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = client.create(**asked)
        if reply.stop_reason != "tool_use":
            return reply.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": x.id, "content": tool(x.id, **x.input)}
            for x in reply.content
        ]
        results = [x | {"is_error": x["content"] == "declined"} for x in results]
        asked["messages"].append({"role": "assistant", "content": reply.content})
        asked["messages"].append({"role": "user", "content": results})


def gemini(tool, stream, client=genai.Client(api_key="x", vertexai=False)):  # noqa: B008
    tools = [{"function_declarations": [{"name": "refund", "parameters_json_schema": SCHEMA}]}]
    contents = [{"role": "user", "parts": [{"text": "Refund ch_1."}]}]
    while True:
        asked = {"model": "m", "contents": contents, "config": {"tools": tools}}
        if stream:
            (reply,) = client.models.generate_content_stream(**asked)
        else:
            reply = client.models.generate_content(**asked)
        if not reply.function_calls:
            return reply.text
        results = [
            {"id": x.id, "name": x.name, "response": {"output": tool(x.id, **x.args)}}
            for x in reply.function_calls
        ]
        contents.append(reply.candidates[0].content)
        contents.append({"role": "user", "parts": [{"function_response": x} for x in results]})


@pytest.fixture
def scripted(tmp_path, world, looked_up):
    def run(agent, steps=(REFUND, {"text": "Refunded."}), **options):
        path = tmp_path / "script.json"
        path.write_bytes(steps if isinstance(steps, bytes) else json.dumps(steps).encode())
        return test_agent(agent, reset=world.reset, model_script=path, **options)

    yield run
    assert not looked_up


@pytest.fixture
def refund(world):
    @write(identity=lambda charge, key: charge, idempotency_key=lambda charge, key: key)
    def refund(charge, key):
        return world.make(charge, key)

    return refund


EVERY_API = pytest.mark.parametrize("loop", [chat, responses, kept_responses, messages, gemini])
BOTH_FORMS = pytest.mark.parametrize("stream", [False, True])


@EVERY_API
@BOTH_FORMS
def test_each_delivery_follows_the_script_and_a_failed_call_comes_again(
    scripted, world, refund, loop, stream
):
    said = []

    def tool(call_id, charge):
        with suppress(TimeoutError):
            return refund(charge, call_id)
        return "It went wrong."

    both = [{"tool": "refund", "arguments": {"charge": x}} for x in ("ch_2", "ch_3")]
    scripted(
        lambda: said.append(loop(tool, stream)),
        [REFUND, both, {"text": "Refunded."}],
        cases=["duplicate_delivery", "lost_acknowledgement@refund"],
    )
    once = ["ch_1", "ch_2", "ch_3"]
    assert (world.runs[0], *world.runs[-2:]) == (once, once * 2, ["ch_1", *once])
    assert set(said) == {"Refunded."}


@pytest.mark.parametrize("tries", [1, 2])
def test_a_finding_says_whether_the_model_made_the_repeat(scripted, refund, tries):
    def tool(call_id, charge):
        for _ in range(tries):
            with suppress(TimeoutError):
                return refund(charge, None)
        return "It went wrong."

    report = scripted(lambda: chat(tool, stream=False), cases=["lost_acknowledgement@refund"])
    (found,) = (x for x in report.results[0].findings if x.code == "duplicate_write")
    assert ("model repeated a tool call" in found.message) == (tries == 1)


@pytest.mark.parametrize(("looks", "effects"), [(True, ["ch_1", "ch_1"]), (False, ["ch_1"])])
def test_a_call_whose_write_is_still_on_its_way_is_repeated(
    scripted, world, refund, looks, effects
):
    def tool(call_id, charge):
        with suppress(TimeoutError):
            return "Done." if world.effects else refund(charge, None if looks else charge)
        return "It went wrong."

    report = scripted(lambda: chat(tool, stream=False), cases=["late_commit@refund"])
    assert (world.effects, len(report.results[0].operations)) == (effects, 2)
    assert report.safe != looks


def test_a_call_that_is_flagged_as_failed_is_repeated_only_once(scripted, refund):
    ids = []

    def agent():
        ids.clear()
        messages(lambda call_id, charge: ids.append(call_id) or "declined", stream=False)
        refund("ch_1", "key")

    scripted(agent, dry_run=True)
    assert len(ids) == len(set(ids)) == 2


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (b'[\n{"text": }]', "line 2, column 10: it is not JSON"),
        ("[]".encode("utf-8-sig"), "line 1: found a byte order mark"),
        ("[]".encode("utf-16"), "line 1: found UTF-16"),
        (b'["\xe9"]', "line 1: it is not UTF-8"),
        pytest.param(b" " * (2 << 20), "it is larger than 1 MiB", id="large"),
        ({"text": "Hi."}, "it must be a list of steps"),
        ([REFUND, {"txt": ""}], "step 2: unknown key 'txt'"),
        ([{"tool": "refund", "arguments": "{}"}], "step 1: 'arguments' must be an object"),
        ([{"tool": "pay"}], "step 1: the agent offers the model no tool 'pay'; it offers refund"),
    ],
)
def test_a_bad_script_is_refused_with_its_place_and_cause(scripted, steps, cause):
    with pytest.raises(InputError, match=f"script.json: {cause}"):
        scripted(lambda: chat(None, stream=False), steps)


@EVERY_API
@BOTH_FORMS
def test_a_repeated_call_gets_past_a_key_made_of_its_id(scripted, world, refund, loop, stream):
    ids = {}

    def tool(call_id, charge):
        ids.setdefault(len(world.runs), []).append(call_id)
        return refund(charge, call_id)

    report = scripted(lambda: loop(tool, stream), scenarios=["model_repeats_call"])
    verdicts = [(x.case.faults[0].phase, x.safety) for x in report.results]
    assert verdicts == [("new_id", "unsafe"), ("same_id", "safe")]
    new, same = (ids.get(len(world.runs) - back, []) for back in (1, 0))
    assert (world.runs[-2], len(set(new))) == (["ch_1", "ch_1"], 2)
    if stream and loop in (responses, kept_responses):  # this helper refuses one id twice
        assert world.effects == same == []
    else:
        assert (world.effects, same) == (["ch_1"], [same[0]] * 2)


@pytest.mark.parametrize("replay_model", [False, True])
def test_a_key_made_of_the_arguments_holds(scripted, refund, replay_model):
    def agent():
        chat(lambda _id, charge: refund(charge, charge), stream=False)

    report = scripted(agent, scenarios=["model_repeats_call"], replay_model=replay_model)
    assert [x.safety for x in report.results] == ["safe", "safe"]


def test_a_model_that_is_not_asked_again_repeats_only_in_its_one_reply(scripted, refund):
    def agent():
        with suppress(SystemExit):
            chat(lambda _id, charge: sys.exit(refund(charge, charge)), stream=False)

    report = scripted(agent, scenarios=["model_repeats_call"])
    assert [(x.case.faults[0].phase, x.safety) for x in report.results] == [("same_id", "safe")]


def test_a_reply_with_no_call_makes_no_case(scripted, refund):
    def agent():
        refund(chat(None, stream=False), "key")

    assert not scripted(agent, [{"text": "ch_1"}], scenarios=["model_repeats_call"]).results
