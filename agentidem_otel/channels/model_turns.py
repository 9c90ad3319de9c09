"""A model's turn, and the conversation before it, in the four usual APIs, streamed or not."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .messages import Reply, decoded

Json = dict[str, Any]
# What reading data of an unexpected shape raises.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ToolCall(NamedTuple):
    # Gemini may give none.
    id: str
    name: str
    # The text itself, if that is not JSON.
    arguments: Any
    # Gemini wants this back with the call.
    signature: str = ""

    def anew(self) -> "ToolCall":
        return self._replace(id=new_id("call"))


class Turn(NamedTuple):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    # That of the reply.
    id: str = ""
    # Parts in the API's own form, which it wants back as they were.
    reasoning: tuple[Json, ...] = ()


@dataclass
class Conversation:
    """What a request tells the model."""

    # The names of those on offer.
    tools: list[str]
    # The model's own.
    turns: list[Turn] = field(default_factory=list)
    # By the call's id, or else its tool's name: whether the result is flagged as an error.
    results: dict[str, bool] = field(default_factory=dict)
    # The reply that it follows, where the service keeps the earlier turns.
    previous: str = ""
    # What the last tool gave, in the API's own form.
    last_result: Any = None


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


@dataclass(frozen=True)
class TurnRequest:
    """A request for a model's turn."""

    _api: "_Api"
    _path: str
    _query: str
    # The body may not be whole yet.
    _asked: Callable[[], Any]

    @staticmethod
    def at(path: str, query: str, asked: Callable[[], Any]) -> "TurnRequest | None":
        """Its path is enough to tell whether it is one."""
        apis = (api for ends, api in _APIS.items() if path.endswith(ends))
        return next((TurnRequest(api, path, query, asked) for api in apis), None)

    def conversation(self) -> Conversation | None:
        """None if it cannot be read."""
        try:
            return self._api.conversation(self._asked())
        except _MALFORMED:
            return None

    def turn_in(self, reply: Reply) -> Turn | None:
        """None if the reply has no turn that can be read."""
        api, body = self._api, decoded(reply.body, reply.headers)
        if body is None or reply.status != 200:
            return None
        try:
            data = json.loads(body) if body.lstrip()[:1] in (b"{", b"[") else _events_in(body)
            return api.read(api.joined(data) if isinstance(data, list) else data)
        except _MALFORMED:
            return None

    def reply_with(self, turn: Turn) -> Reply:
        """In the API and the form that it asks for."""
        api, asked = self._api, self._asked()
        whole = api.write(turn._replace(id=turn.id or new_id("resp")), asked.get("model", "model"))
        if asked.get("stream") or "alt=sse" in self._query:
            kind, body = "text/event-stream", "".join(map(_event_text, api.events(whole))) + api.end
        else:
            is_a_list = self._path.endswith(":streamGenerateContent")
            kind, body = "application/json", json.dumps([whole] if is_a_list else whole)
        headers = {"content-type": kind, "content-length": str(len(body))}
        return Reply(status=200, headers=headers, body=body.encode())


def _events_in(body: bytes) -> list[Json]:
    events = (
        b"\n".join(x[5:] for x in event.splitlines() if x.startswith(b"data:")).strip()
        for event in re.split(rb"\r?\n\r?\n", body)
    )
    return [json.loads(each) for each in events if each not in (b"", b"[DONE]")]


def _event_text(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _arguments(text: Any) -> Any:
    try:
        return json.loads(text or "{}")
    except (ValueError, TypeError):
        return text


def _arguments_text(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


def _text_in(content: Any) -> str:
    return (
        content if isinstance(content, str) else "".join(x.get("text", "") for x in content or ())
    )


class _Api(ABC):
    # What follows a stream's last event.
    end = ""

    @abstractmethod
    def conversation(self, asked: Json) -> Conversation: ...

    @abstractmethod
    def read(self, whole: Json) -> Turn: ...

    @abstractmethod
    def write(self, turn: Turn, model: str) -> Json: ...

    @abstractmethod
    def events(self, whole: Json) -> Iterator[Json]:
        """What `write` gave, as a stream."""

    @abstractmethod
    def joined(self, events: list[Json]) -> Json:
        """A stream, as much like a whole reply as `read` needs."""


class _Chat(_Api):
    end = "data: [DONE]\n\n"

    def conversation(self, asked: Json) -> Conversation:
        tools, messages = asked.get("tools") or (), asked["messages"]
        results = [x for x in messages if x["role"] == "tool"]
        return Conversation(
            [x["function"]["name"] for x in tools if "function" in x],
            [self._turn(x) for x in messages if x["role"] == "assistant"],
            {x.get("tool_call_id", ""): False for x in results},
            last_result=results[-1].get("content") if results else None,
        )

    def _turn(self, message: Json) -> Turn:
        calls = (
            ToolCall(x.get("id", ""), f["name"], _arguments(f.get("arguments")))
            for x in message.get("tool_calls") or ()
            if (f := x.get("function"))
        )
        return Turn(_text_in(message.get("content")), tuple(calls))

    def read(self, whole: Json) -> Turn:
        return self._turn(whole["choices"][0]["message"])._replace(id=whole.get("id", ""))

    def write(self, turn: Turn, model: str) -> Json:
        message: Json = {"role": "assistant", "content": turn.text or None}
        for call in turn.calls:
            function = {"name": call.name, "arguments": _arguments_text(call)}
            listed = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(listed)
        reason = "tool_calls" if turn.calls else "stop"
        return {
            "id": turn.id,
            "object": "chat.completion",
            "created": 1,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }

    def events(self, whole: Json) -> Iterator[Json]:
        def chunk(delta: Json, reason: str | None = None) -> Json:
            choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
            usage = whole["usage"] if reason else None
            return whole | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}

        choice = whole["choices"][0]
        yield chunk({"role": "assistant", "content": choice["message"]["content"]})
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            for piece in (
                call | {"function": {"name": name, "arguments": ""}},
                {"function": {"arguments": arguments}},
            ):
                yield chunk({"tool_calls": [piece | {"index": index}]})
        yield chunk({}, choice["finish_reason"])

    def joined(self, events: list[Json]) -> Json:
        choices = (x for event in events for x in event.get("choices") or ())
        deltas = [x.get("delta") or {} for x in choices if not x.get("index")]
        calls: dict[object, Json] = {}
        for piece in (x for delta in deltas for x in delta.get("tool_calls") or ()):
            empty = {"id": piece.get("id", ""), "function": {"name": "", "arguments": ""}}
            function = calls.setdefault(piece.get("index", piece.get("id")), empty)["function"]
            for key in function:
                function[key] += piece.get("function", {}).get(key) or ""
        text = "".join(_text_in(x.get("content")) for x in deltas)
        message = {"content": text, "tool_calls": list(calls.values())}
        return {"id": events[-1].get("id", ""), "choices": [{"message": message}]}


class _Responses(_Api):
    def conversation(self, asked: Json) -> Conversation:
        found = Conversation([x["name"] for x in asked.get("tools") or () if "name" in x])
        found.previous = asked.get("previous_response_id") or ""
        # A turn is the model's items between two of anyone else's.
        runs: list[list[Json]] = [[]]
        for item in asked["input"] if isinstance(asked.get("input"), list) else ():
            if item.get("type") == "function_call" or item.get("role") == "assistant":
                runs[-1].append(item)
            elif item.get("type") != "reasoning":
                runs.append([])
            if item.get("type") == "function_call_output":
                found.results[item["call_id"]] = False
                found.last_result = item.get("output")
        found.turns = [self.read({"output": run}) for run in runs if run]
        return found

    def read(self, whole: Json) -> Turn:
        items = whole["output"]
        calls = (
            ToolCall(x["call_id"], x["name"], _arguments(x["arguments"]))
            for x in items
            if x.get("type") == "function_call"
        )
        text = "".join(_text_in(x["content"]) for x in items if x.get("role") == "assistant")
        reasoning = tuple(x for x in items if x.get("type") == "reasoning")
        return Turn(text, tuple(calls), whole.get("id", ""), reasoning)

    def write(self, turn: Turn, model: str) -> Json:
        items, done = list(turn.reasoning), {"status": "completed"}
        if turn.text or not turn.calls:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            message = {"type": "message", "role": "assistant", "content": content}
            items.append({"id": new_id("msg"), **message, **done})
        for call in turn.calls:
            named = {"call_id": call.id, "name": call.name, "arguments": _arguments_text(call)}
            items.append({"id": new_id("fc"), "type": "function_call", **named, **done})
        return done | {
            "id": turn.id,
            "object": "response",
            "created_at": 1,
            "model": model,
            "output": items,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": 1,
                "output_tokens": 1,
                "total_tokens": 2,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def events(self, whole: Json) -> Iterator[Json]:
        for number, (name, fields) in enumerate(self._steps(whole)):
            yield {"type": f"response.{name}", "sequence_number": number, **fields}

    def _steps(self, whole: Json) -> Iterator[tuple[str, Json]]:
        begun = {"status": "in_progress"}
        yield "created", {"response": whole | begun | {"output": [], "usage": None}}
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item.get("id")}
            if item["type"] == "function_call":
                yield "output_item.added", at | {"item": item | begun | {"arguments": ""}}
                yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
                named = {"name": item["name"], "arguments": item["arguments"]}
                yield "function_call_arguments.done", at | named
            elif item["type"] == "message":
                part, within = item["content"][0], at | {"content_index": 0}
                yield "output_item.added", at | {"item": item | begun | {"content": []}}
                yield "content_part.added", within | {"part": part | {"text": ""}}
                yield "output_text.delta", within | {"delta": part["text"], "logprobs": []}
                yield "output_text.done", within | {"text": part["text"], "logprobs": []}
                yield "content_part.done", within | {"part": part}
            else:
                yield "output_item.added", at | {"item": item}
            yield "output_item.done", at | {"item": item}
        yield "completed", {"response": whole}

    def joined(self, events: list[Json]) -> Json:
        whole: Json = [x["response"] for x in events if "response" in x][-1]
        items = [x["item"] for x in events if x["type"] == "response.output_item.done"]
        return whole | {"output": whole.get("output") or items}


class _Messages(_Api):
    def conversation(self, asked: Json) -> Conversation:
        messages = asked["messages"]
        blocks = (x for m in messages if isinstance(m["content"], list) for x in m["content"])
        results = [x for x in blocks if "tool_use_id" in x]
        return Conversation(
            [x["name"] for x in asked.get("tools") or () if "name" in x],
            [self.read(x) for x in messages if x["role"] == "assistant"],
            {x["tool_use_id"]: bool(x.get("is_error")) for x in results},
            last_result=results[-1].get("content") if results else None,
        )

    def read(self, whole: Json) -> Turn:
        blocks = whole["content"] if isinstance(whole["content"], list) else []
        calls = (
            ToolCall(x["id"], x["name"], x["input"]) for x in blocks if x["type"] == "tool_use"
        )
        reasoning = tuple(x for x in blocks if x["type"].endswith("thinking"))
        return Turn(_text_in(whole["content"]), tuple(calls), whole.get("id", ""), reasoning)

    def write(self, turn: Turn, model: str) -> Json:
        text = [{"type": "text", "text": turn.text}] if turn.text or not turn.calls else []
        calls = (
            {"type": "tool_use", "id": x.id, "name": x.name, "input": x.arguments}
            for x in turn.calls
        )
        return {
            "id": turn.id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [*turn.reasoning, *text, *calls],
            "stop_reason": "tool_use" if turn.calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    def events(self, whole: Json) -> Iterator[Json]:
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
        for index, block in enumerate(whole["content"]):
            keys = [x for x in ("text", "thinking", "signature") if x in block]
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in keys]
            empty = block | dict.fromkeys(keys, "")
            if "input" in block:
                empty["input"] = {}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def joined(self, events: list[Json]) -> Json:
        blocks = {x["index"]: x["content_block"] for x in events if "content_block" in x}
        for event in (x for x in events if x["type"] == "content_block_delta"):
            block = blocks[event["index"]]
            for key in event["delta"].keys() & {"text", "thinking", "signature", "partial_json"}:
                block[key] = block.get(key, "") + event["delta"][key]
        for block in blocks.values():
            if text := block.pop("partial_json", ""):
                block["input"] = _arguments(text)
        start = events[0]["message"]
        return {"id": start.get("id", ""), "content": list(blocks.values())}


def _either(data: Json, name: str) -> Any:
    """Gemini takes a field's name in both spellings."""
    return data.get(name) or data.get(re.sub("[A-Z]", lambda x: f"_{x[0].lower()}", name))


class _Gemini(_Api):
    def conversation(self, asked: Json) -> Conversation:
        tools = asked.get("tools") or []
        tools = [tools] if isinstance(tools, dict) else tools
        declared = (x for tool in tools for x in _either(tool, "functionDeclarations") or ())
        found = Conversation([x["name"] for x in declared])
        for content in asked["contents"]:
            if content.get("role") == "model":
                found.turns.append(self._turn(content))
            for part in content.get("parts", ()):
                if result := _either(part, "functionResponse"):
                    is_error = bool((result.get("response") or {}).get("error"))
                    found.results[result.get("id") or result["name"]] = is_error
                    found.last_result = result.get("response")
        return found

    def _turn(self, content: Json) -> Turn:
        parts = [x for x in content.get("parts", ()) if not x.get("thought")]
        calls = (
            ToolCall(f.get("id", ""), f["name"], f.get("args") or {}, x.get("thoughtSignature", ""))
            for x in parts
            if (f := _either(x, "functionCall"))
        )
        return Turn(_text_in(parts), tuple(calls))

    def read(self, whole: Json) -> Turn:
        turn = self._turn(whole["candidates"][0]["content"])
        return turn._replace(id=whole.get("responseId", ""))

    def write(self, turn: Turn, model: str) -> Json:
        parts: list[Json] = [{"text": turn.text}] if turn.text or not turn.calls else []
        for call in turn.calls:
            named = {"name": call.name, "args": call.arguments}
            parts.append({"functionCall": named | {"id": call.id} if call.id else named})
            if call.signature:
                parts[-1]["thoughtSignature"] = call.signature
        content = {"role": "model", "parts": parts}
        return {
            "responseId": turn.id,
            "modelVersion": model,
            "candidates": [{"index": 0, "content": content, "finishReason": "STOP"}],
            "usageMetadata": {
                "promptTokenCount": 1,
                "candidatesTokenCount": 1,
                "totalTokenCount": 2,
            },
        }

    def events(self, whole: Json) -> Iterator[Json]:
        yield whole

    def joined(self, events: list[Json]) -> Json:
        contents = (x.get("content", {}) for e in events for x in e.get("candidates", [])[:1])
        parts = [part for content in contents for part in content.get("parts", ())]
        return events[-1] | {"candidates": [{"content": {"parts": parts}}]}


# By the end of the path.
_APIS: dict[tuple[str, ...], _Api] = {
    ("/chat/completions",): _Chat(),
    ("/responses",): _Responses(),
    ("/messages", ":rawPredict", ":streamRawPredict"): _Messages(),
    (":generateContent", ":streamGenerateContent"): _Gemini(),
}
